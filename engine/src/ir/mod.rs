//! The representations that the passes take and give.

pub(crate) mod callback;
pub(crate) mod dag;
pub(crate) mod foreign;
pub(crate) mod graph;
pub(crate) mod intern;
pub(crate) mod kernel;
pub(crate) mod local;
pub(crate) mod loops;
mod print;
pub(crate) mod program;
pub(crate) mod provenance;
pub(crate) mod prune;
pub(crate) mod results;
pub(crate) mod size;
pub(crate) mod verify;
