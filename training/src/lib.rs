//! What `shardstep train` and `eval` are made of: their data, their steps, and the files that go with trained weights.
//! It uses only the public API.

extern crate shardstep_engine as shardstep;

mod axes;
mod batch;
mod companions;
mod data;
mod evaluator;
mod format;
mod lines;
mod meshes;
mod step;
mod trainer;
mod weights;

pub use axes::check_mesh;
pub use batch::Layout;
pub use companions::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Companions, WEIGHTS};
pub use data::{
    DataFormat, DataOptions, Dataset, Order, Reading, Row, Rules, Summary, count_targets, messages,
};
pub use evaluator::Evaluator;
pub use format::Format;
pub use meshes::Savings;
use shardstep_models::models::{Error, Result};
pub use step::Training;
pub use trainer::{Origin, Progress, Started, Trainer, has_head};
