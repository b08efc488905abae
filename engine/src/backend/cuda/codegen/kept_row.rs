//! A long row that a block passes over several times, and so first copies to shared memory.

use shardstep_sharding::Expr;

use super::{
    scalar::stored_type,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::{Access, Def, Nest, VECTOR_LOAD_BYTES},
    size::is_multiple,
};

/// The first cache holds shorter rows anyway. Two of the longest fit a multiprocessor of compute capability 9.0.
const BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=110 << 10;
/// The stage starts with the room in which warps combine their results.
const OFFSET: usize = 128;

pub(super) struct KeptRow {
    start: Access,
    len: usize,
}

impl KeptRow {
    /// A contiguous row that the stores and the reductions read, if the nest reads nothing else of its buffer.
    pub fn of(source: &CudaSource, nest: &Nest) -> Option<KeptRow> {
        let [axis] = &nest.inner[..] else { return None };
        let len = axis.extent.known().filter(|_| source.target.warpgroups).map(|_| axis.extent.bound())?;
        let loads = || {
            nest.values
                .iter()
                .filter_map(|value| if let Def::Load(load) = &value.def { Some(load) } else { None })
        };
        loads().find_map(|&Access { buffer, ref at }| {
            let in_row =
                loads().filter(|other| other.buffer == buffer && nest.is_same_element(at, &other.at)).count();
            let (start, size) = (at - Expr::from(axis.var), source.dtype(buffer).bytes());
            let suits = at.stride(&axis.var) == Some(1)
                && in_row > 1
                && in_row == nest.reads().filter(|&other| other == buffer).count()
                && BYTES.contains(&(len * size))
                && is_multiple(&start, VECTOR_LOAD_BYTES / size);
            suits.then_some(KeptRow { start: Access { buffer, at: start }, len })
        })
    }

    /// Copies the row. To the end of the scope, the buffer's name then leads to the copy.
    pub fn write(&self, source: &mut CudaSource) {
        let (dtype, len) = (source.dtype(self.start.buffer), self.len);
        let (element, name) = (stored_type(dtype), source.parameter(self.start.buffer));
        let (from, start) = (source.address(&self.start), source.expr(&self.start.at));
        source.has_large_stage = true;
        source.reserve_stage(OFFSET + len * dtype.bytes());
        source.include(include_str!("tensor_cores/ring.cuh"));
        source.include(include_str!("kept_row.cuh"));
        emit!(source, "keep_row<{len}>(({element}*)(stage + {OFFSET}), {from});");
        emit!(source, "const {element}* const {name} = ({element}*)(stage + {OFFSET}) - ({start});");
    }
}
