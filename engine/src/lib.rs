//! The tracer, compiler and executors of shardstep.

mod boxes;
mod callback;
mod compile;
mod cpu;
mod cuda;
mod dtype;
mod error;
mod executor;
mod explain;
mod graph;
mod pattern;
mod run;
mod wire;

pub use compile::Pipeline;
pub use dtype::DType;
pub use error::{Error, OutOfRange, Result};
pub use graph::{
    AttentionOptions, Dim, Groups, Keep, Operand, Operation, Part, Placement, Reduce, ReduceDims, Shape,
    Size, Tensor, scope,
};
pub use half::{bf16, f16};
pub use ndarray;
pub use run::{
    Array, Check, Checkpoint, Create, Data, Device, Element, Feed, Job, Launch, Links, OpInfo, Output, Owner,
    Param, Params, Passes, Plan, Pool, Saved, Slice, Step, Traceable, Tree, Usage, launch,
};
pub use shardstep_derive::Tree;

/// What the code of `#[derive(Tree)]` and the optimizers refer to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::run::{Argument, Arrays, Held, Inputs, Walker};

    /// An error with this message.
    pub fn error(message: impl std::fmt::Display) -> crate::Error {
        crate::Error::new(message)
    }
}
