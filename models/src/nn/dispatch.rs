//! Expert parallelism: each token goes to the ranks that have its experts, and their answers come back.

use shardstep::{DType, Dim, Job, Placement, Reduce, Tensor};

use super::{
    dropout::Dropout,
    experts::{Experts, Stacks},
    linear::computed_in,
    router::Routing,
};

/// A mesh axis of several ranks, and its size.
type Axis = (String, usize);

/// How the tokens and the weights of [`Experts`] are split over a job's mesh.
#[derive(Clone, Debug, Default)]
pub struct Dispatch {
    tokens: Vec<(usize, Axis)>,
    experts: Option<Axis>,
    hidden: Option<Axis>,
}

impl Dispatch {
    /// `tokens` has each dimension of `[batch, tokens]` that is split, with its axis, and the outer cuts first. The axis
    /// `experts` splits the experts, and `hidden` the hidden size of each. Axes that the mesh lacks split nothing.
    pub fn new(job: &Job, tokens: &[(usize, &str)], experts: &str, hidden: &str) -> Self {
        let axis = |name: &str| Some((name.to_owned(), job.axis_size(name).filter(|&size| size > 1)?));
        let tokens = tokens.iter().filter_map(|&(dim, name)| Some((dim, axis(name)?))).collect();
        Dispatch { tokens, experts: axis(experts), hidden: axis(hidden) }
    }

    fn suits(&self, experts: &Experts, dtype: DType) -> bool {
        let shares_tokens = |axis: &Axis| {
            self.tokens.iter().any(|(_, own)| own == axis) && experts.count().is_multiple_of(axis.1)
        };
        // The parts of a sum can overflow `f16` where the sum does not.
        !self.tokens.is_empty()
            && self.experts.as_ref().is_none_or(shares_tokens)
            && (self.hidden.is_none() || dtype != DType::F16)
    }

    /// `tensor`, padded so that all ranks have equally many tokens.
    fn evened(&self, tensor: Tensor) -> Tensor {
        (0..2).fold(tensor, |tensor, dim| {
            let ranks: usize =
                self.tokens.iter().filter(|split| split.0 == dim).map(|(_, axis)| axis.1).product();
            let len = tensor.dim(dim as isize);
            let missing = (len + (ranks - 1)) / ranks * ranks - len;
            if missing.known() == Some(0) { tensor } else { tensor.pad(dim as isize, 0, missing) }
        })
    }

    /// This rank's part of a stack of matrices, whose hidden size is the dimension `hidden`.
    fn own_part(&self, stack: Tensor, hidden: usize) -> Tensor {
        let splits = [(0, &self.experts), (hidden, &self.hidden)]
            .into_iter()
            .filter_map(|(dim, axis)| Some((dim, axis.as_ref()?)));
        stack.local(splits.fold(Placement::new(), |placement, (dim, axis)| placement.shard(dim, &axis.0)))
    }
}

impl Experts {
    /// As [`Experts::forward`], but each rank sorts only its own tokens. If the experts are split too, a token goes once to each rank
    /// that has any of its experts, by an all-to-all whose counts stay on the device.
    ///
    /// For that the experts' axis must also split the tokens, and divide the number of experts. Otherwise this is `forward`.
    #[track_caller]
    pub fn dispatch(&self, x: Tensor, dropout: &mut Dropout, dispatch: &Dispatch) -> Tensor {
        let x = dropout.jitter(x, self.jitter);
        self.answer(x, &self.router.forward(x), dispatch)
    }

