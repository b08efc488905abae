//! What a checkpoint's note says of its run.

use std::{collections::BTreeMap, fmt::Debug, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardstep::Checkpoint;
use shardstep_models::{Config, Result, Training};

use super::Train;

const VERSION: u64 = 1;

/// How far a run has come, and how it got there. With the seed, the step is all of its random state.
#[derive(Serialize, Deserialize)]
pub struct Position {
    shardstep_train: u64,
    pub step: u64,
    /// How many rows it has read, over all passes.
    pub rows: u64,
    /// The settings without which the rest has no meaning, by their flags.
    fixed: BTreeMap<String, Value>,
    /// Those that may change when it is resumed.
    free: BTreeMap<String, Value>,
}

fn by_flag<const N: usize>(settings: [(&str, Value); N]) -> BTreeMap<String, Value> {
    settings.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
}

fn word(value: impl Debug) -> Value {
    format!("{value:?}").to_lowercase().into()
}

impl Position {
    /// The start of a run on the data that has `fingerprint`.
    pub fn start(flags: &Train, config: &Config, work: &Training, fingerprint: u64) -> Self {
        let recipe = &flags.recipe;
        let fixed = by_flag([
            ("--model", json!(config.sizes())),
            ("--data and --seq-len", json!(format!("rows with the hash {fingerprint:016x}"))),
            ("--shuffle", json!(flags.data.shuffle)),
            ("--seed", json!(recipe.seed)),
            ("--optimizer", word(recipe.optimizer)),
            ("--freeze", json!(recipe.freeze)),
        ]);
        let free = by_flag([
            ("--batch", json!(work.rows)),
            ("--dtype", word(work.dtype)),
            ("--lr", json!(recipe.lr.to_string())),
            ("--warmup-steps", json!(recipe.warmup_steps)),
            ("--schedule", word(recipe.schedule)),
            ("--min-lr", json!(recipe.min_lr.map(|rate| rate.to_string()))),
            ("--betas", json!(recipe.betas.map(|(a, b)| format!("{a},{b}")))),
            ("--momentum", json!(recipe.momentum.map(|momentum| momentum.to_string()))),
            ("--weight-decay", json!(recipe.weight_decay.map(|decay| decay.to_string()))),
            ("--no-decay", json!(recipe.no_decay)),
            ("--clip", json!(recipe.clip.to_string())),
            ("--dropout", json!(recipe.dropout.to_string())),
        ]);
        Position { shardstep_train: VERSION, step: 0, rows: 0, fixed, free }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let (checkpoint, name) = (Checkpoint::open(folder)?, folder.display());
        let note: Value = serde_json::from_str(checkpoint.note().unwrap_or_default()).unwrap_or_default();
        match note["shardstep_train"].as_u64() {
            Some(VERSION) => {
                Ok(Position::deserialize(note).map_err(|error| format!("{name} is damaged: {error}"))?)
            }
            Some(other) => {
                Err(format!("{name} has format {other}, and this shardstep reads {VERSION}").into())
            }
            None => Err(format!("{name} was not written by `shardstep train`").into()),
        }
    }

    /// Moves to where `saved` is, and gives a line for each setting that has changed since.
    pub fn resume(&mut self, saved: &Position) -> Result<Vec<String>, String> {
        let changes = |old: &BTreeMap<String, Value>, new: &BTreeMap<String, Value>| {
            let shown = |value: &Value| match value {
                Value::Null => "the default".to_owned(),
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            let changed = old
                .iter()
                .filter_map(|(flag, old)| Some((flag, old, new.get(flag).filter(|new| *new != old)?)));
            Vec::from_iter(
                changed.map(|(flag, old, new)| format!("{flag}: {} before, {} now", shown(old), shown(new))),
            )
        };
        if let Some(change) = changes(&saved.fixed, &self.fixed).first() {
            return Err(format!(
                "the run cannot go on with another {change}. Start a new run from its final model instead"
            ));
        }
        (self.step, self.rows) = (saved.step, saved.rows);
        Ok(changes(&saved.free, &self.free))
    }
}
