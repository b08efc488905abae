//! Flash attention and its gradients, a block of queries or keys at a time, over only the others that those meet.

use std::ops::Range;

use half::{bf16, f16};

use super::{
    ahead::Ahead,
    element::Lane,
    frame::Frame,
    gemv::{FEW_VECTORS, Matrix, Multiply, gemv},
    grid::Grid,
    lines::Lines,
    lookup::{Copied, Lookup},
    math,
    memory::Elements,
    packed::{PanelMatmul, StridedSlice},
    score::{Run, ScoreEvaluator, Terms},
    simd::with_simd,
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        graph::op::Attention,
        kernel::Nest,
        program::{Attend, FlashPass, Strided},
    },
};

/// The queries or keys in a block. It lies in one tile of a mask.
const BLOCK: usize = 32;

pub(super) fn run(attend: &Attend, frame: &Frame) -> Result {
    match frame.dtype(attend.q.buffer)? {
        DType::F16 => run_as::<f16>(attend, frame),
        DType::BF16 => run_as::<bf16>(attend, frame),
        DType::F32 => run_as::<f32>(attend, frame),
        DType::F64 => run_as::<f64>(attend, frame),
        other => Err(Error::internal(format!("attention on {other}"))),
    }
}

/// A float type of scores.
trait Score: Lane + Multiply<Lane = Self> {
    const UNSEEN: Self;
    const HIDDEN: Self;

    fn scale(values: &mut [Self], scale: f64);

    /// Turns scaled scores into weights that sum to 1, and gives their logsumexp.
    fn softmax(scores: &mut [Self]) -> Self;

    /// Turns `dp`, the gradients of the weights, into what the weights are still to multiply.
    fn centre(dp: &mut [Self], dots: impl Iterator<Item = Self>, scale: f64);

    /// Turns scaled scores into weights, and `dp` into the gradients of the scores.
    fn work_back(scores: &mut [Self], dp: &mut [Self], logsumexps: impl Iterator<Item = Self>);
}

macro_rules! score {
    ($($type:ty: $exp:path),*) => {$(
        impl Score for $type {
            const UNSEEN: Self = Attention::UNSEEN as $type;
            const HIDDEN: Self = Self::NEG_INFINITY;

            fn scale(values: &mut [Self], scale: f64) {
                math::update(values, move |value| value * scale as $type);
            }

            fn softmax(scores: &mut [Self]) -> Self {
                let most = with_simd!(_ => math::fold(scores, Lane::larger));
                if most == Self::HIDDEN {
                    scores.fill(0.0);
                    return Self::UNSEEN;
                }
                math::update(scores, #[inline(always)] move |score| $exp(score - most));
                let total = with_simd!(_ => math::fold(scores, Lane::plus));
                let share = total.recip();
                math::update(scores, move |weight| weight * share);
                most + total.ln()
            }

            fn centre(dp: &mut [Self], dots: impl Iterator<Item = Self>, scale: f64) {
                dp.iter_mut().zip(dots).for_each(|(ds, dot)| *ds = (*ds - dot) * scale as $type);
            }

            fn work_back(scores: &mut [Self], dp: &mut [Self], logsumexps: impl Iterator<Item = Self>) {
                scores.iter_mut().zip(logsumexps).for_each(|(score, logsumexp)| *score -= logsumexp);
                math::update(scores, #[inline(always)] |score| $exp(score));
                dp.iter_mut().zip(scores).for_each(|(ds, weight)| *ds *= *weight);
            }
        }
    )*};
}

score!(f32: math::exp, f64: f64::exp);

/// A batch of matrices with a row per query or key.
struct HeadRows<'a, E> {
    elements: Elements<'a, E>,
    batch: Grid,
    row_stride: i64,
    width: (usize, i64),
    /// With this, the addresses are those of a load slot's buffer, and there are no `elements`.
    lookup: Option<Lookup<'a, E>>,
}

impl<'a, E: Multiply> HeadRows<'a, E> {
    fn new(
        frame: &'a Frame<'a>,
        slots: &'a [Nest],
        tensor: &Strided,
        batch: &[usize],
        width: usize,
    ) -> Result<Self> {
        let Some(&[row_stride, stride]) = tensor.strides.get(batch.len()..) else {
            return Err(Error::internal("an operand of attention has the wrong number of strides"));
        };
        let (lookup, batch) = (Lookup::find(slots, tensor.buffer, frame)?, frame.grid(tensor, batch)?);
        let elements = if lookup.is_some() { Elements::of(&[]) } else { frame.elements(tensor.buffer)? };
        Ok(HeadRows { elements, batch, row_stride: row_stride as i64, width: (width, stride as i64), lookup })
    }

    /// As [`HeadRows::rows`], for those that may have to be looked up.
    fn found<'b>(
        &'b self,
        member: usize,
        rows: &Range<usize>,
        copied: &'b mut Copied<E>,
    ) -> Result<Matrix<'b, E>> {
        let Some(lookup) = &self.lookup else { return Ok(self.rows(member, rows)) };
        let width = self.width.0;
        let elements =
            Elements::of(lookup.copy([self.batch.at(member), self.row_stride], rows, width, copied)?);
        Ok(Matrix { elements, start: 0, rows: (rows.len(), width as i64), depth: (width, 1) })
    }

    fn rows(&self, member: usize, rows: &Range<usize>) -> Matrix<'a, E> {
        let start = self.batch.at(member).wrapping_add(self.row_stride.wrapping_mul(rows.start as i64));
        Matrix { elements: self.elements, start, rows: (rows.len(), self.row_stride), depth: self.width }
    }

    /// # Safety
    /// No other thread may use these rows meanwhile.
    unsafe fn store(&self, member: usize, rows: &Range<usize>, values: &[E::Lane]) -> Result {
        if values.is_empty() {
            return Ok(());
        }
        // SAFETY: the grid is those rows.
        unsafe { self.elements.store(&self.rows(member, rows).grid(), values) }
    }
}

