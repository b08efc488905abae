//! A recurrent mixer of tokens, by the gated delta rule.

use shardstep::{DType, Dim, Tensor, Tree};

use super::{
    delta_rule::Tokens,
    linear::{Input, Linear, computed_in, initial},
    mlp::Activation,
    norms::{RmsNorm, widened},
};

/// What is added to the squared length of a query or a key.
const EPS: f64 = 1e-6;

/// Gated DeltaNet, as in Qwen3.5. It keeps a state of a fixed size in the place of all earlier tokens.
#[derive(Clone, Tree)]
pub struct DeltaNet<T = Tensor> {
    in_proj_q: Linear<T>,
    in_proj_k: Linear<T>,
    in_proj_v: Linear<T>,
    in_proj_z: Linear<T>,
    in_proj_a: Linear<T>,
    in_proj_b: Linear<T>,
    /// Each element's own taps over the latest tokens.
    #[tree(name = "conv_q.weight")]
    conv_q: T,
    #[tree(name = "conv_k.weight")]
    conv_k: T,
    #[tree(name = "conv_v.weight")]
    conv_v: T,
    #[tree(name = "A_log")]
    log_speed: T,
    dt_bias: T,
    norm: RmsNorm<T>,
    out_proj: Linear<T>,
    /// What follows the convolution.
    pub activation: Activation,
}

/// All that a [`DeltaNet`] keeps of earlier tokens.
#[derive(Clone, Copy, Tree)]
pub struct DeltaState<T = Tensor> {
    /// The latest inputs of the convolutions, `[batch, heads, taps - 1, ..]`. They are rings, in which a token's place follows
    /// from its position, so that a step writes only its own.
    queries: T,
    keys: T,
    values: T,
    state: T,
}

impl DeltaState {
    /// For so many rows of a [`DeltaNet`] with these sizes that computes in `dtype`.
    #[track_caller]
    pub fn new(
        batch: impl Into<Dim>,
        [heads, group]: [usize; 2],
        [key, value]: [usize; 2],
        taps: usize,
        dtype: DType,
    ) -> Self {
        let batch = batch.into();
        let zeros = |rest: &[usize]| {
            Tensor::zeros(
                Vec::from_iter([batch].into_iter().chain(rest.iter().map(|&size| size.into()))),
                dtype,
            )
        };
        let keys = zeros(&[heads, taps - 1, key]);
        DeltaState {
            queries: keys,
            keys,
            values: zeros(&[heads, taps - 1, group, value]),
            state: widened(zeros(&[heads, group, key, value])),
        }
    }
}

impl DeltaNet {
    /// With `group` value heads for each of the key `heads`, which have the sizes `key` and `value`.
    #[track_caller]
    pub fn new(
        width: usize,
        [heads, group]: [usize; 2],
        [key, value]: [usize; 2],
        taps: usize,
        eps: f64,
    ) -> Self {
        let to = |outputs: &[usize]| Linear::with_shapes(&[width], outputs).without_bias();
        let (keys, values) = ([heads, key], [heads, group, value]);
        let conv = |shape: &[usize]| initial([shape, &[taps]].concat(), taps);
        DeltaNet {
            in_proj_q: to(&keys),
            in_proj_k: to(&keys),
            in_proj_v: to(&values),
            in_proj_z: to(&values),
            in_proj_a: to(&[heads, group]),
            in_proj_b: to(&[heads, group]),
            conv_q: conv(&keys),
            conv_k: conv(&keys),
            conv_v: conv(&values),
            log_speed: (Tensor::uniform([heads, group]) * 15.99 + 0.01).log(),
            dt_bias: Tensor::ones([heads, group], DType::F32),
            norm: RmsNorm::new(value, eps),
            out_proj: Linear::with_shapes(&values, &[width]).without_bias(),
            activation: Activation::Silu,
        }
    }

    /// For `x [batch, tokens, width]` at `positions [batch or 1, tokens]`. A token at position 0 sees nothing before it. Others go on
    /// from the token before, or from the `state`, which is brought up to date.
    #[track_caller]
    pub fn forward(&self, x: Tensor, positions: Tensor, state: Option<&mut DeltaState>) -> Tensor {
        self.advance(x, positions, state, None)
    }

    /// The same for rows of several sequences end to end, of which only the first may go on from `state`. It also gives the states
    /// after the tokens `ends [batch, count]`, whose tensors begin with those two dimensions.
    #[track_caller]
    pub(crate) fn forward_to(
        &self,
        x: Tensor,
        positions: Tensor,
        mut state: DeltaState,
        ends: Tensor,
    ) -> (Tensor, DeltaState) {
        (self.advance(x, positions, Some(&mut state), Some(ends)), state)
    }

