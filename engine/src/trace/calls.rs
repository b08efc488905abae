//! Calls of a block that is traced once. Each later call adds a copy of its nodes, so the passes see through every call, and
//! fuse across its edges.

use std::{collections::HashMap, ops::Range, sync::Arc};

use rustc_hash::FxHashSet;
use shardstep_sharding::Expr;

use super::{
    handle::{Handle, Tensor},
    marks::{Copies, MARK},
    record::{record, with},
    tracer::Tracer,
};
use crate::{
    dtype::DType,
    error::Result,
    ir::{
        dag::NodeId,
        graph::op::Op,
        provenance::{LoopId, Phase, Provenance, Scope},
    },
};

/// The types of a call's arguments, and the trace, the pass and the loop that it is in.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Signature(Vec<(Vec<Expr>, DType)>, Handle, Phase, Option<LoopId>);

/// What a call has added to the graph.
pub(crate) struct Block {
    parameters: Vec<NodeId>,
    /// Those that follow from the parameters. All calls share the others.
    nodes: Vec<NodeId>,
    results: Vec<NodeId>,
    /// That of the call, and those within it.
    scope: Arc<str>,
    scopes: Range<usize>,
    calls: Range<usize>,
}

/// A call whose body is being traced.
pub(crate) struct OpenBlock {
    pub parameters: Vec<Tensor>,
    first: NodeId,
    scopes: usize,
    calls: usize,
    effects: Effects,
}

/// A copy would share these with its original.
type Effects = (i64, usize, usize, usize, Phase);

impl Signature {
    pub fn of(arguments: &[Tensor]) -> Result<Self> {
        with(|tracer| {
            let of = |&argument| tracer.node(argument).map(|node| (node.shape.clone(), node.dtype));
            let types = arguments.iter().map(of).collect::<Result<_>>()?;
            Ok(Signature(types, tracer.handle(0), tracer.phase, tracer.within))
        })
    }
}

impl OpenBlock {
    /// Each parameter is an original, so that nothing which is made from it merges with a node outside.
    #[track_caller]
    pub fn new(arguments: &[Tensor]) -> Option<Self> {
        record("traced_once", &[], || {
            with(|tracer| {
                let parameter = |&argument| tracer.add_unique(MARK, &[argument], argument);
                let parameters = arguments.iter().map(parameter).collect::<Result<_>>()?;
                let (first, scopes, calls) = (tracer.next_node(), tracer.graph.scopes.len(), tracer.calls);
                Ok(OpenBlock { parameters, first, scopes, calls, effects: tracer.effects() })
            })
        })
    }

    /// `None` if a copy would not do what a further call does.
    pub fn close(self, results: &[Tensor]) -> Option<Block> {
        let block = with(|tracer| {
            let (parameters, added) = (tracer.ids(&self.parameters)?, self.first..tracer.next_node());
            let (mut own, nodes) = (FxHashSet::from_iter(parameters.iter().copied()), &tracer.graph.nodes);
            let is_pure = tracer.effects() == self.effects
                && !nodes[added.clone()].iter().any(|node| matches!(node.op, Op::Host(_)));
            let is_own =
                |&id: &NodeId| nodes[id].inputs.iter().any(|input| own.contains(input)) && own.insert(id);
            Ok(is_pure.then_some(Block {
                parameters,
                nodes: added.filter(is_own).collect(),
                results: tracer.ids(results)?,
                scope: tracer.scope.clone(),
                scopes: self.scopes..tracer.graph.scopes.len(),
                calls: self.calls..tracer.calls,
            }))
        });
        block.ok().flatten()
    }
}

impl Block {
    /// The results of a further call.
    #[track_caller]
    pub fn repeat(&self, arguments: &[Tensor]) -> Vec<Tensor> {
        let results = record("traced_once", &[], || with(|tracer| self.copy(tracer, arguments)));
        results.unwrap_or_else(|| vec![Tensor::FAILED; self.results.len()])
    }

    fn copy(&self, tracer: &mut Tracer, arguments: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut copies = Copies::default();
        for (&parameter, &argument) in self.parameters.iter().zip(arguments) {
            copies.insert(parameter, tracer.add_unique(MARK, &[argument], argument)?.0.index);
        }
        let (shift, outer, mut names) =
            (tracer.calls - self.calls.start, tracer.scope.clone(), HashMap::<Arc<str>, Arc<str>>::new());
        let mut renamed = |name: &Arc<str>| -> Arc<str> {
            let inner = name.strip_prefix(&*self.scope).unwrap_or(name).trim_start_matches('.');
            names
                .entry(name.clone())
                .or_insert_with(|| Arc::from(format!("{outer}.{inner}").trim_matches('.')))
                .clone()
        };
        for &old in &self.nodes {
            let source = &tracer.graph.nodes[old].source;
            let source = Provenance { scope: renamed(&source.scope), call: source.call + shift, ..*source };
            tracer.copy(old, source, &mut copies);
        }
        for at in self.scopes.clone() {
            let Scope { name, calls } = &tracer.graph.scopes[at];
            let scope = Scope { name: renamed(name), calls: calls.start + shift..calls.end + shift };
            tracer.graph.scopes.push(scope);
        }
        tracer.calls += self.calls.len();
        let copies = tracer.copy_rules(&self.nodes, copies);
        Ok(self.results.iter().map(|result| tracer.tensor(*copies.get(result).unwrap_or(result))).collect())
    }
}

impl Tracer {
    fn effects(&self) -> Effects {
        (
            self.draws.count,
            self.draws.unsettled.len(),
            self.graph.symbols.len(),
            self.graph.loops.len(),
            self.phase,
        )
    }
}
