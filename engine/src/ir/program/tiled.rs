//! The matmuls of a nest as matrices that the tensor cores can take in tiles. Each error is the reason why they cannot.

use std::cmp::Reverse;

use shardstep_sharding::{Expr, Var};

use super::slot::Slot;
use crate::{
    dtype::DType,
    ir::{
        kernel::{Access, Axis, Def, Nest, VECTOR_LOAD_BYTES, ValueId},
        size::is_multiple,
    },
};

/// With up to this many rows, a GEMM is bound by reading its other operand.
pub(crate) const MOST_SKINNY_ROWS: usize = 128;
/// Fewer multiplications take no longer than a launch, on any kernel.
pub(crate) const SMALL_VOLUME: usize = 1 << 20;
/// With more, the few percent by which a library is quicker are worth a graph for the bound of a size that varies.
pub(crate) const LARGE_VOLUME: usize = 1 << 30;

/// A matrix whose lines are contiguous and aligned for vectorised loads.
#[derive(Clone, Debug)]
pub(crate) struct TiledOperand {
    /// Its first element, which moves only with the batch and the segments.
    pub start: Access,
    /// Whether its lines run along the depth, and not along its own side.
    pub is_k_major: bool,
    /// From one line to the next.
    pub pitch: usize,
}

/// `left[row, depth] * right[column, depth]` for each of `rights` and each point of `batch`, summed over `segments` too.
/// The axes of the rows, of the columns and of the depth each merge into one in the operands.
#[derive(Clone, Debug)]
pub(crate) struct TiledMatmul {
    pub batch: Vec<Axis>,
    pub rows: Vec<Axis>,
    pub columns: Vec<Axis>,
    pub segments: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub left: TiledOperand,
    pub rights: Vec<TiledOperand>,
    /// The value that each product is.
    pub dots: Vec<ValueId>,
}

const NOT_CONTIGUOUS: &str = "an operand's rows are not contiguous and aligned to 16 bytes";

impl TiledMatmul {
    /// The operands have the type `dtype`. The columns are the side along which the results are stored, if there is a choice.
    pub fn of(nest: &Nest, dtype: DType) -> Result<Self, &'static str> {
        let straight = Self::oriented(nest, dtype, false)?;
        let last_row = straight.rows.last().filter(|_| straight.dots.len() == 1);
        match last_row
            .is_some_and(|axis| nest.stores.iter().any(|(store, _)| stride(&store.at, axis) == Some(1)))
        {
            true => Self::oriented(nest, dtype, true),
            false => Ok(straight),
        }
    }

    /// The left operand is the vector of the nest's dots, unless they are `swapped`.
    pub fn oriented(nest: &Nest, dtype: DType, swapped: bool) -> Result<Self, &'static str> {
        let (mut dots, mut operands, mut summed) = (Vec::new(), Vec::new(), &[][..]);
        for (id, value) in nest.values.iter().enumerate() {
            let Def::Dot { axes, matrix, vector } = &value.def else { continue };
            if dots.is_empty() {
                (summed, operands) = (axes, vec![vector.clone()]);
            }
            let renamed = |var: &Var| Some(summed[axes.iter().position(|axis| axis.var == *var)?].var.into());
            operands.push(Access { buffer: matrix.buffer, at: matrix.at.substitute(&renamed) });
            dots.push(id);
        }
        if swapped {
            operands.reverse();
        }
        let (left, rights) = operands.split_first().ok_or("there is no matmul")?;
        let shape = Self::of_operands(&nest.outer, summed, left, rights, dtype)?;
        Ok(TiledMatmul { dots, ..shape })
    }

    /// Operand 0 is the left one, and the right ones follow.
    pub fn operand(&self, number: usize) -> &TiledOperand {
        number.checked_sub(1).map_or(&self.left, |dot| &self.rights[dot])
    }

    /// The axes along which the lines of an operand run.
    pub fn line(&self, operand: usize) -> &[Axis] {
        match (self.operand(operand).is_k_major, operand) {
            (true, _) => &self.depth,
            (false, 0) => &self.rows,
            (false, _) => &self.columns,
        }
    }

    /// Whether `slot` stands for an operand, and finds each of its lines whole in a table.
    pub fn is_looked_up(&self, operand: usize, slot: &Slot, pack: usize) -> bool {
        let TiledOperand { start, pitch, .. } = self.operand(operand);
        start.buffer == slot.buffer
            && slot.finds_lines(&start.at, *pitch, Axis::points(self.line(operand)), pack)
    }

    /// For results along `outer`. It has no `dots`.
    pub fn of_operands(
        outer: &[Axis],
        summed: &[Axis],
        left: &Access,
        rights: &[Access],
        dtype: DType,
    ) -> Result<Self, &'static str> {
        let own_runs = |own: &[&Access], others: &[&Access]| {
            let is_own = |axis: &&Axis| {
                own[0].moves_along(axis) && !others.iter().any(|other| other.moves_along(axis))
            };
            runs(outer.iter().filter(is_own), own)
        };
        let rights: Vec<_> = rights.iter().collect();
        let (of_rows, of_columns) = (own_runs(&[left], &rights), own_runs(&rights, &[left]));
        let pack = VECTOR_LOAD_BYTES / dtype.bytes();
        let with_depth = |depth: Vec<Axis>| {
            let side = |operands: &[&Access], runs: &[Vec<Axis>]| {
                runs.iter().find_map(|run| {
                    let all = operands.iter().map(|access| TiledOperand::of(access, run, &depth, pack));
                    Some((run.clone(), all.collect::<Option<Vec<_>>>()?))
                })
            };
            let ((rows, mut lefts), (columns, rights)) =
                (side(&[left], &of_rows)?, side(&rights, &of_columns)?);
            let batch = outer
                .iter()
                .filter(|axis| !rows.contains(axis) && !columns.contains(axis))
                .cloned()
                .collect();
            let segments = summed.iter().filter(|axis| !depth.contains(axis)).cloned().collect();
            Some(TiledMatmul {
                batch,
                rows,
                columns,
                segments,
                depth,
                left: lefts.pop()?,
                rights,
                dots: Vec::new(),
            })
        };
        let all = [&[left], &rights[..]].concat();
        runs(summed.iter(), &all).into_iter().find_map(with_depth).ok_or(NOT_CONTIGUOUS)
    }
}

