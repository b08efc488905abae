//! What the compiler is asked for.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    rc::Rc,
    sync::Arc,
};

use shardstep_sharding::{Cost, Costs, Layout, Mesh};

use super::{
    Sightings,
    budget::Recomputation,
    pipeline::{Pipeline, Stages},
};
use crate::graph::{Graph, Operation};

/// What a user has asked of a step's plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub memory_limit: Option<usize>,
    /// Whether results may have a reduction pending.
    pub keep_pending: bool,
    /// Further ways to run the ops that have their names.
    pub rules: Vec<Operation>,
    pub pipeline: Option<Pipeline>,
    /// The axis along which attention splits its sequence.
    pub context_axis: Option<String>,
    /// Patterns of the scopes to recompute.
    pub recomputed: Vec<String>,
    pub offload: bool,
    /// A plan to follow, instead of searching for one.
    pub solution: Option<Arc<Solution>>,
}

/// The choices of a plan, apart from the graph that they were made for.
#[derive(Debug)]
pub(crate) struct Solution {
    /// The digests of the request, and of the form in which it was planned.
    pub(super) digest: u64,
    pub(super) form: u64,
    pub(super) recomputation: Recomputation,
    pub mesh: Mesh,
    pub inputs: Vec<Layout>,
    pub(super) solved: shardstep_sharding::Plan,
}

impl Solution {
    pub fn cost(&self) -> Cost {
        self.solved.cost
    }
}

/// A graph, and all else that its plan depends on.
#[derive(Clone)]
pub(crate) struct Request {
    pub graph: Rc<Graph>,
    pub mesh: Mesh,
    pub costs: Costs,
    pub inputs: Vec<Layout>,
    /// For each input, whether the planner may split it further.
    pub is_open: Vec<bool>,
    /// For each input, whether it is an array without data, which a pipeline may put on a stage.
    pub is_empty: Vec<bool>,
    /// For each input, whether it is passed by reference.
    pub is_lent: Vec<bool>,
    /// The layouts that the first outputs must have.
    pub results: Vec<Layout>,
    pub options: Options,
    /// Whether the collectives lose a NaN in a maximum or minimum, as those of NCCL do.
    pub loses_nan: bool,
    /// The `call` of each op that must not be captured.
    pub uncaptured: BTreeSet<usize>,
    /// Where to report each op's result, in the debug mode.
    pub sightings: Option<Sightings>,
    /// What the graph recomputes for the sake of the memory limit.
    pub recomputation: Recomputation,
    /// Once the graph is cut into these, `mesh` and `inputs` are those of one stage.
    pub stages: Option<Rc<Stages>>,
}

impl Request {
    /// A request with replicated inputs, and results that may lie anyhow.
    pub fn new(graph: Rc<Graph>, mesh: &Mesh, costs: &Costs) -> Self {
        let count = graph.inputs.len();
        Request {
            graph,
            mesh: mesh.clone(),
            costs: costs.clone(),
            inputs: vec![Layout::default(); count],
            is_open: vec![false; count],
            is_empty: vec![false; count],
            is_lent: vec![false; count],
            results: Vec::new(),
            options: Options::default(),
            loses_nan: true,
            uncaptured: BTreeSet::new(),
            sightings: None,
            recomputation: Recomputation::default(),
            stages: None,
        }
    }

    /// The mesh of all stages.
    pub fn whole_mesh(&self) -> &Mesh {
        self.stages.as_ref().map_or(&self.mesh, |stages| &stages.mesh)
    }

    /// Tells apart requests for which one's plan is not valid for the other, given equal inputs.
    pub fn digest(&self) -> u64 {
        let Options { keep_pending, rules, pipeline, context_axis, recomputed, offload, .. } = &self.options;
        let mut hasher = DefaultHasher::new();
        (self.graph.digest(), &self.mesh, format!("{rules:?} {pipeline:?}")).hash(&mut hasher);
        (keep_pending, context_axis, recomputed, offload).hash(&mut hasher);
        hasher.finish()
    }
}