/// Some queries or keys, and the keys or queries that any of them meets, of which there is at least one.
struct Meeting<'a> {
    member: usize,
    own: Range<usize>,
    others: Range<usize>,
    /// The others that one of them meets.
    met_by: &'a dyn Fn(usize) -> Range<usize>,
}

/// Adds the product of each of `vectors` with `matrix` to its row of `sums`.
fn multiply<E: Multiply<Lane: Score>>(
    sums: &mut [E::Lane],
    vectors: &[E::Lane],
    matrix: Matrix<E>,
    [first, second]: &mut [Lines; 2],
) -> Result {
    let depth = matrix.depth.0;
    match vectors.len() / depth {
        ..=FEW_VECTORS => gemv(sums, vectors, matrix),
        count => {
            let a = E::Lane::pack(StridedSlice::new(vectors, (count, depth), (depth, 1))?, first);
            let b = E::pack(matrix.source()?, second);
            E::multiply_panels(PanelMatmul { a, b, sums, adds: true, ahead: &mut Ahead::default() });
            Ok(())
        }
    }
}

impl Meeting<'_> {
    /// Makes `dots` the products of its own rows of `own` with the others' rows of `others`.
    fn dots<E: Multiply<Lane: Score>>(
        &self,
        own: &HeadRows<E>,
        others: Matrix<E>,
        rows: &mut Vec<E::Lane>,
        room: &mut [Lines; 2],
        dots: &mut Vec<E::Lane>,
    ) -> Result {
        dots.clear();
        dots.resize(self.own.len() * self.others.len(), Default::default());
        if own.width.0 == 0 {
            return Ok(());
        }
        multiply(dots, own.rows(self.member, &self.own).widen(rows)?, others, room)
    }

    /// For each of its own rows, the dots with the others that it meets, and which those are. The rest become 0.
    fn met<'d, L: Lane>(&self, dots: &'d mut [L]) -> impl Iterator<Item = (&'d mut [L], Run)> {
        self.own.clone().zip(dots.chunks_mut(self.others.len())).map(|(row, dots)| {
            let met = (self.met_by)(row);
            let [start, end] =
                [met.start, met.end.max(met.start)].map(|at| at.clamp(self.others.start, self.others.end));
            let run = Run { member: self.member, row, others: start..end };
            let [start, end] = [start, end].map(|at| at - self.others.start);
            dots[..start].fill(L::default());
            dots[end..].fill(L::default());
            (&mut dots[start..end], run)
        })
    }

    /// Adds the others' rows, each times its weights, to `sums`.
    fn mix<E: Multiply<Lane: Score>>(
        &self,
        others: Matrix<E>,
        weights: &[E::Lane],
        room: &mut [Lines; 2],
        sums: &mut [E::Lane],
    ) -> Result {
        if sums.is_empty() {
            return Ok(());
        }
        multiply(sums, weights, others.transposed(), room)
    }
}

