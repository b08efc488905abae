//! Tracing a step's function for one signature.

use shardstep_sharding::Layout;

use super::{
    argument::Access,
    lockstep::digest,
    signature::Signature,
    tree::{Inputs, Walker},
};
use crate::{
    Error, Result, Tensor,
    graph::{self, Graph, Traced},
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
pub(super) fn trace<T>(
    signature: &Signature,
    function: impl FnOnce(Inputs) -> Result<Outcome<T>>,
) -> Result<(Traced, T)> {
    let mut tree = None;
    let mut traced = graph::trace(|declare| {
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
            (0..signature.inputs.len()).filter(|&input| signature.inputs[input].access == Access::Update);
        let updates = outcome.after.leaves.into_iter().zip(mutable.map(Some));
        Ok(outcome.results.into_iter().map(|result| (result, None)).chain(updates).collect())
    })?;
    let Graph { inputs, outputs, .. } = &mut traced.graph;
    outputs.retain(|output| output.updates.is_none_or(|input| inputs[input].0 != output.node));
    Ok((traced, tree.ok_or_else(|| Error::internal("a step's function did not run"))?))
}

/// The layouts of the inputs, and those that the outputs must have.
pub(super) fn layouts(signature: &Signature, traced: &Traced) -> (Vec<Layout>, Vec<Option<Layout>>) {
    let seed = traced.seed.map(|_| Layout::default());
    let inputs: Vec<_> = signature.inputs.iter().map(|input| input.layout.clone()).chain(seed).collect();
    let outputs = traced.graph.outputs.iter().map(|output| Some(inputs[output.updates?].clone())).collect();
    (inputs, outputs)
}

/// Tells apart ranks whose functions compute different things, as when they capture different values.
pub(super) fn graph_digest(graph: &Graph) -> u64 {
    let nodes: Vec<_> =
        graph.nodes.iter().map(|node| (&node.op, &node.inputs, &node.shape, node.dtype)).collect();
    let outputs: Vec<_> = graph.outputs.iter().map(|output| (output.node, output.updates)).collect();
    digest(&(nodes, outputs))
}
