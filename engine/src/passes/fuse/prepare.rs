//! Rewrites a rank graph so that every op finds its operands in a form that it can read.
//!
//! Afterwards an operand that must lie in memory is a [`StridedView`], a matmul for the library is made of
//! plain matrices, and each output has a buffer of its own.

use std::{cmp::Reverse, collections::HashSet, ops::Range};

use super::{
    order::light_sums_last,
    rewriter::{Rewriter, dense_inputs},
    shared_keys,
    storage::Nodes,
    views::StridedView,
};
use crate::ir::{
    dag::{GraphOutput, NodeId},
    kernel::{LEAST_PADDED_ROW, MOST_VECTORS},
    local::{LocalGraph, LocalNode, LocalOp, volume},
    results::ResultGroups,
};
use crate::passes::target::Processor;

/// Takes the nodes out of `graph`, whose inputs and outputs then refer to the new ones.
pub(super) fn prepare(graph: &mut LocalGraph, processor: Processor) -> Nodes {
    let readers = super::storage::count_readers(&graph.nodes, &graph.outputs);
    if processor.fuses_gemms() {
        shared_keys::sum_in_attention(&mut graph.nodes, &readers);
    }
    let is_dense = chosen_inputs(&graph.nodes, dense_inputs, &graph.outputs);
    let is_queries =
        chosen_inputs(&graph.nodes, |node| 0..usize::from(matches!(node.op, LocalOp::Attention(..))), &[]);
    let given_sizes = graph.symbols.iter().filter(|symbol| !symbol.is_from_data).count();
    let mut new = Rewriter::new(given_sizes, processor);
    let mut moved = vec![0; graph.nodes.len()];
    for old in light_sums_last(&graph.nodes) {
        let mut node = graph.nodes[old].clone();
        let only_reader = node.inputs.iter().map(|&input| readers[input] == 1).collect::<Vec<_>>();
        let is_matmul = matches!(node.op, LocalOp::Contract(_));
        node.inputs.iter_mut().for_each(|input| *input = moved[*input]);
        let id = new.with_padded_channels(&node).unwrap_or_else(|| {
            node.inputs.iter_mut().for_each(|input| *input = new.unfolded(*input, is_matmul));
            let simplified = new.simplified(&node, &only_reader, is_queries[old]);
            simplified.unwrap_or_else(|| new.with_operands(node))
        });
        if !is_dense[old] {
            new.nodes.tailor(id);
        }
        moved[old] = id;
    }
    graph.nodes.clear();
    graph.inputs.iter_mut().for_each(|(node, _)| *node = moved[*node]);
    let mut taken = HashSet::new();
    for output in &mut graph.outputs {
        let node = new.unfolded(moved[output.node], false);
        let node = new.dense(node);
        let foreign = matches!(new.nodes[node].op, LocalOp::Input(input) if output.updates != Some(input));
        output.node = if foreign || taken.contains(&node) { new.copy(node) } else { node };
        taken.insert(output.node);
    }
    new.nodes
}

/// For each node, whether it is a `chosen` input of another or one of `outputs`, or lies beneath a view that is.
fn chosen_inputs(
    nodes: &[LocalNode],
    chosen: fn(&LocalNode) -> Range<usize>,
    outputs: &[GraphOutput],
) -> Vec<bool> {
    let mut marks = vec![false; nodes.len()];
    outputs.iter().for_each(|output| marks[output.node] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        let own = if marks[id] && matches!(node.op, LocalOp::View(_)) { 0..1 } else { chosen(node) };
        node.inputs[own].iter().for_each(|&input| marks[input] = true);
    }
    marks
}

/// Libraries and vector loads need rows that start at multiples of this many elements.
const ALIGNED_ROW: usize = 8;

/// A row that is padded anyway gets whole cache lines.
const PADDED_ROW: usize = 64;

impl Nodes {
    /// Lays a node out as suits its likely readers. It must have none yet.
    pub fn tailor(&mut self, id: NodeId) {
        let (node, producer) = (&self[id], &self[self.producer(id)]);
        let Some((row, rows)) = node.shape.split_last() else { return };
        let (mut order, mut pitch) = (Vec::from_iter(0..rows.len()), row.bound());
        match producer.op {
            // Heads are usually joined again as they were split.
            LocalOp::Attention(..) if pitch > 1 => {
                let Some(queries) = StridedView::find(self, producer.inputs[0]) else { return };
                order.sort_by_key(|&dim| Reverse(queries.strides[dim]));
            }
            LocalOp::Map(_) | LocalOp::Contract(_)
                if pitch >= LEAST_PADDED_ROW
                    && !pitch.is_multiple_of(ALIGNED_ROW)
                    && volume(rows) > MOST_VECTORS =>
            {
                pitch = pitch.checked_next_multiple_of(PADDED_ROW).unwrap_or(pitch);
            }
            _ => return,
        }
        let (mut strides, mut len) = (vec![1; node.shape.len()], pitch);
        for &dim in order.iter().rev() {
            strides[dim] = len;
            len = len.saturating_mul(rows[dim].bound());
        }
        self.set_storage(id, strides, len);
    }
}
