//! Rust's operators on tensors.

use std::ops;

use super::{
    elementwise::{arithmetic, binary, bitwise, map, numeric},
    operand::Operand,
};
use crate::{
    dtype::DType,
    ir::graph::scalar::MapOp,
    trace::{build::op, dim::Dim, handle::Tensor},
};

// The left side takes one float type and one integer type. With more, Rust could not infer the type of
// `(0.5 * x).exp()`.
macro_rules! operators {
    ($($sign:literal $name:ident $method:ident $assign:ident $assign_method:ident
        $f:ident $map:ident [$($left:ty),*])*) => {$(
        impl<T: Into<Operand>> ops::$name<T> for Tensor {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                binary($sign, self.into(), other.into(), |a, b| $f(MapOp::$map, a, b))
            }
        }

        impl<T: Into<Operand>> ops::$assign<T> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = ops::$name::$method(*self, other);
            }
        }

        $(impl ops::$name<Tensor> for $left {
            type Output = Tensor;
            #[track_caller]
            fn $method(self, other: Tensor) -> Tensor {
                binary($sign, self.into(), other.into(), |a, b| $f(MapOp::$map, a, b))
            }
        })*
    )*};
}

operators! {
    "+" Add add AddAssign add_assign arithmetic Add [f64, i64, Dim]
    "-" Sub sub SubAssign sub_assign arithmetic Sub [f64, i64, Dim]
    "*" Mul mul MulAssign mul_assign arithmetic Mul [f64, i64, Dim]
    "/" Div div DivAssign div_assign arithmetic Div [f64, i64, Dim]
    "&" BitAnd bitand BitAndAssign bitand_assign bitwise And [bool, i64]
    "|" BitOr bitor BitOrAssign bitor_assign bitwise Or [bool, i64]
    "^" BitXor bitxor BitXorAssign bitxor_assign bitwise Xor [bool, i64]
}

impl ops::Neg for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        op("-", &[self], || map(MapOp::Neg, &[self], numeric(self.element()?)?))
    }
}

impl ops::Not for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn not(self) -> Tensor {
        op("!", &[self], || Ok(if self.element()? == DType::Bool { self ^ true } else { self ^ -1 }))
    }
}
