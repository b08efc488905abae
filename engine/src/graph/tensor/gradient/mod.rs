//! Reverse-mode differentiation, which adds the backward pass to the graph being traced.

mod attention;
mod local;
mod rules;

use std::{collections::HashMap, rc::Rc};

use super::{Tensor, op, show_shape};
use crate::{
    Result, Tree,
    graph::{
        NodeId, Op, locality, scope,
        trace::{record, with},
    },
};

impl Tensor {
    /// The gradient of this float, which has no dimensions, with respect to each tensor of `of`.
    ///
    /// It is zero for a tensor that this does not depend on, and for integers. Equal elements share the
    /// gradient of a maximum or minimum. A tensor of `of` may not be a constant, a transpose or a broadcast.
    #[track_caller]
    pub fn grad<P: Tree>(self, of: &P) -> P {
        let sources: Vec<_> = of.named_tensors().into_iter().map(|(_, tensor)| tensor).collect();
        let gradients = record("grad", &[self], || {
            ensure!(
                self.extents()?.is_empty() && self.element()?.is_float(),
                "it needs one float, such as a sum"
            );
            for source in &sources {
                // Ops look through these, so that their users could not all be found.
                let is_elusive =
                    matches!(with(|tracer| tracer.origin(*source))?.0, Op::Const(_) | Op::Arrange(_));
                ensure!(
                    !is_elusive,
                    "{source:?} is a constant or a view: use the tensor that it is made from"
                );
            }
            let is_local = with(|tracer| Ok(locality::find(&tracer.graph)?[tracer.id(self)?]))?;
            ensure!(!is_local, "it is a local tensor: call `global` on it first");
            // The scope is restored when this ends.
            scope("backward", || pull_back(self, Tensor::ones((), self.element()?), &sources))
        });
        let mut gradients = gradients.into_iter().flatten();
        of.map_tensors(|_, _| gradients.next().unwrap_or(Tensor::FAILED))
    }

    /// The same values, through which no gradient flows.
    #[track_caller]
    pub fn stop_gradient(self) -> Tensor {
        op("stop_gradient", &[self], || self.marked(&[], |_| Vec::new(), true))
    }

    /// The same values, with a gradient rule of your own in the place of the ops that made them.
    ///
    /// From the gradient of the result, `rule` gives that of each of `inputs`, with its shape and type.
    #[track_caller]
    pub fn with_gradient(
        self,
        inputs: impl AsRef<[Tensor]>,
        rule: impl Fn(Tensor) -> Vec<Tensor> + 'static,
    ) -> Tensor {
        op("with_gradient", &[self], || self.marked(inputs.as_ref(), rule, false))
    }

    /// As [`Tensor::with_gradient`], for a function of `input` that has no other rule.
    pub(super) fn derived(self, input: Tensor, rule: impl Fn(Tensor) -> Tensor + 'static) -> Result<Tensor> {
        self.marked(&[input], move |gradient| vec![rule(gradient)], true)
    }

    fn marked(
        self,
        inputs: &[Tensor],
        rule: impl Fn(Tensor) -> Vec<Tensor> + 'static,
        is_shared: bool,
    ) -> Result<Tensor> {
        with(|tracer| tracer.mark(&[&[self], inputs].concat(), Rc::new(rule), is_shared))
    }
}

/// The gradients of `sources`, given that of `result`.
fn pull_back(result: Tensor, gradient: Tensor, sources: &[Tensor]) -> Result<Vec<Tensor>> {
    let ids = |tensors: &[Tensor]| {
        with(|tracer| tensors.iter().map(|&tensor| tracer.id(tensor)).collect::<Result<Vec<_>>>())
    };
    let (last, starts) = (ids(&[result])?[0], ids(sources)?);
    let (is_active, is_local) = (active(&starts)?, with(|tracer| locality::find(&tracer.graph))?);
    let mut gradients = HashMap::from([(last, gradient)]);
    let mut call = None;
    for id in (0..=last).rev().filter(|&id| is_active[id]) {
        let Some(&gradient) = gradients.get(&id) else { continue };
        let (node, result, inputs, mark) = with(|tracer| {
            let node = tracer.graph.nodes[id].clone();
            if call.replace(node.source.call) != Some(node.source.call) {
                tracer.work_back(&node.source);
            }
            let inputs: Vec<_> = node.inputs.iter().map(|&input| tracer.tensor(input)).collect();
            Ok((node, tracer.tensor(id), inputs, tracer.marks.get(&id).cloned()))
        })?;
        let first = usize::from(mark.is_some());
        if !node.inputs[first..].iter().any(|&input| is_active[input]) {
            continue;
        }
        let parts = match mark {
            Some(rule) => checked(rule(gradient), &inputs[1..])?,
            None => rules::pull_back(&node.op, &inputs, result, gradient, |at| is_active[node.inputs[at]])?,
        };
        for (&input, part) in node.inputs[first..].iter().zip(parts) {
            let Some(mut part) = part.filter(|_| is_active[input]) else { continue };
            if local::differs_by_rank(&node.op, is_local[id]) && !is_local[input] {
                part = local::summed_over_ranks(part)?;
            }
            let total = gradients.get(&input).map_or(part, |&earlier| earlier + part);
            gradients.insert(input, total);
        }
    }
    let found =
        |(id, source): (&NodeId, &Tensor)| gradients.get(id).copied().unwrap_or_else(|| source.zeros_like());
    Ok(starts.iter().zip(sources).map(found).collect())
}

/// For each node, whether a gradient can flow from it to one of `starts`.
fn active(starts: &[NodeId]) -> Result<Vec<bool>> {
    with(|tracer| {
        let mut active = vec![false; tracer.graph.nodes.len()];
        starts.iter().for_each(|&start| active[start] = true);
        for (id, node) in tracer.graph.nodes.iter().enumerate() {
            let inputs = &node.inputs[usize::from(tracer.marks.contains_key(&id))..];
            active[id] = node.dtype.is_float() && (active[id] || inputs.iter().any(|&input| active[input]));
        }
        Ok(active)
    })
}

/// What a user's rule gave, if it fits the rule's inputs.
fn checked(gradients: Vec<Tensor>, inputs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
    ensure!(
        gradients.len() == inputs.len(),
        "the rule gives {} gradients for {} inputs",
        gradients.len(),
        inputs.len()
    );
    for (gradient, input) in gradients.iter().zip(inputs) {
        let (shape, dtype) = (input.extents()?, input.element()?);
        let fits = gradient.extents()? == shape && gradient.element()? == dtype;
        ensure!(fits, "the rule gives {gradient:?} for an input of {dtype}{}", show_shape(&shape));
    }
    Ok(gradients.into_iter().map(Some).collect())
}
