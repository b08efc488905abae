//! What a user can ask of a step's plan.

use std::sync::Arc;

use shardstep_sharding::{Cost, Layout, Mesh};

use crate::ir::graph::{custom::Definition, op::Op};

/// Which of the blocks of each forward pass are recomputed: the first `count`, each `length` narrow cuts long.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Recomputation {
    pub count: usize,
    pub(super) length: usize,
}

/// The most bytes that a rank may hold.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(crate) struct MemoryLimit {
    /// In all that it has on its device.
    pub bytes: usize,
    /// The part of that which the user has not counted, and which messages leave out.
    pub uncounted: usize,
}

/// What a user has asked of a step's plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub memory_limit: Option<MemoryLimit>,
    /// Whether results may have a reduction pending.
    pub keep_pending: bool,
    /// Further ways to run the ops that have their names.
    pub rules: Vec<Arc<dyn Definition<Op>>>,
    pub pipeline: Option<Pipeline>,
    /// The axis along which attention splits its sequence.
    pub context_axis: Option<String>,
    /// The axes along which the splits of the arguments bind all that is computed from those.
    pub kept_axes: Vec<String>,
    /// Patterns of the scopes to recompute.
    pub recomputed: Vec<String>,
    pub offload: bool,
    /// A plan to follow, instead of searching for one.
    pub solution: Option<Arc<Solution>>,
}

/// The choices of a plan, apart from the graph that they were made for.
#[derive(Debug)]
pub(crate) struct Solution {
    /// The digests of the module, and of the form in which it was planned.
    pub(super) digest: u64,
    pub(super) form: u64,
    pub(super) recomputation: Recomputation,
    pub mesh: Mesh,
    pub inputs: Vec<Layout>,
    pub(super) solved: shardstep_sharding::SolvedPlan,
}

impl Solution {
    pub fn ops(&self) -> usize {
        self.solved.choices.len()
    }

    pub fn cost(&self) -> Cost {
        self.solved.cost
    }
}

/// How a step is cut into stages along a mesh axis. [`Step::pipeline`](crate::Step::pipeline) takes one.
///
/// Each [`grad`](crate::Tensor::grad) in the step ends a micro-batch, and those run under the 1F1B schedule. By default
/// the cuts follow weights that already lie on stages, or else balance the stages' costs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pipeline {
    pub(crate) axis: String,
    pub(super) interleave: usize,
    pub(super) marks: Vec<String>,
    pub(super) keeps_results: bool,
}

impl Pipeline {
    /// A stage for each coordinate of the mesh axis named `axis`.
    pub fn new(axis: &str) -> Self {
        Pipeline { axis: axis.into(), interleave: 1, marks: Vec::new(), keeps_results: false }
    }

    /// Gives each stage this many separate chunks of the model, which shrinks the bubble and adds sends.
    pub fn interleave(self, chunks: usize) -> Self {
        Pipeline { interleave: chunks, ..self }
    }

    /// Leaves each result on the stage that computes it. Earlier stages then need not wait for the end of a call, so on GPUs
    /// they can work on the next ones.
    pub fn keep_results(self) -> Self {
        Pipeline { keeps_results: true, ..self }
    }

    /// Cuts before each [`scope`](crate::scope) that matches `pattern`, in which `*` stands for any text.
    /// All such cuts together must give one chunk for each stage, times the interleaving.
    pub fn cut_before(mut self, pattern: &str) -> Self {
        self.marks.push(pattern.into());
        self
    }
}
