//! The changes that a step asks of its graph before that is planned.

mod context;
mod passes;
mod recompute;
mod widen;

use std::{ops::Range, rc::Rc};

use super::{Request, pipeline};
use crate::Result;

/// The request as the planner takes it. Besides those that the user marked, the calls in `chosen` are recomputed.
pub(super) fn transform(request: &Request, chosen: &[Range<usize>]) -> Result<Request> {
    let (mut graph, options) = (request.graph.clone(), &request.options);
    let regions = [&graph.regions(&options.recomputed)?, chosen].concat();
    if !regions.is_empty() {
        graph = Rc::new(recompute::recompute(&graph, &regions));
    }
    if let Some(name) = &options.context_axis {
        graph = Rc::new(context::split_attention(&graph, &request.mesh, name)?);
    }
    if request.mesh.ranks() > 1 && graph.has_backward() {
        graph = Rc::new(passes::separate(&graph));
    }
    if request.mesh.ranks() > 1 {
        graph = widen::widen_products(&graph).map_or(graph, Rc::new);
    }
    let request = Request { graph, ..request.clone() };
    match &options.pipeline {
        Some(settings) => pipeline::cut_into_stages(request, settings),
        None => Ok(request),
    }
}
