//! How long work takes.

pub(crate) mod machine;
pub(crate) mod work;
