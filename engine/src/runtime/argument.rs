//! The leaves of a call's arguments: arrays, host data and sizes.

use std::{borrow::Cow, rc::Rc, slice};

use ndarray::{ArrayBase, ArrayRef, Dimension};
use shardstep_sharding::Layout;

use super::{
    array::Array,
    element::Element,
    lockstep::Claim,
    pool::Pool,
    tree::{Feed, Inputs, walker::Walker},
};
use crate::{
    backend::executor::Block,
    boxes::{self, Position, dense_strides},
    dtype::DType,
    error::{Error, Result},
    trace::{dim::Dim, handle::Tensor},
};

/// One leaf of a call's arguments.
pub enum Argument<'a> {
    /// What feeds a `Tensor`.
    Tensor(Access, Value<'a>),
    /// What feeds a `Dim`.
    Dim(usize),
}

/// How the function takes the parameter that a tensor is part of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    ByValue,
    Read,
    Update,
}

pub enum Value<'a> {
    Array(&'a Array),
    Host(Host<'a>),
}

/// Row-major elements in host memory.
pub struct Host<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: Cow<'a, [u8]>,
}

impl<'a> Host<'a> {
    pub(super) fn new<T: Element, D: Dimension>(array: &'a ArrayRef<T, D>) -> Self {
        let packed = || T::as_bytes(&array.iter().copied().collect::<Vec<_>>()).to_vec().into();
        let bytes = array.as_slice().map_or_else(packed, |values| T::as_bytes(values).into());
        Host { dtype: T::DTYPE, shape: array.shape(), bytes }
    }

    fn number<T: Element>(value: &'a T) -> Self {
        Host { dtype: T::DTYPE, shape: &[], bytes: T::as_bytes(slice::from_ref(value)).into() }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Copies the elements to `block`, where they lie with `strides`.
    pub(super) fn write(&self, pool: &Pool, block: &Block, strides: &[usize]) -> Result {
        let dense = dense_strides(self.shape);
        let runs =
            boxes::runs(self.shape, self.dtype.bytes(), Position::origin(&dense), Position::origin(strides));
        let Some(end) = runs.last().map(boxes::end) else { return Ok(()) };
        pool.copied_bytes.update(|bytes| bytes + self.bytes.len() as u64);
        if end == self.bytes.len() {
            return pool.executor.write(block, 0, &self.bytes);
        }
        let mut padded = vec![0; end];
        boxes::copy(&runs, &self.bytes, &mut padded);
        pool.executor.write(block, 0, &padded)
    }
}

impl Value<'_> {
    pub(super) fn dtype(&self) -> DType {
        match self {
            Value::Array(array) => array.dtype(),
            Value::Host(host) => host.dtype,
        }
    }

    pub(super) fn shape(&self) -> &[usize] {
        match self {
            Value::Array(array) => array.shape(),
            Value::Host(host) => host.shape,
        }
    }

    /// Host data has none, and counts as replicated.
    pub(super) fn layout(&self) -> Option<&Layout> {
        match self {
            Value::Array(array) => Some(&array.form.layout),
            Value::Host(_) => None,
        }
    }

    /// What the ranks have yet to compare of its values.
    pub(super) fn claim(&self, pool: &Pool) -> Option<Claim> {
        match self {
            Value::Array(array) => array.claim.get(),
            Value::Host(host) => Claim::new(pool, None, &host.bytes),
        }
    }

    /// Fails unless a step of `pool` can run on this.
    pub(super) fn check(&self, pool: &Rc<Pool>) -> Result {
        match self {
            Value::Array(array) if !Rc::ptr_eq(&array.pool, pool) => {
                Err(Error::new("an array is of another job"))
            }
            Value::Array(array) => array.block().map(drop),
            Value::Host(_) => Ok(()),
        }
    }
}

impl Feed<Dim> for usize {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walker.leaf(Argument::Dim(*self));
    }

    fn to_traced(&self, leaves: &mut Inputs) -> Dim {
        leaves.dim()
    }
}

macro_rules! feeds_tensor {
    ([$($generics:tt)*] $ty:ty, |$fed:ident| $value:expr) => {
        impl<$($generics)*> Feed<Tensor> for $ty {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                let $fed = self;
                walker.leaf(Argument::Tensor(Access::ByValue, $value));
            }

            fn to_traced(&self, leaves: &mut Inputs) -> Tensor {
                leaves.tensor()
            }
        }
    };
}

feeds_tensor!([] Array, |array| Value::Array(array));
feeds_tensor!([] & Array, |array| Value::Array(array));
feeds_tensor!([T: Element] T, |number| Value::Host(Host::number(number)));
feeds_tensor!([T: Element, D: Dimension] &ArrayRef<T, D>, |array| Value::Host(Host::new(array)));
feeds_tensor!([S: ndarray::Data<Elem: Element>, D: Dimension] &ArrayBase<S, D>, |array| Value::Host(Host::new(array)));
