//! Takes a tile through a [`Chain`], a chunk at a time. Each point gets the bits that the single steps would give it.

use std::ops::Range;

use smallvec::SmallVec;

use super::TileMachine;
use crate::{
    backend::cpu::{
        element::Lane,
        lines::LINE,
        math,
        memory::Elements,
        nest::{
            chain::{Chain, ChainOp, Link, LinkId},
            register::Register,
        },
        simd::{prefetch_far, vector::WIDTH, with_simd},
    },
    error::Result,
};

/// The points in a chunk. That is enough to pay for choosing an op, and the processor still sees several ops at once.
const CHUNK: usize = 8 * WIDTH;

type Chunk = [f32; CHUNK];

/// Contiguous elements of a buffer.
#[derive(Clone, Copy)]
struct Stream<'a> {
    elements: Elements<'a, f32>,
    start: i64,
    /// How far on the same points of the next tile are.
    lead: i64,
}

impl Stream<'_> {
    /// The address of the chunk at `offset`. Asks for the one that will take its place in the next tile.
    #[inline(always)]
    fn advance(&self, offset: usize) -> i64 {
        let address = self.start.wrapping_add(offset as i64);
        let next = self.elements.pointer(address.wrapping_add(self.lead)).addr();
        if self.lead != 0 {
            for line in 0..size_of::<Chunk>() / LINE {
                prefetch_far(next.wrapping_add(line * LINE));
            }
        }
        address
    }
}

