//! Recording what a function does to its tensors as a graph. Each thread has its own current trace.

mod draws;
mod sizes;
mod tracer;

use std::{
    cell::RefCell,
    panic::{self, AssertUnwindSafe, Location},
    rc::Rc,
};

pub(super) use draws::Draw;
use shardstep_sharding::{Expr, Mesh};
use tracer::Call;
pub(super) use tracer::{Handle, Tracer};

use super::{Dim, Graph, Node, Op, Symbol, Tensor, scopes::Scope};
use crate::{DType, Error, Result};

thread_local! {
    static TRACER: RefCell<Option<Tracer>> = const { RefCell::new(None) };
}

/// What a trace gives.
#[derive(Clone, Debug)]
pub(crate) struct Traced {
    pub graph: Rc<Graph>,
    /// If the function draws random numbers, the position of their seed: a last input, a 0-d `I64`.
    pub seed: Option<usize>,
    /// The sizes from the data that the host must learn. The graph's last results are their values.
    pub reported: Vec<usize>,
}

/// Traces `body`, which declares the inputs, calls the user's function and lists the outputs, each with
/// the position of the input that it updates. The first mistake made in it is the error.
pub(crate) fn trace(
    body: impl FnOnce(&mut Inputs) -> Result<Vec<(Tensor, Option<usize>)>>,
) -> Result<Traced> {
    let outer = TRACER.replace(Some(Tracer::new()));
    let outputs = panic::catch_unwind(AssertUnwindSafe(|| body(&mut Inputs(()))));
    let tracer = TRACER.replace(outer).ok_or_else(|| Error::internal("a trace ended twice"))?;
    // A panic that follows a mistake is most likely its consequence, such as indexing an empty shape.
    if let Some(mistake) = tracer.mistake {
        return Err(mistake);
    }
    tracer.finish(&outputs.unwrap_or_else(|payload| panic::resume_unwind(payload))?)
}

/// Declares what a traced function is given. Symbols and inputs are numbered in the order of the calls.
pub(crate) struct Inputs(());

impl Inputs {
    /// Gives the mesh whose axes the function may name.
    pub fn mesh(&mut self, mesh: &Mesh) {
        change(|tracer| tracer.mesh = mesh.clone());
    }

    /// The next unbacked size. Its expression is [`Symbol::expr`] of its position.
    pub fn symbol(&mut self, symbol: Symbol) -> Result<Dim> {
        symbol.check()?;
        Dim::new(with(|tracer| {
            let expr = symbol.expr(tracer.graph.symbols.len());
            tracer.graph.symbols.push(symbol);
            Ok(expr)
        })?)
    }

    /// What becomes of `input` if it is updated to `new`. It stays as it is if a size has left its stated range.
    pub fn updated(&self, input: usize, new: Tensor) -> Result<Tensor> {
        let (old, is_valid) = with(|tracer| {
            let id = tracer.graph.inputs[input].0;
            let (old, new) = (&tracer.graph.nodes[id], tracer.node(new)?);
            // Another shape or type is refused when the trace ends.
            let is_changed = old.op != new.op && (&old.shape, old.dtype) == (&new.shape, new.dtype);
            Ok((tracer.tensor(id), tracer.data_sizes.are_valid.filter(|_| is_changed)))
        })?;
        Ok(is_valid.map_or(new, |is_valid| is_valid.select(new, old)))
    }

    /// The next input.
    pub fn tensor(&mut self, path: &str, shape: Vec<Expr>, dtype: DType) -> Result<Tensor> {
        let line = Location::caller();
        with(|tracer| {
            tracer.check_shape(&shape).map_err(|cause| Error::new(format!("`{path}`: {cause}")))?;
            let (op, source) = (Op::Input(tracer.graph.inputs.len()), tracer.source("argument", line));
            let node = tracer.push(Node { op, inputs: Vec::new(), shape, dtype, source });
            tracer.graph.inputs.push((node, path.to_owned()));
            Ok(tracer.tensor(node))
        })
    }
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

fn change(f: impl FnOnce(&mut Tracer)) {
    TRACER.with_borrow_mut(|tracer| tracer.as_mut().map(f));
}
