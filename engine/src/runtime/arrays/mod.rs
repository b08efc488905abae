//! Arrays: real data in a pool, and its way to and from the host.

pub(crate) mod array;
pub(crate) mod form;
mod gather;
pub(crate) mod host;
pub(crate) mod slice;