impl TiledOperand {
    fn of(access: &Access, own: &[Axis], depth: &[Axis], pack: usize) -> Option<Self> {
        let step = |run: &[Axis]| run.last().map_or(Some(0), |axis| stride(&access.at, axis));
        let (is_k_major, pitch) = match (step(own)?, step(depth)?) {
            (pitch, 1) => (true, pitch),
            (1, pitch) => (false, pitch),
            _ => return None,
        };
        let is_tiled = |var: &Var| own.iter().chain(depth).any(|axis| axis.var == *var);
        let at = access.at.substitute(&|var| is_tiled(var).then(Expr::default));
        (pitch.is_multiple_of(pack) && is_multiple(&at, pack)).then_some(TiledOperand {
            start: Access { buffer: access.buffer, at },
            is_k_major,
            pitch,
        })
    }
}

fn stride(at: &Expr, axis: &Axis) -> Option<usize> {
    usize::try_from(at.stride(&axis.var)?).ok()
}

/// The runs of `axes` that merge into one in all `operands`, the longest first. There is at least one, if only an empty one.
fn runs<'a>(axes: impl Iterator<Item = &'a Axis>, operands: &[&Access]) -> Vec<Vec<Axis>> {
    let strides =
        |axis: &Axis| operands.iter().map(|operand| stride(&operand.at, axis)).collect::<Option<Vec<_>>>();
    let mut axes: Vec<_> =
        axes.filter(|axis| axis.extent.bound() > 1).map(|axis| (axis, strides(axis))).collect();
    axes.sort_by(|a, b| b.1.cmp(&a.1));
    let continues = |(_, outer): &(&Axis, Option<Vec<usize>>),
                     (axis, inner): &(&Axis, Option<Vec<usize>>)| {
        let spans = inner
            .as_ref()
            .map(|inner| Vec::from_iter(inner.iter().map(|step| step.saturating_mul(axis.extent.bound()))));
        axis.extent.known().is_some() && outer.is_some() && *outer == spans
    };
    let mut runs: Vec<_> =
        axes.chunk_by(continues).map(|run| Vec::from_iter(run.iter().map(|own| own.0.clone()))).collect();
    // Of equal ones, the innermost is likelier to be contiguous in the result.
    runs.reverse();
    runs.sort_by_key(|run| Reverse(Axis::points(run).min(64)));
    if runs.is_empty() { vec![Vec::new()] } else { runs }
}
