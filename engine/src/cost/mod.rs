//! Roughly how long instructions take.

pub(crate) mod work;

use crate::{
    dtype::DType,
    ir::{
        local::volume,
        program::{Action, Program},
    },
};

/// Times are in seconds, and the speeds are those of an H100 on PCIe 5.
pub(super) const LAUNCH: f64 = 3e-6;
pub(super) const LINK_BYTES_PER_SECOND: f64 = 48e9;
pub(super) const MEMORY_BYTES_PER_SECOND: f64 = 2.8e12;
const HALF_PRODUCTS_PER_SECOND: f64 = 350e12;
const OTHER_PRODUCTS_PER_SECOND: f64 = 30e12;

pub(super) fn seconds(program: &Program, action: &Action) -> f64 {
    let mut buffers = [action.reads(), action.writes()].concat();
    buffers.sort_unstable();
    buffers.dedup();
    let bytes: f64 = buffers.iter().map(|&id| program.buffers[id].bytes() as f64).sum();
    let (products, operand) = match action {
        Action::Matmul(matmul) => (volume(&matmul.shape) as f64, matmul.lhs.buffer),
        Action::Grouped(grouped) => (volume(&grouped.matmul.shape) as f64, grouped.matmul.lhs.buffer),
        Action::Attend(attend) => {
            let scores = volume(attend.batch.iter().chain([&attend.queries, &attend.keys])) as f64;
            (scores * (attend.key_width + attend.value_width) as f64, attend.q.buffer)
        }
        _ => return LAUNCH + bytes / MEMORY_BYTES_PER_SECOND,
    };
    let is_half = matches!(program.buffers[operand].dtype, DType::F16 | DType::BF16);
    let speed = if is_half { HALF_PRODUCTS_PER_SECOND } else { OTHER_PRODUCTS_PER_SECOND };
    LAUNCH + (products / speed).max(bytes / MEMORY_BYTES_PER_SECOND)
}
