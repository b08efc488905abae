//! The two traced functions of generation, and what they keep on the device between calls.

use shardstep::{DType, Dim, Tensor, Tree};

use super::sampling::Sampling;
use crate::{config::Config, model::Model, nn::Dispatch, pass::Cache};

/// Stands for the token of a row whose numbers are no longer finite.
const NO_TOKEN: i64 = -1;

/// What both functions are traced with.
pub(super) struct Settings {
    pub sampling: Sampling,
    pub dispatch: Dispatch,
}

/// What sets the rows of a batch apart. Each tensor is `[batch]`.
#[derive(Tree)]
pub(super) struct Rows<T = Tensor> {
    /// How much padding precedes the prompt.
    pub padding: T,
    /// The random key of the latest token.
    pub key: T,
    /// How many tokens it has, once all that are known have been read.
    pub length: T,
}

#[derive(Tree)]
pub(super) struct State<T = Tensor> {
    pub cache: Cache<T>,
    rows: Rows<T>,
    /// The latest token of each row, which the cache does not hold yet.
    token: T,
}

impl State {
    pub fn new(config: &Config, batch: usize, capacity: usize, dtype: DType) -> Self {
        let zeros = || Tensor::zeros([batch], DType::I64);
        let cache = Cache::new(config, batch, capacity, dtype);
        State { cache, rows: Rows { padding: zeros(), key: zeros(), length: zeros() }, token: zeros() }
    }

    /// Reads `ids [batch, t]`, the part of the prompts after `past` tokens, and chooses the next tokens.
    pub fn prefill(
        &mut self,
        model: &Model,
        settings: &Settings,
        ids: Tensor,
        rows: Rows,
        past: Dim,
    ) -> Tensor {
        self.rows = rows;
        self.advance(model, settings, ids, past)
    }

    /// Reads the latest tokens, which follow `past` others, and chooses the next ones.
    pub fn decode(&mut self, model: &Model, settings: &Settings, past: Dim) -> Tensor {
        self.rows.key += 1;
        self.rows.length += 1;
        self.advance(model, settings, self.token.unsqueeze(1), past)
    }

    fn advance(&mut self, model: &Model, settings: &Settings, ids: Tensor, past: Dim) -> Tensor {
        let hidden = model
            .pass(ids)
            .cache(&mut self.cache, past)
            .padding(self.rows.padding)
            .lengths(self.rows.length.unsqueeze(1))
            .dispatch(settings.dispatch.clone())
            .hidden();
        let last = hidden.narrow(1, ids.dim(1) - 1, 1);
        self.token = settings.sampling.choose(model.head(last).squeeze(1), self.rows.key);
        let finite = last.abs().max([1, 2]).lt(f32::INFINITY);
        finite.select(self.token, NO_TOKEN)
    }
}
