//! Tracing a step's function for one signature.

use std::rc::Rc;

use super::signature::Signature;
use crate::{
    error::{Error, Result},
    ir::graph::Graph,
    passes::{
        module::{Module, Parameter},
        options::Options,
    },
    runtime::{
        pools::pool::Pool,
        trees::{argument::Passing, tree::Inputs, walker::Walker},
    },
    trace::{
        function::{Traced, trace as trace_graph},
        handle::Tensor,
    },
};

/// What a run of the function left behind.
pub(super) struct Outcome<T> {
    pub tree: T,
    /// The tensors of `tree`.
    pub results: Vec<Tensor>,
    /// The `&mut` arguments, before the run and after it.
    pub before: Walker<Tensor>,
    pub after: Walker<Tensor>,
}

/// The graph of `function`, whose outputs are its results and then its updates, and the tree that it returned.
pub(crate) fn trace<T>(
    pool: &Pool,
    signature: &Signature,
    options: &Options,
    function: impl FnOnce(Inputs) -> Result<Outcome<T>>,
) -> Result<(Traced, T)> {
    let mut tree = None;
    let mut traced = trace_graph(|declare| {
        declare.mesh(&pool.mesh);
        options.pipeline.iter().for_each(|pipeline| declare.stages_along(&pipeline.axis));
        let symbols = signature.symbols.iter().map(|symbol| declare.symbol(symbol.clone()));
        let symbols = symbols.collect::<Result<Vec<_>>>()?;
        let tensors = signature
            .inputs
            .iter()
            .map(|input| declare.tensor(&input.path, signature.shape(input), input.dtype));
        let dims = signature.dims.iter().map(|&(_, id)| symbols[id]).collect();
        let outcome = function(Inputs::new(tensors.collect::<Result<_>>()?, dims))?;
        if outcome.before.structure != outcome.after.structure {
            return Err(Error::new(
                "a step may replace the tensors of a `&mut` argument, but not change its plain values, lengths or variants",
            ));
        }
        tree = Some(outcome.tree);
        let mutable =
            (0..signature.inputs.len()).filter(|&input| signature.inputs[input].access == Passing::Update);
        let update = |(new, input)| Ok((declare.updated(input, new)?, Some(input)));
        let updates = outcome.after.leaves.into_iter().zip(mutable).map(update);
        outcome.results.into_iter().map(|result| Ok((result, None))).chain(updates).collect()
    })?;
    let Graph { inputs, outputs, .. } = Rc::make_mut(&mut traced.graph);
    outputs.retain(|output| output.updates.is_none_or(|input| inputs[input].0 != output.node));

    Ok((traced, tree.ok_or_else(|| Error::internal("a step's function did not run"))?))
}

/// What the compiler needs to know of a step's graph. A seed, its last input, is replicated.
pub(crate) fn module(pool: &Pool, signature: &Signature, graph: &Rc<Graph>, options: &Options) -> Module {
    let mut module = Module { options: options.clone(), ..pool.module(graph.clone()) };
    for (parameter, input) in module.parameters.iter_mut().zip(&signature.inputs) {
        let (is_open, is_empty, is_lent) = (input.is_open, input.is_empty, input.access != Passing::ByValue);
        *parameter = Parameter { layout: input.layout.clone(), is_open, is_empty, is_lent };
    }
    module
}
