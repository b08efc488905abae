//! A language model of any supported family, and its passes.

use shardstep::{Array, AttentionOptions, DType, Dim, Tensor, Tree};

use crate::{
    config::{Config, Family},
    context::{Context, Wrapper},
    gpt2::Gpt2,
    llama::Llama,
    nn::{Dispatch, Dropout, Embedding, KvCache, Linear},
};

/// A decoder-only transformer and its output head, as a tree with the paths of its Hugging Face checkpoint.
///
/// It is made of the layers of [`nn`](crate::nn), so [`Tree::visit`] finds and changes those. In plans, and for
/// [`Step::recompute`](shardstep::Step::recompute), its layers have the scopes `layers.0` and so on.
#[derive(Tree)]
pub struct Model<T = Tensor> {
    pub(crate) config: Config,
    #[tree(name = "")]
    decoder: Decoder<T>,
    /// `None` where the embedding is the head.
    lm_head: Option<Linear<T>>,
}

/// The fields have the names that begin those of the stored weights.
#[derive(Tree)]
enum Decoder<T = Tensor> {
    Gpt2 { transformer: Gpt2<T> },
    Llama { model: Llama<T> },
}

/// The keys and values of a [`Model`]'s earlier tokens. A step takes it by `&mut`.
#[derive(Tree)]
pub struct Cache<T = Tensor> {
    #[tree(name = "")]
    layers: Vec<KvCache<T>>,
}

/// A forward pass that has not run yet. [`Model::pass`] begins one.
#[must_use]
pub struct Pass<'a> {
    model: &'a Model,
    ids: Tensor,
    cache: Option<(&'a mut Cache, Dim)>,
    padding: Option<Tensor>,
    dropout: Dropout,
    dispatch: Dispatch,
    wrapper: Wrapper<'a>,
}

impl<T> Model<T> {
    /// Its sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    fn embedding(&self) -> &Embedding<T> {
        match &self.decoder {
            Decoder::Gpt2 { transformer } => &transformer.wte,
            Decoder::Llama { model } => &model.embed_tokens,
        }
    }
}

impl Model<Array> {
    /// The type that it computes in, which is that of its embedding.
    pub fn dtype(&self) -> DType {
        self.embedding().weight.dtype()
    }
}

impl Model {
    /// For a constructor, a model with random weights of type `dtype`, drawn as transformers draws them.
    pub fn new(config: Config, dtype: DType) -> Self {
        let decoder = match config.family {
            Family::Gpt2(options) => Decoder::Gpt2 { transformer: Gpt2::new(&config, options) },
            Family::Llama(options) => Decoder::Llama { model: Llama::new(&config, options) },
        };
        let lm_head = (!config.tied).then(|| Linear::new(config.width, config.vocab).without_bias());
        let mut model = Model { config, decoder, lm_head }.map_tensors(|path, old| {
            // Each of GPT-2's layers adds to the hidden state twice, and all together start as large as one would.
            let shrinking = if path.ends_with(".c_proj.weight") { 2.0 * config.layers as f64 } else { 1.0 };
            match old.shape() {
                shape if path.ends_with(".bias") => Tensor::zeros(shape, dtype),
                shape if shape.len() > 1 => {
                    (Tensor::randn(shape) * (config.deviation / shrinking.sqrt())).cast(dtype)
                }
                _ => old.cast(dtype),
            }
        });
        model.visit(|_, table: &mut Embedding| {
            *table = table.padding_id.into_iter().fold(table.clone(), Embedding::padded)
        });
        model
    }

    /// The logits `[batch, t, vocab]` for the token after each of `ids [batch, t]`.
    pub fn logits(&self, ids: Tensor) -> Tensor {
        self.pass(ids).logits()
    }

