//! One gradient rule for several results, such as those of a loop.

use std::{cell::RefCell, rc::Rc};

use crate::{
    dtype::DType,
    error::Result,
    ir::{dag::NodeId, graph::op::Op},
    trace::{handle::Tensor, tracer::Tracer},
};

impl Tracer {
    /// The values of `results`. From the gradients of those that have one, `rule` gives that of each of `sources` that
    /// is wanted.
    ///
    /// Each result is a mark that flows to one further mark, and only that flows to the sources. The walk back
    /// therefore reaches it after all results, which leave their gradients for it.
    pub(super) fn mark_together(
        &mut self,
        results: &[NodeId],
        sources: &[NodeId],
        rule: impl Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + 'static,
    ) -> Result<Vec<Tensor>> {
        let count = results.len();
        let left = Rc::new(RefCell::new(vec![None; count]));
        let nothing = self.add(Op::zeros(DType::F32), &[], Vec::new(), DType::F32)?;
        let inputs: Vec<_> =
            [nothing].into_iter().chain(sources.iter().map(|&node| self.tensor(node))).collect();
        let gradients = left.clone();
        let for_all = move |_, wanted: &[bool]| rule(&gradients.replace(vec![None; count]), wanted);
        let hub = self.mark(&inputs, Some(Rc::new(for_all)))?;
        let mark = |(at, &result): (usize, &NodeId)| {
            let left = left.clone();
            let leave = move |gradient, _: &[bool]| {
                left.borrow_mut()[at] = Some(gradient);
                Ok(vec![Some(Tensor::zeros((), DType::F32))])
            };
            match self.graph.nodes[result].dtype.is_float() {
                true => self.mark(&[self.tensor(result), hub], Some(Rc::new(leave))),
                false => Ok(self.tensor(result)),
            }
        };
        results.iter().enumerate().map(mark).collect()
    }
}
