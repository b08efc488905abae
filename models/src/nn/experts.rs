//! A mixture of experts.

use shardstep::{Groups, Tensor, Tree};

use super::{
    dropout::Dropout,
    linear::{Linear, computed_in, initial},
    mlp::Activation,
    norms::widened,
};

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
    ///
    /// It sorts all tokens together, so every rank gets all of them. Where many tokens are split, [`Experts::dispatch`] moves less.
    #[track_caller]
    pub fn forward(&self, x: Tensor, dropout: &mut Dropout) -> Tensor {
        let x = dropout.jitter(x, self.jitter);
        let (choices, shares) = self.route(x);
        self.answer(x, choices, shares).cast(computed_in(x))
    }

    /// The experts that each token chooses, and their shares in its answer. Both are `[.., chosen]`.
    pub(super) fn route(&self, x: Tensor) -> (Tensor, Tensor) {
        // The softmax of the top scores equals the top of all scores' softmax, scaled to add up to 1.
        let (scores, choices) = self.router.forward(x).topk(self.chosen, -1);
        (choices, widened(scores).softmax(-1))
    }

    /// The weighted sum of each token's experts' answers, in the type of the `shares`.
    pub(super) fn answer(&self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor {
        let [batch, length, width] = x.dims();
        let groups = choices.reshape([batch * length * self.chosen]).group_by(self.count());
        let answers = self.of_sorted(x.reshape([batch * length, width]), &groups);
        (answers.take(0, groups.places().reshape(choices.shape())) * shares.unsqueeze(-1)).sum(2)
    }

    /// The answer for each place of the `groups`, which sort the choices of `tokens [count, width]`.
    pub(super) fn of_sorted(&self, tokens: Tensor, groups: &Groups) -> Tensor {
        let through = |rows: Tensor, stack: Tensor| {
            rows.grouped_matmul(stack.cast(computed_in(tokens)).transpose(1, 2), groups)
        };
        let rows = tokens.take(0, groups.order() / self.chosen);
        through(self.activation.forward(through(rows, self.gate)) * through(rows, self.up), self.down)
    }

    pub(super) fn count(&self) -> usize {
        self.gate.dim(0).known().unwrap_or(0)
    }
}
