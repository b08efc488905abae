//! The gated MLP, alone and as a mixture of experts.

use shardstep::{Tensor, Tree};

use super::{
    dropout::Dropout,
    linear::{Linear, computed_in, initial},
    norms::widened,
};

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
        let gate = self.activation.forward(self.gate_proj.forward(x));
        self.down_proj.forward(gate * self.up_proj.forward(x))
    }
}

/// Gated MLPs of which each token passes through a few, as in Mixtral, whose names it has. Every token reaches each expert
/// that it chooses, however many others do.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct Experts<T = Tensor> {
    /// A score for each expert.
    #[tree(name = "gate")]
    pub router: Linear<T>,
    /// `[experts, hidden, width]`.
    #[tree(name = "experts.w1.weight")]
    pub gate: T,
    /// `[experts, width, hidden]`.
    #[tree(name = "experts.w2.weight")]
    pub down: T,
    /// `[experts, hidden, width]`.
    #[tree(name = "experts.w3.weight")]
    pub up: T,
    /// How many experts each token chooses.
    pub chosen: usize,
    /// What the gate passes through.
    pub activation: Activation,
    /// In training, the input is multiplied by uniform noise that is at most this far from 1.
    pub jitter: f64,
}

impl Experts {
    /// Without biases and without jitter.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, experts: usize, chosen: usize, activation: Activation) -> Self {
        let stack = |outputs, inputs| initial([experts, outputs, inputs], inputs);
        let router = Linear::new(width, experts).without_bias();
        let (gate, down, up) = (stack(hidden, width), stack(width, hidden), stack(hidden, width));
        Experts { router, gate, down, up, chosen, activation, jitter: 0.0 }
    }

    /// For `x [batch, tokens, width]`. The `dropout` only gives the jitter its random numbers.
    #[track_caller]
    pub fn forward(&self, x: Tensor, dropout: &mut Dropout) -> Tensor {
        let (x, [batch, length, width]) = (dropout.jitter(x, self.jitter), x.dims());
        let (tokens, dtype) = (batch * length, computed_in(x));
        // The softmax of the top scores equals the top of all scores' softmax, scaled to add up to 1.
        let (scores, choices) = self.router.forward(x).topk(self.chosen, -1);
        let shares = widened(scores).softmax(-1).unsqueeze(-1);
        let groups = choices.reshape([tokens * self.chosen]).group_by(self.gate.dim(0).known().unwrap_or(0));
        let through =
            |rows: Tensor, stack: Tensor| rows.grouped_matmul(stack.cast(dtype).transpose(1, 2), &groups);
        let rows = x.reshape([tokens, width]).take(0, groups.order() / self.chosen);
        let answers =
            through(self.activation.forward(through(rows, self.gate)) * through(rows, self.up), self.down);
        (answers.take(0, groups.places().reshape(choices.shape())) * shares).sum(2).cast(dtype)
    }
}
