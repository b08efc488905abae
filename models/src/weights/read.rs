//! The elements of a model's tensors, from stored ones in another form.

use std::sync::Arc;

use shardstep::{Checkpoint, DType, Elements};

use super::{
    coded::{Coded, fp8_scale, to_fp8},
    layout::{Part, Stored},
    matrix::{FLOATS, Table, Wanted},
    names::{is_quantized, numbers_of},
};
use crate::{Result, config::Config, nn::Scheme};

/// What a model takes from one stored tensor.
#[derive(Default)]
pub(crate) struct Reading<'a> {
    /// By their paths. A tensor that is stored as it is needs none.
    pub derived: Vec<(String, Elements<'a>)>,
    /// The names in the checkpoint that this accounts for.
    pub used: Vec<String>,
}

impl Stored {
    pub(crate) fn read<'a>(&self, checkpoint: &'a Checkpoint, config: &Config) -> Result<Reading<'a>> {
        let (mut reading, sides) =
            (Reading { used: self.names(), ..Reading::default() }, [self.rows, self.columns.unwrap_or(1)]);
        let held = |part: &Part| {
            let layer = part.path.strip_suffix(".weight").filter(|layer| self.is_linear(layer));
            config.quantization.held.filter(|_| layer.is_some_and(|layer| is_quantized(config, layer)))
        };
        let is_coded = numbers_of(checkpoint, &self.name)
            .is_some_and(|name| !checkpoint.dtype(&name).is_some_and(DType::is_float));
        if let Some(format) = config.quantization.stored.filter(|_| is_coded) {
            let mut all = Vec::new();
            for name in self.names() {
                let (matrices, used) = Coded::read(checkpoint, &name, format, self.stacked(), sides)?;
                all.extend(matrices);
                reading.used.extend(used);
            }
            let all: Arc<[Coded]> = all.into();
            for part in &self.parts {
                reading.derived.extend(part.of_coded(&all, held(part), sides[1])?);
            }
        } else if self.parts.len() > 1
            || self.is_transposed
            || self.parts.iter().any(|part| held(part).is_some())
        {
            let shape = &self.shape()[self.stacked().iter().len()..];
            let mut all = Vec::new();
            for name in self.names() {
                let tables = Wanted { checkpoint, name, types: FLOATS }.tables(
                    self.stacked(),
                    shape,
                    shape.iter().skip(1).product(),
                )?;
                all.extend(
                    tables
                        .into_iter()
                        .map(|table| if self.is_transposed { table.transposed() } else { table }),
                );
            }
            if all.iter().any(|table| table.dtype != all[0].dtype) {
                return Err(format!("the experts of `{}` have different types", self.name).into());
            }
            let all: Arc<[Table]> = all.into();
            self.parts
                .iter()
                .for_each(|part| reading.derived.extend(part.of_plain(&all, held(part), sides[1])));
        }
        Ok(reading)
    }

    fn is_linear(&self, layer: &str) -> bool {
        self.columns.is_some() && !layer.contains(".embed_tokens") && !layer.contains(".conv_")
    }
}

impl Part {
    /// The tensor whose path has this `ending`, with so many elements in a `line` for each row of each matrix. `fill` gets a
    /// matrix, one of its rows, and the first of the line's elements that it is to give.
    fn lines<'a, M: Send + Sync + 'a>(
        &self,
        (ending, dtype): (&str, DType),
        (matrices, line): (&Arc<[M]>, usize),
        fill: impl Fn(&M, usize, usize, &mut [u8]) + Sync + 'a,
    ) -> (String, Elements<'a>) {
        let (&Part { start, step, rows, .. }, matrices) = (self, matrices.clone());
        let read = move |mut at: usize, mut out: &mut [u8]| {
            while !out.is_empty() {
                let (own, rest) = out.split_at_mut(out.len().min((line - at % line) * dtype.bytes()));
                fill(&matrices[at / line / rows], start + at / line % rows * step, at % line, own);
                (at, out) = (at + own.len() / dtype.bytes(), rest);
            }
        };
        (format!("{}{ending}", self.path), Elements::new(dtype, read))
    }

    fn floats<'a, M: Send + Sync + 'a>(
        &self,
        ending: &str,
        lines: (&Arc<[M]>, usize),
        float: impl Fn(&M, usize, usize) -> f32 + Sync + 'a,
    ) -> (String, Elements<'a>) {
        self.lines((ending, DType::F32), lines, move |matrix, row, first, out| {
            for (out, at) in out.chunks_exact_mut(size_of::<f32>()).zip(first..) {
                out.copy_from_slice(&float(matrix, row, at).to_le_bytes());
            }
        })
    }

    fn of_plain<'a>(
        &self,
        all: &Arc<[Table<'a>]>,
        held: Option<Scheme>,
        columns: usize,
    ) -> Vec<(String, Elements<'a>)> {
        let Some(scheme) = held else {
            return vec![self.lines(("", all[0].dtype.unwrap_or(DType::F32)), (all, columns), Table::copy)];
        };
        let words =
            self.lines(("", DType::I32), (all, scheme.groups(columns)[1]), move |table, row, first, out| {
                let scale = fp8_scale(table, row, columns);
                for (out, column) in out.iter_mut().zip(first * scheme.code.per_word()..) {
                    *out = if column < columns { to_fp8(table.float(row, column) / scale) } else { 0 };
                }
            });
        vec![words, self.floats("_scale", (all, 1), move |table, row, _| fp8_scale(table, row, columns))]
    }

    fn of_coded<'a>(
        &self,
        all: &Arc<[Coded<'a>]>,
        held: Option<Scheme>,
        columns: usize,
    ) -> Result<Vec<(String, Elements<'a>)>> {
        let Some(scheme) = held else { return Ok(vec![self.floats("", (all, columns), Coded::float)]) };
        let [groups, words] = scheme.groups(columns);
        let mut derived = vec![
            self.lines(("", DType::I32), (all, groups * words), Coded::words),
            self.floats("_scale", (all, groups), Coded::scale),
        ];
        derived.extend(scheme.has_zeros.then(|| self.floats("_zero_point", (all, groups), Coded::zero)));
        if scheme.is_reordered {
            if all.len() > 1 {
                return Err(
                    "experts whose inputs are reordered (desc_act or actorder) are not supported".into()
                );
            }
            derived.push(self.lines(("_order", DType::I32), (all, columns), |matrix, _, first, out| {
                for (out, place) in out.chunks_exact_mut(size_of::<i32>()).zip(first..) {
                    out.copy_from_slice(&(matrix.column(place) as i32).to_le_bytes());
                }
            }));
        }
        Ok(derived)
    }
}
