//! Pipeline parallelism: gives each node a stage, and puts the nodes in the order of a schedule.
//!
//! The result is still one graph, with an [`Op::Hop`] wherever a value changes stage. It is planned once, on the
//! sub-mesh of a stage. Each stage then keeps its own nodes, so all sends and receives are in one order.

mod assign;
mod cuts;
pub(crate) mod deadlock;
mod regroup;
pub(super) mod schedule;
mod split;

use std::rc::Rc;

use shardstep_sharding::{Cost, Layout, Mesh, Placement};

use self::{assign::Homes, schedule::Schedule};
use super::{Request, forward::kinds};
use crate::{Error, Result, graph::Op};

/// The most chunks that a model is cut into.
const MOST_CHUNKS: usize = 1024;

/// How a step is cut into stages along a mesh axis. [`Step::pipeline`](crate::Step::pipeline) takes one.
///
/// Each [`grad`](crate::Tensor::grad) in the step ends a micro-batch, and those run under the 1F1B schedule. By default
/// the cuts follow weights that already lie on stages, or else balance the stages' costs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pipeline {
    axis: String,
    interleave: usize,
    marks: Vec<String>,
}

impl Pipeline {
    /// A stage for each coordinate of the mesh axis named `axis`.
    pub fn new(axis: &str) -> Self {
        Pipeline { axis: axis.into(), interleave: 1, marks: Vec::new() }
    }

    /// Gives each stage this many separate chunks of the model, which shrinks the bubble and adds sends.
    pub fn interleave(self, chunks: usize) -> Self {
        Pipeline { interleave: chunks, ..self }
    }

    /// Cuts before each [`scope`](crate::scope) that matches `pattern`, in which `*` stands for any text.
    /// All such cuts together must give one chunk for each stage, times the interleaving.
    pub fn cut_before(mut self, pattern: &str) -> Self {
        self.marks.push(pattern.into());
        self
    }
}

/// Where the parts of a request's graph are. `None` stands for every stage.
pub(crate) struct Stages {
    /// The job's own, in which the axis has its true size.
    pub mesh: Mesh,
    pub axis: usize,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
    pub nodes: Vec<Option<usize>>,
    pub schedule: Schedule,
    pub chunks: Vec<Chunk>,
}

/// A part of a forward pass. Chunk `c` is on stage `c % stages`.
#[derive(Clone, Default)]
pub(crate) struct Chunk {
    pub cost: Cost,
    /// The first and the last weight that it is the first to use.
    pub weights: Option<[usize; 2]>,
}

impl Stages {
    pub fn count(&self) -> usize {
        self.mesh.sizes()[self.axis]
    }

    /// The stage of `rank`, and its number within that.
    pub fn seat(&self, rank: usize) -> (usize, usize) {
        let mut coords = self.mesh.coords(rank);
        let stage = std::mem::take(&mut coords[self.axis]);
        (stage, self.mesh.without(self.axis).rank(&coords))
    }

    /// The first rank of each stage.
    pub fn first_ranks(&self) -> Vec<usize> {
        self.mesh.group(0, &[self.axis])
    }

    /// Whether `layout` lies on another stage than `rank` is.
    pub fn is_elsewhere(&self, layout: &Layout, rank: usize) -> bool {
        matches!(layout.placement(self.axis), Placement::Only(stage) if stage != self.seat(rank).0)
    }

    /// `layout`, on `stage` alone.
    pub fn confine(&self, layout: Layout, stage: Option<usize>) -> Layout {
        layout.with(self.axis, stage.map_or(Placement::Replicate, Placement::Only))
    }
}

pub(super) fn cut_into_stages(mut request: Request, settings: &Pipeline) -> Result<Request> {
    let failed =
        |cause: String| Error::new(format!("cannot make a pipeline over `{}`: {cause}", settings.axis));
    let axis = request.mesh.axis(&settings.axis).map_err(|cause| failed(cause.to_string()))?;
    let count = request.mesh.sizes()[axis];
    if !(1..=MOST_CHUNKS).contains(&count.saturating_mul(settings.interleave)) {
        let interleave = settings.interleave;
        return Err(failed(format!(
            "{count} stages of {interleave} chunks are not from 1 to {MOST_CHUNKS} chunks"
        )));
    }
    if count == 1 {
        return Ok(request);
    }
    request.graph.refuse_sizes_from_data("a pipeline")?;
    let placed = placed_stages(&request, axis).map_err(failed)?;
    let old_kinds = kinds(&request);
    let cuts = cuts::choose(&request, &old_kinds, settings, count, &placed).map_err(failed)?;
    let schedule = Schedule::new(count, cuts.chunks.len().div_ceil(count), request.graph.backward_passes())?;
    let old_homes = Homes::new(&request.graph, &old_kinds, &cuts, &schedule);
    // Regrouping renumbers the nodes.
    request.graph = Rc::new(regroup::by_stage(&request.graph, &old_homes));
    let kinds = kinds(&request);
    let homes = Homes::new(&request.graph, &kinds, &cuts, &schedule);
    let (inputs, outputs) = homes.of_inputs_and_outputs(&request, &placed);
    let (graph, nodes) = split::split(&request.graph, &homes, &inputs, &outputs);

    let meets = |stage: usize| {
        let is_end =
            |op: &Op| matches!(*op, Op::Hop { from, to } if from == stage || to.is_none_or(|to| to == stage));
        graph.nodes.iter().any(|node| is_end(&node.op))
    };
    if let Some(stage) = (0..count).find(|&stage| !meets(stage)) {
        return Err(failed(format!("stage {stage} would neither send nor receive anything")));
    }
    let stages =
        Stages { mesh: request.mesh.clone(), axis, inputs, outputs, nodes, schedule, chunks: cuts.chunks };
    Ok(Request {
        graph: Rc::new(graph),
        mesh: request.mesh.without(axis),
        inputs: request.inputs.iter().map(|layout| stages.confine(layout.clone(), None)).collect(),
        stages: Some(Rc::new(stages)),
        ..request
    })
}

/// The stage that each input already lies on. Nothing else may use the axis.
fn placed_stages(request: &Request, axis: usize) -> Result<Vec<Option<usize>>, String> {
    let (graph, is_named) =
        (&request.graph, |layout: &Layout| layout.placement(axis) != Placement::Replicate);
    let coordinate = request.mesh.coord(axis);
    let user = graph.nodes.iter().find(|node| match &node.op {
        Op::Place { axis: name, .. } => *name == request.mesh.names()[axis],
        Op::Relabel { from, to, .. } if is_named(from) || is_named(to) => true,
        _ => node.sizes().any(|size| size.uses(|var| coordinate == (*var).into())),
    });
    if let Some(node) = user {
        return Err(format!("{} uses that axis too", node.source));
    }
    let stage = |(layout, (_, path)): (&Layout, &(_, String))| match layout.placement(axis) {
        Placement::Replicate => Ok(None),
        Placement::Only(stage) => Ok(Some(stage)),
        _ => Err(format!("`{path}` is {}, and not on one stage or on all", layout.describe(&request.mesh))),
    };
    request.inputs.iter().zip(&graph.inputs).map(stage).collect()
}
