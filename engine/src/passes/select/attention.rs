//! Chooses among the kernels of attention.

use crate::{
    dtype::DType,
    ir::{
        graph::score::ScoreFunction,
        kernel::VECTOR_LOAD_BYTES,
        local::volume,
        program::{
            Attend, FlashPass, Program,
            choice::{KernelChoice, KernelKind},
        },
    },
    passes::target::GpuSpec,
};

const MOST_FLASH_WIDTH: usize = 256;
/// Fewer queries are bound by reading the keys, on any kernel.
const FEW_QUERIES: usize = 4;
/// If all queries together read no more keys and values than this, the kernel that starts sooner ends sooner.
const FEW_BYTES: usize = 8 << 20;
/// In `f32`, so little work is not worth a kernel that takes much longer to compile.
const LITTLE_BYTES: usize = 4 << 20;

pub(super) fn choose(program: &Program, attend: &Attend, gpu: GpuSpec) -> KernelChoice {
    let is_output_alone = attend.pass == FlashPass::Forward
        && matches!(attend.outs, [Some(_), None])
        && *attend.function == ScoreFunction::default();
    let is_decoding = is_output_alone && attend.queries.bound() <= FEW_QUERIES;
    let untiled = if is_output_alone { KernelKind::DecodeAttention } else { KernelKind::RowAttention };
    let dtype = program.buffers[attend.q.buffer].dtype;
    let row_bytes = (attend.key_width + attend.value_width) * dtype.bytes();
    let read = volume(attend.batch.iter().chain([&attend.queries, &attend.keys])).saturating_mul(row_bytes);
    match check_flash(program, attend, gpu) {
        _ if is_decoding && read <= FEW_BYTES => {
            KernelChoice::new(KernelKind::DecodeAttention, "few queries read few keys")
        }
        _ if dtype == DType::F32 && read <= LITTLE_BYTES => {
            KernelChoice::new(untiled, "there is little work")
        }
        Ok(()) => KernelChoice::new(KernelKind::FlashAttention, "the heads suit the tensor cores"),
        Err(_) if is_decoding => {
            KernelChoice::new(KernelKind::DecodeAttention, "few queries are bound by reading the keys")
        }
        Err(obstacle) => KernelChoice::slow(untiled, obstacle),
    }
}

/// Fails with what keeps `attend` off the tensor cores.
fn check_flash(program: &Program, attend: &Attend, gpu: GpuSpec) -> Result<(), String> {
    let dtype = program.buffers[attend.q.buffer].dtype;
    gpu.check_tensor_cores(dtype)?;
    if let Some(width) =
        [attend.key_width, attend.value_width].iter().find(|width| !(1..=MOST_FLASH_WIDTH).contains(width))
    {
        return Err(format!("a head of {width} is not from 1 to {MOST_FLASH_WIDTH} wide"));
    }
    let mut matrices =
        [&attend.q, &attend.k, &attend.v].into_iter().chain(attend.given.iter().map(|given| &given[0]));
    if !matrices.all(|tensor| tensor.has_aligned_rows(VECTOR_LOAD_BYTES / dtype.bytes())) {
        return Err(format!("the heads are not contiguous and aligned to {VECTOR_LOAD_BYTES} bytes"));
    }
    Ok(())
}
