//! The CPU executor. Its work is done by the time that a call returns.

mod ahead;
mod allocation;
mod attend;
mod collective;
mod cores;
mod element;
pub(crate) mod executor;
mod foreign;
mod frame;
mod gemv;
mod grid;
mod grouped;
mod lines;
mod loaded;
mod lookup;
mod math;
mod matmul;
mod memory;
mod nest;
mod packed;
mod pool;
mod scan;
mod score;
mod simd;
#[cfg(test)]
mod tests;
