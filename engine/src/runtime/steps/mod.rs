//! Steps: a function, the variants that are compiled of it, and its calls.

mod call;
pub(crate) mod op_info;
pub(crate) mod plan;
mod signature;
pub(crate) mod step;
mod trace;
pub(crate) mod variant;
