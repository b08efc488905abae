//! The changes that a step asks of its graph before that is planned.

mod context;
mod edges;
pub(crate) mod forward;
mod phases;
pub(crate) mod pipeline;
pub(crate) mod ragged;
mod recompute;
#[cfg(test)]
mod tests;
mod widen;

use super::inspect::after;
use std::ops::Range;

use super::module::Module;
use crate::error::Result;

/// The module as the planner takes it, and perhaps a second form of it. Besides those that the user marked, the calls in
/// `chosen` are recomputed.
pub(super) fn transform(module: &Module, chosen: &[Range<usize>]) -> Result<Vec<Module>> {
    let (mut graph, options) = (after("trace", module.graph.clone())?, &module.options);
    let regions = [&graph.regions(&options.recomputed)?, chosen].concat();
    if !regions.is_empty() {
        graph = after("recompute", recompute::recompute(&graph, &regions))?.into();
    }
    if let Some(name) = &options.context_axis {
        graph = after("context", context::split_attention(&graph, &module.mesh, name)?)?.into();
    }
    if module.mesh.ranks() > 1 && graph.has_backward() {
        graph = after("phases", phases::separate(&graph))?.into();
    }
    if module.mesh.ranks() > 1
        && let Some(widened) = widen::widen_matmuls(&graph)
    {
        graph = after("widen", widened)?.into();
    }
    let module = Module { graph, ..module.clone() };
    // The debug mode looks at every element, also at those that are unspecified in this form.
    let other = if module.instruments.sightings.is_some() { None } else { edges::move_only_edges(&module)? };
    let other = other.map(|graph| after("edges", graph)).transpose()?;
    let other = other.map(|graph| Module { graph: graph.into(), ..module.clone() });
    [module].into_iter().chain(other).map(in_stages).collect()
}

fn in_stages(module: Module) -> Result<Module> {
    let Some(settings) = module.options.pipeline.clone() else { return Ok(module) };
    let module = pipeline::cut_into_stages(module, &settings)?;
    Ok(Module { graph: after("pipeline", module.graph.clone())?, ..module })
}
