//! A pass over a paged cache. Each row of the batch, a *lane*, has a cache of its own. Its tokens are first one for each sequence
//! that decodes, and then chunks of prompts end to end.

use shardstep::{AttentionOptions, Dim, Tensor, Tree};

use super::{memory::Memory, sequences::Mix};
use crate::{
    config::layer::LayerConfig,
    nn::{DeltaNet, DeltaState},
};

/// The tokens in a page.
pub(crate) const PAGE: usize = 16;

pub(crate) struct Paged {
    /// How many tokens decode, if any can.
    pub decoding: Option<Dim>,
    /// How many then are of prompts, if any can be.
    pub reading: Option<Dim>,
    /// Which recurrent state each token has.
    pub seats: Places,
    /// With such states, where each chunk ends among the tokens of prompts, `[lanes, chunks]`. Padding has 0. Only the first chunk
    /// may go on from an earlier one.
    pub ends: Option<Tensor>,
    /// Where the keys lie for the layers with each window.
    pub addresses: Vec<(Option<usize>, Addresses)>,
}

/// A position for each token.
#[derive(Clone, Copy)]
pub(crate) enum Places {
    /// `[lanes, t]`.
    Listed(Tensor),
    /// That of a lone token. As it is a size, the kernels that make its values can store them there, which saves a scatter.
    One(Dim),
}

/// A *slot* is the place of one token along the layers' tables.
pub(crate) struct Addresses {
    /// The slot of each token.
    pub written: Places,
    /// The slots that each decoding token sees, `[lanes, decoding, keys]`, which begin at the second tensor's position.
    pub of_decoding: Option<[Tensor; 2]>,
    /// The slots that any token of a prompt sees, `[lanes, keys]`, and for each the first and the end of its own among those.
    pub of_reading: Option<[Tensor; 3]>,
}

impl Paged {
    fn addresses(&self, layer: &LayerConfig) -> &Addresses {
        let own = self.addresses.iter().find(|(window, _)| *window == layer.window);
        &own.unwrap_or(&self.addresses[0]).1
    }

    /// The tokens of `x [lanes, t, ..]` that decode, and those of prompts.
    pub fn parts(&self, x: Tensor) -> [Option<Tensor>; 2] {
        let start = self.decoding.unwrap_or_else(|| 0.into());
        [
            self.decoding.map(|count| x.narrow(1, 0, count)),
            self.reading.map(|count| x.narrow(1, start, count)),
        ]
    }

    /// Stores the `new` keys and values `[lanes, heads, t, size]`, and gives all of the cache's.
    pub(super) fn remember(&self, layer: &LayerConfig, memory: &mut Memory, new: &[Tensor]) -> Vec<Tensor> {
        let Some(table) = memory.tables().next() else { return Vec::new() };
        let (joined, size) = (Tensor::cat(new, 3), new[0].dim(3));
        *table = match self.addresses(layer).written {
            Places::Listed(slots) => table.scatter(2, slots.unsqueeze(1).unsqueeze(3), joined),
            Places::One(slot) => table.update(2, slot, joined),
        };
        (0..new.len()).map(|part| table.narrow(3, size * part, size)).collect()
    }

    /// What the `queries [lanes, t, ..]` take from the `tables`.
    pub(super) fn attend(
        &self,
        layer: &LayerConfig,
        queries: Tensor,
        tables: &[Tensor],
        mix: Mix,
        options: AttentionOptions,
    ) -> Tensor {
        let (Addresses { of_decoding, of_reading, .. }, [decoding, reading]) =
            (self.addresses(layer), self.parts(queries));
        let decoded = decoding.zip(*of_decoding).map(|(queries, [slots, first])| {
            let slots = slots.unsqueeze(2).unsqueeze(4);
            let seen = Vec::from_iter(tables.iter().map(|table| table.unsqueeze(1).gather(3, slots)));
            mix(queries.unsqueeze(2), &seen, options.first_key(first)).squeeze(2)
        });
        let read = reading.zip(*of_reading).map(|(queries, [slots, first, end])| {
            let slots = slots.unsqueeze(1).unsqueeze(3);
            let seen = Vec::from_iter(tables.iter().map(|table| table.gather(2, slots)));
            let [first, end] =
                [first, end].map(|x| (3..queries.shape().len()).fold(x.unsqueeze(2), |x, _| x.unsqueeze(1)));
            mix(queries, &seen, options.mask(move |_, key| key.ge(first) & key.lt(end)))
        });
        Tensor::cat(Vec::from_iter(decoded.into_iter().chain(read)), 1)
    }

    /// What a recurrent layer makes of `x [lanes, t, width]`, given all `states [lanes, seats, ..]`.
    pub(super) fn recur(
        &self,
        layer: &DeltaNet,
        states: &mut DeltaState,
        x: Tensor,
        positions: Tensor,
    ) -> Tensor {
        let seats = match self.seats {
            Places::Listed(seats) => seats,
            Places::One(seat) => {
                let mut own = states.map_tensors(|_, all| all.narrow(1, seat, 1).squeeze(1));
                let y = layer.forward(x, positions, Some(&mut own));
                *states = states.zip_tensors(&own, |_, all, own| all.update(1, seat, own.unsqueeze(1)));
                return y;
            }
        };
        let index =
            |seats: Tensor, all: Tensor| (2..all.shape().len()).fold(seats, |seats, _| seats.unsqueeze(-1));
        let of = |states: &DeltaState, seats: Tensor| {
            states.map_tensors(|_, all| all.gather(1, index(seats, all)))
        };
        let with = |states: &DeltaState, seats: Tensor, own: DeltaState| {
            states.zip_tensors(&own, |_, all, own| all.scatter(1, index(seats, all), own))
        };
        let [x, positions, seats] = [x, positions, seats].map(|x| self.parts(x));
        let part = |at: usize| Some((x[at]?, positions[at]?, seats[at]?));
        let decoded = part(0).map(|(x, positions, seats)| {
            // Each sequence is a row of the layer's batch.
            let merged = |x: Tensor| {
                x.reshape([&[x.dim(0) * x.dim(1)], x.shape().get(2..).unwrap_or_default()].concat())
            };
            let parted =
                |x: Tensor| x.reshape([&seats.shape(), x.shape().get(1..).unwrap_or_default()].concat());
            let mut own = of(states, seats).map_tensors(|_, own| merged(own));
            let y = layer.forward(merged(x).unsqueeze(1), merged(positions).unsqueeze(1), Some(&mut own));
            *states = with(states, seats, own.map_tensors(|_, own| parted(own)));
            parted(y.squeeze(1))
        });
        let read = part(1).zip(self.ends).map(|((x, positions, seats), ends)| {
            let (first, last) = (
                of(states, seats.narrow(1, 0, 1)).map_tensors(|_, own| own.squeeze(1)),
                (ends - 1).maximum(0),
            );
            let (y, own) = layer.forward_to(x, positions, first, last);
            *states = with(states, ends.gt(0).select(seats.gather(1, last), 0), own);
            y
        });
        Tensor::cat(Vec::from_iter(decoded.into_iter().chain(read)), 1)
    }
}
