//! The launch of a foreign kernel: its source, and a call of that with a `Shard` for each tensor.

use shardstep_sharding::Expr;

use super::{
    scalar::stored_type,
    source::{CudaSource, emit},
};
use crate::ir::{local::volume, program::ForeignCall};

/// Gives the number of blocks.
pub(super) fn write(
    source: &mut CudaSource,
    ForeignCall { foreign, operands, results }: &ForeignCall,
) -> usize {
    source.include(include_str!("foreign.cuh"));
    // The compiler's messages then count the lines of the kernel's own source.
    let name = foreign.kernel.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    source.include(&format!("namespace own {{\n#line 1 \"{name}\"\n{}\n}}\n", foreign.kernel.cuda));
    let mut arguments = Vec::new();
    for (at, (shard, tensor)) in foreign.shards().zip(operands.iter().chain(results)).enumerate() {
        let strides = Vec::from_iter(tensor.strides.iter().map(|&stride| Expr::from(stride)));
        let [shape, strides, starts] = [&shard.shape, &strides, &shard.starts]
            .map(|list| Vec::from_iter(list.iter().map(|size| source.expr(&size.at_least(0)))).join(", "));
        let (access, element) = (if at < operands.len() { "const " } else { "" }, stored_type(shard.dtype));
        let (dims, data) = (shard.shape.len(), source.parameter(tensor.buffer));
        arguments.push(format!(
            "Shard<{access}{element}, {dims}>{{{data}, {{{shape}}}, {{{strides}}}, {{{starts}}}}}"
        ));
    }
    source.line("await_earlier_kernels();");
    emit!(source, "own::kernel({});", arguments.join(", "));
    foreign.shards().map(|shard| volume(&shard.shape)).max().unwrap_or(0).min(source.target.blocks())
}
