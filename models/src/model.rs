//! A language model of any supported family.

use shardstep::{DType, Tensor, Tree};

use crate::{
    Config,
    config::Family,
    dropout::Dropout,
    gpt2::Gpt2,
    history::History,
    layers::{Embedding, Init},
    llama::Llama,
};

/// A decoder-only transformer and its output head.
// Hidden, or the public pages of `Tree` and its kin would list it.
#[doc(hidden)]
#[derive(Tree)]
pub struct Model<T = Tensor> {
    pub(crate) config: Config,
    pub(crate) dtype: DType,
    decoder: Decoder<T>,
    /// `None` where the embedding is the head.
    lm_head: Option<Embedding<T>>,
}

/// The fields have the names that begin those of the stored weights.
#[derive(Tree)]
enum Decoder<T = Tensor> {
    Gpt2 { transformer: Gpt2<T> },
    Llama { model: Llama<T> },
}

impl Model {
    /// A model with random weights of type `dtype`.
    pub fn new(config: Config, dtype: DType) -> Self {
        let init = Init { dtype, deviation: config.deviation };
        let decoder = match config.family {
            Family::Gpt2(options) => Decoder::Gpt2 { transformer: Gpt2::new(&config, options, init) },
            Family::Llama(options) => Decoder::Llama { model: Llama::new(&config, options, init) },
        };
        let lm_head = (!config.tied).then(|| Embedding::new(config.vocab, config.width, init));
        Model { config, dtype, decoder, lm_head }
    }

    /// The logits `[batch, t, vocab]` for the token after each of `ids [batch, t]`.
    pub fn logits(&self, ids: Tensor) -> Tensor {
        self.head().logits(self.hidden(ids, History::Empty, &mut Dropout::default()))
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`, which follow `history`.
    pub(crate) fn hidden(&self, ids: Tensor, mut history: History, dropout: &mut Dropout) -> Tensor {
        let positions = history.positions(ids.dim(1), self.config.context);
        match &self.decoder {
            Decoder::Gpt2 { transformer } => transformer.forward(ids, positions, &mut history, dropout),
            Decoder::Llama { model } => model.forward(ids, positions, &mut history, dropout),
        }
    }

    pub(crate) fn head(&self) -> &Embedding {
        self.lm_head.as_ref().unwrap_or(match &self.decoder {
            Decoder::Gpt2 { transformer } => &transformer.wte,
            Decoder::Llama { model } => &model.embed_tokens,
        })
    }
}