    #[track_caller]
    fn advance(
        &self,
        x: Tensor,
        positions: Tensor,
        state: Option<&mut DeltaState>,
        ends: Option<Tensor>,
    ) -> Tensor {
        let ([heads, group, value, taps], key) =
            (self.conv_v.dims().map(|size| size.known().unwrap_or(1)), self.conv_k.dim(1));
        let (key, dtype) = (key.known().unwrap_or(1), computed_in(x));
        let mut fresh = DeltaState::new(x.dim(0), [heads, group], [key, value], taps, dtype);
        let (own, positions) = (state.unwrap_or(&mut fresh), positions.broadcast([x.dim(0), x.dim(1)]));
        let layers = [
            &self.in_proj_q,
            &self.in_proj_k,
            &self.in_proj_v,
            &self.in_proj_z,
            &self.in_proj_a,
            &self.in_proj_b,
        ];
        let [for_q, for_k, for_v, for_z, for_a, for_b] = Input::shared(layers.map(Some), x);
        let convolved = |new: Tensor, weights: Tensor, latest: &mut Tensor| {
            let size = taps - 1;
            // For each end and each place of its ring, the token that belongs there.
            let sources = ends.map(|ends| {
                let back = positions.gather(1, ends).unsqueeze(2) + size - Tensor::arange(size);
                let sources = ends.unsqueeze(2) + size - (back - back / size * size);
                (2..new.shape().len()).fold(sources, |sources, _| sources.unsqueeze(-1))
            });
            let positions = (2..new.shape().len()).fold(positions, |positions, _| positions.unsqueeze(-1));
            let (ring, start) = (latest.transpose(1, 2), positions.narrow(1, 0, 1));
            let (old, is_single) = (rotated(ring, start), x.dim(1).known() == Some(1));
            let all = Tensor::cat([old, new], 1);
            *latest = match sources {
                Some(sources) => all.unsqueeze(1).gather(2, sources).transpose(2, 3),
                None if is_single => place_in(ring, -start).eq(0).select(new, ring).transpose(1, 2),
                None => rotated(all.narrow(1, x.dim(1), size), -positions.narrow(1, x.dim(1) - 1, 1) - 1)
                    .transpose(1, 2),
            };
            let each = Vec::from_iter((0..taps).map(|tap| weights.narrow(-1, tap, 1).squeeze(-1)));
            // Many tokens repay a copy in which each tap's weights lie together.
            let together = Tensor::stack(&each, 0);
            let term = |tap: usize| {
                let weights = if is_single { each[tap] } else { together.narrow(0, tap, 1).squeeze(0) };
                let inputs = if tap == size {
                    new
                } else {
                    if is_single { old } else { all }.narrow(1, tap, x.dim(1))
                };
                positions.ge(size - tap).select(widened(inputs), 0.0) * weights
            };
            self.activation.forward((1..taps).fold(term(0), |sum, tap| sum + term(tap)).cast(dtype))
        };
        let root = (key as f64).sqrt();
        let of_length = |length: f64, x: Tensor| {
            x.rms_norm(Tensor::full([key], length / root, widened(x).dtype()), EPS / key as f64)
        };
        let gates = self.in_proj_z.forward_from(for_z).silu();
        let tokens = Tokens {
            queries: of_length(
                1.0 / root,
                convolved(self.in_proj_q.forward_from(for_q), self.conv_q, &mut own.queries),
            ),
            keys: of_length(1.0, convolved(self.in_proj_k.forward_from(for_k), self.conv_k, &mut own.keys)),
            values: convolved(self.in_proj_v.forward_from(for_v), self.conv_v, &mut own.values),
            decays: -widened(self.log_speed).exp()
                * (widened(self.in_proj_a.forward_from(for_a)) + self.dt_bias).softplus(),
            rates: widened(self.in_proj_b.forward_from(for_b)).sigmoid(),
            positions,
        };
        let outputs;
        (outputs, own.state) = tokens.apply(own.state, ends);
        self.out_proj.forward(self.norm.forward(outputs) * gates)
    }
}

/// For each place along dimension 1 of a `ring`, the one that lies so much `further` round.
fn place_in(ring: Tensor, further: Tensor) -> Tensor {
    let size = ring.dim(1);
    let place = (2..ring.shape().len()).fold(Tensor::arange(size), |place, _| place.unsqueeze(-1)) + further;
    place - place / size * size
}

/// The `ring`, from the place of `start` on.
fn rotated(ring: Tensor, start: Tensor) -> Tensor {
    let source = place_in(ring, start);
    (0..ring.dim(1).known().unwrap_or(0))
        .fold(ring, |all, at| source.eq(at).select(ring.narrow(1, at, 1), all))
}
