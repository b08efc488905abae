//! Types and reductions, as the collectives name them.

use shardstep_collectives::{Element, Reduce};

use crate::{DType, graph::ReduceOp};

pub(crate) fn reduction(op: ReduceOp) -> Reduce {
    match op {
        ReduceOp::Sum => Reduce::Sum,
        ReduceOp::Max => Reduce::Max,
        ReduceOp::Min => Reduce::Min,
    }
}

pub(crate) fn element(dtype: DType) -> Element {
    match dtype {
        DType::Bool => Element::U8,
        DType::I32 => Element::I32,
        DType::I64 => Element::I64,
        DType::F16 => Element::F16,
        DType::BF16 => Element::BF16,
        DType::F32 => Element::F32,
        DType::F64 => Element::F64,
    }
}
