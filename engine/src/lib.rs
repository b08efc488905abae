//! The tracer, compiler and executors of shardstep.

mod backend;
mod boxes;
mod cost;
mod dtype;
mod error;
mod explain;
mod ir;
mod passes;
mod pattern;
mod runtime;
mod trace;

pub use dtype::DType;
pub use error::{Error, OutOfRange, Result};
pub use ir::size::Size;
pub use passes::options::Pipeline;
pub use runtime::{
    array::Array,
    audit::Owner,
    create::Create,
    debug::Check,
    element::Element,
    files::checkpoint::Checkpoint,
    job::{Job, Usage},
    launch::{Device, Launch, launch},
    links::Links,
    op_info::OpInfo,
    passes::{Passes, Saved},
    plan::Plan,
    pool::Pool,
    slice::Slice,
    step::{Params, Step, Traceable},
    tree::{Data, Feed, Output, Param, Tree},
};
pub use trace::{
    dim::{Dim, Shape},
    handle::Tensor,
    placement::{Placement, Reduce},
    record::scope,
    tensor::{
        attention::AttentionOptions,
        custom::{Operation, Part},
        groups::Groups,
        operand::Operand,
        reduce::{Keep, ReduceDims},
    },
};

pub use half::{bf16, f16};
pub use ndarray;
pub use shardstep_derive::Tree;

/// What the code of `#[derive(Tree)]` and the optimizers refer to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::runtime::{
        argument::Argument,
        tree::{Arrays, Held, Inputs, walker::Walker},
    };

    /// An error with this message.
    pub fn error(message: impl std::fmt::Display) -> crate::Error {
        crate::Error::new(message)
    }
}
