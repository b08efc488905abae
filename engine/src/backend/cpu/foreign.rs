//! Runs the Rust function of a foreign kernel, on copies of the live elements.

use super::{
    frame::extent,
    memory::{self, Span},
};
use crate::{
    boxes::{pack, unpack},
    error::{Error, Result},
    ir::{
        foreign::{ForeignShard, LiveShard, Shards},
        program::{ForeignCall, Strided},
    },
};

pub(super) fn run(
    ForeignCall { foreign, operands, results }: &ForeignCall,
    spans: &[Span],
    sizes: &[i64],
) -> Result {
    let live = |ForeignShard { shape, starts, dtype }: &ForeignShard| {
        let [shape, starts] =
            [shape, starts].map(|list| list.iter().map(|size| extent(size, sizes)).collect::<Result<_>>());
        Ok(LiveShard { shape: shape?, starts: starts?, dtype: *dtype, bytes: None })
    };
    let filled = |(shard, tensor): (&ForeignShard, &Strided)| {
        let (shard, span) = (live(shard)?, memory::find(spans, tensor.buffer)?);
        let mut bytes = vec![0; span.byte_len()];
        span.read(&mut bytes)?;
        Ok(LiveShard {
            bytes: Some(pack(&shard.shape, shard.dtype.bytes(), &tensor.strides, &bytes)),
            ..shard
        })
    };
    let mut shards = Shards {
        operands: foreign.operands.iter().zip(operands).map(filled).collect::<Result<_>>()?,
        results: foreign.results.iter().map(live).collect::<Result<_>>()?,
    };
    (foreign.kernel.cpu)(&mut shards)?;
    for (at, (shard, tensor)) in shards.results.into_iter().zip(results).enumerate() {
        let live = shard.bytes.ok_or_else(|| Error::new(format!("it has not set result {at}")))?;
        let span = memory::find(spans, tensor.buffer)?;
        let mut bytes = vec![0; span.byte_len()];
        unpack(&shard.shape, shard.dtype.bytes(), &tensor.strides, &live, &mut bytes);
        span.write(&bytes)?;
    }
    Ok(())
}
