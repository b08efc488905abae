//! Other spellings of an op, which fuse better.

use shardstep_sharding::{Expr, Role};

use super::{dot_dims::is_fused, policy::stands_apart, rewriter::Rewriter, views::beneath_views};
use crate::ir::{
    dag::NodeId,
    graph::{
        op::{Contraction, ReduceOp},
        scalar::MapOp,
    },
    local::{LocalNode, LocalOp, index_along, position, volume, widened_from},
};

/// Moving a concatenation repeats the following ops for each part.
const MOST_PARTS: usize = 4;
/// A sum of up to this many long rows is written out, which makes it elementwise work.
const MOST_TERMS: usize = 8;
const LEAST_TERM: usize = 256;

impl Rewriter {
    /// Adds what stands for `node`, if there is such a spelling. `only_reader` is true for the inputs that nothing else reads.
    pub fn simplified(&mut self, node: &LocalNode, only_reader: &[bool], is_queries: bool) -> Option<NodeId> {
        match self.as_view(node) {
            Some(view) => Some(self.push(view)),
            None if is_queries && matches!(node.op, LocalOp::View(_)) => {
                self.over_late_concat(node, only_reader)
            }
            None => self
                .past_concat(node, only_reader)
                .or_else(|| self.unrolled(node))
                .or_else(|| self.cast_after_lookup(node, only_reader))
                .or_else(|| self.transposed_matmul(node, only_reader))
                .or_else(|| self.added_by_matmul(node, only_reader))
                .or_else(|| self.in_memory_order(node)),
        }
    }

    /// `node` as a view, if it changes no value. The gradient of a broadcast is often a sum of one element.
    fn as_view(&self, node: &LocalNode) -> Option<LocalNode> {
        let (input, mut index) = (*node.inputs.first()?, position(&node.shape));
        let input = match &node.op {
            LocalOp::Reduce { dims, .. }
                if dims.iter().all(|&d| self.nodes[input].shape[d].known() == Some(1)) =>
            {
                dims.iter().for_each(|&dim| index.insert(dim, Expr::default()));
                input
            }
            LocalOp::Map(MapOp::Cast) if self.nodes[input].dtype != node.dtype => {
                let wide;
                (wide, index) = beneath_views(&self.nodes, input, index);
                widened_from(&self.nodes, wide, node.dtype)?
            }
            _ => return None,
        };
        Some(LocalNode { op: LocalOp::View(index), inputs: vec![input], ..node.clone() })
    }

    /// The matmul that only `view` reads, with its result in the order of the view, if that has other rows.
    fn transposed_matmul(&mut self, view: &LocalNode, only_reader: &[bool]) -> Option<NodeId> {
        let (LocalOp::View(map), matmul) = (&view.op, &self.nodes[*view.inputs.first()?]) else {
            return None;
        };
        let (LocalOp::Contract(labels), 2) = (&matmul.op, matmul.inputs.len()) else { return None };
        let label = |(at, extent): (&Expr, &Expr)| {
            let dim = map.iter().position(|own| own == at && own.known().is_none())?;
            (matmul.shape[dim] == *extent).then_some(labels.out[dim])
        };
        let out: Vec<_> = position(&view.shape).iter().zip(&view.shape).map(label).collect::<Option<_>>()?;
        let suits = only_reader[0]
            && self.nodes.windows_of(matmul).is_none()
            && out.len() == labels.out.len()
            && out.last() != labels.out.last();
        let op = suits.then(|| LocalOp::Contract(Contraction { out, ..labels.clone() }))?;
        Some(self.with_operands(LocalNode { op, shape: view.shape.clone(), ..matmul.clone() }))
    }

    /// `take` from a table before its cast, if nothing else reads that and the result is smaller.
    fn cast_after_lookup(&mut self, take: &LocalNode, only_reader: &[bool]) -> Option<NodeId> {
        let (LocalOp::Take { .. }, &[table, index]) = (&take.op, &take.inputs[..]) else { return None };
        let cast = &self.nodes[table];
        let suits = cast.op == LocalOp::Map(MapOp::Cast) && volume(&take.shape) < volume(&cast.shape);
        let table = (suits && only_reader[0]).then(|| cast.inputs[0])?;
        let (inputs, dtype) = (vec![table, index], self.nodes[table].dtype);
        let inputs = vec![self.with_operands(LocalNode { inputs, dtype, ..take.clone() })];
        Some(self.push(LocalNode { op: LocalOp::Map(MapOp::Cast), inputs, ..take.clone() }))
    }

