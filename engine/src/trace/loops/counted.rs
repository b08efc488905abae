//! Loops whose trips are known before the first, as those of a scan or a branch are, and their gradient.
//!
//! The forward loop saves only what each trip starts from. The backward loop goes through the trips in the other order.
//! It works out each one again, and then goes back through it. That is a loop of this kind too.

use std::{cell::OnceCell, rc::Rc};

use super::body::{Carried, Counting, Fences, LoopBody};
use crate::{
    error::Result,
    ir::dag::NodeId,
    trace::{
        gradient::backpropagate::pull_back, handle::Tensor, marks::Copies, record::with, tracer::Tracer,
    },
};

/// A loop whose body is being traced.
pub(super) struct CountedLoop {
    pub body: LoopBody,
    /// Whether it runs at all.
    condition: Option<NodeId>,
    /// The first value of each carried tensor, and its node in the body.
    entered: Vec<(NodeId, NodeId)>,
    /// Each tensor that is scanned over, and its slice in the body.
    sliced: Vec<(NodeId, NodeId)>,
}

/// A loop whose body has ended.
pub(super) struct LeftLoop {
    pub counted: CountedLoop,
    pub next: Vec<NodeId>,
    ys: Vec<NodeId>,
}

impl CountedLoop {
    /// Begins the body, and gives it the carried tensors and the slices of `xs`.
    pub fn open(
        counting: Counting,
        condition: Option<Tensor>,
        init: &[Tensor],
        xs: &[Tensor],
    ) -> Result<(Self, Vec<Tensor>, Vec<Tensor>)> {
        with(|tracer| {
            let (init, xs) = (tracer.ids(init)?, tracer.ids(xs)?);
            let condition = condition.map(|condition| tracer.id(condition)).transpose()?;
            let mut body = tracer.open_loop(counting)?;
            let entered: Vec<_> = init.into_iter().map(|init| (init, body.enter(tracer, init))).collect();
            let sliced: Vec<_> = xs.into_iter().map(|x| (x, body.slice(tracer, x))).collect();
            body.begin(tracer);
            let [carry, slices] =
                [&entered, &sliced].map(|pairs| pairs.iter().map(|pair| tracer.tensor(pair.1)).collect());
            Ok((CountedLoop { body, condition, entered, sliced }, carry, slices))
        })
    }

    /// Ends the body, which carries `next` on and whose `ys` are to be stacked.
    pub fn leave(mut self, next: &[Tensor], ys: &[Tensor]) -> Result<LeftLoop> {
        let mut all = with(|tracer| self.body.leave(tracer, &[next, ys].concat()))?;
        let ys = all.split_off(next.len());
        Ok(LeftLoop { counted: self, next: all, ys })
    }
}

impl LeftLoop {
    /// Gives the last carried tensors, and the stacked ones.
    pub fn close(self) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let carried = |(&(init, enter), &next)| Carried { init, enter: Some(enter), next };
        let carried: Vec<_> = self.counted.entered.iter().zip(&self.next).map(carried).collect();
        let mut lasts = with(|tracer| self.finish(tracer, &carried))?;
        let stacks = lasts.split_off(carried.len());
        stacks.iter().try_for_each(|stack| check_stack(*stack))?;
        Ok((lasts, stacks))
    }

    /// For a body that reads nothing that is carried. Gives the last values of its results at these `positions`, which
    /// start as `inits`.
    pub fn close_over(&self, positions: &[usize], inits: &[Tensor]) -> Result<Vec<Tensor>> {
        with(|tracer| {
            let carried = |(&at, init): (&usize, NodeId)| Carried { init, enter: None, next: self.next[at] };
            let carried: Vec<_> = positions.iter().zip(tracer.ids(inits)?).map(carried).collect();
            self.finish(tracer, &carried)
        })
    }

    fn finish(&self, tracer: &mut Tracer, carried: &[Carried]) -> Result<Vec<Tensor>> {
        let CountedLoop { body, condition, entered, sliced } = &self.counted;
        // What each trip starts from is stacked too. It is pruned unless a gradient reads it.
        let stacked: Vec<_> = self.ys.iter().copied().chain(entered.iter().map(|pair| pair.1)).collect();
        let stacks = stacked.iter().map(|&value| body.stack(tracer, value));
        let all: Vec<_> = carried.iter().copied().chain(stacks).collect();
        let runs = condition.map(|init| {
            let enter = body.enter(tracer, init);
            Carried { init, enter: Some(enter), next: enter }
        });
        let exits = body.close(tracer, &all, runs);

        let results: Vec<_> = carried.iter().map(|own| own.next).chain(stacked).collect();
        let captured = body.captured(tracer, &results);
        let inits = carried.iter().map(|own| own.init);
        let sources: Vec<_> =
            inits.chain(sliced.iter().map(|pair| pair.0)).chain(captured.iter().copied()).collect();
        let handles = |nodes: &[NodeId]| Vec::from_iter(nodes.iter().map(|&node| tracer.tensor(node)));
        let rule = Rc::new(GradientRule {
            fences: body.fences(tracer),
            condition: condition.map(|node| tracer.tensor(node)),
            inner: handles(&Vec::from_iter(entered.iter().chain(sliced).map(|pair| pair.1))),
            sources: handles(&sources),
            results: handles(&results),
            counts: [carried.len(), sliced.len()],
            starts: OnceCell::new(),
        });
        let own = rule.clone();
        let mut marked =
            tracer.mark_together(&exits, &sources, move |given, wanted| own.apply(given, wanted))?;
        rule.starts.get_or_init(|| marked.split_off(carried.len() + self.ys.len()));
        Ok(marked)
    }
}