/// What a link does with each chunk of a run of points.
#[derive(Clone, Copy)]
enum ChunkWork<'a> {
    Read(usize),
    Write(usize),
    Load(Stream<'a>),
    Store(Stream<'a>),
    Map(ChainOp, [LinkId; 2]),
}

impl<'a> TileMachine<'a> {
    /// How many points of this tile at a time are contiguous for `chains`. `None` if they do not fill a chunk.
    pub(super) fn prepare_chains(&mut self, chains: &[Chain]) -> Option<usize> {
        let spreads =
            chains.iter().flat_map(|chain| &chain.links).any(|link| matches!(link, Link::Spread(_)));
        let mut run = if spreads { self.columns } else { self.lanes() };
        self.room.grids.clear();
        self.room.used = 0;
        for (address, is_stored) in chains.iter().flat_map(Chain::addresses) {
            let grid = self.grid(address.at);
            // Each run is the points of some last axes, so the shortest divides the others.
            run = run.min(grid.run.0);
            if run < CHUNK || !(grid.run.1 == 1 || grid.run.1 == 0 && !is_stored) {
                return None;
            }
            self.room.grids.push(grid);
        }
        (run >= CHUNK).then_some(run)
    }

    /// Runs the next of the prepared chains, `run` points at a time.
    pub(super) fn run_chain(&mut self, chain: &Chain, run: usize) -> Result {
        let (lanes, len) = (self.lanes(), chain.links.len() * CHUNK);
        let chunks = self.room.chunks.reserve::<f32>(len).values_mut::<f32>(len).as_chunks_mut().0;
        let mut works = SmallVec::<[(LinkId, ChunkWork); 64]>::new();
        // An output may take over the register of an input, so all inputs are read first.
        for (id, link) in chain.links.iter().enumerate() {
            if let Link::Input(register) = *link {
                match self.registers[register].single() {
                    Some(value) => with_simd!(_ => chunks[id] = [value; CHUNK]),
                    None => works.push((id, ChunkWork::Read(register))),
                }
            }
        }
        for &(_, register) in &chain.outputs {
            self.registers[register].resize(lanes);
        }
        // A select has no chunk of its own, but that of its choice.
        let mut homes: SmallVec<[LinkId; 64]> = (0..chain.links.len()).collect();
        let (reads, first_grid) = (works.len(), self.room.used);
        for first in (0..lanes).step_by(run) {
            works.truncate(reads);
            self.room.used = first_grid;
            for (id, link) in chain.links.iter().enumerate() {
                match *link {
                    Link::Input(_) => {}
                    Link::Spread(register) => {
                        let rows = &self.registers[register];
                        let value = rows.single().unwrap_or_else(|| rows.lanes()[first / self.columns]);
                        with_simd!(_ => chunks[id] = [value; CHUNK]);
                    }
                    Link::Load(address) | Link::Store(address, _) => {
                        let grid = &self.room.grids[self.room.used];
                        self.room.used += 1;
                        let lead = self.advance.map_or(0, |(axis, count)| {
                            self.numbers[address.at + 1 + axis].wrapping_mul(count as i64)
                        });
                        let elements = self.frame.buffers.without_slices(address.buffer)?;
                        let stream = Stream { elements, start: grid.at(first), lead };
                        match *link {
                            Link::Store(_, value) => {
                                // Memory that is replaced in place has been asked for already.
                                let start = elements.pointer(stream.start);
                                let is_loaded = works.iter().any(|(_, work)| {
                                    matches!(work, ChunkWork::Load(load) if load.elements.pointer(load.start) == start)
                                });
                                let lead = if is_loaded { 0 } else { lead };
                                works.push((homes[value], ChunkWork::Store(Stream { lead, ..stream })));
                            }
                            _ if grid.run.1 == 0 => chunks[id].fill(elements.get(stream.start)?),
                            _ => works.push((id, ChunkWork::Load(stream))),
                        }
                    }
                    Link::Map(op, operands) => {
                        works.push((id, ChunkWork::Map(op, operands.map(|id| homes[id]))))
                    }
                    Link::Select(condition, [a, b]) => {
                        let chosen = if self.registers[condition].lanes::<i64>()[0] != 0 { a } else { b };
                        homes[id] = homes[chosen];
                    }
                }
            }
            works.extend(chain.outputs.iter().map(|&(id, register)| (homes[id], ChunkWork::Write(register))));
            with_simd!(_ => run_chunks(&works, first..first + run, chunks, &mut self.registers))?;
        }
        Ok(())
    }
}

/// Does all `works` for each chunk of `points`. Lanes past the last point are computed, but never stored.
#[inline(always)]
fn run_chunks(
    works: &[(LinkId, ChunkWork)],
    points: Range<usize>,
    chunks: &mut [Chunk],
    registers: &mut [Register],
) -> Result {
    for offset in (0..points.len()).step_by(CHUNK) {
        let (first, len) = (points.start + offset, CHUNK.min(points.len() - offset));
        for &(id, ref work) in works {
            match *work {
                ChunkWork::Read(register) => math::copy::<_, CHUNK>(
                    &mut chunks[id][..len],
                    &registers[register].lanes()[first..][..len],
                ),
                ChunkWork::Write(register) => math::copy::<_, CHUNK>(
                    &mut registers[register].lanes_mut()[first..][..len],
                    &chunks[id][..len],
                ),
                ChunkWork::Load(ref from) => {
                    from.elements.read_run::<CHUNK>(from.advance(offset), &mut chunks[id][..len])?
                }
                ChunkWork::Store(ref to) => {
                    // SAFETY: these are points of this thread's tile, as in `TileMachine::store`.
                    unsafe { to.elements.write_run::<CHUNK>(to.advance(offset), &chunks[id][..len]) }?
                }
                ChunkWork::Map(op, operands) => apply(op, chunks, id, operands),
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn apply(op: ChainOp, chunks: &mut [Chunk], out: LinkId, [a, b]: [LinkId; 2]) {
    let (earlier, [out, ..]) = chunks.split_at_mut(out) else { return };
    let (a, b) = (earlier[a].as_chunks::<WIDTH>().0, earlier[b].as_chunks::<WIDTH>().0);
    macro_rules! each {
        ($a:pat, $b:pat => $value:expr) => {
            // Each vector is read before it is written, so that the compiler need not prove them apart.
            for ((out, &a), &b) in out.as_chunks_mut().0.iter_mut().zip(a).zip(b) {
                let mut lanes = [0.0; WIDTH];
                for i in 0..WIDTH {
                    let ($a, $b) = (a[i], b[i]);
                    lanes[i] = $value;
                }
                *out = lanes;
            }
        };
    }
    match op {
        ChainOp::Copy => each!(a, _ => a),
        ChainOp::Neg => each!(a, _ => -a),
        ChainOp::Abs => each!(a, _ => a.abs()),
        ChainOp::Exp => each!(a, _ => math::exp(a)),
        ChainOp::Sqrt => each!(a, _ => a.sqrt()),
        ChainOp::Tanh => each!(a, _ => math::tanh(a)),
        ChainOp::Add => each!(a, b => a + b),
        ChainOp::Sub => each!(a, b => a - b),
        ChainOp::Mul => each!(a, b => a * b),
        ChainOp::Div => each!(a, b => a / b),
        ChainOp::Max => each!(a, b => a.larger(b)),
        ChainOp::Min => each!(a, b => a.smaller(b)),
    }
}