    /// `node` as additions, if it is a sum of a few long rows.
    fn unrolled(&mut self, node: &LocalNode) -> Option<NodeId> {
        let LocalOp::Reduce { op: ReduceOp::Sum, dims } = &node.op else { return None };
        let (&[dim], shape) = (&dims[..], &self.nodes[node.inputs[0]].shape) else { return None };
        let count = shape[dim].known().map(|_| shape[dim].bound()).filter(|&count| count <= MOST_TERMS)?;
        if volume(&shape[dim + 1..]) < LEAST_TERM {
            return None;
        }
        let term = |at: usize| {
            let mut index = position(&node.shape);
            index.insert(dim, at.into());
            self.derive(node.inputs[0], LocalOp::View(index), node.shape.clone())
        };
        let terms: Vec<_> = (0..count).map(term).collect();
        let add =
            |a, b| self.push(LocalNode { op: LocalOp::Map(MapOp::Add), inputs: vec![a, b], ..node.clone() });
        terms.into_iter().reduce(add)
    }

    /// `view` of a concatenation that only it reads, which moves here to share a kernel with its neighbours, unless a
    /// library's matmul would then part it from the reductions that it follows.
    /// Unlike [`Self::past_concat`], this keeps the order of dimensions, which attention passes on to its result.
    fn over_late_concat(&mut self, view: &LocalNode, only_reader: &[bool]) -> Option<NodeId> {
        let input = &self.nodes[view.inputs[0]];
        let concat = (only_reader[0] && matches!(input.op, LocalOp::Concat { .. })).then(|| input.clone())?;
        let is_library =
            |node: &LocalNode| stands_apart(&node.op) && !is_fused(&self.nodes, node, self.processor);
        let (before, after) = self.nodes.split_at(view.inputs[0]);
        let mut near = before.iter().rev().take_while(|node| !stands_apart(&node.op));
        let stays =
            near.any(|node| matches!(node.op, LocalOp::Reduce { .. })) && after.iter().any(is_library);
        let inputs = vec![if stays { view.inputs[0] } else { self.push(concat) }];
        Some(self.push(LocalNode { inputs, ..view.clone() }))
    }

    /// `node` as a concatenation of its own results on the parts of a concatenation that only it reads.
    /// The parts can then be computed straight into their final place.
    fn past_concat(&mut self, node: &LocalNode, only_reader: &[bool]) -> Option<NodeId> {
        let (slot, from, parts) = node.inputs.iter().enumerate().find_map(|(slot, &input)| {
            let LocalNode { op: LocalOp::Concat { dim }, inputs, .. } = &self.nodes[input] else {
                return None;
            };
            (only_reader[slot] && inputs.len() <= MOST_PARTS).then(|| (slot, *dim, inputs.clone()))
        })?;
        let dim = match &node.op {
            LocalOp::Map(_) => from,
            LocalOp::View(map) => kept_dimension(map, &self.nodes[node.inputs[0]].shape, &node.shape, from)?,
            _ => return None,
        };
        let mut start = Expr::default();
        let mut results = Vec::new();
        for part in parts {
            let mut piece = node.clone();
            piece.shape[dim] = self.nodes[part].shape[from].clone();
            let mut at = position(&piece.shape);
            if let LocalOp::View(map) = &mut piece.op {
                map.iter_mut().for_each(|expr| *expr = expr.bind(Role::Index, &at));
            }
            at[dim] = &at[dim] + &start;
            for (i, input) in piece.inputs.iter_mut().enumerate() {
                let slice = LocalOp::View(at.clone());
                *input = if i == slot { part } else { self.derive(*input, slice, piece.shape.clone()) };
            }
            start = start + &piece.shape[dim];
            results.push(self.push(piece));
        }
        Some(self.push(LocalNode { op: LocalOp::Concat { dim }, inputs: results, ..node.clone() }))
    }
}

/// Where a view that repeats nothing puts dimension `from` of its input, if it keeps it whole.
fn kept_dimension(map: &[Expr], input: &[Expr], output: &[Expr], from: usize) -> Option<usize> {
    let dim = position(output).iter().position(|at| *at == map[from] && at.known().is_none())?;
    let var = index_along(dim, &output[dim]);
    let alone = map.iter().filter(|expr| expr.uses(|other| *other == var)).count() == 1;
    (alone && output[dim] == input[from] && volume(output) <= volume(input)).then_some(dim)
}
