//! Pipeline parallelism: gives each node a stage, and puts the nodes in the order of a schedule.
//!
//! The result is still one graph, with an [`Op::SendRecv`] wherever a value changes stage. It is planned once, on the
//! sub-mesh of a stage. Each stage then keeps its own nodes, so all sends and receives are in one order.

mod assign;
mod cuts;
mod regroup;
pub(crate) mod schedule;
mod split;
pub(crate) mod stages;
pub(crate) mod trips;

use std::rc::Rc;

use shardstep_sharding::{Layout, Placement};

use self::{assign::Homes, schedule::Schedule, split::Split, stages::Stages, trips::Turns};
use super::forward::kinds;
use crate::{
    error::{Error, Result},
    ir::graph::{Graph, op::Op},
    passes::{module::Module, options::Pipeline},
};

/// The most chunks that a model is cut into.
const MOST_CHUNKS: usize = 1024;

pub(super) fn cut_into_stages(mut module: Module, settings: &Pipeline) -> Result<Module> {
    let failed =
        |cause: String| Error::new(format!("cannot make a pipeline over `{}`: {cause}", settings.axis));
    let axis = module.mesh.axis(&settings.axis).map_err(|cause| failed(cause.to_string()))?;
    let count = module.mesh.sizes()[axis];
    if !(1..=MOST_CHUNKS).contains(&count.saturating_mul(settings.interleave)) {
        let interleave = settings.interleave;
        return Err(failed(format!(
            "{count} stages of {interleave} chunks are not from 1 to {MOST_CHUNKS} chunks"
        )));
    }
    if count == 1 {
        return Ok(module);
    }
    module.graph.refuse_sizes_from_data("a pipeline")?;
    let placed = placed_stages(&module, axis).map_err(failed)?;
    let old_kinds = kinds(&module);
    let cuts = cuts::choose(&module, &old_kinds, settings, count, &placed).map_err(failed)?;
    let (repeated, micro_batches) = trips::micro_batches(&module.graph).map_err(failed)?;
    check_host_calls(&module.graph).map_err(failed)?;
    let schedule = Schedule::new(count, cuts.chunks.len().div_ceil(count), micro_batches)?;
    let old_homes = Homes::new(&module.graph, &old_kinds, &cuts, &schedule);
    // Regrouping renumbers the nodes.
    module.graph = Rc::new(regroup::by_stage(&module.graph, &old_homes));
    let kinds = kinds(&module);
    let homes = Homes::new(&module.graph, &kinds, &cuts, &schedule);
    let (inputs, outputs) = homes.of_inputs_and_outputs(&module, &placed, settings.keeps_results);
    let Split { graph, nodes, segments } = split::split(&module.graph, &homes, &inputs, &outputs);
    trips::check_carried(&graph).map_err(failed)?;
    let turns = repeated.map(|of| Turns::new(of, &segments, &schedule));

    let meets = |stage: usize| {
        let is_end = |op: &Op| matches!(*op, Op::SendRecv { from, to } if from == stage || to.is_none_or(|to| to == stage));
        graph.nodes.iter().any(|node| is_end(&node.op))
    };
    if let Some(stage) = (0..count).find(|&stage| !settings.keeps_results && !meets(stage)) {
        return Err(failed(format!("stage {stage} would neither send nor receive anything")));
    }
    let stages = Stages {
        mesh: module.mesh.clone(),
        axis,
        inputs,
        outputs,
        nodes,
        schedule,
        chunks: cuts.chunks,
        turns,
    };
    let layouts: Vec<_> = module.input_layouts().map(|layout| stages.confine(layout.clone(), None)).collect();
    let (graph, mesh, stages) = (Rc::new(graph), module.mesh.without(axis), Some(Rc::new(stages)));
    Ok(Module { graph, mesh, stages, ..module }.with_inputs(layouts))
}

/// A call on the host is made on all stages, and a loop within a pass runs on one.
fn check_host_calls(graph: &Graph) -> Result<(), String> {
    match graph.nodes.iter().find(|node| matches!(node.op, Op::Host(_)) && graph.loop_in_pass(node).is_some())
    {
        Some(node) => {
            Err(format!("{} calls the host in a loop or a branch that only one stage runs", node.source))
        }
        None => Ok(()),
    }
}

/// The stage that each input already lies on. Nothing else may use the axis.
fn placed_stages(module: &Module, axis: usize) -> Result<Vec<Option<usize>>, String> {
    let (graph, is_named) = (&module.graph, |layout: &Layout| layout.placement(axis) != Placement::Replicate);
    let coordinate = module.mesh.coord(axis);
    let user = graph.nodes.iter().find(|node| match &node.op {
        Op::Place { axis: name, .. } => *name == module.mesh.names()[axis],
        Op::Relabel { from, to, .. } if is_named(from) || is_named(to) => true,
        &Op::Route { axis: own, .. } => own == axis,
        _ => node.sizes().any(|size| size.uses(|var| coordinate == (*var).into())),
    });
    if let Some(node) = user {
        return Err(format!("{} uses that axis too", node.source));
    }
    let stage = |(layout, (_, path)): (&Layout, &(_, String))| match layout.placement(axis) {
        Placement::Replicate => Ok(None),
        Placement::Only(stage) => Ok(Some(stage)),
        _ => Err(format!("`{path}` is {}, and not on one stage or on all", layout.describe(&module.mesh))),
    };
    module.input_layouts().zip(&graph.inputs).map(stage).collect()
}
