//! Running a program's call on the host, which is the same for both executors.

use crate::{
    boxes,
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
        let mut live = boxes::pack(&shape, dtype.bytes(), &self.strides, bytes);
        (self.callback.function)(HostShard { rank, shape: &shape, bytes: &mut live })
            .map_err(|error| Error::new(format!("{source}: {error}")))?;
        boxes::unpack(&shape, dtype.bytes(), &self.strides, &live, bytes);
        Ok(())
    }
}
