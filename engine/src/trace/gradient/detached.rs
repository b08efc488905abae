//! A backward pass that is cut from the trace of its forward pass, to run in a step of its own.

use std::collections::HashMap;

use super::backpropagate;
use crate::{
    error::{Error, Result},
    ir::{
        dag::{GraphOutput, NodeId},
        graph::{Graph, Node, op::Op},
        provenance::{Phase, Provenance},
    },
    trace::{
        handle::Tensor,
        record::{record, scope, with},
        tracer::Tracer,
    },
};

/// A graph whose inputs are the parameters, the saved values and the gradients of the results, in that order.
/// Its outputs are the gradients of the parameters and of the other arguments.
pub(crate) struct Backward {
    graph: Graph,
    pub digest: u64,
    /// The shape and type of each result, as text.
    results: Vec<String>,
}

impl Backward {
    /// The backward pass from `results`, and the values that the forward pass must save for it.
    pub fn detach(
        results: &[Tensor],
        parameters: &[Tensor],
        others: &[Tensor],
    ) -> Result<(Self, Vec<Tensor>)> {
        let detached = record("backward", &[], || {
            with(|tracer| tracer.settle_draws(&tracer.ids(results)?))?;
            crate::trace::record::next_phase()?;
            let end = with(|tracer| Ok(tracer.next_node()))?;
            // `cut` gives these inputs their positions.
            let unknown = |&result: &Tensor| {
                Ok((result, with(|tracer| tracer.add_unique(Op::Input(usize::MAX), &[], result))?))
            };
            let pairs = results.iter().map(unknown).collect::<Result<Vec<_>>>()?;
            let gradients =
                scope("backward", || backpropagate::pull_back(&pairs, &[parameters, others].concat()))?;
            crate::trace::record::next_phase()?;
            let given: Vec<_> = pairs.iter().map(|pair| pair.1).collect();
            let (graph, saved) = with(|tracer| cut(tracer, end, parameters, &given, &gradients))?;
            let results = results.iter().map(|result| format!("{result:?}")).collect();
            Ok((Backward { digest: graph.digest(), graph, results }, saved))
        });
        detached.ok_or_else(|| Error::internal("a backward pass failed without a cause"))
    }

    /// Adds the pass to the current trace, and gives its outputs.
    pub fn attach(&self, parameters: &[Tensor], saved: &[Tensor], given: &[Tensor]) -> Result<Vec<Tensor>> {
        let forms: Vec<_> = given.iter().map(|gradient| format!("{gradient:?}")).collect();
        let (found, needed) = (forms.join(", "), self.results.join(", "));
        ensure!(found == needed, "the gradients are {found}, but the forward pass gave {needed}");
        let inputs = [parameters, saved, given].concat();
        with(|tracer| {
            // The step has only the caller's sizes so far, which the counters of the loops follow.
            let counters = self.graph.symbols.get(tracer.graph.symbols.len()..).unwrap_or_default();
            tracer.graph.symbols.extend_from_slice(counters);
            tracer.graph.loops.clone_from(&self.graph.loops);
            let mut moved = Vec::with_capacity(self.graph.nodes.len());
            for node in &self.graph.nodes {
                moved.push(match node.op {
                    Op::Input(input) => tracer.id(inputs[input])?,
                    _ => tracer.push(Node {
                        inputs: node.inputs.iter().map(|&input| moved[input]).collect(),
                        source: Provenance { phase: Phase::FIRST.next(), ..node.source.clone() },
                        ..node.clone()
                    }),
                });
            }
            Ok(self.graph.outputs.iter().map(|output| tracer.tensor(moved[output.node])).collect())
        })
    }
}

/// The graph behind `gradients`, and the nodes before `end` that it reads. Views and constants are made again.
fn cut(
    tracer: &Tracer,
    end: NodeId,
    parameters: &[Tensor],
    given: &[Tensor],
    gradients: &[Tensor],
) -> Result<(Graph, Vec<Tensor>)> {
    tracer.graph.refuse_sizes_from_data("a forward pass that is a step of its own")?;
    let (parameters, given) = (tracer.ids(parameters)?, tracer.ids(given)?);
    let outputs =
        tracer.ids(gradients)?.into_iter().map(|node| GraphOutput { node, updates: None }).collect();
    let mut graph = Graph { inputs: Vec::new(), outputs, ..tracer.graph.clone() };
    graph.bypass(&tracer.originals);

    let is_parameter = graph.forms_of(|id| parameters.contains(&id));
    let mut saved = Vec::new();
    for (id, node) in graph.nodes.iter_mut().enumerate().rev() {
        let is_saved = match node.op {
            _ if given.contains(&id) => false,
            Op::Const(_) | Op::Size(_) | Op::Iota | Op::Arrange(_) | Op::Reshape | Op::Slice { .. } => false,
            Op::Input(_) => !is_parameter[id],
            _ => id < end && !is_parameter[id],
        };
        if is_saved {
            (node.op, node.inputs) = (Op::Input(usize::MAX), Vec::new());
            saved.push(id);
        }
    }
    let needed = graph.needed();
    saved.retain(|&id| needed[id]);
    let positions: HashMap<_, _> = parameters.iter().chain(&saved).chain(&given).zip(0..).collect();
    for (&id, position) in positions {
        (graph.nodes[id].op, graph.nodes[id].inputs) = (Op::Input(position), Vec::new());
    }
    graph.keep(&needed);
    Ok((graph, saved.into_iter().map(|id| tracer.tensor(id)).collect()))
}
