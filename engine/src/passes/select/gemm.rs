//! Chooses among the kernels of matmuls.

use shardstep_sharding::Expr;

use crate::{
    ir::{
        program::{
            Grouped, Matmul, Program, Strided,
            blas::{self, BlasCalls},
            choice::{KernelChoice, KernelKind},
            gemm::BatchedGemm,
        },
        size::{is_from_data, is_multiple},
    },
    passes::target::{GpuSpec, VECTOR_LOAD_BYTES},
};

/// With so few rows in a group, a GEMM is bound by reading the matrices, which takes many small tiles.
const FEW_ROWS: usize = 32;
/// With this many groups for each row, rows seldom share a matrix.
const GROUPS_FOR_ROW: usize = 4;
/// Up to this many columns would leave half of a pipeline's tile idle.
const FEW_COLUMNS: usize = 128;

pub(super) fn plain(program: &Program, matmul: &Matmul, gpu: GpuSpec) -> KernelChoice {
    // A library would work for the bound of a size from the data.
    if (matmul.shape.len(), matmul.summed) == (3, 1)
        && (matmul.lhs.strides[Grouped::COLUMNS], matmul.rhs.strides[Grouped::ROWS]) == (0, 0)
        && matmul.shape.iter().any(|extent| is_from_data(extent, &program.symbols))
    {
        let whole = GroupedShape { program, matmul, by_depth: false, groups: 1, steps: [0; 3] };
        if let Ok(k_major) = whole.k_major(gpu) {
            return whole
                .launched(KernelChoice::new(whole.tiles(k_major, gpu), "a size comes from the data"));
        }
    }
    let bounds: Vec<_> = matmul.shape.iter().map(Expr::bound).collect();
    let Err(obstacle) = BlasCalls::of(matmul, &program.buffers, &bounds) else {
        return KernelChoice::new(KernelKind::LibraryGemm, "it is a plain GEMM");
    };
    let may_fit_smaller_sizes = matmul.shape.iter().any(|extent| extent.known().is_none())
        && blas::check_frozen(matmul, &program.buffers).is_ok()
        && BatchedGemm::of(matmul, &bounds).is_some();
    match may_fit_smaller_sizes {
        true => KernelChoice::slow(
            KernelKind::LibraryGemm,
            format!("at the largest sizes a GEMV stands in, as {obstacle}"),
        ),
        false => KernelChoice::slow(KernelKind::Gemv, obstacle),
    }
}

pub(super) fn grouped(program: &Program, grouped: &Grouped, gpu: GpuSpec) -> KernelChoice {
    let (matmul, by_depth, groups) = (&grouped.matmul, grouped.dim == Grouped::DEPTH, grouped.groups.bound());
    let shape = GroupedShape { program, matmul, by_depth, groups, steps: grouped.steps };
    let are_rows_alone = !by_depth && shape.bound(Grouped::ROWS).saturating_mul(GROUPS_FOR_ROW) <= groups;
    shape.launched(match shape.k_major(gpu) {
        Err(obstacle) => KernelChoice::slow(KernelKind::ScalarGemm, obstacle),
        Ok([false, _]) if grouped.lookup.is_some() => {
            KernelChoice::slow(KernelKind::ScalarGemm, "the rows that are looked up are not contiguous")
        }
        Ok([true, true]) if are_rows_alone => {
            KernelChoice::new(KernelKind::GroupedGemv, "rows seldom share a group")
        }
        Ok(k_major) => KernelChoice::new(shape.tiles(k_major, gpu), "the groups come from the data"),
    })
}

/// What the choice depends on, for a [`Grouped`] or for a plain matmul as one group of all rows.
struct GroupedShape<'a> {
    program: &'a Program,
    matmul: &'a Matmul,
    by_depth: bool,
    groups: usize,
    steps: [usize; 3],
}

impl GroupedShape<'_> {
    fn bound(&self, dim: usize) -> usize {
        self.matmul.shape[dim].bound()
    }

    /// The elements of a vectorised load of an operand.
    fn vector_len(&self) -> usize {
        VECTOR_LOAD_BYTES / self.program.buffers[self.matmul.lhs.buffer].dtype.bytes()
    }

    /// Whether a tensor is contiguous along `dim`, in aligned runs of `len` elements.
    fn runs_along(&self, tensor: &Strided, step: usize, [dim, other]: [usize; 2], len: usize) -> bool {
        tensor.strides[dim] == 1
            && [tensor.strides[other], step].iter().all(|stride| stride.is_multiple_of(len))
            && [&tensor.offset, &self.matmul.shape[dim]].iter().all(|size| is_multiple(size, len))
    }

    fn result_runs_in(&self, len: usize) -> bool {
        self.runs_along(&self.matmul.out, self.steps[2], [Grouped::COLUMNS, Grouped::ROWS], len)
    }

    /// Whether each operand is contiguous along the depth, and not along its own side. Fails with what keeps the
    /// matmul off the tensor cores.
    fn k_major(&self, gpu: GpuSpec) -> Result<[bool; 2], String> {
        let Matmul { lhs, rhs, .. } = self.matmul;
        gpu.check_tensor_cores(self.program.buffers[lhs.buffer].dtype)?;
        let direction = |tensor: &Strided, step: usize, side: usize| {
            let fits = |dims: &[usize; 2]| self.runs_along(tensor, step, *dims, self.vector_len());
            let found = [[Grouped::DEPTH, side], [side, Grouped::DEPTH]].into_iter().find(fits);
            found.map(|[dim, _]| dim == Grouped::DEPTH).ok_or_else(|| {
                format!("an operand's rows are not contiguous multiples of {VECTOR_LOAD_BYTES} bytes")
            })
        };
        let k_major =
            [direction(lhs, self.steps[0], Grouped::ROWS)?, direction(rhs, self.steps[1], Grouped::COLUMNS)?];
        if self.result_runs_in(2) {
            Ok(k_major)
        } else {
            Err("the result's rows are not contiguous pairs".into())
        }
    }

    fn tiles(&self, k_major: [bool; 2], gpu: GpuSpec) -> KernelKind {
        let is_skinny = !self.by_depth && self.bound(Grouped::ROWS) <= FEW_ROWS.saturating_mul(self.groups);
        let is_wide = self.bound(Grouped::COLUMNS) > FEW_COLUMNS && self.result_runs_in(self.vector_len());
        match gpu.warpgroups && !is_skinny && is_wide {
            true => KernelKind::PipelinedGemm { k_major },
            false => KernelKind::TiledGemm { k_major, is_skinny },
        }
    }

    /// All these kernels trigger late, but one without a result is never launched.
    fn launched(&self, choice: KernelChoice) -> KernelChoice {
        let triggers_late =
            ![self.bound(Grouped::ROWS), self.bound(Grouped::COLUMNS), self.groups].contains(&0);
        KernelChoice { triggers_late, ..choice }
    }
}
