//! What `shardstep train` is made of: its data, its step, and the files that go with its weights. It uses only the public API.

extern crate shardstep_engine as shardstep;

mod axes;
mod companions;
mod data;
mod format;
mod meshes;
mod step;
mod trainer;

pub use axes::check_mesh;
pub use companions::{CONFIG, Companions, WEIGHTS};
pub use data::{Dataset, Order, Reading, Row, Rules};
pub use format::Format;
pub use meshes::Savings;
use shardstep_models::models::{Error, Result};
pub use step::Training;
pub use trainer::{Origin, Progress, Started, Trainer, has_head};
