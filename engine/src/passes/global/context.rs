//! Context parallelism: deals the rows of each attention out to the ranks along an axis, as cards are dealt.
//!
//! Rank `r` of `n` gets the rows `r`, `r + n` and so on, which are its *stripe*. Under a causal mask each stripe of
//! queries sees about half of each stripe of keys, so all ranks have the same work at every turn of the [`Ring`].

use std::collections::HashMap;

use shardstep_sharding::{Expr, Mesh};

use crate::{
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{
            Graph, Node, locality,
            op::{Attention, Op, Ring},
            rewrite::Rewrite,
        },
        provenance::Provenance,
        results::ResultGroups,
    },
};

pub(super) fn split_attention(graph: &Graph, mesh: &Mesh, name: &str) -> Result<Graph> {
    let axis = mesh.axis(name).map_err(|cause| Error::new(format!("cannot split the context: {cause}")))?;
    let (ranks, is_local) = (mesh.sizes()[axis], locality::find(graph)?);
    let mut dealer = Dealer { axis, name, ranks, striped: HashMap::new() };
    Ok(graph.rewritten(|new, id| {
        let (node, producer) = (&graph.nodes[id], graph.nodes.producer(id));
        let (Op::Attention(attention), true) = (&graph.nodes[producer].op, ranks > 1 && !is_local[id]) else {
            return new.copy(node);
        };
        if id == producer {
            return dealer.attend(new, &graph.nodes[graph.nodes.group(id)], attention);
        }
        // The ring's projections follow it in the order of the old ones.
        let stripes = new.moved[producer] + (id - producer);
        let whole = dealer.collect(new, stripes, &node.shape);
        if !attention.is_backward && node.op == Op::Projection(Attention::LOGSUMEXP) {
            dealer.striped.insert(whole, stripes);
        }
        whole
    }))
}

struct Dealer<'a> {
    axis: usize,
    name: &'a str,
    ranks: usize,
    /// The striped form of each new node that has one.
    striped: HashMap<NodeId, NodeId>,
}

impl Dealer<'_> {
    /// Adds the ring for the `group` of an attention, with the stripes of its results.
    fn attend(&mut self, new: &mut Rewrite, group: &[Node], attention: &Attention) -> NodeId {
        let node = &group[0];
        let operands: Vec<_> = node.inputs.iter().map(|&input| new.moved[input]).collect();
        let dim = new.nodes[operands[0]].shape.len() - 2;
        let [queries, keys] = [0, 1].map(|at| new.nodes[operands[at]].shape[dim].clone());
        let stripe = |(at, &operand): (usize, &NodeId)| {
            let shape = &new.nodes[operand].shape;
            let has_rows =
                at < attention.float_inputs() || shape.get(dim).is_some_and(|rows| rows.known() != Some(1));
            let striped = self.striped.get(&operand).copied().unwrap_or_else(|| match has_rows {
                true => self.deal(new, operand, &node.source),
                false => self.repeat(new, operand, dim, &node.source),
            });
            self.striped.insert(operand, striped);
            striped
        };
        let inputs = operands.iter().enumerate().map(stripe).collect();
        let op = Op::Ring(Box::new(Ring { attention: attention.clone(), axis: self.axis, queries, keys }));
        let ring = new.push(Node { op, inputs, ..node.clone() });
        for result in &group[1..] {
            new.push(Node { inputs: vec![ring], shape: self.striped_shape(&result.shape), ..result.clone() });
        }
        ring
    }

    /// `[.., ranks, rows of a stripe, width]`, for `[.., rows, width]`.
    fn striped_shape(&self, shape: &[Expr]) -> Vec<Expr> {
        let (mut shape, dim) = (shape.to_vec(), shape.len() - 2);
        shape[dim] = shape[dim].div_ceil(self.ranks);
        shape.insert(dim, self.ranks.into());
        shape
    }

    /// Heads that only repeat others, as shared keys do, travel once.
    fn deal(&self, new: &mut Rewrite, operand: NodeId, source: &Provenance) -> NodeId {
        let old = new.nodes[operand].clone();
        let dim = old.shape.len() - 2;
        let (base, sources) = match old.op {
            Op::Arrange(sources) => (old.inputs[0], sources),
            _ => (operand, (0..dim + 2).map(Some).collect()),
        };
        let is_repeated: Vec<_> = (0..dim + 3).map(|d| d < dim && sources[d].is_none()).collect();
        let mut shape = old.shape.clone();
        (0..dim).filter(|&d| is_repeated[d]).for_each(|d| shape[d] = 1.into());
        let (op, dtype, source) = (Op::Arrange(sources), old.dtype, source.clone());
        let mut rows = new.push(Node { op, inputs: vec![base], shape: shape.clone(), dtype, source });

        let mut dealt = self.striped_shape(&shape);
        dealt.swap(dim, dim + 1);
        let padded = &dealt[dim] * self.ranks;
        if std::mem::replace(&mut shape[dim], padded) != shape[dim] {
            rows = new.derive(rows, Op::Pad { dim, before: 0.into() }, shape);
        }
        let rows = new.derive(rows, Op::Reshape, dealt.clone());
        let rows = new.derive(rows, self.split(dim + 1), dealt);
        let sources =
            swapping(dim).zip(is_repeated).map(|(source, is_repeated)| source.filter(|_| !is_repeated));
        new.derive(rows, Op::Arrange(sources.collect()), self.striped_shape(&old.shape))
    }

    /// An input without rows, for each stripe. The stripes become its dimension `dim`.
    fn repeat(&self, new: &mut Rewrite, input: NodeId, dim: usize, source: &Provenance) -> NodeId {
        let Node { mut shape, dtype, .. } = new.nodes[input].clone();
        let mut sources: Vec<_> = (0..shape.len()).map(Some).collect();
        sources.insert(dim, None);
        shape.insert(dim, self.ranks.into());
        new.push(Node { op: Op::Arrange(sources), inputs: vec![input], shape, dtype, source: source.clone() })
    }

    /// The tensor of `shape` that has these `stripes`. Each rank gets a run of its rows.
    fn collect(&self, new: &mut Rewrite, stripes: NodeId, shape: &[Expr]) -> NodeId {
        let (dim, mut dealt, mut padded) = (shape.len() - 2, self.striped_shape(shape), shape.to_vec());
        dealt.swap(dim, dim + 1);
        padded[dim] = &dealt[dim] * self.ranks;
        let rows = new.derive(stripes, Op::Arrange(swapping(dim).collect()), dealt.clone());
        let rows = new.derive(rows, self.split(dim), dealt);
        let rows = new.derive(rows, Op::Reshape, padded.clone());
        if padded == shape {
            rows
        } else {
            new.derive(rows, Op::Slice { dim, start: 0.into(), step: 1 }, shape.into())
        }
    }

    fn split(&self, dim: usize) -> Op {
        Op::Place { axis: self.name.into(), dim: Some(dim), lasts: true }
    }
}

/// The sources of a transpose of `dim` and the next, after which there is one more.
fn swapping(dim: usize) -> impl Iterator<Item = Option<usize>> {
    (0..dim).chain([dim + 1, dim, dim + 2]).map(Some)
}
