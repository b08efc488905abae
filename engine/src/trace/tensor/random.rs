//! Random numbers as a hash of a key and a global position, so that no layout changes them.

use std::f64::consts::TAU;

use shardstep_sharding::Expr;

use crate::{
    dtype::DType,
    error::Result,
    ir::graph::{op::Op, scalar::MapOp},
    trace::{
        build::{composite, is_one, positions},
        dim::{Dim, Shape},
        handle::Tensor,
        marks::MARK,
        record::with,
        tracer::Draw,
    },
};

/// The step between the states of SplitMix64.
const GAMMA: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;
/// The bits that an `f32` holds exactly.
const PRECISION: i64 = f32::MANTISSA_DIGITS as i64;

impl Tensor {
    /// `f32` numbers from 0 to below 1, evenly spread. Each draw in a function gives other numbers, which
    /// depend on the [job's seed](crate::Job::set_seed) but not on the mesh.
    ///
    /// Numbers that are combined with a [local](Tensor::local) tensor, or become the shards of a global one, are
    /// each rank's own. They stay the same on all ranks where they are repeated along the dimension that is cut, as
    /// a weight or a bias is, and where they are also used as a global tensor, such as by `local(&[])`.
    #[track_caller]
    pub fn uniform(shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into();
        composite("uniform", &[], || fraction(random_bits(next_key()?, &shape.exprs()?)?))
    }

    /// `f32` numbers from the standard normal distribution, drawn as by [`uniform`](Tensor::uniform).
    #[track_caller]
    pub fn randn(shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into();
        composite("randn", &[], || {
            // The Box-Muller transform, with the radius from the bits that the angle leaves.
            let bits = random_bits(next_key()?, &shape.exprs()?)?;
            let count = 1i64 << (64 - PRECISION);
            let above_zero = ((bits & (count - 1)) + 1).cast(DType::F32) * (count as f64).recip();
            Ok((-2.0 * above_zero.log()).sqrt() * (TAU * fraction(bits)?).cos())
        })
    }

    /// As [`uniform`](Tensor::uniform), but a function of the integers in `key` alone, which broadcast to
    /// `shape`. Each key fills the dimensions along which it is repeated, so with keys `[rows, 1]` a row's
    /// numbers do not depend on the other rows, or on its place among them. Ranks that have the same key still get
    /// their own numbers for a local tensor, where `uniform` would.
    #[track_caller]
    pub fn uniform_keyed(shape: impl Into<Shape>, key: Tensor) -> Tensor {
        let shape = shape.into();
        composite("uniform_keyed", &[key], || {
            ensure!(matches!(key.element()?, DType::I32 | DType::I64), "the key must be an integer");
            fraction(random_bits(key.cast(DType::I64), &shape.exprs()?)?)
        })
    }

    /// Zero in the place of each element with the probability `rate`, and the others divided by `1 - rate`.
    /// The choice follows from `key` as in [`uniform_keyed`](Tensor::uniform_keyed), so give each use another.
    #[track_caller]
    pub fn dropout(self, rate: f64, key: Tensor) -> Tensor {
        composite("dropout", &[self, key], || {
            ensure!((0.0..1.0).contains(&rate), "the rate, {rate}, is not from 0 to below 1");
            Ok(Tensor::uniform_keyed(self.shape(), key).lt(rate).select(0, self * (1.0 - rate).recip()))
        })
    }
}

fn next_key() -> Result<Tensor> {
    let (seed, draw) = with(|tracer| tracer.draw())?;
    let counters = with(|tracer| Ok(tracer.counters()))?;
    counters.into_iter().try_fold(mix(seed)? + draw, |key, trip| Ok(mix(key)? + Dim::new(trip)?))
}

/// 64 random bits for each position of `shape`. Their uses decide later whether each rank gets its own.
fn random_bits(plain_key: Tensor, shape: &[Expr]) -> Result<Tensor> {
    let integer = Tensor::zeros((), DType::I64);
    let salt = with(|tracer| tracer.add_unique(Op::Size(Expr::default()), &[], integer))?;
    let salted_key = plain_key + mix(salt)?;
    let key = with(|tracer| tracer.add_unique(MARK, &[plain_key], plain_key))?;
    let bits = sequence(key, shape)?;
    with(|tracer| {
        tracer.draws.unsettled.push(Draw { key, salted_key, salt, bits });
        Ok(bits)
    })
}

/// The SplitMix64 sequence that starts from the mixed key, in `shape`.
fn sequence(key: Tensor, shape: &[Expr]) -> Result<Tensor> {
    let mut state = mix(key)?.expand(shape)?;
    let own = key.extents()?;
    let mut stride = Expr::from(1);
    for (dim, extent) in shape.iter().enumerate().rev() {
        let repeated = (dim + own.len()).checked_sub(shape.len()).is_none_or(|d| is_one(&own[d]));
        if repeated && !is_one(extent) {
            state +=
                positions(shape, dim)? * (Tensor::full((), Dim::new(stride.clone())?, DType::I64) * GAMMA);
            stride = stride * extent;
        }
    }
    mix(state)
}

/// The output of SplitMix64 for a state.
fn mix(state: Tensor) -> Result<Tensor> {
    let fold = |x: Tensor, count| Ok::<_, crate::error::Error>(x ^ x.shift_bits(MapOp::Shr, count)?);
    let x = fold(state + GAMMA, 30)? * 0xbf58_476d_1ce4_e5b9_u64 as i64;
    let x = fold(x, 27)? * 0x94d0_49bb_1331_11eb_u64 as i64;
    fold(x, 31)
}

/// The leading bits, as a number from 0 to below 1.
fn fraction(bits: Tensor) -> Result<Tensor> {
    Ok(bits.shift_bits(MapOp::Shr, 64 - PRECISION)?.cast(DType::F32) * ((1 << PRECISION) as f64).recip())
}
