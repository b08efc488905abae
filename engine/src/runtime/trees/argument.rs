//! The leaves of a call's arguments: arrays, host data and sizes.

use std::rc::Rc;

use shardstep_sharding::Layout;

use crate::{
    dtype::DType,
    error::{Error, Result},
    runtime::{
        arrays::{array::Array, host::Host},
        pools::{lockstep::Claim, pool::Pool},
    },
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

impl Value<'_> {
    pub(crate) fn dtype(&self) -> DType {
        match self {
            Value::Array(array) => array.dtype(),
            Value::Host(host) => host.dtype,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Value::Array(array) => array.shape(),
            Value::Host(host) => host.shape,
        }
    }

    /// Host data has none, and counts as replicated.
    pub(crate) fn layout(&self) -> Option<&Layout> {
        match self {
            Value::Array(array) => Some(&array.form.layout),
            Value::Host(_) => None,
        }
    }

    /// What the ranks have yet to compare of its values.
    pub(crate) fn claim(&self, pool: &Pool) -> Option<Claim> {
        match self {
            Value::Array(array) => array.claim.get(),
            Value::Host(host) => Claim::new(&pool.ranks, None, host.bytes()),
        }
    }

    /// Fails unless a step of `pool` can run on this.
    pub(crate) fn check(&self, pool: &Rc<Pool>) -> Result {
        match self {
            Value::Array(array) if !Rc::ptr_eq(&array.pool, pool) => {
                Err(Error::new("an array is of another job"))
            }
            Value::Array(array) => array.block().map(drop),
            Value::Host(_) => Ok(()),
        }
    }
}
