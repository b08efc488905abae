//! Jobs, arrays and steps: everything between a user's `main` and the executors.

mod argument;
mod array;
mod audit;
mod call;
mod create;
mod debug;
mod element;
mod files;
mod foreign;
mod form;
mod job;
mod launch;
mod links;
mod lockstep;
mod op_info;
mod passes;

mod plan;
mod pool;
mod signature;
mod slice;
mod step;
mod timeline;
mod trace;
mod tree;
mod variant;

pub use array::Array;
pub use audit::Owner;
pub use create::Create;
pub use debug::Check;
pub use element::Element;
pub use files::Checkpoint;
pub use job::{Job, Usage};
pub use launch::{Device, Launch, launch};
pub use links::Links;
pub use op_info::OpInfo;
pub use passes::{Passes, Saved};
pub use plan::Plan;
pub use pool::Pool;
pub use slice::Slice;
pub use step::{Params, Step, Traceable};
pub use tree::{Data, Feed, Output, Param, Tree};

/// What the code of `#[derive(Tree)]` refers to. It may change in any release.
pub mod private {
    pub use super::{
        argument::Argument,
        tree::{Arrays, Held, Inputs, Walker},
    };
}
