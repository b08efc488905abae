//! Layers, optimizers, and language models from Hugging Face checkpoints, written as users of shardstep would.
//! The `shardstep` crate re-exports all that is public here.

extern crate shardstep_engine as shardstep;

mod adapter;
mod chat;
mod config;
mod convert;
mod decoder;
mod export;
mod families;
mod generate;
mod hub;
mod model;
pub mod nn;
mod optimizer;
mod pass;
mod placement;
mod pretrained;
mod progress;
mod schedule;
mod tokenizer;
mod weights;

use models::Result;
pub use optimizer::{Optimizer, OptimizerState, Update};
pub use schedule::Schedule;

/// Language models from Hugging Face checkpoints: loading, calling, generating, tokenising and exporting.
///
/// [`Pretrained`](models::Pretrained) finds a model and loads it as a [`Model`](models::Model), which is a tree that any
/// step can take. A [`Generator`](models::Generator) continues prompts with it.
pub mod models {
    pub use crate::{
        config::Config,
        generate::{Engine, Event, Generator, Limits, Logprobs, Prompt, Request, Sampling, Statistics, Stop},
        hub::{Files, cached_snapshots, download},
        model::Model,
        pass::{Cache, Pass},
        pretrained::Pretrained,
        tokenizer::{Document, Examples, TextStream, Tokenizer},
    };

    /// A failure, with a message that names its cause.
    pub type Error = Box<dyn std::error::Error + Send + Sync>;

    /// The result of anything here that can fail.
    pub type Result<T = (), E = Error> = std::result::Result<T, E>;
}
