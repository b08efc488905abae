//! Trees: the user's own structs of tensors or arrays, and how calls take them apart.

pub(crate) mod argument;
pub(crate) mod audit;
pub(crate) mod control;
mod feeds;
mod grad;
mod impls;
pub(crate) mod stored;
pub(crate) mod tree;
pub(crate) mod walker;
