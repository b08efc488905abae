//! The changes that a step asks of its graph before that is planned.

mod context;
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

/// The module as the planner takes it. Besides those that the user marked, the calls in `chosen` are recomputed.
pub(super) fn transform(module: &Module, chosen: &[Range<usize>]) -> Result<Module> {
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
    let Some(settings) = &options.pipeline else { return Ok(module) };
    let module = pipeline::cut_into_stages(module, settings)?;
    Ok(Module { graph: after("pipeline", module.graph.clone())?, ..module })
}
