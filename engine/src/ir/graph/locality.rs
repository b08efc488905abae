//! Which tensors differ from rank to rank, so that the planner must leave them alone.

use shardstep_sharding::Role;

use super::{
    Graph, Node,
    op::{Op, Relabel},
};
use crate::error::{Error, Result};

/// For each node, whether it is local. Fails where a local tensor is taken for a global one.
pub(crate) fn find(graph: &Graph) -> Result<Vec<bool>> {
    let mut local: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let inherits = node.operands().iter().any(|&input| local[input]);
        local.push(match node.op {
            Op::Place { .. } | Op::Relabel { kind: Relabel::Place | Relabel::ToLocal, .. } if inherits => {
                return Err(misuse(node, "is placed"));
            }
            Op::SetSize(_) if inherits => return Err(misuse(node, "gives a size")),
            Op::Loop(_) if inherits => return Err(misuse(node, "passes the edge of a loop or a branch")),
            Op::Route { .. } => true,
            Op::Relabel { kind, .. } => matches!(kind, Relabel::ToLocal | Relabel::Collective),
            _ => inherits || uses_coordinates(node),
        });
    }
    match graph.outputs.iter().find(|output| local[output.node]) {
        Some(output) => Err(misuse(&graph.nodes[output.node], "leaves the step")),
        None => Ok(local),
    }
}

fn uses_coordinates(node: &Node) -> bool {
    node.sizes().any(|size| size.uses(|var| var.role == Role::Coord))
}

fn misuse(node: &Node, what: &str) -> Error {
    Error::new(format!("a local tensor, at {}, {what}: call `global` on it first", node.source.line))
}
