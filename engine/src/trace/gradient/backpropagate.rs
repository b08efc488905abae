//! The walk from results back to sources, which applies each op's rule.

use std::{collections::HashMap, ops::Range};

use super::{local, rules};
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{locality, op::Op},
        results::{Arity, ResultGroups},
    },
    trace::{handle::Tensor, marks::OwnRule, record::with, tracer::Tracer},
};

/// The gradients of `sources`, given each result with its own.
pub(crate) fn pull_back(results: &[(Tensor, Tensor)], sources: &[Tensor]) -> Result<Vec<Tensor>> {
    let starts = with(|tracer| tracer.ids(sources))?;
    let ends = with(|tracer| results.iter().map(|pair| tracer.id(pair.0)).collect::<Result<Vec<_>>>())?;
    let mut walk = with(|tracer| Backpropagation::new(tracer, &starts, &ends))?;
    ends.iter().zip(results).for_each(|(&end, pair)| walk.add(end, pair.1));
    for id in (0..walk.waiting.len()).rev() {
        walk.visit(id)?;
    }
    let found = |(id, source): (&NodeId, &Tensor)| {
        walk.gradients.get(id).copied().unwrap_or_else(|| source.zeros_like())
    };
    Ok(starts.iter().zip(sources).map(found).collect())
}

/// The gradients of the `inputs` of an op, by way of the ops that it decomposes into.
pub(crate) fn through(
    decomposition: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[Tensor],
    gradients: &[Option<Tensor>],
) -> Result<Vec<Option<Tensor>>> {
    // Marks of their own keep apart operands that are one tensor, or are made from each other.
    let fresh = inputs.iter().map(|input| input.afresh()).collect::<Result<Vec<_>>>()?;
    let results = decomposition(&fresh)?.into_iter().zip(gradients);
    let pairs: Vec<_> = results.filter_map(|(result, &gradient)| Some((result, gradient?))).collect();
    Ok(pull_back(&pairs, &fresh)?.into_iter().map(Some).collect())
}

/// Runs a mark's rule on its `gradient`, with the tensors that it holds taken for their copies.
fn apply(
    OwnRule { pullback, copies }: OwnRule,
    gradient: Tensor,
    wanted: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let outer = with(|tracer| Ok(std::mem::replace(&mut tracer.copies, copies)))?;
    let parts = pullback(gradient, wanted);
    with(|tracer| {
        let resolve = |part: Tensor| Ok(tracer.tensor(tracer.id(part)?));
        let parts =
            parts.and_then(|parts| parts.into_iter().map(|part| part.map(resolve).transpose()).collect());
        tracer.copies = outer;
        parts
    })
}

/// The positions of the inputs of node `id` that its gradient flows to.
fn flowing(tracer: &Tracer, id: NodeId) -> Range<usize> {
    match &tracer.graph.nodes[id] {
        node if node.op == Op::Like => 0..1,
        // A loop has a rule for all its results together, and a gradient within a body stays within its trip.
        node if matches!(node.op, Op::Loop(_)) => 0..0,
        node => usize::from(tracer.marks.contains_key(&id))..node.inputs.len(),
    }
}

struct Backpropagation {
    /// For each node between the sources and the results that is still to be visited, how many uses of it are too.
    waiting: Vec<Option<usize>>,
    is_local: Vec<bool>,
    /// Arguments, and their views and casts. Their gradients are finished as early as can be, as until then a rank
    /// may hold a part of the whole gradient, and not just its shard.
    is_urgent: Vec<bool>,
    gradients: HashMap<NodeId, Tensor>,
    /// The forward op of the latest visit.
    call: Option<usize>,
}

impl Backpropagation {
    fn new(tracer: &Tracer, starts: &[NodeId], ends: &[NodeId]) -> Result<Self> {
        let graph = &tracer.graph;
        let inputs = |id: NodeId| &graph.nodes[id].inputs[flowing(tracer, id)];
        let mut is_active = vec![false; graph.nodes.len()];
        starts.iter().for_each(|&start| is_active[start] = true);
        for (id, node) in graph.nodes.iter().enumerate() {
            is_active[id] =
                node.dtype.is_float() && (is_active[id] || inputs(id).iter().any(|&i| is_active[i]));
        }
        let mut waiting = vec![None; graph.nodes.len()];
        ends.iter().for_each(|&end| waiting[end] = is_active[end].then_some(0));
        for id in (0..graph.nodes.len()).rev() {
            if waiting[id].is_some() {
                let active = inputs(id).iter().filter(|&&input| is_active[input]);
                active.for_each(|&input| *waiting[input].get_or_insert(0) += 1);
            }
        }
        let (is_local, is_urgent) = (locality::find(graph)?, graph.forms_of(|_| true));
        Ok(Backpropagation { waiting, is_local, is_urgent, gradients: HashMap::new(), call: None })
    }

