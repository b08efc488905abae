//! Where an op comes from: the user's line, the scope, the pass and the loop.

use std::{fmt, ops::Range, panic::Location, sync::Arc};

use shardstep_sharding::Expr;

/// A forward or a backward pass. Phases are ordered as they were traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Phase {
    /// How many backward passes have ended before it. An optimizer's work is the forward pass after the last of them.
    pub micro_batch: usize,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Direction {
    #[default]
    Forward,
    Backward,
}

impl Phase {
    pub const FIRST: Phase = Phase { micro_batch: 0, direction: Direction::Forward };

    pub fn next(self) -> Phase {
        match self.direction {
            Direction::Forward => Phase { direction: Direction::Backward, ..self },
            Direction::Backward => Phase { micro_batch: self.micro_batch + 1, direction: Direction::Forward },
        }
    }
}

/// Where the user asked for an op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Provenance {
    pub line: &'static Location<'static>,
    /// The names of the enclosing scopes, joined by dots.
    pub scope: Arc<str>,
    /// The public op, which may be many nodes.
    pub op: &'static str,
    /// Tells apart the ops of one trace.
    pub call: usize,
    pub phase: Phase,
    /// In a backward pass, the `call` of the op that this works back through.
    pub forward: Option<usize>,
    /// The innermost [loop](super::loops) whose body it is in.
    pub within: Option<LoopId>,
}

impl Provenance {
    pub fn is_backward(&self) -> bool {
        self.phase.direction == Direction::Backward
    }

    /// The scope of a copy that a backward pass computes.
    pub fn recomputed_scope(&self) -> Arc<str> {
        format!("recomputed.{}", self.scope).trim_end_matches('.').into()
    }

    /// Text such as ` in layer.mlp`, or none outside all scopes.
    pub fn in_scope(&self) -> String {
        if self.scope.is_empty() { String::new() } else { format!(" in {}", self.scope) }
    }
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` at {}", self.op, self.line)
    }
}

/// One run of a [`scope`](super::scope).
#[derive(Clone, Debug)]
pub(crate) struct Scope {
    /// With the names of the enclosing scopes.
    pub name: Arc<str>,
    /// The `call` of each op in it.
    pub calls: Range<usize>,
}

/// A position in a graph's list of loops. A loop follows the one that it lies in.
pub(crate) type LoopId = usize;

/// How often a body runs. One run of it is a *trip*.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Loop {
    pub within: Option<LoopId>,
    /// The size that holds the number of the trip.
    pub counter: usize,
    /// The number of trips, unless a condition ends them sooner.
    pub length: Expr,
    /// Whether the counter runs down to 0.
    pub is_reversed: bool,
    /// Whether it carries a condition, which must be true at the start of each trip.
    pub has_condition: bool,
    /// Whether the body takes a gradient, which makes each trip a micro-batch.
    pub holds_backward: bool,
    /// The `call` of the op that made it, which precedes those of the body.
    pub call: usize,
}
