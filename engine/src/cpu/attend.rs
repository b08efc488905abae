//! Attention, one query at a time, over only the keys that it sees.

use std::ops::Range;

use half::{bf16, f16};

use super::{
    element::Lane,
    frame::Frame,
    grid::Grid,
    math,
    memory::Elements,
    product::{Column, Matrix, Multiply},
    simd::with_simd,
};
use crate::{
    DType, Error, Result,
    compile::program::{Attend, Strided},
};

pub(super) fn run(attend: &Attend, frame: &Frame) -> Result {
    match frame.span(attend.out.buffer)?.dtype() {
        DType::F16 => run_as::<f16>(attend, frame),
        DType::BF16 => run_as::<bf16>(attend, frame),
        DType::F32 => run_as::<f32>(attend, frame),
        DType::F64 => run_as::<f64>(attend, frame),
        other => Err(Error::internal(format!("attention on {other}"))),
    }
}

/// A float type of scores.
trait Score: Lane {
    /// Turns scores into weights that sum to 1.
    fn softmax(scores: &mut [Self], scale: f64);
}

macro_rules! score {
    ($($type:ty: $exp:path),*) => {$(
        impl Score for $type {
            fn softmax(scores: &mut [Self], scale: f64) {
                math::update(scores, |score| score * scale as $type);
                let most = with_simd!(_ => math::fold(scores, Lane::larger));
                math::update(scores, #[inline(always)] |score| $exp(score - most));
                let share = with_simd!(_ => math::fold(scores, Lane::plus)).recip();
                math::update(scores, |weight| weight * share);
            }
        }
    )*};
}

score!(f32: math::exp, f64: f64::exp);

/// A batch of matrices with a row per query or key.
struct Operand<'a, E> {
    elements: Elements<'a, E>,
    batch: Grid,
    row_stride: i64,
    width: (usize, i64),
}

impl<'a, E: Multiply> Operand<'a, E> {
    fn new(frame: &Frame<'a>, tensor: &Strided, batch: &[usize], width: usize) -> Result<Self> {
        let Some(&[row_stride, stride]) = tensor.strides.get(batch.len()..) else {
            return Err(Error::internal("an operand of attention has the wrong number of strides"));
        };
        let (elements, batch) = (frame.elements(tensor.buffer)?, frame.grid(tensor, batch)?);
        Ok(Operand { elements, batch, row_stride: row_stride as i64, width: (width, stride as i64) })
    }

    fn row(&self, member: usize, row: usize) -> Grid {
        Grid::new(self.batch.at(member).wrapping_add(self.row_stride.wrapping_mul(row as i64)), [self.width])
    }

    fn rows(&self, member: usize, rows: &Range<usize>) -> Matrix<'a, E> {
        let start = self.row(member, rows.start).start;
        Matrix { elements: self.elements, start, rows: (rows.len(), self.row_stride), depth: self.width }
    }
}

fn run_as<E: Multiply<Lane: Score>>(attend: &Attend, frame: &Frame) -> Result {
    let batch = frame.shape(&attend.batch)?;
    let (queries, keys) = (frame.extent(&attend.queries)?, frame.extent(&attend.keys)?);
    let q = Operand::<E>::new(frame, &attend.q, &batch, attend.key_width)?;
    let k = Operand::<E>::new(frame, &attend.k, &batch, attend.key_width)?;
    let v = Operand::<E>::new(frame, &attend.v, &batch, attend.value_width)?;
    let out = Operand::<E>::new(frame, &attend.out, &batch, attend.value_width)?;
    let first_key = match &attend.first_key {
        Some(first) => Some((frame.elements::<i64>(first.buffer)?, frame.grid(first, &batch)?)),
        None => None,
    };

    let tasks = if attend.value_width == 0 { 0 } else { out.batch.len() * queries };
    let work = tasks.saturating_mul(keys).saturating_mul(attend.key_width + attend.value_width);
    frame.cores.share(tasks, work, &|tasks| {
        let zero = E::Lane::default();
        let (mut query, mut result) = (vec![zero; attend.key_width], vec![zero; attend.value_width]);
        let mut weights = Vec::new();
        for (member, row) in tasks.map(|task| (task / queries, task % queries)) {
            let first = first_key.as_ref().map_or(Ok(0), |(first, grid)| first.get(grid.at(member)))?;
            let end = if attend.options.causal { (keys + row + 1).saturating_sub(queries) } else { keys };
            let visible = usize::try_from(first).unwrap_or(0)..end;
            result.fill(zero);
            if !visible.is_empty() {
                weights.clear();
                weights.resize(visible.len(), zero);
                if !query.is_empty() {
                    q.elements.load(&q.row(member, row), &mut query)?;
                    E::multiply(
                        k.rows(member, &visible),
                        &mut [Column { vector: &query, sums: &mut weights }],
                    )?;
                }
                Score::softmax(&mut weights, attend.options.scale.to_f64());
                let values = v.rows(member, &visible).transposed();
                E::multiply(values, &mut [Column { vector: &weights, sums: &mut result }])?;
            }
            out.elements.store(&out.row(member, row), &result)?;
        }
        Ok(())
    })
}
