//! Optimizers, and language models from Hugging Face checkpoints, written as users of shardstep would.

extern crate shardstep_engine as shardstep;

mod chat;
mod config;
mod dropout;
mod experts;
mod export;
mod format;
mod generate;
mod gpt2;
mod history;
mod hub;
mod layers;
mod llama;
mod load;
mod model;
mod optimizer;
mod placement;
mod progress;
mod rotary;
mod schedule;
mod tokenizer;
mod train;
mod trained;
mod tying;

pub use chat::ChatTemplate;
pub use config::{Config, end_ids, stored_dtype};
pub use export::{CONFIG, Companions, exported_names};
pub use format::Format;
pub use generate::{Event, Generator, Request, Sampling, Stop, Timing, Workload};
pub use hub::{Located, WEIGHTS, Wanted, cached_snapshots, locate};
pub use load::Loaded;
pub use model::Model;
pub use optimizer::{Optimizer, OptimizerState, Update};
pub use placement::check_mesh;
pub use schedule::Schedule;
pub use tokenizer::{TextStream, Tokenizer};
pub use train::{Dataset, Order, Origin, Progress, Reading, Row, Rules, Started, Trainer, Training};
pub use trained::has_head;

/// A failure, with a message that names its cause.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of anything here that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;