    /// The same for a `routing` that you have made yourself, and without jitter.
    #[track_caller]
    pub fn answer(&self, x: Tensor, routing: &Routing, dispatch: &Dispatch) -> Tensor {
        let (dtype, &Routing { choices, shares, .. }) = (computed_in(x), routing);
        let Stacks { matrices, biases, .. } = self.stacks(dtype);
        if !dispatch.suits(self, dtype) {
            return self
                .biased(Stacks { of: self, matrices, biases }.answer(x, choices, shares), routing)
                .cast(dtype);
        }
        let by_token = dispatch
            .tokens
            .iter()
            .fold(Placement::new(), |placement, (dim, axis)| placement.shard(*dim, &axis.0));
        // Padding chooses the expert -1, which no rank has.
        let evened = [x, choices + 1, shares].map(|tensor| dispatch.evened(tensor));
        let [own, choices, shares] = evened.map(|tensor| tensor.local(by_token.clone()));
        let experts = Stacks {
            of: self,
            matrices: [(0, 1), (1, 1), (2, 2)]
                .map(|(stack, hidden)| dispatch.own_part(matrices[stack], hidden)),
            biases: biases.map(|bias| bias.map(|bias| dispatch.own_part(bias, 1))),
        };
        let answers = match &dispatch.experts {
            Some(axis) => experts.answer_among(axis, own, choices - 1, shares),
            None => experts.answer(own, (choices - 1).maximum(0), shares),
        };
        let placement =
            dispatch.hidden.iter().fold(by_token, |placement, axis| placement.pending(Reduce::Sum, &axis.0));
        let answers = answers.cast(dtype).global(evened[0].shape(), placement);
        self.biased(answers.narrow(0, 0, x.dim(0)).narrow(1, 0, x.dim(1)), routing).cast(dtype)
    }
}

impl Stacks<'_> {
    /// As [`Stacks::answer`], where each rank along `axis` has tokens of its own, and this one has these experts.
    fn answer_among(&self, (axis, ranks): &Axis, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor {
        let ([batch, length, width], ranks, count) = (x.dims(), *ranks, self.count());
        let (tokens, picks) = (batch * length, self.of.router.chosen);
        let chosen = Dim::from(picks);
        let [choices, shares] = [choices, shares].map(|tensor| tensor.reshape([tokens, chosen]));
        // The chance that a token chooses none of a rank's experts.
        let (all, others) = ((count * ranks) as f64, (count * (ranks - 1)) as f64);
        let missed: f64 =
            (0..picks).map(|taken| ((others - taken as f64) / (all - taken as f64)).max(0.0)).product();

        // All of these are `[ranks, tokens]`. A piece has the tokens that go to its rank, in their order.
        let receivers = Tensor::arange(ranks).unsqueeze(1);
        let goes = (choices / count).eq(receivers.unsqueeze(2)).sum(2).gt(0);
        let (slots, sent) = ((goes.cumsum(1) - 1).maximum(0), goes.sum(1));
        let order = Tensor::zeros(slots.shape(), DType::I64).scatter_add(
            1,
            slots,
            goes.select(Tensor::arange(tokens), 0),
        );
        let is_sent = Tensor::arange(tokens).lt(sent.unsqueeze(1)).unsqueeze(2);

        // Each choice becomes the receiver's own expert, or `count` for none of them, and travels beside its share.
        let keys = choices.take(0, order) - (receivers * count).unsqueeze(2);
        let keys = (is_sent & keys.ge(0) & keys.lt(count)).select(keys, count);
        let routes =
            Tensor::cat([keys.cast(shares.dtype()), shares.take(0, order)], 2).all_to_all(1, 0, axis);
        let [keys, shares] = routes.squeeze(0).split(1, [chosen, chosen]);
        let (keys, is_own) = (keys.cast(DType::I64), keys.lt(count));
        let received = is_own.sum(1).gt(0).reshape([ranks.into(), tokens]).sum(1);
        let rows =
            x.reshape([tokens, width]).take(0, order).all_to_all_rows([sent, received], 1.0 - missed, axis);

        let most = picks.min(count);
        let (places, usual) = (tokens * ranks * most, picks as f64 / (ranks * most) as f64);
        let groups = keys.reshape([tokens * ranks * chosen]).group_by(count + 1).first(count, places, usual);
        let answers = self.of_sorted(rows.reshape([tokens * ranks, width]), &groups);
        let answers =
            answers.take(0, is_own.select(groups.places().reshape(keys.shape()), 0)) * shares.unsqueeze(2);
        let answers =
            is_own.unsqueeze(2).select(answers, 0).sum(1).cast(computed_in(x)).reshape(rows.shape());

        let back =
            answers.all_to_all_rows([received, sent], 1.0 - missed, axis).reshape([tokens * ranks, width]);
        let parts = back.take(0, receivers * tokens + slots).cast(shares.dtype());
        goes.unsqueeze(2).select(parts, 0).sum(0).reshape(x.shape())
    }
}
