//! Mixtral's layer of experts. Every token reaches each expert that it chooses, however many others do.

use shardstep::{DType, Tensor, Tree};

use crate::{
    Config,
    config::{Activation, Routing},
    dropout::Dropout,
    layers::{Init, Linear},
};

#[derive(Tree)]
pub(crate) struct Mixture<T = Tensor> {
    gate: Linear<T>,
    experts: Experts<T>,
    routing: Routing,
    activation: Activation,
}

/// The gate, down and up matrices, each `[experts, outputs, inputs]`.
#[derive(Tree)]
struct Experts<T = Tensor> {
    w1: Linear<T>,
    w2: Linear<T>,
    w3: Linear<T>,
}

impl Mixture {
    pub fn new(&Config { width, hidden, activation, .. }: &Config, routing: Routing, init: Init) -> Self {
        let stack = |outputs, inputs| Linear::new(&[routing.experts, outputs], &[inputs], false, init);
        Mixture {
            gate: Linear::new(&[routing.experts], &[width], false, init),
            experts: Experts { w1: stack(hidden, width), w2: stack(width, hidden), w3: stack(hidden, width) },
            routing,
            activation,
        }
    }

    /// For `x [batch, t, width]`.
    pub fn forward(&self, x: Tensor, dropout: &mut Dropout) -> Tensor {
        let x = dropout.jitter(x, self.routing.jitter);
        let (Routing { experts, chosen, .. }, Experts { w1, w2, w3 }) = (self.routing, &self.experts);
        let tokens = x.dim(0) * x.dim(1);
        // The softmax of the top scores equals the top of all scores' softmax, scaled to add up to 1.
        let (scores, choices) = self.gate.forward("btw,ew->bte", x).topk(chosen, -1);
        let shares = scores.cast(DType::F32).softmax(-1).unsqueeze(-1);
        let groups = choices.reshape([tokens * chosen]).group_by(experts);
        let through =
            |rows: Tensor, stack: &Linear| rows.grouped_matmul(stack.weight.transpose(1, 2), &groups);
        let rows = x.reshape([tokens, x.dim(2)]).take(0, groups.order() / chosen);
        let answers = through(self.activation.forward(through(rows, w1)) * through(rows, w3), w2);
        (answers.take(0, groups.places().reshape(choices.shape())) * shares).sum(2).cast(x.dtype())
    }
}
