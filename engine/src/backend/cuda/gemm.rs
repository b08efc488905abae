//! The calls of cuBLASLt that run a GEMM in one bucket of sizes.

use shardstep_device::{Address, Element, Gemm, GemmPlan, Gpu, Matrix, Operands, Stream};
use shardstep_sharding::Expr;

use super::bucket::Bucket;
use crate::{
    dtype::DType,
    error::Result,
    ir::{
        kernel::BufferId,
        program::{
            ALIGNMENT, Buffer, Matmul,
            blas::{self, BlasCalls},
            gemm::Run,
        },
    },
};

/// What NVIDIA recommends for Hopper. Only what a chosen kernel needs is allocated.
const MOST_WORKSPACE_BYTES: usize = 32 << 20;
/// Up to this many multiplications take no longer than a launch, so buckets would gain nothing.
const SMALL_VOLUME: usize = 1 << 24;

/// The extents of `matmul` that are worth a capture for each bucket.
pub(super) fn bucketed_extents<'a>(matmul: &'a Matmul, buffers: &[Buffer]) -> &'a [Expr] {
    let volume = matmul.shape.iter().map(Expr::bound).fold(1, usize::saturating_mul);
    if volume > SMALL_VOLUME && blas::check_frozen(matmul, buffers).is_ok() { &matmul.shape } else { &[] }
}

fn element(dtype: DType) -> Option<Element> {
    match dtype {
        DType::F16 => Some(Element::F16),
        DType::BF16 => Some(Element::BF16),
        DType::F32 => Some(Element::F32),
        DType::F64 => Some(Element::F64),
        DType::Bool | DType::I32 | DType::I64 => None,
    }
}

/// `matmul` as a batched GEMM, and the byte offsets of the three operands in each call of it.
fn describe(matmul: &Matmul, buffers: &[Buffer], bucket: &Bucket) -> Option<(Gemm, Vec<[usize; 3]>)> {
    let extents: Vec<_> = matmul.shape.iter().map(|extent| bucket.bound(extent)).collect();
    let operands = [&matmul.lhs, &matmul.rhs, &matmul.out];
    let BlasCalls { repeats, batch, m, n, k } = BlasCalls::of(matmul, buffers, &extents).ok()?;
    let sizes = operands.map(|operand| buffers[operand.buffer].dtype.bytes());
    let in_bytes = |counts: [usize; 3]| [0, 1, 2].map(|at| counts[at] * sizes[at]);
    let repeat = |calls: Vec<[usize; 3]>, run: &Run| {
        let step = in_bytes([run.lhs, run.rhs, run.out]);
        let along =
            |start: [usize; 3]| (0..run.extent).map(move |i| [0, 1, 2].map(|j| start[j] + i * step[j]));
        calls.into_iter().flat_map(along).collect()
    };
    let calls = repeats.iter().fold(vec![in_bytes(operands.map(|operand| operand.offset.bound()))], repeat);
    let matrix = |operand: usize, row_stride, column_stride, batch_stride| {
        let offsets = calls.iter().fold(ALIGNMENT, |all, call| all | call[operand]);
        Matrix { row_stride, column_stride, batch_stride, alignment: 1 << offsets.trailing_zeros() }
    };
    let gemm = Gemm {
        element: element(buffers[matmul.lhs.buffer].dtype)?,
        out_element: element(buffers[matmul.out.buffer].dtype)?,
        batch: batch.extent,
        m: m.extent,
        n: n.extent,
        k: k.extent,
        lhs: matrix(0, m.lhs, k.lhs, batch.lhs),
        rhs: matrix(1, k.rhs, n.rhs, batch.rhs),
        out: matrix(2, m.out, n.out, batch.out),
        adds: matmul.addend.is_some(),
        has_bias: matmul.bias.is_some(),
    };
    gemm.is_expressible().then_some((gemm, calls))
}

/// A GEMM that cuBLASLt runs.
pub(super) struct LibraryGemm {
    /// What each call consists of, with the byte offsets of the operands within the call's.
    pieces: Vec<(GemmPlan, [usize; 3])>,
    calls: Vec<[usize; 3]>,
    /// The left and right inputs, the output, and what is added to that.
    buffers: [BufferId; 4],
    /// With its offset in bytes.
    bias: Option<(BufferId, usize)>,
}