    /// Begins a pass over `ids [batch, t]`, for one that needs a cache, padding, dropout or hidden states.
    pub fn pass(&self, ids: Tensor) -> Pass<'_> {
        let wrapper = Box::new(|_, x, layer: &mut dyn FnMut(Tensor) -> Tensor| layer(x));
        Pass {
            model: self,
            ids,
            cache: None,
            padding: None,
            dropout: Dropout::default(),
            dispatch: Dispatch::default(),
            wrapper,
        }
    }

    /// The logits `[.., vocab]` of any last `hidden` states `[.., width]`.
    pub fn head(&self, hidden: Tensor) -> Tensor {
        self.lm_head.as_ref().map_or_else(|| self.embedding().logits(hidden), |head| head.forward(hidden))
    }
}

impl Cache {
    /// For a constructor, room for `capacity` tokens in each of so many `rows`. Its tensors are
    /// `[rows, key heads, capacity, size]`.
    pub fn new(config: &Config, rows: usize, capacity: usize, dtype: DType) -> Self {
        Cache {
            layers: vec![
                KvCache::new(rows, config.kv_heads, capacity, config.head_dim, dtype);
                config.layers
            ],
        }
    }
}

impl<'a> Pass<'a> {
    /// The tokens follow `past` others in each row of `cache`, and join those.
    pub fn cache(self, cache: &'a mut Cache, past: Dim) -> Self {
        Pass { cache: Some((cache, past)), ..self }
    }

    /// Each row begins with so many tokens of padding, `counts [batch]`, which nothing attends to and which have no position.
    /// Padding at a row's end needs no mention, as it changes nothing before it.
    pub fn padding(self, counts: Tensor) -> Self {
        Pass { padding: Some(counts), ..self }
    }

    /// The embeddings and each block's outputs pass through `dropout`.
    pub fn dropout(self, dropout: Dropout) -> Self {
        Pass { dropout, ..self }
    }

    /// Layers of experts work on each rank's own tokens, as [`Experts::dispatch`](crate::nn::Experts::dispatch) does.
    pub fn dispatch(self, dispatch: Dispatch) -> Self {
        Pass { dispatch, ..self }
    }

    /// Has `wrapper` stand for each layer. It gets the layer's number, its input and the layer itself, and gives the output.
    /// So `|_, x, layer| layer(x)` changes nothing, and others can keep, steer or skip.
    pub fn wrap_layers(
        self,
        wrapper: impl FnMut(usize, Tensor, &mut dyn FnMut(Tensor) -> Tensor) -> Tensor + 'a,
    ) -> Self {
        Pass { wrapper: Box::new(wrapper), ..self }
    }

    /// Runs it, and gives the logits `[batch, t, vocab]`.
    pub fn logits(self) -> Tensor {
        self.model.head(self.hidden())
    }

    /// Runs it, and gives the last hidden states `[batch, t, width]`, after the final norm.
    pub fn hidden(self) -> Tensor {
        let Pass { model, ids, cache, padding, dropout, dispatch, wrapper } = self;
        let (config, mut options) = (&model.config, AttentionOptions::new().causal());
        let mut positions = Tensor::arange(ids.dim(1)).unsqueeze(0);
        if let Some((cache, past)) = &cache {
            if cache.layers.len() != config.layers {
                let (own, needed) = (cache.layers.len(), config.layers);
                return Tensor::mistake(
                    "pass",
                    format!("the cache has {own} layers, and the model {needed}"),
                );
            }
            positions += *past;
        }
        if let Some(counts) = padding {
            // Padding lies before a row's start, and a finished row runs on past its end with the others.
            positions = (positions - counts.unsqueeze(1)).clamp(0, config.context - 1);
            options = options.first_key(counts);
        }
        let cache = cache.map(|(cache, past)| (&mut cache.layers[..], past));
        let context = &mut Context { positions, options, cache, dropout, dispatch, wrapper };
        match &model.decoder {
            Decoder::Gpt2 { transformer } => transformer.forward(ids, context),
            Decoder::Llama { model } => model.forward(ids, context),
        }
    }
}
