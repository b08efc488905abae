//! A tensor that is no parameter.

use shardstep::{Tensor, Tree};

/// A tensor of a model that an [`Optimizer`](crate::Optimizer) leaves alone, as with PyTorch's `register_buffer`. It has the path
/// of its field.
#[derive(Clone, Copy, Tree)]
pub struct Buffer<T = Tensor> {
    /// The tensor.
    #[tree(name = "")]
    pub value: T,
}
