//! Ops that work on each element alone.

use super::operand::{Operand, common_shape, common_type, floating};
use crate::{
    code::Code,
    dtype::DType,
    error::Result,
    ir::graph::{op::Op, scalar::MapOp},
    trace::{
        build::{node, op},
        handle::Tensor,
    },
};

macro_rules! float_functions {
    ($($name:ident $map:ident $doc:literal)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self) -> Tensor {
            op(stringify!($name), &[self], || {
                let dtype = floating(self.element()?);
                map(MapOp::$map, &[self.cast(dtype)], dtype)
            })
        }
    )*};
}

impl Tensor {
    float_functions! {
        exp Exp "e to the power of each element."
        log Log "The natural logarithm."
        sqrt Sqrt "The square root."
        sin Sin "The sine of radians."
        cos Cos "The cosine of radians."
        tanh Tanh "The hyperbolic tangent."
        erf Erf "The error function."
    }

    /// The same values as another type. Floats round to the nearest even float, but towards zero and into
    /// the range of an integer type, where NaN gives 0. Anything but zero is true. A cast to its own type
    /// gives this very tensor, as in PyTorch.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Tensor {
        if self.element() == Ok(dtype) {
            return self;
        }
        op("cast", &[self], || map(MapOp::Cast, &[self], dtype))
    }

    /// The greatest whole number that is not greater, in the same type.
    #[track_caller]
    pub fn floor(self) -> Tensor {
        op("floor", &[self], || match self.element()? {
            dtype if dtype.is_float() => map(MapOp::Floor, &[self], dtype),
            _ => Ok(self),
        })
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(self) -> Tensor {
        op("abs", &[self], || map(MapOp::Abs, &[self], numeric(self.element()?)?))
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(self) -> Tensor {
        op("square", &[self], || Ok(self * self))
    }

    /// Each element to the power of `exponent`, as a float.
    #[track_caller]
    pub fn pow(self, exponent: impl Into<Operand>) -> Tensor {
        binary("pow", self.into(), exponent.into(), |a, b| arithmetic(MapOp::Pow, a, b))
    }

    /// The larger of each pair; NaN if either is.
    #[track_caller]
    pub fn maximum(self, other: impl Into<Operand>) -> Tensor {
        binary("maximum", self.into(), other.into(), |a, b| arithmetic(MapOp::Max, a, b))
    }

    /// The smaller of each pair; NaN if either is.
    #[track_caller]
    pub fn minimum(self, other: impl Into<Operand>) -> Tensor {
        binary("minimum", self.into(), other.into(), |a, b| arithmetic(MapOp::Min, a, b))
    }

    /// Each element raised to at least `min`, then lowered to at most `max`.
    #[track_caller]
    pub fn clamp(self, min: impl Into<Operand>, max: impl Into<Operand>) -> Tensor {
        let (min, max) = (min.into(), max.into());
        op("clamp", &tensors(&[self.into(), min, max]), || Ok(self.maximum(min).minimum(max)))
    }

    /// Where the elements are equal.
    #[track_caller]
    pub fn eq(self, other: impl Into<Operand>) -> Tensor {
        binary("eq", self.into(), other.into(), |a, b| compare(MapOp::Eq, a, b))
    }

    /// Where the elements differ. NaN differs from everything.
    #[track_caller]
    pub fn ne(self, other: impl Into<Operand>) -> Tensor {
        binary("ne", self.into(), other.into(), |a, b| Ok(!compare(MapOp::Eq, a, b)?))
    }

    /// Where this is less than `other`.
    #[track_caller]
    pub fn lt(self, other: impl Into<Operand>) -> Tensor {
        binary("lt", self.into(), other.into(), |a, b| compare(MapOp::Lt, a, b))
    }

    /// Where this is at most `other`.
    #[track_caller]
    pub fn le(self, other: impl Into<Operand>) -> Tensor {
        binary("le", self.into(), other.into(), |a, b| compare(MapOp::Le, a, b))
    }

    /// Where this is greater than `other`.
    #[track_caller]
    pub fn gt(self, other: impl Into<Operand>) -> Tensor {
        binary("gt", self.into(), other.into(), |a, b| compare(MapOp::Lt, b, a))
    }

    /// Where this is at least `other`.
    #[track_caller]
    pub fn ge(self, other: impl Into<Operand>) -> Tensor {
        binary("ge", self.into(), other.into(), |a, b| compare(MapOp::Le, b, a))
    }

    /// `if_true` where this bool tensor is true, and `if_false` elsewhere.
    #[track_caller]
    pub fn select(self, if_true: impl Into<Operand>, if_false: impl Into<Operand>) -> Tensor {
        let (a, b) = (if_true.into(), if_false.into());
        op("select", &tensors(&[self.into(), a, b]), || {
            ensure!(self.element()? == DType::Bool, "the condition must be bool");
            let dtype = common_type(&[a, b])?;
            map(MapOp::Select, &[self, a.to_tensor(dtype)?, b.to_tensor(dtype)?], dtype)
        })
    }

    /// The numbers `[.., n]` that these `i32` words hold in a `code`, as floats of type `dtype`.
    ///
    /// For quantised weights, give the words the shape `[outputs, groups, words]`, subtract any zeros `[outputs, groups, 1, 1]`,
    /// and multiply by such scales. A matmul of few rows then loads the words, and the result is never stored.
    #[track_caller]
    pub fn unpack(self, code: Code, dtype: DType) -> Tensor {
        op("unpack", &[self], || {
            ensure!(self.element()? == DType::I32 && dtype.is_float(), "it makes floats of `i32` words");
            let operands = [self.unsqueeze(-1), Tensor::arange(code.per_word())];
            let narrow = if dtype == DType::F64 { DType::F32 } else { dtype };
            Ok(map(MapOp::Unpack(code), &operands, narrow)?.cast(dtype))
        })
    }

    /// The bits of an `i64` tensor, moved by `MapOp::Shl` or `MapOp::Shr`.
    pub(super) fn shift_bits(self, direction: MapOp, count: i64) -> Result<Tensor> {
        bitwise(direction, self.into(), count.into())
    }
}

fn tensors(operands: &[Operand]) -> Vec<Tensor> {
    operands.iter().filter_map(|operand| operand.tensor()).collect()
}

/// A public op of two operands.
#[track_caller]
pub(super) fn binary(
    name: &'static str,
    a: Operand,
    b: Operand,
    body: impl FnOnce(Operand, Operand) -> Result<Tensor>,
) -> Tensor {
    op(name, &tensors(&[a, b]), || body(a, b))
}

/// The primitive `op` with a result of `dtype`, on operands that are broadcast against each other.
pub(super) fn map(op: MapOp, operands: &[Tensor], dtype: DType) -> Result<Tensor> {
    let shape = operands.iter().try_fold(Vec::new(), |shape, x| common_shape(&shape, &x.extents()?))?;
    let operands = operands.iter().map(|x| x.expand(&shape)).collect::<Result<Vec<_>>>()?;
    node(Op::Map(op), &operands, shape, dtype)
}

pub(super) fn numeric(dtype: DType) -> Result<DType> {
    ensure!(dtype != DType::Bool, "bools must be cast to a number type first");
    Ok(dtype)
}

pub(super) fn arithmetic(op: MapOp, a: Operand, b: Operand) -> Result<Tensor> {
    let dtype = common_type(&[a, b])?;
    let dtype = if op == MapOp::Pow { floating(dtype) } else { numeric(dtype)? };
    // Rounding an operand to a half float first would add an error, or turn a large divisor into infinity.
    let exact = [a, b].iter().all(|x| x.tensor().is_some_and(|x| x.element() == Ok(dtype)));
    let working = if exact { dtype } else { dtype.widened() };
    Ok(map(op, &[a.to_tensor(working)?, b.to_tensor(working)?], working)?.cast(dtype))
}

pub(super) fn bitwise(op: MapOp, a: Operand, b: Operand) -> Result<Tensor> {
    let dtype = common_type(&[a, b])?;
    ensure!(!dtype.is_float(), "the operands must be bools or integers");
    map(op, &[a.to_tensor(dtype)?, b.to_tensor(dtype)?], dtype)
}

fn compare(op: MapOp, a: Operand, b: Operand) -> Result<Tensor> {
    let dtype = common_type(&[a, b])?;
    map(op, &[a.to_tensor(dtype)?, b.to_tensor(dtype)?], DType::Bool)
}
