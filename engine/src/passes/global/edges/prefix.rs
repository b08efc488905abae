//! Running sums along a split dimension, for which each rank needs only the totals of the others.

use crate::ir::{
    dag::NodeId,
    graph::{Graph, Node, op::Op, rewrite::Rewrite, scalar::MapOp},
};

/// `node` as the sums within a block for each of so many `ranks`, plus the totals of the blocks before. `None` unless it is a
/// running sum, or one from the end as a gradient has it: a flip of the running sum of a flip.
pub(super) fn in_blocks(graph: &Graph, new: &mut Rewrite, node: &Node, ranks: usize) -> Option<NodeId> {
    let input = |node: &Node, op: Op| Some(&graph.nodes[node.inputs[0]]).filter(|input| input.op == op);
    let (dim, first, is_reversed) = match node.op {
        Op::Cumsum { dim } => (dim, node, false),
        Op::Flip { dim } => (dim, input(input(node, Op::Cumsum { dim })?, Op::Flip { dim })?, true),
        _ => return None,
    };
    let len = node.shape[dim].div_ceil(ranks);
    (len.range().0 > 0).then_some(())?;
    let shape = |own: &[_]| [&node.shape[..dim], own, &node.shape[dim + 1..]].concat();
    let (whole, blocks, each) =
        (shape(&[&len * ranks]), shape(&[ranks.into(), len.clone()]), shape(&[ranks.into()]));
    let values = new.moved[first.inputs[0]];
    let mut add = |op, input: NodeId, shape: &Vec<_>| {
        new.push(Node { op, inputs: vec![input], shape: shape.clone(), ..node.clone() })
    };

    let values =
        if whole == node.shape { values } else { add(Op::Pad { dim, before: 0.into() }, values, &whole) };
    let values = add(Op::Reshape, values, &blocks);
    let ops = |dim| {
        if is_reversed {
            vec![Op::Flip { dim }, Op::Cumsum { dim }, Op::Flip { dim }]
        } else {
            vec![Op::Cumsum { dim }]
        }
    };
    let within = ops(dim + 1).into_iter().fold(values, |values, op| add(op, values, &blocks));
    let last = Op::Slice { dim: dim + 1, start: if is_reversed { 0.into() } else { &len - 1 }, step: 1 };
    let totals = add(last, within, &shape(&[ranks.into(), 1.into()]));
    let totals =
        add(Op::Arrange((0..blocks.len()).filter(|&d| d != dim + 1).map(Some).collect()), totals, &each);
    let running = ops(dim).into_iter().fold(totals, |totals, op| add(op, totals, &each));
    let before = add(Op::Pad { dim, before: if is_reversed { -1 } else { 1 }.into() }, running, &each);
    let spread = (0..blocks.len()).map(|d| (d != dim + 1).then_some(d - usize::from(d > dim))).collect();
    let before = add(Op::Arrange(spread), before, &blocks);

    let sums = new.push(Node {
        op: Op::Map(MapOp::Add),
        inputs: vec![before, within],
        shape: blocks,
        ..node.clone()
    });
    let sums = new.derive(sums, Op::Reshape, whole.clone());
    Some(if whole == node.shape {
        sums
    } else {
        new.derive(sums, Op::Slice { dim, start: 0.into(), step: 1 }, node.shape.clone())
    })
}
