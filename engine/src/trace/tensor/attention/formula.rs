//! Reads the formula of a tensor in the shape of the scores off the graph, so that the tensor is never stored.

use std::collections::HashMap;

use shardstep_sharding::Expr;

use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{
            op::Op,
            score::{Formula, Term},
        },
        intern::intern,
    },
    trace::{build::is_one, handle::Tensor, marks::MARK, record::with, tracer::Tracer},
};

/// A kernel repeats the terms for each score that a thread holds.
const MOST_TERMS: usize = 256;

/// For each dimension of a node, the dimension of the scores that it runs along; `None` if its extent is 1.
type Dims = Vec<Option<usize>>;

/// Finds formulas that share their operands.
pub(super) struct Formulas {
    shape: Vec<Expr>,
    operands: Vec<(NodeId, Dims)>,
}

struct Reading<'a> {
    tracer: &'a Tracer,
    all: &'a mut Formulas,
    /// The node of the scores, and for it and each later one whether it is made from that.
    scores: NodeId,
    uses_scores: Vec<bool>,
    terms: Formula,
    found: HashMap<(NodeId, Dims), usize>,
}

impl Formulas {
    /// For scores of this `shape`.
    pub fn new(shape: &[Expr]) -> Self {
        Formulas { shape: shape.to_vec(), operands: Vec::new() }
    }

    /// The elementwise ops that make `result` from `scores`, as far as they differ for both queries and keys.
    pub fn read(&mut self, result: Tensor, scores: Option<Tensor>) -> Result<Formula> {
        with(|tracer| {
            let (nodes, result) = (&tracer.graph.nodes, tracer.id(result)?);
            let scores = scores.map_or(Ok(nodes.len()), |scores| tracer.id(scores))?;
            let mut uses_scores = vec![true];
            for node in nodes.iter().skip(scores + 1) {
                uses_scores
                    .push(node.inputs.iter().any(|&input| input >= scores && uses_scores[input - scores]));
            }
            let dims = self.own_dims();
            let mut reading =
                Reading { tracer, all: self, scores, uses_scores, terms: Vec::new(), found: HashMap::new() };
            reading.term(result, dims, 0).map(|_| reading.terms)
        })
    }

    /// Each has a dimension for each of the scores', which is 1 where it repeats.
    pub fn operands(&self) -> Result<Vec<Tensor>> {
        let arranged = |(id, dims): &(NodeId, Dims)| {
            let sources: Vec<_> =
                (0..self.shape.len()).map(|dim| dims.iter().position(|&own| own == Some(dim))).collect();
            let shape = sources
                .iter()
                .zip(&self.shape)
                .map(|(source, extent)| source.map_or(1.into(), |_| extent.clone()));
            with(|tracer| Ok(tracer.tensor(*id)))?.arrange(sources.clone(), shape.collect())
        };
        self.operands.iter().map(arranged).collect()
    }

    fn own_dims(&self) -> Dims {
        self.shape.iter().enumerate().map(|(dim, extent)| (!is_one(extent)).then_some(dim)).collect()
    }
}

impl Reading<'_> {
    fn term(&mut self, id: NodeId, dims: Dims, depth: usize) -> Result<usize> {
        ensure!(
            self.terms.len().max(depth) < MOST_TERMS,
            "a mask or a score function has at most {MOST_TERMS} ops"
        );
        if let Some(&found) = self.found.get(&(id, dims.clone())) {
            return Ok(found);
        }
        let (nodes, last) = (&self.tracer.graph.nodes, self.all.shape.len() - 1);
        let (node, uses_scores) = (&nodes[id], id >= self.scores && self.uses_scores[id - self.scores]);
        let is_inlined = uses_scores || [last - 1, last].iter().all(|dim| dims.contains(&Some(*dim)));
        let term = match &node.op {
            _ if id == self.scores && dims == self.all.own_dims() => Term::Score,
            Op::Const(scalar) => Term::Const(*scalar),
            Op::Arrange(sources) => {
                let along = |dim: usize| dims[sources.iter().position(|&source| source == Some(dim))?];
                return self.term(
                    node.inputs[0],
                    (0..nodes[node.inputs[0]].shape.len()).map(along).collect(),
                    depth + 1,
                );
            }
            op if *op == MARK && nodes[node.inputs[0]].dtype == node.dtype && id != self.scores => {
                return self.term(node.inputs[0], dims, depth + 1);
            }
            Op::Map(op) if is_inlined && id != self.scores => {
                let inputs = node.inputs.iter().map(|&input| self.term(input, dims.clone(), depth + 1));
                Term::Map(*op, inputs.collect::<Result<_>>()?)
            }
            _ => {
                ensure!(!uses_scores, "a score function must use the scores only elementwise");
                Term::Operand(intern(&mut self.all.operands, (id, dims.clone())))
            }
        };
        self.terms.push((term, node.dtype));
        self.found.insert((id, dims), self.terms.len() - 1);
        Ok(self.terms.len() - 1)
    }
}
