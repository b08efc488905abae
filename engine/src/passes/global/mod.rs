//! The changes that a step asks of its graph before that is planned.

mod context;
pub(crate) mod forward;
mod phases;
pub(crate) mod pipeline;
pub(crate) mod ragged;
mod recompute;
mod widen;

use std::{ops::Range, rc::Rc};

use super::module::Module;
use crate::error::Result;

/// The module as the planner takes it. Besides those that the user marked, the calls in `chosen` are recomputed.
pub(super) fn transform(module: &Module, chosen: &[Range<usize>]) -> Result<Module> {
    let (mut graph, options) = (module.graph.clone(), &module.options);
    let regions = [&graph.regions(&options.recomputed)?, chosen].concat();
    if !regions.is_empty() {
        graph = Rc::new(recompute::recompute(&graph, &regions));
    }
    if let Some(name) = &options.context_axis {
        graph = Rc::new(context::split_attention(&graph, &module.mesh, name)?);
    }
    if module.mesh.ranks() > 1 && graph.has_backward() {
        graph = Rc::new(phases::separate(&graph));
    }
    if module.mesh.ranks() > 1 {
        graph = widen::widen_products(&graph).map_or(graph, Rc::new);
    }
    let module = Module { graph, ..module.clone() };
    match &options.pipeline {
        Some(settings) => pipeline::cut_into_stages(module, settings),
        None => Ok(module),
    }
}
