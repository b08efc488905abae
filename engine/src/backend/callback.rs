//! Running a program's call on the host, which is the same for both executors.

use crate::{
    boxes::{self, Position, dense_strides},
    dtype::DType,
    error::{Error, Result},
    ir::{callback::HostShard, program::HostCall, provenance::Provenance},
};

impl HostCall {
    /// Turns `bytes`, a copy of the input buffer, into the contents of the output buffer.
    pub fn run(
        &self,
        source: &Provenance,
        rank: usize,
        sizes: &[i64],
        dtype: DType,
        bytes: &mut [u8],
    ) -> Result {
        let _span = tracing::debug_span!("on_host", rank, op = %source).entered();
        let extent = |extent: &shardstep_sharding::Expr| {
            usize::try_from(extent.eval(&|var| sizes[var.id])).unwrap_or(0)
        };
        let shape: Vec<_> = self.shape.iter().map(extent).collect();
        let dense = dense_strides(&shape);
        let runs =
            |from, to| boxes::runs(&shape, dtype.bytes(), Position::origin(from), Position::origin(to));
        let mut live = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
        boxes::copy(&runs(&self.strides, &dense), bytes, &mut live);
        (self.callback.function)(HostShard { rank, shape: &shape, bytes: &mut live })
            .map_err(|error| Error::new(format!("{source}: {error}")))?;
        boxes::copy(&runs(&dense, &self.strides), &live, bytes);
        Ok(())
    }
}
