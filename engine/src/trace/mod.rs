//! From a Rust function to a graph: tensors, their ops and their gradients.

/// Fails the enclosing op with a formatted cause unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)*) => {
        if !$condition {
            return Err(crate::error::Error::new(format!($($cause)*)));
        }
    };
}

pub(crate) mod build;
pub(crate) mod calls;
mod copies;
pub(crate) mod dim;
mod draws;
pub(crate) mod function;
pub(crate) mod gradient;
pub(crate) mod handle;
pub(crate) mod loops;
mod marks;
pub(crate) mod placement;
pub(crate) mod record;
mod sizes;
pub(crate) mod tensor;
#[cfg(test)]
mod tests;
mod tracer;
mod variation;