/// What the gradients read besides the queries, the keys and the values.
struct Given<'a, E: Multiply> {
    of_out: HeadRows<'a, E>,
    statistics: [HeadRows<'a, E::Lane>; 2],
}

/// What one thread works in.
#[derive(Default)]
struct Room<L> {
    scores: Vec<L>,
    dp: Vec<L>,
    copies: [Vec<L>; 2],
    packed: [Lines; 2],
    terms: Terms,
}

struct AttentionInputs<'a, E: Multiply> {
    pass: FlashPass,
    scale: f64,
    function: ScoreEvaluator<'a>,
    q: HeadRows<'a, E>,
    k: HeadRows<'a, E>,
    v: HeadRows<'a, E>,
    given: Option<Given<'a, E>>,
}

impl<E: Multiply<Lane: Score>> AttentionInputs<'_, E> {
    /// Computes its rows of both results, which start as those of rows that meet nothing.
    fn rows(
        &self,
        meeting: &Meeting,
        room: &mut Room<E::Lane>,
        [keys, values]: &mut [Copied<E>; 2],
        results: &mut [Vec<E::Lane>; 2],
    ) -> Result {
        let (AttentionInputs { q, k, v, .. }, Room { scores, dp, copies: [first, second], packed, terms }) =
            (self, room);
        let Some(Given { of_out, statistics }) = &self.given else {
            meeting.dots(q, k.found(meeting.member, &meeting.others, keys)?, first, packed, scores)?;
            for ((scores, run), logsumexp) in meeting.met(scores).zip(&mut results[1]) {
                if !scores.is_empty() {
                    Score::scale(scores, self.scale);
                    self.function.apply(&run, scores, &mut [], Score::HIDDEN, terms)?;
                    *logsumexp = Score::softmax(scores);
                }
            }
            return meeting.mix(
                v.found(meeting.member, &meeting.others, values)?,
                scores,
                packed,
                &mut results[0],
            );
        };
        let is_key = self.pass == FlashPass::DkDv;
        let (own, others) = if is_key { ([k, v], [q, of_out]) } else { ([q, of_out], [k, v]) };
        let others = others.map(|others| others.rows(meeting.member, &meeting.others));
        meeting.dots(own[0], others[0], first, packed, scores)?;
        meeting.dots(own[1], others[1], first, packed, dp)?;
        let queries = if is_key { &meeting.others } else { &meeting.own };
        let [logsumexps, dots] =
            statistics.each_ref().map(|statistic| statistic.rows(meeting.member, queries));
        let (logsumexps, dots) = (logsumexps.widen(first)?, dots.widen(second)?);
        for (row, ((scores, run), (dp, _))) in meeting.met(scores).zip(meeting.met(dp)).enumerate() {
            if scores.is_empty() {
                continue;
            }
            let start = run.others.start - meeting.others.start;
            Score::scale(scores, self.scale);
            match is_key {
                true => Score::centre(dp, dots[start..].iter().copied(), self.scale),
                false => Score::centre(dp, std::iter::repeat(dots[row]), self.scale),
            }
            self.function.apply(&run, scores, dp, Score::HIDDEN, terms)?;
            match is_key {
                true => Score::work_back(scores, dp, logsumexps[start..].iter().copied()),
                false => Score::work_back(scores, dp, std::iter::repeat(logsumexps[row])),
            }
        }
        meeting.mix(others[0], dp, packed, &mut results[0])?;
        meeting.mix(others[1], scores, packed, &mut results[1])
    }
}

