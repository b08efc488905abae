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
    Tensor(Passing, TensorArgument<'a>),
    /// What feeds a `Dim`.
    Dim(usize),
}

/// How the function takes the parameter that a tensor is part of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Passing {
    ByValue,
    Read,
    Update,
}

pub enum TensorArgument<'a> {
    Array(&'a Array),
    Host(Host<'a>),
}

impl TensorArgument<'_> {
    pub(crate) fn dtype(&self) -> DType {
        match self {
            TensorArgument::Array(array) => array.dtype(),
            TensorArgument::Host(host) => host.dtype,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            TensorArgument::Array(array) => array.shape(),
            TensorArgument::Host(host) => host.shape,
        }
    }

    /// Host data has none, and counts as replicated.
    pub(crate) fn layout(&self) -> Option<&Layout> {
        match self {
            TensorArgument::Array(array) => Some(&array.form.layout),
            TensorArgument::Host(_) => None,
        }
    }

    /// What the ranks have yet to compare of its values.
    pub(crate) fn claim(&self, pool: &Pool) -> Option<Claim> {
        match self {
            TensorArgument::Array(array) => array.claim.get(),
            TensorArgument::Host(host) => Claim::new(&pool.ranks, None, host.bytes()),
        }
    }

    /// Fails unless a step of `pool` can run on this.
    pub(crate) fn check(&self, pool: &Rc<Pool>) -> Result {
        match self {
            TensorArgument::Array(array) if !Rc::ptr_eq(&array.pool, pool) => {
                Err(Error::new("an array is of another job"))
            }
            TensorArgument::Array(array) => array.block().map(drop),
            TensorArgument::Host(_) => Ok(()),
        }
    }
}
