//! The operands of elementwise ops, and the type and shape that they have in common.

use half::{bf16, f16};
use shardstep_sharding::Expr;

use crate::{
    dtype::DType,
    error::Result,
    ir::graph::{op::Op, scalar::Scalar},
    trace::{
        build::{is_one, node, show_size},
        dim::Dim,
        handle::Tensor,
    },
};

/// What an operand of an elementwise op becomes. Pass a [`Tensor`], a [`Dim`], a number or a `bool`.
#[derive(Clone, Copy, Debug)]
pub struct Operand(OperandValue);

#[derive(Clone, Copy, Debug)]
enum OperandValue {
    Tensor(Tensor),
    Size(Dim),
    Bool(bool),
    Int(i128),
    Float(f64),
}

macro_rules! conversions {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Operand {
            fn from(value: $source) -> Self {
                Operand(OperandValue::$variant(value.into()))
            }
        }
    )*};
}

conversions!(Tensor => Tensor, Dim => Size, bool => Bool, i32 => Int, i64 => Int, f32 => Float, f64 => Float);

impl From<usize> for Operand {
    fn from(value: usize) -> Self {
        Operand(OperandValue::Int(value as i128))
    }
}

/// How much say an operand has in the result's type, among the operands of its kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Strength {
    Number,
    FloatScalar,
    Tensor,
}

impl Operand {
    pub(super) fn tensor(self) -> Option<Tensor> {
        if let OperandValue::Tensor(tensor) = self.0 { Some(tensor) } else { None }
    }

    /// The operand as a tensor of `dtype`, which is 0-d for a number.
    pub(super) fn to_tensor(self, dtype: DType) -> Result<Tensor> {
        let scalar = match self.0 {
            OperandValue::Tensor(tensor) => return Ok(tensor.cast(dtype)),
            OperandValue::Size(size) => return size_tensor(size.expr()?, dtype),
            OperandValue::Bool(value) => integer(value.into(), dtype)?,
            OperandValue::Int(value) => integer(value, dtype)?,
            OperandValue::Float(value) => float(value, dtype)?,
        };
        node(Op::Const(scalar), &[], Vec::new(), dtype)
    }

    fn claim(self) -> Result<(Strength, DType)> {
        Ok(match self.0 {
            OperandValue::Tensor(tensor) => match tensor.element()? {
                dtype if dtype.is_float() && tensor.extents()?.is_empty() => (Strength::FloatScalar, dtype),
                dtype => (Strength::Tensor, dtype),
            },
            OperandValue::Bool(_) => (Strength::Number, DType::Bool),
            OperandValue::Int(_) | OperandValue::Size(_) => (Strength::Number, DType::I64),
            OperandValue::Float(_) => (Strength::Number, DType::F32),
        })
    }
}

fn size_tensor(size: Expr, dtype: DType) -> Result<Tensor> {
    if let Some(value) = size.known() {
        return Operand::from(value).to_tensor(dtype);
    }
    if dtype == DType::I32 {
        crate::trace::build::require("a size used as an i32", &size, i32::MAX)?;
    }
    Ok(node(Op::Size(size), &[], Vec::new(), DType::I64)?.cast(dtype))
}

fn integer(value: i128, dtype: DType) -> Result<Scalar> {
    let fits = match dtype {
        DType::Bool => matches!(value, 0 | 1),
        DType::I32 => i32::try_from(value).is_ok(),
        DType::I64 => i64::try_from(value).is_ok(),
        _ => return float(value as f64, dtype),
    };
    ensure!(fits, "{value} does not fit in {dtype}");
    Ok(Scalar::Int(value as i64))
}

pub(super) fn float(value: f64, dtype: DType) -> Result<Scalar> {
    Ok(Scalar::float(match dtype {
        DType::F16 => f16::from_f64(value).to_f64(),
        DType::BF16 => bf16::from_f64(value).to_f64(),
        DType::F32 => f64::from(value as f32),
        DType::F64 => value,
        _ => {
            ensure!(value.fract() == 0.0, "{value} does not fit in {dtype}");
            return integer(value as i128, dtype);
        }
    }))
}

/// The type that `operands` are promoted to.
pub(super) fn common_type<T: Copy + Into<Operand>>(operands: &[T]) -> Result<DType> {
    let mut best = (0, Strength::Number, DType::Bool);
    for &operand in operands {
        let (strength, dtype) = operand.into().claim()?;
        let kind = u8::from(dtype != DType::Bool) + u8::from(dtype.is_float());
        best = match (kind, strength) == (best.0, best.1) && dtype != best.2 {
            true => (kind, strength, dtype.widened().max(best.2.widened())),
            false => best.max((kind, strength, dtype)),
        };
    }
    Ok(best.2)
}

/// The type of a function that needs floats, on operands of `dtype`.
pub(super) fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// The shape that `a` and `b` broadcast to.
pub(super) fn common_shape(a: &[Expr], b: &[Expr]) -> Result<Vec<Expr>> {
    let mut shape = if a.len() >= b.len() { a.to_vec() } else { b.to_vec() };
    for (extent, (a, b)) in shape.iter_mut().rev().zip(a.iter().rev().zip(b.iter().rev())) {
        let fits = a == b || is_one(a) || is_one(b);
        ensure!(fits, "the sizes {} and {} do not broadcast", show_size(a), show_size(b));
        *extent = if is_one(a) { b.clone() } else { a.clone() };
    }
    Ok(shape)
}
