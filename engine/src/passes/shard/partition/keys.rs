//! Integer keys that stand for floats in a maximum or a minimum over ranks. NCCL would lose a NaN if it compared the
//! floats themselves.

use super::builder::Builder;
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{op::ReduceOp, scalar::MapOp},
    },
};

impl Builder<'_> {
    /// Integers in the order of the floats of `input`, in which NaN wins under `op`.
    pub(super) fn ordered_keys(&mut self, input: NodeId, op: ReduceOp) -> NodeId {
        let values = self.cast(input, self.nodes[input].dtype.widened());
        let dtype = if self.nodes[values].dtype == DType::F64 { DType::I64 } else { DType::I32 };
        let bits = self.map(MapOp::Bitcast, &[values], dtype);
        let keys = self.flip_negatives(bits);
        let is_number = self.map(MapOp::Eq, &[values, values], DType::Bool);
        // Both ends of the integers' range are the keys of NaNs.
        let nan = self.constant(if op == ReduceOp::Max { greatest(dtype) } else { !greatest(dtype) }, keys);
        self.map(MapOp::Select, &[is_number, keys, nan], dtype)
    }

    /// The floats of `dtype` that `keys` stand for.
    pub(super) fn floats_of_keys(&mut self, keys: NodeId, dtype: DType) -> NodeId {
        let bits = self.flip_negatives(keys);
        let values = self.map(MapOp::Bitcast, &[bits], dtype.widened());
        self.cast(values, dtype)
    }

    /// Reverses the order of the negative integers, which turns a float's bits into its key and back.
    fn flip_negatives(&mut self, bits: NodeId) -> NodeId {
        let dtype = self.nodes[bits].dtype;
        let (zero, magnitude) = (self.constant(0, bits), self.constant(greatest(dtype), bits));
        let is_negative = self.map(MapOp::Lt, &[bits, zero], DType::Bool);
        let flipped = self.map(MapOp::Xor, &[bits, magnitude], dtype);
        self.map(MapOp::Select, &[is_negative, flipped, bits], dtype)
    }
}

fn greatest(dtype: DType) -> i64 {
    if dtype == DType::I32 { i32::MAX.into() } else { i64::MAX }
}