fn check_stack(stack: Tensor) -> Result {
    with(|tracer| tracer.check_shape(&tracer.node(stack)?.shape.clone()))
}

/// All that the gradient of a loop needs. It names nodes by tensors, so that it also serves for a copy of the loop.
struct GradientRule {
    fences: Fences,
    condition: Option<Tensor>,
    /// In the body: the carried tensors that it reads, which are all or none, and then the slices.
    inner: Vec<Tensor>,
    /// The first carried values, the tensors that are scanned over, and all else that the body reads.
    sources: Vec<Tensor>,
    /// In the body: the next carried values, and then all that is stacked.
    results: Vec<Tensor>,
    /// How many tensors are carried, and how many scanned over.
    counts: [usize; 2],
    /// The stacked values that the trips start from.
    starts: OnceCell<Vec<Tensor>>,
}

impl GradientRule {
    /// The gradient of each source that is `wanted`, from those that are `given` for the results.
    fn apply(&self, given: &[Option<Tensor>], wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let ([carried, scanned], starts) = (self.counts, self.starts.get().map_or(&[][..], Vec::as_slice));
        starts.iter().try_for_each(|start| check_stack(*start))?;
        let is_float = |at: &usize| self.sources[*at].dtype().is_float();
        let floats: Vec<_> = (0..carried).filter(is_float).collect();
        let of_slices: Vec<_> = (carried..carried + scanned).filter(|&at| wanted[at]).collect();
        let of_captured: Vec<_> = (carried + scanned..wanted.len()).filter(|&at| wanted[at]).collect();
        let of_stacks: Vec<_> = (carried..given.len()).filter(|&at| given[at].is_some()).collect();

        // Sums over the trips are kept in the wide type, or a long loop would lose its small terms.
        let zeros = |at: usize, dtype| Tensor::zeros(self.sources[at].shape(), dtype);
        let flows = floats.iter().map(|&at| given[at].unwrap_or_else(|| zeros(at, self.sources[at].dtype())));
        let sums = of_captured.iter().map(|&at| zeros(at, self.sources[at].dtype().widened()));
        let init: Vec<_> = flows.chain(sums).collect();
        let mut xs = [starts, &self.sources[carried..carried + scanned]].concat();
        xs.extend(of_stacks.iter().filter_map(|&at| given[at]));
        let (counted, carry, slices) =
            CountedLoop::open(with(|tracer| self.counting(tracer))?, self.condition, &init, &xs)?;
        let ((flows, sums), (inner, of_ys)) =
            (carry.split_at(floats.len()), slices.split_at(self.inner.len()));

        // Marks of their own keep the walk back within the trip.
        let inner = inner.iter().map(|value| value.afresh()).collect::<Result<Vec<_>>>()?;
        let captured = of_captured.iter().map(|&at| self.sources[at].afresh()).collect::<Result<Vec<_>>>()?;
        let originals = self.inner.iter().copied().chain(of_captured.iter().map(|&at| self.sources[at]));
        let results =
            with(|tracer| self.replay(tracer, originals.zip(inner.iter().chain(&captured).copied())))?;
        let ends = floats.iter().zip(flows).chain(of_stacks.iter().zip(of_ys));
        let ends: Vec<_> = ends.map(|(&at, &gradient)| (results[at], gradient)).collect();

        let entered =
            |&at: &usize| starts.get(at).map_or_else(|| self.sources[at].afresh(), |_| Ok(inner[at]));
        let entered = floats.iter().map(entered).collect::<Result<Vec<_>>>()?;
        let sliced: Vec<_> = of_slices.iter().map(|&at| inner[starts.len() + at - carried]).collect();
        let mut next = pull_back(&ends, &[entered, captured, sliced].concat())?;
        let ys = next.split_off(carry.len());
        next[floats.len()..]
            .iter_mut()
            .zip(sums)
            .for_each(|(term, &sum)| *term = sum + term.cast(sum.dtype()));
        let (lasts, stacks) = counted.leave(&next, &ys)?.close()?;

        let mut parts = vec![None; wanted.len()];
        for (&at, part) in
            floats.iter().chain(&of_captured).chain(&of_slices).zip(lasts.into_iter().chain(stacks))
        {
            parts[at] = Some(part.cast(self.sources[at].dtype()));
        }
        Ok(parts)
    }

    /// Adds the body to the one being traced, with each first of these `pairs` replaced by the second. Gives its results.
    fn replay(
        &self,
        tracer: &mut Tracer,
        pairs: impl Iterator<Item = (Tensor, Tensor)>,
    ) -> Result<Vec<Tensor>> {
        let copies =
            pairs.map(|(old, new)| Ok((tracer.named(old)?, tracer.id(new)?))).collect::<Result<Copies>>()?;
        let results = self.results.iter().map(|&result| tracer.named(result)).collect::<Result<Vec<_>>>()?;
        let (of, nodes) = self.fences.find(tracer)?;
        let copies = tracer.replay(of, nodes, &results, copies)?;
        Ok(results.iter().map(|result| tracer.tensor(*copies.get(result).unwrap_or(result))).collect())
    }

    fn counting(&self, tracer: &Tracer) -> Result<Counting> {
        let forward = &tracer.graph.loops[self.fences.find(tracer)?.0];
        let (length, counter) = (forward.length.clone(), Some(forward.counter));
        Ok(Counting { length, is_reversed: !forward.is_reversed, counter })
    }
}
