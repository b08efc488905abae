//! The layers that models are made of. Their fields have the names that checkpoints use.

use shardstep::{DType, Tensor, Tree, scope};

use crate::config::Activation;

/// Matches the scope of each of a model's layers.
pub(crate) const LAYERS: &str = "layers.*";

pub(crate) fn in_layer(index: usize, work: impl FnOnce()) {
    scope(format!("layers.{index}"), work);
}

/// A product with a weight, and perhaps a bias.
#[derive(Tree)]
pub(crate) struct Linear<T = Tensor> {
    pub weight: T,
    pub bias: Option<T>,
}

impl Linear {
    /// A weight of `[outputs.., inputs..]`, as PyTorch's `Linear` stores it.
    pub fn new(outputs: &[usize], inputs: &[usize], bias: bool, dtype: DType) -> Self {
        let weight = random(&[outputs, inputs].concat(), dtype);
        Linear { weight, bias: bias.then(|| Tensor::zeros(outputs, dtype)) }
    }

    /// A weight of `[inputs.., outputs..]` with a bias, as GPT-2 stores it.
    pub fn transposed(inputs: &[usize], outputs: &[usize], dtype: DType) -> Self {
        Linear {
            weight: random(&[inputs, outputs].concat(), dtype),
            bias: Some(Tensor::zeros(outputs, dtype)),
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
}

impl Embedding {
    pub fn new(count: usize, width: usize, dtype: DType) -> Self {
        Embedding { weight: random(&[count, width], dtype) }
    }

    pub fn forward(&self, ids: Tensor) -> Tensor {
        self.weight.take(0, ids)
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
    pub fn new(width: usize, epsilon: f64, dtype: DType) -> Self {
        RmsNorm { weight: Tensor::ones([width], dtype), epsilon }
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
    pub fn new(width: usize, epsilon: f64, dtype: DType) -> Self {
        LayerNorm { weight: Tensor::ones([width], dtype), bias: Tensor::zeros([width], dtype), epsilon }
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

fn random(shape: &[usize], dtype: DType) -> Tensor {
    (Tensor::randn(shape) * 0.02).cast(dtype)
}
