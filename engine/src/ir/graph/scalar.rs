//! Constants, and the elementwise functions.

use std::fmt;

use crate::{code::Code, dtype::DType};

/// A constant: an integer or a bool as its value, or a float as the bits of an `f64`.
/// It is already rounded to the type of its node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Scalar {
    Int(i64),
    Float(u64),
}

impl Scalar {
    pub fn float(value: f64) -> Self {
        Scalar::Float(value.to_bits())
    }

    pub fn zero(dtype: DType) -> Self {
        if dtype.is_float() { Scalar::float(0.0) } else { Scalar::Int(0) }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Scalar::Int(value) => value as f64,
            Scalar::Float(bits) => f64::from_bits(bits),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Int(value) => value.fmt(f),
            Scalar::Float(_) => self.to_f64().fmt(f),
        }
    }
}

/// An elementwise function. Operands have one type, which is also the result's unless stated.
/// Half floats are computed in `f32` and rounded after each op. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MapOp {
    Neg,
    Abs,
    // Floats only, up to `Pow`.
    Exp,
    Log,
    Sqrt,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Pow,
    /// To the node's type. Floats round to nearest even; a float becomes an integer as by Rust's `as`;
    /// anything but zero is true.
    Cast,
    /// The same bits as the node's type: between `f32` and `i32`, or `f64` and `i64`.
    Bitcast,
    /// Of an `i32` word, the number at an `i64` position, as a float that is no `f64`.
    Unpack(Code),
    Add,
    Sub,
    Mul,
    /// Integers round down, and give 0 for a divisor of 0.
    Div,
    /// NaN if either operand is.
    Max,
    /// NaN if either operand is.
    Min,
    // Comparisons give `Bool`.
    Eq,
    Lt,
    Le,
    // Bitwise, on integers and bools.
    And,
    Or,
    Xor,
    /// Integers only; the count is taken modulo the width.
    Shl,
    /// As `Shl`, filling with zeros.
    Shr,
    /// A `Bool`, the value where it is true, and the value where it is false.
    Select,
}

impl MapOp {
    /// Whether this takes many instructions, and so is worth storing rather than repeating.
    pub fn is_transcendental(self) -> bool {
        use MapOp::{Cos, Erf, Exp, Log, Pow, Sin, Tanh};
        matches!(self, Exp | Log | Sin | Cos | Tanh | Erf | Pow)
    }
}