fn run_as<E: Multiply<Lane: Score>>(attend: &Attend, frame: &Frame) -> Result {
    let (batch, pass, widths) = (frame.shape(&attend.batch)?, attend.pass, attend.out_widths());
    let (queries, keys) = (frame.extent(&attend.queries)?, frame.extent(&attend.keys)?);
    let operand = |tensor, width| HeadRows::<E>::new(frame, &attend.slots, tensor, &batch, width);
    let statistic = |tensor| HeadRows::<E::Lane>::new(frame, &[], tensor, &batch, 1);
    let given = attend.given.as_ref().map(|[of_out, logsumexps, dots]| -> Result<_> {
        Ok(Given {
            of_out: operand(of_out, attend.value_width)?,
            statistics: [statistic(logsumexps)?, statistic(dots)?],
        })
    });
    let inputs = AttentionInputs {
        pass,
        scale: attend.scale.to_f64(),
        function: ScoreEvaluator::new(attend, frame, &batch)?,
        q: operand(&attend.q, attend.key_width)?,
        k: operand(&attend.k, attend.key_width)?,
        v: operand(&attend.v, attend.value_width)?,
        given: given.transpose()?,
    };
    let out = |at: usize| attend.outs[at].as_ref().map(|out| operand(out, widths[at])).transpose();
    let (outs, logsumexps) = match pass {
        FlashPass::Forward => ([out(0)?, None], attend.outs[1].as_ref().map(statistic).transpose()?),
        _ => ([out(0)?, out(1)?], None),
    };
    let first_key = match &attend.first_key {
        Some(first) => Some((frame.elements::<i64>(first.buffer)?, frame.grid(first, &batch)?)),
        None => None,
    };
    let reach = frame.eval(&attend.reach)? as isize;
    let others = |row: usize, first: usize| match pass {
        FlashPass::DkDv if row < first => 0..0,
        FlashPass::DkDv => row.saturating_add_signed(-reach)..queries,
        _ => first..keys.min((row + 1).saturating_add_signed(reach)),
    };

    let (members, rows) = (inputs.q.batch.len(), frame.extent(attend.out_rows())?);
    let work = [queries, keys, attend.key_width + attend.value_width]
        .into_iter()
        .fold(members, usize::saturating_mul);
    let blocks = rows.div_ceil(BLOCK);
    frame.cores.share(members * blocks, work, &|tasks| {
        let (mut room, mut copied, mut results): (_, _, [Vec<_>; 2]) = Default::default();
        for (member, start) in tasks.map(|task| (task / blocks, task % blocks * BLOCK)) {
            let own = start..rows.min(start + BLOCK);
            let first = first_key.as_ref().map_or(Ok(0), |(first, grid)| first.get(grid.at(member)))?;
            let met_by = |row: usize| others(row, usize::try_from(first).unwrap_or(0));
            let zero = E::Lane::default();
            let blanks = [zero, if pass == FlashPass::Forward { Score::UNSEEN } else { zero }];
            for ((result, width), blank) in results.iter_mut().zip(widths).zip(blanks) {
                result.clear();
                result.resize(own.len() * width, blank);
            }
            let met = own.clone().map(met_by).filter(|met| !met.is_empty());
            let others = met.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
            let others = inputs.function.shown(Run { member, row: start, others })?;
            if !others.is_empty() {
                inputs.rows(
                    &Meeting { member, own: own.clone(), others, met_by: &met_by },
                    &mut room,
                    &mut copied,
                    &mut results,
                )?;
            }
            // SAFETY: each task has rows of its own. The results are whole buffers, which in a verified program
            // overlap no other operand.
            unsafe {
                outs[0].iter().try_for_each(|out| out.store(member, &own, &results[0]))?;
                outs[1].iter().try_for_each(|out| out.store(member, &own, &results[1]))?;
                logsumexps.iter().try_for_each(|out| out.store(member, &own, &results[1]))?;
            }
        }
        Ok(())
    })
}
