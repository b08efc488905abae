//! Records the primitive of flash attention.

use crate::{
    error::Result,
    ir::graph::op::{Attention, Op},
    trace::{handle::Tensor, record::with},
};

/// The results of the primitive or of its backward op, on `inputs` whose leading dimensions are equal.
pub(crate) fn flash_attention(attention: Attention, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let [q, k, v] = [inputs[0].extents()?, inputs[1].extents()?, inputs[2].extents()?];
    let results = attention.results([&q, &k, &v], inputs[0].element()?);
    with(|tracer| tracer.add_producer(Op::Attention(attention), inputs, results))
}
