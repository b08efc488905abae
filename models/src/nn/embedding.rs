//! The table of a vector for each id.

use shardstep::{Tensor, Tree};

use super::linear::computed_in;

/// A vector for each id.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct Embedding<T = Tensor> {
    /// `[ids, width]`.
    pub weight: T,
    /// The id whose vector gets no gradient from a lookup.
    pub padding_id: Option<usize>,
}

impl Embedding {
    /// Vectors of standard normal numbers.
    #[track_caller]
    pub fn new(ids: usize, width: usize) -> Self {
        Embedding { weight: Tensor::randn([ids, width]), padding_id: None }
    }

    /// The same with zeros for the vector of `padding_id`, which then stays so, as with PyTorch's `padding_idx`.
    #[track_caller]
    pub fn padded(self, padding_id: usize) -> Self {
        let is_padding = Tensor::arange(self.weight.dim(0)).eq(padding_id).unsqueeze(1);
        Embedding { weight: is_padding.select(0, self.weight), padding_id: Some(padding_id) }
    }

    /// The vectors `[.., width]` of `ids`.
    #[track_caller]
    pub fn forward(&self, ids: Tensor) -> Tensor {
        let vectors = self.weight.take(0, ids);
        let Some(id) = self.padding_id else { return vectors };
        vectors.with_gradient([vectors], move |gradient| vec![ids.eq(id).unsqueeze(-1).select(0, gradient)])
    }

    /// The product `[.., ids]` of `x [.., width]` with each vector, which is what a tied output head gives.
    #[track_caller]
    pub fn logits(&self, x: Tensor) -> Tensor {
        Tensor::einsum("...w,vw->...v", x, self.weight.cast(computed_in(x)))
    }
}
