//! The gated MLP.

use shardstep::{Tensor, Tree};

use super::linear::{Input, Linear};

/// The function within an MLP. Each is the op of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Tree)]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::gelu`].
    Gelu,
    /// [`Tensor::gelu_tanh`].
    GeluTanh,
    /// [`Tensor::relu`].
    Relu,
    /// [`Tensor::silu`].
    Silu,
}

impl Activation {
    /// The function of each element.
    #[track_caller]
    pub fn forward(self, x: Tensor) -> Tensor {
        match self {
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
        }
    }
}

/// `down(activation(gate(x)) * up(x))`, as in Llama.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct GatedMlp<T = Tensor> {
    /// From the width to the hidden size.
    pub gate_proj: Linear<T>,
    /// Likewise.
    pub up_proj: Linear<T>,
    /// Back to the width.
    pub down_proj: Linear<T>,
    /// What the gate passes through.
    #[tree(default = Activation::Silu)]
    pub activation: Activation,
}

impl GatedMlp {
    /// Its layers have biases.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, activation: Activation) -> Self {
        let (gate_proj, up_proj) = (Linear::new(width, hidden), Linear::new(width, hidden));
        GatedMlp { gate_proj, up_proj, down_proj: Linear::new(hidden, width), activation }
    }

    /// For `x [.., width]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let [for_gate, for_up] = Input::shared([Some(&self.gate_proj), Some(&self.up_proj)], x);
        let gate = self.activation.forward(self.gate_proj.forward_from(for_gate));
        self.down_proj.forward(gate * self.up_proj.forward_from(for_up))
    }
}
