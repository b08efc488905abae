//! Gradients with respect to a tree. The tracer knows only lists of tensors.

use super::tree::Tree;
use crate::trace::handle::Tensor;

impl Tensor {
    /// The gradient of this float, which has no dimensions, with respect to each tensor of `of`.
    ///
    /// It is zero for a tensor that this does not depend on, and for integers. Equal elements share the
    /// gradient of a maximum or minimum. A tensor of `of` may not be a constant, a transpose or a broadcast.
    /// Only a tensor's own uses count, not those of another that was computed in the same way.
    /// The gradient of an argument lies as the argument does.
    #[track_caller]
    pub fn grad<P: Tree>(self, of: &P) -> P {
        let sources: Vec<_> = of.named_tensors().into_iter().map(|(_, tensor)| tensor).collect();
        let mut gradients = self.gradients(&sources).into_iter();
        of.map_tensors(|_, _| gradients.next().expect("there is a gradient for each tensor"))
    }
}
