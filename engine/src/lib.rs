//! The tracer, compiler and executors of shardstep.

mod backend;
mod boxes;
mod code;
mod convert;
mod cost;
mod dtype;
mod element;
mod error;
mod explain;
mod ir;
mod passes;
mod pattern;
mod runtime;
mod trace;

pub use code::Code;
pub use dtype::DType;
pub use element::Element;
pub use error::{Error, OutOfRange, Result};
pub use ir::{foreign::Shards, size::Size};
pub use passes::options::Pipeline;
pub use runtime::{
    arrays::{array::Array, slice::Slice},
    files::{checkpoint::Checkpoint, load::Elements},
    jobs::{
        create::Create,
        job::{Job, Usage},
        launch::{Launch, launch},
        links::Links,
        passes::{Passes, Saved},
    },
    pools::{debug::Check, device::Device, pool::Pool},
    steps::{
        op_info::OpInfo,
        plan::{Candidate, Plan},
        step::{Params, Step, Traceable},
    },
    trees::{
        audit::Owner,
        control::{cond, scan, traced_once, while_loop},
        tree::{Data, Feed, Output, Param, Tree},
    },
};
pub use trace::{
    dim::{Dim, Shape},
    handle::Tensor,
    placement::{Placement, Reduce},
    record::scope,
    tensor::{
        attention::options::AttentionOptions,
        custom::{Operation, Part},
        einsum::einsum,
        groups::Groups,
        operand::Operand,
        reduce::{Keep, ReduceDims},
        windows::WindowOptions,
    },
};

pub use half::{bf16, f16};
pub use ndarray;
pub use shardstep_derive::Tree;

/// What the code of `#[derive(Tree)]` refers to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::runtime::trees::{
        argument::Argument,
        stored::Stored,
        tree::{Arrays, Held, Inputs, Visitor, visit_part},
        walker::Walker,
    };
}
