//! A forward pass of a model, and the cache that it may have.

use shardstep::{DType, Dim, Tensor, Tree};

use crate::{
    config::Config,
    decoder::{
        context::{Context, Wrapper},
        memory::Memory,
        paged::Paged,
        sequences::{Layout, Sequences},
    },
    model::Model,
    nn::{Dispatch, Dropout, Routing},
};

/// What a [`Model`] keeps of its earlier tokens. A step takes it by `&mut`.
#[derive(Tree)]
pub struct Cache<T = Tensor> {
    #[tree(name = "")]
    layers: Vec<Memory<T>>,
    capacity: usize,
}

/// A forward pass that has not run yet. [`Model::pass`] begins one.
#[must_use]
pub struct Pass<'a> {
    model: &'a Model,
    ids: Tensor,
    cache: Option<(&'a mut Cache, Dim)>,
    padding: Option<Tensor>,
    positions: Option<Tensor>,
    lengths: Option<Tensor>,
    dropout: Dropout,
    dispatch: Dispatch,
    wrapper: Wrapper<'a>,
    routings: Option<&'a mut Vec<Routing>>,
}

impl Cache {
    /// For a constructor, room for `capacity` tokens in each of so many `rows`. Keys and values are `[rows, key heads, capacity, size]`.
    /// A layer with a window keeps only that, latent attention only its latents, and a recurrent layer only its state.
    pub fn new(config: &Config, rows: usize, capacity: usize, dtype: DType) -> Self {
        let memory = |index| {
            let layer = config.layer(index);
            Memory::new(layer, [rows, layer.window.unwrap_or(capacity).min(capacity)], rows, dtype)
        };
        Cache { layers: (0..config.layers).map(memory).collect(), capacity }
    }
}

impl Model {
    /// Begins a pass over `ids [batch, t]`, for one that needs a cache, padding, dropout or hidden states.
    pub fn pass(&self, ids: Tensor) -> Pass<'_> {
        let wrapper = Box::new(|_, x, layer: &mut dyn FnMut(Tensor) -> Tensor| layer(x));
        let (padding, positions, lengths, dropout, dispatch) = Default::default();
        Pass {
            model: self,
            ids,
            cache: None,
            padding,
            positions,
            lengths,
            dropout,
            dispatch,
            wrapper,
            routings: None,
        }
    }
}

impl Model {
    /// The last hidden states of `ids [lanes, t]` at these `positions` in sequences of these `lengths`, whose `memories` are `paged`.
    pub(crate) fn paged(
        &self,
        ids: Tensor,
        [positions, lengths]: [Tensor; 2],
        paged: Paged,
        memories: &mut [Memory],
        dispatch: &Dispatch,
    ) -> Tensor {
        let Pass { dropout, wrapper, .. } = self.pass(ids);
        let sequences = &Sequences { positions, lengths: Some(lengths), layout: Layout::Paged(paged) };
        self.hidden(
            ids,
            &mut Context { sequences, dispatch, memories, dropout, wrapper, routings: &mut Vec::new() },
        )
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

    /// Each row holds several sequences end to end. `positions [batch, t]` has each token's place in its own, so one begins at
    /// each 0. No token sees another sequence. It goes with neither a cache nor padding.
    pub fn documents(self, positions: Tensor) -> Self {
        Pass { positions: Some(positions), ..self }
    }

    /// How long each token's whole sequence is, `[batch, t or 1]`. LongRoPE chooses its frequencies by that. By default it is as
    /// long as the longest in its row of this pass.
    pub fn lengths(self, lengths: Tensor) -> Self {
        Pass { lengths: Some(lengths), ..self }
    }

    /// Adds to `routings` where each layer of experts has sent the tokens, which a balancing loss needs.
    pub fn routings(self, routings: &'a mut Vec<Routing>) -> Self {
        Pass { routings: Some(routings), ..self }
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
        let Pass { model, ids, cache, padding, positions, lengths, dropout, dispatch, wrapper, routings } =
            self;
        let (config, past) = (&model.config, cache.as_ref().map(|(_, past)| *past));
        let (memories, capacity) =
            cache.map_or((&mut [][..], 0), |(cache, _)| (&mut cache.layers[..], cache.capacity));
        if past.is_some() && memories.len() != config.layers {
            return Tensor::mistake(
                "pass",
                format!("the cache has {} layers, and the model {}", memories.len(), config.layers),
            );
        }
        let sequences = match positions {
            Some(_) if past.is_some() || padding.is_some() => {
                return Tensor::mistake("pass", "documents go with neither a cache nor padding");
            }
            Some(positions) => Sequences { positions, lengths, layout: Layout::Documents },
            None => {
                let positions =
                    past.into_iter().fold(Tensor::arange(ids.dim(1)).unsqueeze(0), |own, past| own + past);
                // Padding lies before a row's start, and a finished row runs on past its end with the others.
                let positions = padding.map_or(positions, |counts| {
                    (positions - counts.unsqueeze(1)).clamp(0, config.context - 1)
                });
                Sequences { positions, lengths, layout: Layout::Rows { padding, past, capacity } }
            }
        };
        let mut unwanted = Vec::new();
        let routings = routings.unwrap_or(&mut unwanted);
        model.hidden(
            ids,
            &mut Context { sequences: &sequences, dispatch: &dispatch, memories, dropout, wrapper, routings },
        )
    }
}
