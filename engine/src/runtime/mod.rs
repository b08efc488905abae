//! Jobs, arrays and steps: everything between a user's `main` and the executors.

pub(crate) mod argument;
pub(crate) mod array;
pub(crate) mod audit;
mod call;
pub(crate) mod create;
pub(crate) mod debug;
pub(crate) mod element;
pub(crate) mod files;
mod foreign;
mod form;
mod gather;
pub(crate) mod job;
pub(crate) mod launch;
pub(crate) mod links;
mod lockstep;
pub(crate) mod op_info;
pub(crate) mod passes;
pub(crate) mod plan;
pub(crate) mod pool;
mod random;
mod signature;
pub(crate) mod slice;
pub(crate) mod step;
mod timeline;
mod trace;
pub(crate) mod tree;
mod variant;