impl LibraryGemm {
    /// `None` if the library refuses it in this bucket.
    pub fn plan(gpu: &Gpu, matmul: &Matmul, buffers: &[Buffer], bucket: &Bucket) -> Result<Option<Self>> {
        let Some((gemm, calls)) = describe(matmul, buffers, bucket) else { return Ok(None) };
        let bias = matmul
            .bias
            .as_ref()
            .map(|bias| (bias.buffer, bias.offset.bound() * buffers[bias.buffer].dtype.bytes()));
        let buffers = [&matmul.lhs, &matmul.rhs, &matmul.out, matmul.addend.as_ref().unwrap_or(&matmul.out)]
            .map(|tensor| tensor.buffer);
        let plan = |(piece, offsets): (Gemm, _)| {
            Ok(piece.plan(gpu, MOST_WORKSPACE_BYTES)?.map(|plan| (plan, offsets)))
        };
        let pieces: Option<Vec<_>> = gemm.pieces().into_iter().map(plan).collect::<Result<_>>()?;
        Ok(pieces.map(|pieces| LibraryGemm { pieces, calls, buffers, bias }))
    }

    pub fn output(&self) -> BufferId {
        self.buffers[2]
    }

    pub fn workspace_bytes(&self) -> usize {
        self.pieces.iter().map(|(plan, _)| plan.workspace_bytes()).max().unwrap_or(0)
    }

    /// # Safety
    /// `start` must give the aligned place of each buffer, and `workspace` one of the needed size. All must
    /// outlive the work.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        start: impl Fn(&BufferId) -> Address,
        workspace: Address,
    ) -> Result {
        let (starts, bias) = (
            self.buffers.each_ref().map(&start),
            self.bias.map_or(0, |(buffer, offset)| start(&buffer) + offset as Address),
        );
        for call in &self.calls {
            for (plan, offsets) in &self.pieces {
                let [lhs, rhs, out, addend] = [(0, 0), (1, 1), (2, 2), (3, 2)]
                    .map(|(at, like)| starts[at] + (call[like] + offsets[like]) as Address);
                // SAFETY: `describe` saw that every call stays inside the buffers.
                unsafe { plan.launch(stream, Operands { lhs, rhs, out, addend, bias }, workspace) }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use shardstep_sharding::{Role, Var};

    use super::*;
    use crate::ir::program::{Place, Strided};

    fn size() -> Expr {
        Var { role: Role::Size, id: 0, min: 0, max: 1000 }.into()
    }

    /// `[rows, 512]` by `[256, 512]`, for up to 1,000 rows.
    fn projection() -> (Matmul, Vec<Buffer>) {
        let operand =
            |buffer, strides: [usize; 3]| Strided { buffer, offset: 0.into(), strides: strides.into() };
        let (lhs, rhs, out) = (operand(0, [512, 0, 1]), operand(1, [0, 512, 1]), operand(2, [256, 1, 0]));
        let buffer = |len| Buffer { dtype: DType::BF16, len, place: Place::Scratch(0), base: None };
        let matmul = Matmul::new(vec![size(), 256.into(), 512.into()], 1, [lhs, rhs, out]);
        (matmul, [1000 * 512, 256 * 512, 1000 * 256].map(buffer).into())
    }

    fn rows(matmul: &Matmul, buffers: &[Buffer], size: i64) -> Option<usize> {
        describe(matmul, buffers, &Bucket::around(&[size], &[0])).map(|(gemm, _)| gemm.m)
    }

    #[test]
    fn rows_run_at_the_top_of_their_bucket() {
        let (matmul, buffers) = projection();
        assert_eq!(bucketed_extents(&matmul, &buffers), matmul.shape);
        assert_eq!([33, 64, 700].map(|size| rows(&matmul, &buffers, size)), [64, 64, 1000].map(Some));
    }

    #[test]
    fn padding_is_never_summed_nor_read_past_a_buffer() {
        let (mut matmul, buffers) = projection();
        matmul.lhs.offset = 512.into();
        assert_eq!([64, 700].map(|size| rows(&matmul, &buffers, size)), [Some(64), None]);
        matmul.shape[2] = size().at_most(Expr::from(512));
        assert_eq!(rows(&matmul, &buffers, 64), None);
        assert!(bucketed_extents(&matmul, &buffers).is_empty());
    }

    #[test]
    fn a_second_batch_dimension_repeats_the_call() {
        let (mut matmul, buffers) = projection();
        matmul.shape = [2, 3, 4, 4, 8].map(Expr::from).into();
        matmul.lhs.strides = vec![100, 32, 8, 0, 1];
        matmul.rhs.strides = vec![128, 32, 0, 8, 1];
        matmul.out.strides = vec![48, 16, 4, 1, 0];
        let (gemm, calls) = describe(&matmul, &buffers, &Bucket::default()).unwrap();
        assert_eq!((gemm.batch, gemm.lhs.alignment, gemm.rhs.alignment), (3, 8, 256));
        assert_eq!(calls, [[0, 0, 0], [200, 256, 96]]);
    }
}
