//! The layers that models are made of. Their fields have the names that checkpoints use.

use shardstep::{DType, Tensor, Tree, scope};

use crate::config::Activation;

/// Matches the scope of each of a model's layers.
pub(crate) const LAYERS: &str = "layers.*";

pub(crate) fn in_layer(index: usize, work: impl FnOnce()) {
    scope(format!("layers.{index}"), work);
}

/// How new weights are made.
#[derive(Clone, Copy)]
pub(crate) struct Init {
    pub dtype: DType,
    /// The standard deviation of matrices and embeddings.
    pub deviation: f64,
}

impl Init {
    fn random(self, shape: &[usize]) -> Tensor {
        (Tensor::randn(shape) * self.deviation).cast(self.dtype)
    }
}

/// A product with a weight, and perhaps a bias.
#[derive(Tree)]
pub(crate) struct Linear<T = Tensor> {
    pub weight: T,
    pub bias: Option<T>,
}

impl Linear {
    /// A weight of `[outputs.., inputs..]`, as PyTorch's `Linear` stores it.
    pub fn new(outputs: &[usize], inputs: &[usize], bias: bool, init: Init) -> Self {
        let weight = init.random(&[outputs, inputs].concat());
        Linear { weight, bias: bias.then(|| Tensor::zeros(outputs, init.dtype)) }
    }

    /// A weight of `[inputs.., outputs..]` with a bias, as GPT-2 stores it.
    pub fn transposed(inputs: &[usize], outputs: &[usize], init: Init) -> Self {
        Linear {
            weight: init.random(&[inputs, outputs].concat()),
            bias: Some(Tensor::zeros(outputs, init.dtype)),
        }
    }

    /// The einsum of `x` and the weight, whose result must end with the outputs.
    #[track_caller]
    pub fn forward(&self, equation: &str, x: Tensor) -> Tensor {
        let y = Tensor::einsum(equation, x, self.weight);
        self.bias.map_or(y, |bias| y + bias)
    }
}

/// A vector for each id.
#[derive(Tree)]
pub(crate) struct Embedding<T = Tensor> {
    weight: T,
    padding_id: Option<usize>,
}

impl Embedding {
    pub fn new(count: usize, width: usize, init: Init) -> Self {
        Embedding { weight: init.random(&[count, width]), padding_id: None }
    }

    /// The vector of `padding_id` starts as zeros, and gets no gradient from a lookup, as with PyTorch's `padding_idx`.
    pub fn padded(self, padding_id: Option<usize>) -> Self {
        let Some(id) = padding_id else { return self };
        let is_padding = Tensor::arange(self.weight.dim(0)).eq(id).unsqueeze(1);
        Embedding { weight: is_padding.select(0, self.weight), padding_id }
    }

    pub fn forward(&self, ids: Tensor) -> Tensor {
        let vectors = self.weight.take(0, ids);
        let Some(id) = self.padding_id else { return vectors };
        vectors.with_gradient([vectors], move |gradient| vec![ids.eq(id).unsqueeze(-1).select(0, gradient)])
    }

    /// The product of `x [batch, t, width]` with each id's vector.
    pub fn logits(&self, x: Tensor) -> Tensor {
        Tensor::einsum("btw,vw->btv", x, self.weight)
    }
}

#[derive(Tree)]
pub(crate) struct RmsNorm<T = Tensor> {
    weight: T,
    epsilon: f64,
}

impl RmsNorm {
    pub fn new(width: usize, epsilon: f64, init: Init) -> Self {
        RmsNorm { weight: Tensor::ones([width], init.dtype), epsilon }
    }

    pub fn forward(&self, x: Tensor) -> Tensor {
        x.rms_norm(self.weight, self.epsilon)
    }
}

#[derive(Tree)]
pub(crate) struct LayerNorm<T = Tensor> {
    weight: T,
    bias: T,
    epsilon: f64,
}

impl LayerNorm {
    pub fn new(width: usize, epsilon: f64, init: Init) -> Self {
        LayerNorm {
            weight: Tensor::ones([width], init.dtype),
            bias: Tensor::zeros([width], init.dtype),
            epsilon,
        }
    }

    pub fn forward(&self, x: Tensor) -> Tensor {
        x.layer_norm(self.weight, self.bias, self.epsilon)
    }
}

impl Activation {
    pub fn forward(self, x: Tensor) -> Tensor {
        match self {
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
        }
    }
}
