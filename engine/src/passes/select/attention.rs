//! Chooses among the kernels of attention.

use crate::{
    ir::program::{
        Attend, FlashPass, Program,
        choice::{KernelChoice, KernelKind},
    },
    passes::target::{GpuSpec, VECTOR_LOAD_BYTES},
};

/// The side of the tensor cores' matmuls.
const FRAGMENT: usize = 16;
const MOST_FLASH_WIDTH: usize = 128;
/// Fewer queries leave most of a tile idle.
const LEAST_FLASH_QUERIES: usize = 64;

pub(super) fn choose(program: &Program, attend: &Attend, gpu: GpuSpec) -> KernelChoice {
    let Err(obstacle) = check_flash(program, attend, gpu) else {
        return KernelChoice::new(
            KernelKind::FlashAttention,
            "many queries of half floats suit the tensor cores",
        );
    };
    let is_output_alone = attend.pass == FlashPass::Forward && matches!(attend.outs, [Some(_), None]);
    match is_output_alone {
        true if attend.queries.bound() < FRAGMENT => {
            KernelChoice::new(KernelKind::DecodeAttention, "few queries are bound by reading the keys")
        }
        true => KernelChoice::slow(KernelKind::DecodeAttention, obstacle),
        false => KernelChoice::slow(KernelKind::RowAttention, obstacle),
    }
}

/// Fails with what keeps `attend` off the tensor cores.
fn check_flash(program: &Program, attend: &Attend, gpu: GpuSpec) -> Result<(), String> {
    let dtype = program.buffers[attend.q.buffer].dtype;
    gpu.check_tensor_cores(dtype)?;
    for width in [attend.key_width, attend.value_width] {
        if !(1..=MOST_FLASH_WIDTH).contains(&width) {
            return Err(format!("a head of {width} is not from {FRAGMENT} to {MOST_FLASH_WIDTH} wide"));
        }
        if !width.is_multiple_of(FRAGMENT) {
            return Err(format!("a head of {width} is no multiple of {FRAGMENT}"));
        }
    }
    if attend.queries.bound() < LEAST_FLASH_QUERIES {
        return Err(format!("there are fewer than {LEAST_FLASH_QUERIES} queries"));
    }
    let matrices =
        [(&attend.q, attend.key_width), (&attend.k, attend.key_width), (&attend.v, attend.value_width)];
    let mut matrices =
        matrices.into_iter().chain(attend.given.iter().map(|given| (&given[0], attend.value_width)));
    if !matrices.all(|(tensor, width)| tensor.has_vectorised_rows(width, VECTOR_LOAD_BYTES / dtype.bytes())) {
        return Err(format!("the heads are not contiguous and aligned to {VECTOR_LOAD_BYTES} bytes"));
    }
    Ok(())
}
