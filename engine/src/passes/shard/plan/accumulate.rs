//! Lets each rank add up its own gradients over the micro-batches, so that replicas reduce them once in a step.
//!
//! A gradient lies as its argument does, which alone would complete its reduction in each micro-batch.

use shardstep_sharding::{Layout, Linear, Origin, Placement, Reduction, Value};

use crate::{
    dtype::DType,
    error::Result,
    ir::{
        dag::NodeId,
        graph::{Graph, op::Op, scalar::MapOp},
        loops::LoopEdge,
    },
    passes::{
        inherited::{likely_layouts, pending_axes},
        module::Module,
    },
};

/// Gives each sum of gradients, and its terms, a layout with their reductions pending. Tells for each node whether it is
/// such a sum, or the exit of one.
pub(super) fn defer_reductions(module: &Module, values: &mut [Value]) -> Result<Vec<bool>> {
    let graph = &*module.graph;
    let (sums, mut is_sum) = (sums_of_gradients(graph), vec![false; graph.nodes.len()]);
    if sums.is_empty() {
        return Ok(is_sum);
    }
    let likely = likely_layouts(module)?;
    for members in sums {
        let terms = Vec::from_iter(members.iter().copied().filter(|&id| is_gradient(graph, id)));
        let Origin::Fixed { result: settled, .. } = &values[terms[0]].origin else { continue };
        let is_pending = |axis: &usize| {
            let in_term =
                |&term: &NodeId| pending_axes(&likely[graph.nodes[term].inputs[0]]).any(|own| own == *axis);
            settled.placement(*axis) == Placement::Replicate && terms.iter().all(in_term)
        };
        let pending = |layout: Layout, axis| layout.with(axis, Placement::Partial(Reduction::Sum));
        let layout = (0..module.mesh.sizes().len()).filter(is_pending).fold(settled.clone(), pending);
        if layout.partial().is_none() {
            continue;
        }
        for id in members {
            is_sum[id] = true;
            if !matches!(graph.nodes[id].op, Op::Loop(LoopEdge::Exit { .. })) {
                values[id].origin = Origin::at(layout.clone());
            }
        }
        terms.into_iter().for_each(|term| cast_parts(graph, graph.nodes[term].inputs[0], values));
    }
    Ok(is_sum)
}

fn is_gradient(graph: &Graph, id: NodeId) -> bool {
    graph.nodes[id].op == Op::Like && graph.nodes[id].source.is_backward()
}

/// The nodes of each sum whose terms are all gradients by one argument, or a loop's running total of those. Nothing
/// else reads any but the last.
fn sums_of_gradients(graph: &Graph) -> Vec<Vec<NodeId>> {
    let mut readers = vec![0; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| readers[output.node] += 1);
    graph.nodes.iter().flat_map(|node| node.operands()).for_each(|&operand| readers[operand] += 1);
    // The argument and the nodes of each sum so far.
    let mut sums: Vec<Option<(Option<NodeId>, Vec<NodeId>)>> = vec![None; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let mut own = |term: NodeId| match graph.nodes[term].op {
            // Its exit names it too.
            Op::Loop(LoopEdge::Enter)
                if readers[term] <= 2 && graph.micro_batch_loop(node.source.within).is_some() =>
            {
                Some((None, vec![term]))
            }
            _ if readers[term] != 1 => None,
            _ if is_gradient(graph, term) => Some((Some(graph.nodes[term].inputs[1]), vec![term])),
            _ => sums[term].take(),
        };
        sums[id] = match node.op {
            Op::Map(MapOp::Add) if node.dtype != DType::F16 => {
                own(node.inputs[0]).zip(own(node.inputs[1])).and_then(|(a, b)| {
                    let argument =
                        a.0.or(b.0).filter(|&argument| b.0.is_none_or(|other| other == argument))?;
                    Some((Some(argument), [a.1, b.1, vec![id]].concat()))
                })
            }
            Op::Loop(LoopEdge::Exit { .. }) => own(node.inputs[0])
                .filter(|(argument, members)| argument.is_some() && members.contains(&node.inputs[1]))
                .map(|(argument, members)| (argument, [members, vec![id]].concat())),
            _ => None,
        };
    }
    // A running total must come round to the exit of the same carried value.
    let count = |members: &[NodeId], op: fn(&Op) -> bool| {
        members.iter().filter(|&&id| op(&graph.nodes[id].op)).count()
    };
    let is_closed = |members: &Vec<NodeId>| {
        count(members, |op| *op == Op::Loop(LoopEdge::Enter))
            == count(members, |op| matches!(op, Op::Loop(LoopEdge::Exit { .. })))
    };
    sums.into_iter().flatten().map(|(_, members)| members).filter(is_closed).collect()
}

/// Lets the sum stay pending through the casts that lead to the gradient `id`. Parts are then rounded to `bf16` one by one,
/// as those of a matmul are.
fn cast_parts(graph: &Graph, id: NodeId, values: &mut [Value]) {
    let (node, is_wide) =
        (&graph.nodes[id], |id: NodeId| matches!(graph.nodes[id].dtype, DType::BF16 | DType::F32));
    match (&node.op, &mut values[id].origin) {
        (Op::Map(MapOp::Cast), Origin::Computed(rules)) if is_wide(id) && is_wide(node.inputs[0]) => {
            rules[0].linear = vec![Linear { operands: vec![0], over: &[Reduction::Sum] }];
        }
        (Op::Arrange(_) | Op::Reshape | Op::Map(MapOp::Add), _) => {}
        _ => return,
    }
    node.inputs.iter().for_each(|&input| cast_parts(graph, input, values));
}
