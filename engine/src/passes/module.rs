//! The unit that the compiler takes, and that each global pass gives back.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    rc::Rc,
};

use shardstep_sharding::{Layout, Mesh};

use super::{
    global::pipeline::stages::Stages,
    instruments::Instruments,
    options::{Options, Recomputation},
    target::Target,
};
use crate::ir::graph::Graph;

/// How one input of a graph is passed.
#[derive(Clone, Default)]
pub(crate) struct Parameter {
    pub layout: Layout,
    /// Whether the planner may split it further.
    pub is_open: bool,
    /// Whether it is an array without data, which a pipeline may put on a stage.
    pub is_empty: bool,
    /// Whether it is passed by reference, as weights are.
    pub is_lent: bool,
}

/// A graph on a mesh, with the placements at its edges and the settings of its compilation. XLA's counterpart is
/// the `HloModule`.
#[derive(Clone)]
pub(crate) struct Module {
    pub graph: Rc<Graph>,
    pub mesh: Mesh,
    /// One for each of the graph's inputs.
    pub parameters: Vec<Parameter>,
    /// The layouts that the first outputs must have.
    pub results: Vec<Layout>,
    /// Once the graph is cut into these, `mesh` and `parameters` are those of one stage.
    pub stages: Option<Rc<Stages>>,
    /// What the graph recomputes for the sake of the memory limit.
    pub recomputation: Recomputation,
    pub options: Options,
    pub target: Target,
    pub instruments: Instruments,
}

impl Module {
    /// A module with replicated inputs, and results that may lie anyhow.
    pub fn new(graph: Rc<Graph>, mesh: &Mesh, target: Target) -> Self {
        Module {
            parameters: vec![Parameter::default(); graph.inputs.len()],
            graph,
            mesh: mesh.clone(),
            results: Vec::new(),
            stages: None,
            recomputation: Recomputation::default(),
            options: Options::default(),
            target,
            instruments: Instruments::default(),
        }
    }

    /// The same, with its inputs in these `layouts`.
    pub fn with_inputs(mut self, layouts: impl IntoIterator<Item = Layout>) -> Self {
        self.parameters.iter_mut().zip(layouts).for_each(|(parameter, layout)| parameter.layout = layout);
        self
    }

    pub fn input_layouts(&self) -> impl Iterator<Item = &Layout> {
        self.parameters.iter().map(|parameter| &parameter.layout)
    }

    /// Whether parts of a size's range may have plans of their own. Those must all leave the arguments where they lie.
    pub fn is_divisible(&self) -> bool {
        self.options.memory_limit.is_none()
            && self.options.solution.is_none()
            && self.parameters.iter().all(|parameter| !parameter.is_open)
    }

    /// The mesh of all stages.
    pub fn whole_mesh(&self) -> &Mesh {
        self.stages.as_ref().map_or(&self.mesh, |stages| &stages.mesh)
    }

    /// Tells apart modules for which one's plan is not valid for the other, given equal inputs.
    pub fn digest(&self) -> u64 {
        let Options { keep_pending, rules, pipeline, context_axis, kept_axes, recomputed, offload, .. } =
            &self.options;
        let mut hasher = DefaultHasher::new();
        (self.graph.digest(), &self.mesh, format!("{rules:?} {pipeline:?}")).hash(&mut hasher);
        (keep_pending, context_axis, kept_axes, recomputed, offload).hash(&mut hasher);
        hasher.finish()
    }
}
