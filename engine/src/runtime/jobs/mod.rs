//! Jobs: starting the ranks, and the handle through which each makes arrays and steps.

mod check;
pub(crate) mod choose;
mod cluster;
pub(crate) mod create;
mod foreign;
mod free;
pub(crate) mod job;
pub(crate) mod launch;
pub(crate) mod links;
mod measure;
pub(crate) mod passes;
pub(crate) mod timeline;
