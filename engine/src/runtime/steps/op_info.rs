//! What a user's predicate is told of an op.

use std::{collections::BTreeMap, panic::Location};

use crate::ir::graph::{Graph, op::Op};

/// An op of a traced function, as [`Step::capture_if`](crate::Step::capture_if) shows it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OpInfo<'a> {
    /// The method or the operator, such as `matmul` or `+`.
    pub name: &'a str,
    /// The names of the enclosing [`scope`](crate::scope)s, joined by dots.
    pub scope: &'a str,
    /// Where it was called.
    pub location: &'static Location<'static>,
}

impl OpInfo<'_> {
    /// The `call` of each op of `graph` that fails `predicate`, which is asked once for each.
    pub(super) fn refused(graph: &Graph, predicate: impl Fn(&OpInfo) -> bool) -> impl Iterator<Item = usize> {
        let ops = graph.nodes.iter().filter(|node| !matches!(node.op, Op::Input(_)));
        let sources: BTreeMap<_, _> = ops.map(|node| (node.source.call, &node.source)).collect();
        sources.into_iter().filter_map(move |(call, source)| {
            (!predicate(&OpInfo { name: source.op, scope: &source.scope, location: source.line }))
                .then_some(call)
        })
    }
}
