//! Tracing a whole function, from its arguments to the finished graph.

use std::{
    panic::{self, AssertUnwindSafe, Location},
    rc::Rc,
};

use shardstep_sharding::{Expr, Mesh};

use super::{
    dim::Dim,
    handle::Tensor,
    record::{change, replace, with},
    tracer::Tracer,
    variation,
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::GraphOutput,
        graph::{Graph, Node, op::Op},
        size::Symbol,
    },
};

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
    body: impl FnOnce(&mut Declarations) -> Result<Vec<(Tensor, Option<usize>)>>,
) -> Result<Traced> {
    let outer = replace(Some(Tracer::new()));
    let outputs = panic::catch_unwind(AssertUnwindSafe(|| body(&mut Declarations(()))));
    let tracer = replace(outer).ok_or_else(|| Error::internal("a trace ended twice"))?;
    // A panic that follows a mistake is most likely its consequence, such as indexing an empty shape.
    if let Some(mistake) = tracer.mistake {
        return Err(mistake);
    }
    tracer.finish(&outputs.unwrap_or_else(|payload| panic::resume_unwind(payload))?)
}

/// Declares what a traced function is given. Symbols and inputs are numbered in the order of the calls.
pub(crate) struct Declarations(());

impl Declarations {
    /// Gives the mesh whose axes the function may name.
    pub fn mesh(&mut self, mesh: &Mesh) {
        change(|tracer| tracer.mesh = mesh.clone());
    }

    /// Says that the function will be cut into stages along this axis of the mesh.
    pub fn stages_along(&mut self, axis: &str) {
        change(|tracer| tracer.stage_axis = tracer.mesh.axis(axis).ok());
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

impl Tracer {
    pub(super) fn finish(mut self, outputs: &[(Tensor, Option<usize>)]) -> Result<Traced> {
        for &(tensor, updates) in outputs {
            let node = self.index(tensor.0, "returned tensor").and_then(|_| self.id(tensor))?;
            if let Some(input) = updates {
                self.check_update(input, tensor)?;
            }
            self.graph.outputs.push(GraphOutput { node, updates });
        }
        let reported = self.report_sizes();
        self.settle_draws(&self.graph.output_nodes())?;
        self.graph.bypass(&self.originals);
        let mut needed = self.graph.needed();
        let seed = self.draws.seed.filter(|&node| needed[node]).map(|node| {
            let position = self.graph.inputs.len();
            self.graph.nodes[node].op = Op::Input(position);
            self.graph.inputs.push((node, "seed".into()));
            position
        });
        self.graph.inputs.iter().for_each(|&(node, _)| needed[node] = true);
        self.graph.keep(&needed);
        variation::check_replicas(&self.graph, &self.mesh)?;
        Ok(Traced { graph: self.graph.into(), seed, reported })
    }

    fn check_update(&self, input: usize, value: Tensor) -> Result {
        let (old, path) =
            self.graph.inputs.get(input).ok_or_else(|| Error::internal("no input to update"))?;
        let old = self.tensor(*old);
        let (before, after) = (self.node(old)?, self.node(value)?);
        if (&before.shape, before.dtype) != (&after.shape, after.dtype) {
            let (old, new, line) = (self.show(old), self.show(value), after.source.line);
            return Err(Error::new(format!(
                "`{path}` is updated in place, so it must stay {old}, but becomes {new} at {line}"
            )));
        }
        Ok(())
    }
}
