//! A mixture of experts.

use shardstep::{DType, Groups, Tensor, Tree};

use super::{
    dropout::Dropout,
    linear::{Linear, computed_in},
    mlp::Activation,
    router::{Router, Routing},
};

/// Gated MLPs of which each token passes through a few, as in Mixtral, whose names it has. Every token reaches each expert
/// that it chooses, however many others do.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct Experts<T = Tensor> {
    /// It chooses among them.
    #[tree(name = "gate")]
    pub router: Router<T>,
    /// From the width to `[experts, hidden]`. Only its chosen experts work on a token.
    #[tree(name = "experts.w1")]
    pub gate: Linear<T>,
    /// From the hidden size to `[experts, width]`.
    #[tree(name = "experts.w2")]
    pub down: Linear<T>,
    /// As the gate.
    #[tree(name = "experts.w3")]
    pub up: Linear<T>,
    /// What the gate passes through.
    pub activation: Activation,
    /// With `(limit, slope)`, gpt-oss's form takes the place of that: `gate * sigmoid(slope * gate) * (up + 1)`, where the gate is
    /// at most the limit, and `up` within it.
    pub clamp: Option<(f64, f64)>,
    /// In training, the input is multiplied by uniform noise that is at most this far from 1.
    pub jitter: f64,
}

/// The matrices `[experts, outputs, inputs]` of some experts, and the biases that come before their activation.
pub(super) struct Stacks<'a> {
    pub of: &'a Experts,
    /// The gate, `up` and `down`.
    pub matrices: [Tensor; 3],
    pub biases: [Option<Tensor>; 2],
}

impl Experts {
    /// Without biases and without jitter.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, experts: usize, chosen: usize, activation: Activation) -> Self {
        let stack = |outputs, inputs| {
            let mut stack = Linear::with_shapes(&[inputs], &[experts, outputs]).without_bias();
            stack.is_stack = true;
            stack
        };
        let router = Router::new(width, experts, chosen);
        let (gate, down, up) = (stack(hidden, width), stack(width, hidden), stack(hidden, width));
        Experts { router, gate, down, up, activation, clamp: None, jitter: 0.0 }
    }

    /// For `x [batch, tokens, width]`. The `dropout` only gives the jitter its random numbers.
    ///
    /// It sorts all tokens together, so every rank gets all of them. Where many tokens are split, [`Experts::dispatch`] moves less.
    #[track_caller]
    pub fn forward(&self, x: Tensor, dropout: &mut Dropout) -> Tensor {
        let x = dropout.jitter(x, self.jitter);
        let routing = self.router.forward(x);
        self.biased(self.stacks(computed_in(x)).answer(x, routing.choices, routing.shares), &routing)
            .cast(computed_in(x))
    }

    pub(super) fn stacks(&self, dtype: DType) -> Stacks<'_> {
        let biases = [self.gate.bias, self.up.bias].map(|bias| bias.map(|bias| bias.cast(dtype)));
        Stacks {
            of: self,
            matrices: [&self.gate, &self.up, &self.down].map(|stack| stack.matrix(dtype)),
            biases,
        }
    }

    /// The tokens' `answers`, with their shares of the last biases.
    pub(super) fn biased(&self, answers: Tensor, routing: &Routing) -> Tensor {
        self.down.bias.map_or(answers, |bias| {
            answers + (bias.take(0, routing.choices) * routing.shares.unsqueeze(-1)).sum(2)
        })
    }

    pub(super) fn count(&self) -> usize {
        self.gate.weight.dim(0).known().unwrap_or(0)
    }
}

impl Stacks<'_> {
    /// The weighted sum of each token's experts' answers, in the type of the `shares`.
    pub fn answer(&self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor {
        let [batch, length, width] = x.dims();
        let groups = choices.reshape([batch * length * self.of.router.chosen]).group_by(self.count());
        let answers = self.of_sorted(x.reshape([batch * length, width]), &groups);
        (answers.take(0, groups.places().reshape(choices.shape())) * shares.unsqueeze(-1)).sum(2)
    }

    /// The answer for each place of the `groups`, which sort the choices of `tokens [count, width]`.
    pub fn of_sorted(&self, tokens: Tensor, groups: &Groups) -> Tensor {
        let through =
            |rows: Tensor, stack: usize| rows.grouped_matmul(self.matrices[stack].transpose(1, 2), groups);
        let rows = tokens.take(0, groups.order() / self.of.router.chosen);
        let keys = groups.keys().minimum(self.count() - 1);
        let sums = [0, 1].map(|stack| through(rows, stack));
        let [gate, up] = [0, 1]
            .map(|stack| self.biases[stack].map_or(sums[stack], |bias| sums[stack] + bias.take(0, keys)));
        let hidden = match self.of.clamp {
            Some((limit, slope)) => {
                let gate = gate.minimum(limit);
                gate * (gate * slope).sigmoid() * (up.clamp(-limit, limit) + 1.0)
            }
            None => self.of.activation.forward(gate) * up,
        };
        through(hidden, 2)
    }

    pub fn count(&self) -> usize {
        self.matrices[0].dim(0).known().unwrap_or(1)
    }
}
