//! Recording what a function does to its tensors as a graph. Each thread has its own current trace.

use std::{cell::RefCell, panic::Location};

use super::{
    handle::Tensor,
    tracer::{Call, Tracer},
};
use crate::{
    error::{Error, Result},
    ir::provenance::Scope,
};

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

/// Runs `body`, and labels the ops in it with `name` in plans and errors. Scopes nest, and their names are joined
/// by dots. A step finds by those names what to [recompute](crate::Step::recompute) and where to
/// [cut](crate::Pipeline::cut_before).
pub fn scope<T>(name: impl AsRef<str>, body: impl FnOnce() -> T) -> T {
    let outer = with(|tracer| {
        let dot = if tracer.scope.is_empty() { "" } else { "." };
        let inner = format!("{}{dot}{}", tracer.scope, name.as_ref());
        Ok((std::mem::replace(&mut tracer.scope, inner.into()), tracer.calls))
    });
    let result = body();
    if let Ok((outer, earlier)) = outer {
        change(|tracer| {
            let name = std::mem::replace(&mut tracer.scope, outer);
            if tracer.call.is_none() {
                tracer.graph.scopes.push(Scope { name, calls: earlier + 1..tracer.calls + 1 });
            }
        });
    }
    result
}

/// Runs a public op. If it fails, the trace keeps the mistake and the op has no result.
/// Ops that `body` calls are part of this one, and take its name and its line.
#[track_caller]
pub(super) fn record<T>(
    name: &'static str,
    operands: &[Tensor],
    body: impl FnOnce() -> Result<T>,
) -> Option<T> {
    let line = Location::caller();
    change(|tracer| {
        tracer.depth += 1;
        if tracer.depth == 1 {
            tracer.call = Some(Call { operands: operands.to_vec(), source: tracer.source(name, line) });
        }
    });
    let result = body().map_err(|cause| change(|tracer| tracer.fail(&cause))).ok();
    change(|tracer| {
        tracer.depth -= 1;
        if tracer.depth == 0 {
            tracer.call = None;
        }
    });
    result
}

/// Lends this thread's tracer to `f`, which must not call back into this function.
pub(super) fn with<T>(f: impl FnOnce(&mut Tracer) -> Result<T>) -> Result<T> {
    TRACER
        .with_borrow_mut(|tracer| f(tracer.as_mut().ok_or_else(|| Error::new("nothing is being traced"))?))
}

pub(super) fn change(f: impl FnOnce(&mut Tracer)) {
    TRACER.with_borrow_mut(|tracer| tracer.as_mut().map(f));
}

pub(super) fn next_phase() -> Result {
    with(|tracer| {
        tracer.next_phase();
        Ok(())
    })
}

/// Makes `tracer` this thread's current one, and gives the one before it.
pub(super) fn replace(tracer: Option<Tracer>) -> Option<Tracer> {
    TRACER.replace(tracer)
}
