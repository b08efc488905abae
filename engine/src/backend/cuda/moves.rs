//! Gathers small writes and copies into one launch.
//!
//! Between two replays there are a few tiny transfers: sizes, a seed, a token. As copies, each would stall
//! the stream for several microseconds. Here they travel together as the argument of one kernel.

use shardstep_device::{Address, Compiler, Function, Gpu, Grid, Stream};

use crate::{backend::executor::Block, error::Result};

/// The largest write that travels in the kernel's argument.
pub(super) const MOST_WRITTEN_BYTES: usize = 3072;
/// The largest copy that the kernel's one block does faster than the driver.
pub(super) const MOST_COPIED_BYTES: usize = 4096;
const TAPE_WORDS: usize = 512;
const HEADER: usize = 6;
const THREADS: u32 = 512;

/// `rows` runs of `bytes` bytes, none of them empty. Each pair is an address and a row pitch.
#[derive(Clone, Copy)]
pub(super) struct RowCopy {
    pub from: (Address, usize),
    pub to: (Address, usize),
    pub bytes: usize,
    pub rows: usize,
}

/// The moves that are still to be enqueued.
pub(super) struct Moves {
    kernel: Function,
    tape: Vec<u64>,
    /// What the tape points to, which must not be freed ahead of it.
    blocks: Vec<Block>,
}

impl Moves {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let capability = gpu.properties().capability;
        let cubin = Compiler::shared(capability)?.compile(&source(), capability)?;
        Ok(Moves { kernel: Function::load(gpu, &cubin, "run")?, tape: Vec::new(), blocks: Vec::new() })
    }

    /// Adds a move. If its source address is 0, it takes `data`, of at most [`MOST_WRITTEN_BYTES`].
    ///
    /// # Safety
    /// Its rows must lie in `blocks`, which are freed in the order of `stream`.
    pub unsafe fn push(&mut self, stream: &Stream, rows: RowCopy, data: &[u8], blocks: &[&Block]) -> Result {
        let data_words = data.len().div_ceil(size_of::<u64>());
        if self.tape.len() + HEADER + data_words > TAPE_WORDS {
            self.flush(stream)?;
        }
        let RowCopy { from, to, bytes, rows } = rows;
        self.tape.extend([to.0, to.1 as u64, from.0, from.1 as u64, bytes as u64, rows as u64]);
        let start = self.tape.len();
        self.tape.resize(start + data_words, 0);
        bytemuck::cast_slice_mut(&mut self.tape[start..])[..data.len()].copy_from_slice(data);
        self.blocks.extend(blocks.iter().copied().cloned());
        Ok(())
    }

    pub fn flush(&mut self, stream: &Stream) -> Result {
        if self.tape.is_empty() {
            return Ok(());
        }
        self.tape.resize(TAPE_WORDS, 0);
        // SAFETY: the words are the kernel's one parameter, and the blocks are freed only after this launch.
        let launched = unsafe { self.kernel.launch(stream, Grid::new(1, THREADS), &self.tape) };
        self.tape.clear();
        self.blocks.clear();
        Ok(launched?)
    }
}

fn source() -> String {
    let constants = format!("TAPE_WORDS = {TAPE_WORDS}, HEADER = {HEADER}, THREADS = {THREADS}");
    format!("constexpr unsigned {constants};\n{}", include_str!("moves.cu"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_compiles_for_ampere_and_hopper() {
        let compiler = Compiler::new(None).unwrap();
        for capability in [80, 90] {
            let cubin = compiler.compile(&source(), capability).unwrap_or_else(|error| panic!("{error}"));
            assert!(cubin.bytes().windows(9).any(|name| name == b".text.run"));
        }
    }
}
