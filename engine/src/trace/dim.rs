//! Sizes and shapes inside a traced function.

use std::{fmt, ops};

use shardstep_sharding::Expr;

use super::{
    handle::Handle,
    record::{record, with},
};
use crate::error::{Error, Result};

/// A size inside a traced function: a constant, or a function of sizes that each call gives.
///
/// It does arithmetic with other sizes and `usize`, where `/` rounds down, and is an integer among
/// tensors. It cannot be compared, because one compiled step serves all of its values.
#[derive(Clone, Copy)]
pub struct Dim(DimValue);

#[derive(Clone, Copy)]
enum DimValue {
    Known(i64),
    Unbacked(Handle),
}

impl Dim {
    pub(super) const FAILED: Dim = Dim(DimValue::Unbacked(Handle::FAILED));

    /// The value, if it is the same in every call and not negative.
    pub fn known(self) -> Option<usize> {
        match self.0 {
            DimValue::Known(value) => value.try_into().ok(),
            DimValue::Unbacked(_) => None,
        }
    }

    /// The smaller of the two.
    #[track_caller]
    pub fn min(self, other: impl Into<Dim>) -> Dim {
        self.combine("min", other.into(), |a, b| Ok(a.at_most(b)))
    }

    /// The larger of the two.
    #[track_caller]
    pub fn max(self, other: impl Into<Dim>) -> Dim {
        self.combine("max", other.into(), |a, b| Ok(a.at_least(b)))
    }

    pub(super) fn new(size: Expr) -> Result<Dim> {
        match size.known() {
            Some(value) => Ok(Dim(DimValue::Known(value))),
            None => with(|tracer| Ok(Dim(DimValue::Unbacked(tracer.add_size(size))))),
        }
    }

    pub(super) fn expr(self) -> Result<Expr> {
        match self.0 {
            DimValue::Known(value) => Ok(value.into()),
            DimValue::Unbacked(handle) => with(|tracer| tracer.size(handle)),
        }
    }

    #[track_caller]
    fn combine(self, name: &'static str, other: Dim, f: fn(Expr, Expr) -> Result<Expr>) -> Dim {
        let combine = || {
            let (a, b) = (self.expr()?, other.expr()?);
            let saturated = |e: &Expr| e.terms().iter().any(|t| t.scale.unsigned_abs() >= i64::MAX as u64);
            let inexact = saturated(&a) || saturated(&b);
            let result = f(a, b)?;
            if inexact || saturated(&result) { Err(Error::new("a size overflows")) } else { Dim::new(result) }
        };
        record(name, &[], combine).unwrap_or(Dim::FAILED)
    }
}

fn divisor(size: Expr) -> Result<Expr> {
    if size.range().0 < 1 {
        with(|tracer| tracer.require("the least divisor of a size", 1.into(), size.clone()))?;
    }
    Ok(size)
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        Dim(DimValue::Known(value.try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            DimValue::Known(value) => write!(f, "{value}"),
            DimValue::Unbacked(handle) => {
                let text = with(|tracer| Ok(tracer.show_size(&tracer.size(handle)?)));
                f.write_str(text.as_deref().unwrap_or("an invalid size"))
            }
        }
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $sign:literal $f:expr;)*) => {$(
        operators!($name $method $sign $f, Dim, Dim);
        operators!($name $method $sign $f, Dim, usize);
        operators!($name $method $sign $f, usize, Dim);
    )*};
    ($name:ident $method:ident $sign:literal $f:expr, $left:ty, $right:ty) => {
        impl ops::$name<$right> for $left {
            type Output = Dim;
            #[track_caller]
            fn $method(self, other: $right) -> Dim {
                Dim::from(self).combine($sign, other.into(), $f)
            }
        }
    };
}

operators! {
    Add add "+" |a, b| Ok(a + b);
    Sub sub "-" |a, b| Ok(a - b);
    Mul mul "*" |a, b| Ok(a * b);
    Div div "/" |a, b| Ok(a.div_floor(divisor(b)?));
    Rem rem "%" |a, b| Ok(a.modulo(divisor(b)?));
}

/// What a shape argument becomes. Pass an array, slice or `Vec` of `usize` or of [`Dim`], a tuple that
/// mixes the two, or `()` for no dimensions.
#[derive(Clone, Debug)]
pub struct Shape(Vec<Dim>);

impl Shape {
    pub(crate) fn exprs(&self) -> Result<Vec<Expr>> {
        self.0.iter().map(|dim| dim.expr()).collect()
    }
}

impl<T: Copy + Into<Dim>> From<&[T]> for Shape {
    fn from(dims: &[T]) -> Self {
        Shape(dims.iter().map(|&dim| dim.into()).collect())
    }
}

impl<T: Copy + Into<Dim>, const N: usize> From<[T; N]> for Shape {
    fn from(dims: [T; N]) -> Self {
        dims[..].into()
    }
}

impl<T: Copy + Into<Dim>> From<Vec<T>> for Shape {
    fn from(dims: Vec<T>) -> Self {
        dims[..].into()
    }
}

impl<T: Copy + Into<Dim>> From<&Vec<T>> for Shape {
    fn from(dims: &Vec<T>) -> Self {
        dims[..].into()
    }
}

macro_rules! tuples {
    ($(($($name:ident $dim:ident),*))*) => {$(
        impl<$($name: Into<Dim>),*> From<($($name,)*)> for Shape {
            fn from(($($dim,)*): ($($name,)*)) -> Self {
                Shape(vec![$($dim.into()),*])
            }
        }
    )*};
}

tuples! {
    ()
    (A a, B b)
    (A a, B b, C c)
    (A a, B b, C c, D d)
    (A a, B b, C c, D d, E e)
    (A a, B b, C c, D d, E e, F f)
}
