//! The step that takes a batch through the model, and what it keeps on the device between calls.

use shardstep::{Array, Create, DType, Dim, Job, Size, Step, Tensor, Tree};

use super::workload::{Tier, Workload};
use crate::{
    decoder::{
        memory::Memory,
        paged::{Addresses, PAGE, Paged, Places},
    },
    model::Model,
    nn::Dispatch,
    placement,
};

/// It takes the number of tokens that decode beside prompts, the most keys that any of those sees, and for a lone token its seat and its slots.
/// It gives logits `[lanes, answers, vocab]`.
pub(super) type Forward = Step<(&'static Model, &'static mut State, Inputs, Vec<Dim>, Dim, Vec<Dim>), Tensor>;

/// The fields of a token. Its id is negative if it is the latest of its seat.
pub(super) const ID: usize = 0;
pub(super) const POSITION: usize = 1;
pub(super) const LENGTH: usize = 2;
pub(super) const SEAT: usize = 3;

/// The fields for the pool with this number: the token's slot, and where the keys that it sees begin and end in its part's list.
pub(super) fn fields_of(pool: usize) -> [usize; 3] {
    [1, 2, 3].map(|field| SEAT + 3 * pool + field)
}

#[derive(Tree)]
pub(super) struct State<T = Tensor> {
    pub cache: Vec<Memory<T>>,
    /// The token that was chosen last for each seat, so that a step can start before the host has read that. The stages of a
    /// pipeline would have to wait for it, and so have none.
    pub latest: Option<T>,
}

/// Each upload takes the GPU some microseconds, so the fields of the tokens share one.
#[derive(Tree)]
pub(super) struct Inputs<T = Tensor> {
    /// `[lanes, fields, t]`.
    pub tokens: T,
    /// For each pool, the pages of the sequences that decode, end to end: `[lanes, pages]`.
    pub pages: Vec<T>,
    /// For each pool, the slots that the chunks of prompts see, end to end: `[lanes, keys]`.
    pub slots: Vec<T>,
    /// The tokens whose logits are wanted, `[lanes, answers]`. Where all decode, all are.
    pub answering: Option<T>,
    /// For recurrent layers, [where the chunks end](Paged::ends).
    pub ends: Option<T>,
}

impl Workload {
    /// Seat 0 and page 0 are those of padding.
    pub fn state<'a>(&self, job: &Job) -> Create<'a, State<Array>> {
        let memory = |index| {
            let layer = self.config.layer(index);
            Memory::paged(
                layer,
                [self.lanes, (self.pages(layer.window) + 1) * PAGE, self.seats + 1],
                self.dtype,
            )
        };
        job.create(|| State {
            cache: (0..self.config.layers).map(memory).collect(),
            latest: (placement::stages(job) == 1)
                .then(|| Tensor::zeros([self.lanes, self.seats + 1], DType::I64)),
        })
    }

    pub fn forward(&self, job: &Job, tier: Tier) -> Forward {
        let dispatch = if self.memory_limit.is_none() {
            placement::lane_dispatch(job, &self.config)
        } else {
            Dispatch::default()
        };
        let windows = self.windows();
        let forward = move |model: &Model,
                            state: &mut State,
                            inputs: Inputs,
                            decoding: Vec<Dim>,
                            keys: Dim,
                            places: Vec<Dim>| {
            let field = |field: usize| inputs.field(field);
            let latest = |latest: Tensor| field(ID).lt(0).select(latest.gather(1, field(SEAT)), field(ID));
            let (ids, paged) = (
                state.latest.map_or(field(ID), latest),
                inputs.paged(tier, &windows, decoding.first().copied(), keys, &places),
            );
            let hidden = model.paged(ids, [POSITION, LENGTH].map(field), paged, &mut state.cache, &dispatch);
            model.head(inputs.answering.map_or(hidden, |tokens| hidden.gather(1, tokens.unsqueeze(2))))
        };
        let mut step = job
            .step(forward)
            .names(["model", "state", "batch", "decoding", "keys", "places"])
            .size("keys", &Size::new("keys", 1..=self.length));
        if tier.mixes() {
            step = step.size("decoding.0", &Size::new("decoding", 0..=tier.decoding).hint(0));
        }
        let mut varying = vec![("tokens".to_owned(), 2, tier.tokens, tier.tokens)];
        for (pool, window) in self.windows().into_iter().enumerate() {
            let pages = tier.decoding * (window.unwrap_or(self.length).min(self.length).div_ceil(PAGE) + 1);
            let keys = self.read_keys(window);
            varying.push((format!("pages.{pool}"), 1, pages, pages));
            varying.extend(
                tier.reads().then(|| (format!("slots.{pool}"), 1, keys, (keys / 2).max(tier.tokens))),
            );
        }
        let lists = [("answering", tier.reads()), ("ends", tier.reads() && self.is_recurrent())]
            .into_iter()
            .filter(|list| list.1);
        varying.extend(lists.map(|(name, _)| (name.to_owned(), 1, self.seats.min(tier.tokens), 1)));
        for (name, dim, most, usual) in varying.into_iter().filter(|size| size.2 > 1) {
            step = step.vary(&format!("batch.{name}"), dim, &Size::new(name, 1..=most).hint(usual));
        }
        let counts = self.windows().into_iter().map(|window| (self.pages(window) + 1) * PAGE);
        for (at, count) in
            [self.seats + 1].into_iter().chain(counts).enumerate().filter(|_| self.is_lone(tier))
        {
            let path = format!("places.{at}");
            step = step.size(&path, &Size::new(&path, 0..count));
        }
        placement::pipeline(job).into_iter().fold(step, Step::pipeline)
    }
}

impl Inputs {
    fn field(&self, field: usize) -> Tensor {
        self.tokens.narrow(1, field, 1).squeeze(1)
    }

    fn paged(
        &self,
        tier: Tier,
        windows: &[Option<usize>],
        decoding: Option<Dim>,
        keys: Dim,
        lone: &[Dim],
    ) -> Paged {
        let places = |at: usize, listed: Tensor| {
            lone.get(at).map_or(Places::Listed(listed), |&place| Places::One(place))
        };
        let count = self.tokens.dim(2);
        let (decoding, reading) = match tier.reads() {
            true => (decoding, Some(decoding.map_or(count, |decoding| count - decoding))),
            false => (Some(count), None),
        };
        let mut paged = Paged {
            decoding,
            reading,
            seats: places(0, self.field(SEAT)),
            ends: self.ends,
            addresses: Vec::new(),
        };
        for (pool, &window) in windows.iter().enumerate() {
            let [written, first, end] = fields_of(pool).map(|field| self.field(field));
            let [first, end] = [first, end].map(|bound| paged.parts(bound));
            let keys = window.map_or(keys, |window| keys.min(window));
            let of_decoding = first[0].zip(end[0]).map(|(first, end)| {
                // All sequences end at the last key, so that attention only has to skip the start of each.
                let at = (Tensor::arange(keys) + (end - keys).unsqueeze(2)).maximum(0);
                let page = self.pages[pool].unsqueeze(1).gather(2, at / PAGE);
                [(page - at / PAGE) * PAGE + at, first - end + keys]
            });
            let of_reading = first[1].zip(end[1]).map(|(first, end)| [self.slots[pool], first, end]);
            paged
                .addresses
                .push((window, Addresses { written: places(1 + pool, written), of_decoding, of_reading }));
        }
        paged
    }
}
