//! Language models from Hugging Face checkpoints, written with shardstep's public API alone.

extern crate shardstep_engine as shardstep;

mod chat;
mod config;
mod generate;
mod gpt2;
mod history;
mod hub;
mod layers;
mod llama;
mod load;
mod model;
mod placement;
mod progress;
mod rotary;
mod tokenizer;

pub use chat::ChatTemplate;
pub use config::{Config, end_ids, stored_dtype};
pub use generate::{Event, Generator, Request, Sampling, Stop, Timing, Workload};
pub use hub::{Located, locate, locate_config};
pub use load::Loaded;
pub use model::Model;
pub use placement::check_mesh;
pub use tokenizer::{TextStream, Tokenizer};

/// A failure, with a message that names its cause.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of anything here that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;
