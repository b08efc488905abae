//! The mask and the score function of an attention, for a run of scores at a time.

use std::ops::Range;

use super::{
    element::Lane,
    frame::Frame,
    grid::Grid,
    nest::{map, register::Register},
};
use crate::{
    dtype::with_dtype,
    error::Result,
    ir::{
        graph::score::{Formula, MASK_TILE, SHOWS_SOME, Term},
        program::{Attend, FlashPass, Strided},
    },
};

/// The scores of one own row, which is a query or for dK and dV a key, with some others.
pub(super) struct Run {
    pub member: usize,
    pub row: usize,
    pub others: Range<usize>,
}

pub(super) struct ScoreEvaluator<'a> {
    attend: &'a Attend,
    frame: &'a Frame<'a>,
    /// Where each head starts in each operand, and then in the cover.
    heads: Vec<Grid>,
}

/// The values of a formula's terms.
#[derive(Default)]
pub(super) struct Terms(Vec<Register>);

impl<'a> ScoreEvaluator<'a> {
    pub fn new(attend: &'a Attend, frame: &'a Frame<'a>, batch: &[usize]) -> Result<Self> {
        let heads = attend.operands.iter().chain(&attend.cover).map(|tensor| frame.grid(tensor, batch));
        Ok(ScoreEvaluator { attend, frame, heads: heads.collect::<Result<_>>()? })
    }

    /// The part of `others` outside which the mask hides all from the own rows around `row`.
    pub fn shown(&self, Run { member, row, others }: Run) -> Result<Range<usize>> {
        let (Some(cover), Some(heads)) = (&self.attend.cover, self.heads.last()) else { return Ok(others) };
        let (bits, [own, other]) = (self.frame.elements::<i32>(cover.buffer)?, self.strides(cover));
        let start = heads.at(member) + (row / MASK_TILE) as i64 * own;
        let mut shown: Option<Range<usize>> = None;
        for tile in others.start / MASK_TILE..others.end.div_ceil(MASK_TILE) {
            if bits.get(start + tile as i64 * other)? & SHOWS_SOME != 0 {
                shown.get_or_insert(others.start.max(tile * MASK_TILE)..0).end =
                    others.end.min((tile + 1) * MASK_TILE);
            }
        }
        Ok(shown.unwrap_or_default())
    }

    /// Changes scaled `scores`, and makes the hidden ones minus infinity. Multiplies each of `gradients` by its slope.
    pub fn apply<L: Lane>(
        &self,
        run: &Run,
        scores: &mut [L],
        gradients: &mut [L],
        hidden: L,
        terms: &mut Terms,
    ) -> Result {
        if let Some([changed, slopes]) = &self.attend.function.change {
            if !gradients.is_empty() {
                let slopes = self.evaluate(slopes, run, scores, terms)?.lanes();
                gradients
                    .iter_mut()
                    .zip(slopes)
                    .for_each(|(gradient, &slope)| *gradient = gradient.times(slope));
            }
            scores.copy_from_slice(self.evaluate(changed, run, scores, terms)?.lanes());
        }
        if let Some(mask) = &self.attend.function.mask {
            let are_seen = self.evaluate(mask, run, scores, terms)?.lanes::<i64>();
            for at in (0..scores.len()).filter(|&at| are_seen[at] == 0) {
                scores[at] = hidden;
                gradients.get_mut(at).into_iter().for_each(|gradient| *gradient = L::default());
            }
        }
        Ok(())
    }

    /// Along the own rows, and along the others.
    fn strides(&self, tensor: &Strided) -> [i64; 2] {
        let [query, key] = [0, 1].map(|dim| tensor.strides[self.attend.batch.len() + dim] as i64);
        if self.attend.pass == FlashPass::DkDv { [key, query] } else { [query, key] }
    }

    fn evaluate<'t, L: Lane>(
        &self,
        formula: &Formula,
        run: &Run,
        scores: &[L],
        Terms(values): &'t mut Terms,
    ) -> Result<&'t Register> {
        let len = scores.len();
        values.resize(values.len().max(formula.len()), Register::default());
        for (at, (term, dtype)) in formula.iter().enumerate() {
            let (earlier, [value, ..]) = values.split_at_mut(at) else { continue };
            match term {
                Term::Score => value.resize(len).lanes_mut().copy_from_slice(scores),
                Term::Const(scalar) => {
                    value.set(*dtype, *scalar);
                    value.expand(*dtype, len);
                }
                Term::Operand(number) => {
                    let operand = &self.attend.operands[*number];
                    let [own, other] = self.strides(operand);
                    let start = self.heads[*number].at(run.member)
                        + run.row as i64 * own
                        + run.others.start as i64 * other;
                    let grid = Grid::new(start, [(len, other)]);
                    with_dtype!(*dtype, plain E => self.frame.elements::<E>(operand.buffer)?.load(&grid, value.resize(len).lanes_mut()))?;
                }
                Term::Map(op, of) => {
                    let operands = [0, 1, 2].map(|at| &earlier[of[at.min(of.len() - 1)]]);
                    map::apply(
                        *op,
                        formula[of[of.len() - 1]].1,
                        *dtype,
                        &operands[..of.len()],
                        value.resize(len),
                    )?;
                }
            }
        }
        Ok(&values[formula.len() - 1])
    }
}
