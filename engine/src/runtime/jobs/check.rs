//! Trying the rule of a user's op against the results of its function on whole tensors.

use shardstep_sharding::Expr;

use super::job::Job;
use crate::{
    dtype::DType,
    error::{Error, Result},
    runtime::arrays::array::Array,
    trace::{handle::Tensor, tensor::custom::Operation},
};

/// With more placements, only some are tried, which are spread evenly over all.
const MOST_PLACEMENTS: usize = 256;

/// A case in which a rule promises the results of the whole operands.
#[derive(Clone)]
enum Trial {
    /// The letter that each mesh axis cuts.
    Cut(Vec<Option<char>>),
    /// These operands are sums of two uneven parts.
    Parts(Vec<usize>),
}

impl Operation {
    /// Tries the rule on the tensors that `operands` makes, on the job's device. Each mesh axis cuts each letter that may be
    /// cut, in every combination, and the operands in which the op is `linear` are taken in parts. The error names the first
    /// case whose results differ from those of the whole operands by more than rounding.
    ///
    /// Sizes that the axes do not divide, such as 3 and 5 on `a=2,b=2`, also try short and empty shards.
    #[track_caller]
    pub fn check<R: Into<Vec<Tensor>>>(&self, job: &Job, operands: impl FnOnce() -> R) -> Result {
        if job.ranks() == 1 {
            return Err(Error::new(format!(
                "the check of {self:?} needs several ranks, such as those of `a=2,b=2`"
            )));
        }
        let operands = job.create(|| operands().into()).init(0)?;
        let shape = |array: &Array| Vec::from_iter(array.shape().iter().map(|&size| Expr::from(size)));
        let shapes = Vec::from_iter(operands.iter().map(shape));
        let letters = self.cut_letters(&Vec::from_iter(shapes.iter().map(Vec::as_slice)))?;
        let (axes, own) = (job.axes(), self.clone());
        let cuts = placements(&letters, axes.len()).map(Trial::Cut);
        let trials = Vec::from_iter(cuts.chain(self.linear.iter().cloned().map(Trial::Parts)));
        let (all, uncut) = (trials.clone(), vec![None; axes.len()]);
        let mut step = job.step(move |operands: &Vec<Tensor>| {
            let pinned = |pins: &[Option<char>], operands: &[Tensor]| {
                let mut op = own.clone();
                op.pins = pins.into();
                op.all_results(operands)
            };
            let whole = pinned(&uncut, operands);
            let passes = |trial: &Trial| {
                let results = match trial {
                    Trial::Cut(pins) => pinned(pins, operands),
                    Trial::Parts(linear) => {
                        let [first, second] = parts(operands, linear).map(|part| pinned(&uncut, &part));
                        first.into_iter().zip(second).map(|(a, b)| a + b).collect()
                    }
                };
                Tensor::stack(
                    Vec::from_iter(
                        results.into_iter().zip(&whole).map(|(got, &want)| is_close(got, want, operands)),
                    ),
                    0,
                )
            };
            Tensor::stack(Vec::from_iter(all.iter().map(passes)), 0)
        });
        let passed = step.run(&operands)?.gather::<bool>()?;
        let Some((at, _)) = passed.indexed_iter().find(|(_, passed)| !**passed) else { return Ok(()) };
        let case = match &trials[at[0]] {
            Trial::Cut(pins) => {
                let cuts = axes
                    .iter()
                    .zip(pins)
                    .filter_map(|((axis, _), pin)| Some(format!("`{axis}` cuts {:?}", (*pin)?)));
                Vec::from_iter(cuts).join(" and ")
            }
            Trial::Parts(linear) => format!("its operands {linear:?} are taken in parts, as `linear` allows"),
        };
        Err(Error::new(format!("the rule of {self:?} is wrong: result {} changes when {case}", at[1])))
    }
}

/// For each mesh axis, a letter or none. At least one axis has a letter.
fn placements(letters: &[char], axes: usize) -> impl Iterator<Item = Vec<Option<char>>> {
    let (choices, count) = (letters.len() + 1, (letters.len() + 1).saturating_pow(axes as u32));
    let digits = move |number: usize| std::iter::successors(Some(number), move |rest| Some(rest / choices));
    let placement =
        move |number| digits(number).take(axes).map(|rest| letters.get(rest % choices).copied()).collect();
    (0..count - 1).step_by(count.div_ceil(MOST_PLACEMENTS)).map(placement)
}

/// Two lists of operands, of which those in `linear` have mixed signs and add up to the given ones.
fn parts(operands: &[Tensor], linear: &[usize]) -> [Vec<Tensor>; 2] {
    let [mut first, mut second] = [operands.to_vec(), operands.to_vec()];
    for &at in linear {
        let (x, key) = (operands[at], Tensor::full((), at, DType::I64));
        first[at] = ((Tensor::uniform_keyed(x.shape(), key) * 4.0 - 2.0) * x.abs().max(..)).cast(x.dtype());
        second[at] = x - first[at];
    }
    [first, second]
}

/// The coarsest of the types sets the tolerance.
fn is_close(got: Tensor, want: Tensor, operands: &[Tensor]) -> Tensor {
    if !want.dtype().is_float() {
        return got.eq(want).min(..);
    }
    let tolerance = |tensor: &Tensor| match tensor.dtype() {
        dtype if dtype.is_half() => 5e-2,
        DType::F32 => 1e-4,
        _ => 1e-10,
    };
    let tolerance = operands.iter().chain([&want]).map(tolerance).fold(0.0, f64::max);
    let scale = want.abs().lt(f64::INFINITY).select(want.abs(), 0).max(..);
    (got.eq(want) | (got.ne(got) & want.ne(want)) | (got - want).abs().le(scale * tolerance)).min(..)
}
