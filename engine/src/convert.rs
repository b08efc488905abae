//! Conversions between the bytes of two element types, on the host.

use bytemuck::{NoUninit, Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use crate::dtype::DType;

/// Whether every value of `from` is also one of `to`, and of the same kind.
pub(crate) fn widens(from: DType, to: DType) -> bool {
    let same_kind = from.is_float() == to.is_float() && from != DType::Bool;
    from == to || same_kind && from.bytes() < to.bytes()
}

/// Whether [`convert`] takes `from` to `to`.
pub(crate) fn converts(from: DType, to: DType) -> bool {
    widens(from, to) || from.is_float() && to.is_float()
}

/// Fills `output` with the elements of `input`, for types that [`converts`] allows. Neither need be aligned.
pub(crate) fn convert(from: DType, input: &[u8], to: DType, output: &mut [u8]) {
    match from {
        DType::Bool => each(input, output, |byte: u8| byte != 0),
        _ if from == to => output.copy_from_slice(input),
        DType::I32 | DType::I64 => each(input, output, |value: i32| i64::from(value)),
        DType::F16 => from_float(input, to, output, f16::to_f32),
        DType::BF16 => from_float(input, to, output, bf16::to_f32),
        DType::F32 => from_float(input, to, output, |value: f32| value),
        DType::F64 => from_float(input, to, output, |value: f64| value as f32),
    }
}

/// One of two different float types is no wider than `f32`, so that holds all the bits that survive.
fn from_float<A: Pod>(input: &[u8], to: DType, output: &mut [u8], single: impl Fn(A) -> f32) {
    match to {
        DType::F16 => each(input, output, |value| f16::from_f32(single(value))),
        DType::BF16 => each(input, output, |value| bf16::from_f32(single(value))),
        DType::F64 => each(input, output, |value| f64::from(single(value))),
        _ => each(input, output, single),
    }
}

fn each<A: Pod, B: NoUninit>(input: &[u8], output: &mut [u8], map: impl Fn(A) -> B) {
    for (from, to) in input.chunks_exact(size_of::<A>()).zip(output.chunks_exact_mut(size_of::<B>())) {
        to.copy_from_slice(bytes_of(&map(pod_read_unaligned(from))));
    }
}
