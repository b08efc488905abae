//! A checkpoint of training as a model. It holds the weights under their paths in the run's state.

use std::{collections::BTreeSet, path::Path};

use shardstep::Checkpoint;

use crate::{
    Config, Result,
    config::{Family, Fields},
    export::CONFIG,
};

/// Begins the path of each of the model's weights in the state.
const MODEL: &str = "model.";
const HEAD: &str = "model.lm_head.weight";

/// The names of the model's weights among those that `checkpoint` has, if a run wrote it.
pub(crate) fn weight_names(checkpoint: &Checkpoint) -> Option<BTreeSet<&str>> {
    checkpoint.note().map(|_| checkpoint.names().filter(|name| name.starts_with(MODEL)).collect())
}

/// The name of the weight at `path` of a model.
pub(crate) fn stored_name(path: &str) -> String {
    format!("{MODEL}{path}")
}

/// Whether a run, and not an export, wrote the weights in `folder`.
pub(crate) fn is_checkpoint(folder: &Path) -> bool {
    folder.join("checkpoint.json").exists()
}

impl Config {
    /// Whether the `config.json` in `folder`, which this was read from, calls the head tied to the embedding.
    pub fn declares_tying(&self, folder: &Path) -> Result<bool> {
        let default = matches!(self.family, Family::Gpt2(_));
        Fields::read(&folder.join(CONFIG))?
            .map_or(Ok(default), |fields| fields.flag("tie_word_embeddings", default))
    }

    /// The same, with a head of its own just if the checkpoint of training in `folder` has one.
    pub fn tied_as_in(self, folder: &Path) -> Result<Self> {
        Ok(Config { tied: !has_head(&Checkpoint::open(folder)?), ..self })
    }

    /// The same without the options of training that a run of version 1 ignored, and must go on ignoring.
    pub fn trained_as_in_version_1(mut self) -> Self {
        if let Family::Llama(options) = &mut self.family {
            options.padding_id = None;
            options.routing.iter_mut().for_each(|routing| routing.jitter = 0.0);
        }
        self
    }

    /// The first option in which the two differ, as each has it.
    pub fn difference(&self, other: &Config) -> Option<[String; 2]> {
        let [own, other] = [self, other].map(|config| format!("{config:#?}"));
        let (own, other) = own.lines().zip(other.lines()).find(|(own, other)| own != other)?;
        Some([own, other].map(|line| line.trim_matches([' ', ',', '{', '(']).to_owned()))
    }
}

/// Whether the model in a checkpoint of training has a head apart from its embedding.
pub fn has_head(checkpoint: &Checkpoint) -> bool {
    checkpoint.shape(HEAD).is_some()
}