    fn add(&mut self, id: NodeId, part: Tensor) {
        if self.waiting[id].is_some() {
            self.gradients
                .entry(id)
                .and_modify(|total| *total = adjoined(*total, part).unwrap_or_else(|| *total + part))
                .or_insert(part);
        }
    }

    fn visit(&mut self, id: NodeId) -> Result {
        if self.waiting[id].take().is_none() {
            return Ok(());
        }
        let (node, results, inputs, mark, flowing) = with(|tracer| {
            let node = tracer.graph.nodes[id].clone();
            // An argument's gradient is part of the op that last added to it.
            if !node.inputs.is_empty() && self.call.replace(node.source.call) != Some(node.source.call) {
                tracer.work_back(&node.source);
            }
            let inputs: Vec<_> = node.inputs.iter().map(|&input| tracer.tensor(input)).collect();
            // Nothing is pruned before the trace ends, so each result is at its position.
            let results: Vec<_> = tracer.graph.nodes.results(id).map(|(_, id)| tracer.tensor(id)).collect();
            Ok((node, results, inputs, tracer.marks.get(&id).cloned(), flowing(tracer, id)))
        })?;
        // A projection keeps its gradient, and the producer's rule takes those of all results at once.
        if node.op.picks().is_some() {
            return Ok(());
        }
        let gradients: Vec<_> =
            results.iter().map(|result| self.gradients.get(&result.0.index).copied()).collect();
        if let Op::Input(_) = node.op {
            self.gradients.insert(id, self.gradients[&id].like(results[0])?);
        }
        let is_wanted = |at: usize| flowing.contains(&at) && self.waiting[node.inputs[at]].is_some();
        let wanted: Vec<_> = flowing.clone().filter(|&at| is_wanted(at)).collect();
        let parts = match mark {
            _ if wanted.is_empty() => return Ok(()),
            Some(rule) => {
                apply(rule, self.gradients[&id], &flowing.clone().map(is_wanted).collect::<Vec<_>>())?
            }
            None => {
                match (with(|tracer| Ok(tracer.op_rules.get(&id).cloned()))?, rules::decomposition(&node.op))
                {
                    (Some(rule), _) => rule(&inputs, &results, &gradients)?,
                    (_, Some(decomposition)) => through(&*decomposition, &inputs, &gradients)?,
                    _ => rules::pull_back(&node.op, &inputs, &results, &gradients, is_wanted)?,
                }
            }
        };
        for &at in &wanted {
            let (input, part) = (node.inputs[at], parts[at - flowing.start]);
            let mut part = part.ok_or_else(|| crate::error::Error::internal("a rule left out a gradient"))?;
            if local::differs_by_rank(&node.op, self.is_local[id]) && !self.is_local[input] {
                part = local::summed_over_ranks(part)?;
            }
            self.add(input, part);
            self.waiting[input] = self.waiting[input].map(|uses| uses - 1);
        }
        for input in wanted.into_iter().map(|at| node.inputs[at]) {
            if self.is_urgent[input] && self.waiting[input] == Some(0) {
                self.visit(input)?;
            }
        }
        Ok(())
    }
}

/// The sum of the gradients of neighbouring slices, which are padded with zeros, as one padded concatenation.
fn adjoined(a: Tensor, b: Tensor) -> Option<Tensor> {
    let run = |padded: Tensor| {
        let (Op::Pad { dim, before }, Some(inner)) = with(|tracer| tracer.origin(padded)).ok()? else {
            return None;
        };
        let start = before.known().filter(|&start| start >= 0)?;
        Some((dim, start, start + inner.extents().ok()?[dim].known()?, inner))
    };
    let mut runs = [run(a)?, run(b)?];
    runs.sort_by_key(|run| run.1);
    let ([(dim, start, middle, first), (other, next, end, second)], shape) = (runs, a.extents().ok()?);
    let whole = shape[dim].known().filter(|&whole| (dim, middle) == (other, next) && end <= whole)?;
    let joined = Tensor::cat([first, second], dim as isize);
    if end - start == whole {
        Some(joined)
    } else {
        joined.derive(Op::Pad { dim, before: start.into() }, shape).ok()
    }
}
