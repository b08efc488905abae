//! Reverse-mode differentiation, which adds the backward pass to the graph being traced.

mod attention;
pub(super) mod backpropagate;
pub(crate) mod detached;
mod local;
mod rules;

use std::rc::Rc;

use super::{
    build::{op, show_shape, variable},
    handle::Tensor,
    record::{next_phase, record, scope, with},
};
use crate::{
    error::Result,
    ir::graph::{locality, op::Op},
};

impl Tensor {
    /// The gradient of this float with respect to each of `sources`.
    #[track_caller]
    pub(crate) fn gradients(self, sources: &[Tensor]) -> Vec<Tensor> {
        let gradients = record("grad", &[self], || {
            ensure!(
                self.extents()?.is_empty() && self.element()?.is_float(),
                "it needs one float, such as a sum"
            );
            for source in sources {
                // Ops look through these, so that their users could not all be found.
                let is_elusive =
                    matches!(with(|tracer| tracer.origin(*source))?.0, Op::Const(_) | Op::Arrange(_));
                ensure!(
                    !is_elusive,
                    "{source:?} is a constant or a view: use the tensor that it is made from"
                );
            }
            with(|tracer| tracer.settle_draws(&[tracer.id(self)?]))?;
            let is_local = with(|tracer| Ok(locality::find(&tracer.graph)?[tracer.id(self)?]))?;
            ensure!(!is_local, "it is a local tensor: call `global` on it first");
            let one = Tensor::ones((), self.element()?);
            next_phase()?;
            // The scope is restored when this ends.
            let gradients = scope("backward", || backpropagate::pull_back(&[(self, one)], sources))?;
            // Two sources may have one gradient.
            let gradients = gradients.into_iter().map(|gradient| variable(|| Ok(gradient)));
            let gradients = gradients.collect::<Result<Vec<_>>>()?;
            next_phase().map(|()| gradients)
        });
        gradients.unwrap_or_else(|| vec![Tensor::FAILED; sources.len()])
    }

    /// The same values, through which no gradient flows.
    #[track_caller]
    pub fn stop_gradient(self) -> Tensor {
        op("stop_gradient", &[self], || self.marked(&[], |_| Ok(Vec::new())))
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
        op("with_gradient", &[self], || self.marked(inputs.as_ref(), move |gradient| Ok(rule(gradient))))
    }

    /// As [`Tensor::with_gradient`], for a function of one `input`.
    pub(super) fn derived(self, input: Tensor, rule: impl Fn(Tensor) -> Tensor + 'static) -> Result<Tensor> {
        self.marked(&[input], move |gradient| Ok(vec![rule(gradient)]))
    }

    /// The same values as a variable of its own. A walk back to it stops there, and one that goes further passes it.
    pub(super) fn afresh(self) -> Result<Tensor> {
        with(|tracer| tracer.mark(&[self], None))
    }

    /// As [`Tensor::with_gradient`], for a rule that may fail.
    pub(super) fn marked(
        self,
        inputs: &[Tensor],
        rule: impl Fn(Tensor) -> Result<Vec<Tensor>> + 'static,
    ) -> Result<Tensor> {
        let own = inputs.to_vec();
        let rule = move |gradient, _: &[bool]| checked(rule(gradient)?, &own);
        with(|tracer| tracer.mark(&[&[self], inputs].concat(), Some(Rc::new(rule))))
    }
}

/// What a user's rule gave, if it fits the rule's inputs.
pub(super) fn checked(gradients: Vec<Tensor>, inputs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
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
