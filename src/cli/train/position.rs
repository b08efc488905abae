//! What a checkpoint's note says of its run.

use std::{collections::BTreeMap, fmt::Debug, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardstep::models::{Config, Pretrained, Result};
use shardstep::{Checkpoint, DType};
use shardstep_training::{Rules, has_head};

use super::{Original, Train, contents::Occasion};

const VERSION: u64 = 2;
const TYING: &str = "tie_word_embeddings";
const ADAPTER: &str = "adapter";
const DATA: &str = "--data and --seq-len";

/// Values by their flags.
type Settings = BTreeMap<String, Value>;

/// How far a run has come, and how it got there. With the seed, the step is all of its random state.
#[derive(Serialize, Deserialize)]
pub struct Position {
    shardstep_train: u64,
    /// The version of the note that the run began with.
    #[serde(default)]
    began_with: u64,
    pub step: u64,
    /// How many rows it has read, over all passes.
    pub rows: u64,
    /// The step at which it was to end.
    pub last_step: Option<u64>,
    /// The loss of its first good step.
    pub first_loss: Option<f32>,
    #[serde(default)]
    pub occasion: Occasion,
    pub original: Option<Original>,
    /// The settings without which the rest has no meaning.
    fixed: Settings,
    /// Those that may change when it is resumed.
    free: Settings,
}

fn by_flag<const N: usize>(settings: [(&str, Value); N]) -> Settings {
    settings.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
}

fn word(value: impl Debug) -> Value {
    format!("{value:?}").to_lowercase().into()
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "the default".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A line for each setting that both have, and that differs.
fn changes(old: &Settings, new: &Settings) -> Vec<String> {
    let changed =
        old.iter().filter_map(|(flag, old)| Some((flag, old, new.get(flag).filter(|new| *new != old)?)));
    changed.map(|(flag, old, new)| format!("{flag}: {} before, {} now", shown(old), shown(new))).collect()
}

/// The error for a `change` that a run cannot take.
pub fn refusal(change: &str) -> String {
    format!(
        "the run cannot go on with another {change}. For a new run from its weights, give its folder as --model"
    )
}

impl Position {
    /// The start of a run whose rows have up to `length` targets.
    pub fn start(flags: &Train, model: &Pretrained, dtype: DType, length: usize) -> Result<Self> {
        let (recipe, rows, config) = (&flags.recipe, &flags.rows, &model.config);
        let fixed = by_flag([
            ("--model", json!(config.to_string())),
            (TYING, json!(Config::declared(&model.folder)?.tied)),
            ("--lora-rank", json!(recipe.lora_rank)),
            ("--lora-alpha", json!(recipe.lora_alpha.map(|alpha| alpha.to_string()))),
            ("--lora-target", json!(recipe.lora_target)),
            (ADAPTER, json!(config.adapter_summary())),
            // A frozen base is made again, and must be made alike.
            ("--from-scratch", json!(config.has_adapter().then_some(flags.from_scratch))),
            ("--quantize", json!(flags.common.quantizes().then_some("fp8"))),
            ("--text-field", json!(rows.text_field)),
            ("--loss-on", word(rows.loss_on)),
            ("--pack", json!(rows.pack)),
            ("--shuffle", json!(flags.data.is_shuffled())),
            ("--seed", json!(recipe.seed)),
            ("--optimizer", word(recipe.optimizer)),
            ("--freeze", json!(recipe.freeze)),
        ]);
        let free = by_flag([
            ("--batch", json!(rows.batch)),
            ("--epochs", json!(flags.epochs.map(|epochs| epochs.to_string()))),
            ("the base", json!(config.has_adapter().then_some(&model.name))),
            ("--seq-len", json!(length)),
            ("--dtype", word(dtype)),
            ("--lr", json!(recipe.rate(config, flags.from_scratch).to_string())),
            ("--warmup-steps", json!(recipe.warmup_steps)),
            ("--schedule", word(recipe.schedule)),
            ("--min-lr", json!(recipe.min_lr.map(|rate| rate.to_string()))),
            ("--betas", json!(recipe.betas.map(|(a, b)| format!("{a},{b}")))),
            ("--momentum", json!(recipe.momentum.map(|momentum| momentum.to_string()))),
            ("--weight-decay", json!(recipe.decay(flags.from_scratch).to_string())),
            ("--no-decay", json!(recipe.no_decay)),
            ("--clip", json!(recipe.clip.to_string())),
            ("--dropout", json!(recipe.dropout.to_string())),
        ]);
        Ok(Position {
            shardstep_train: VERSION,
            began_with: VERSION,
            step: 0,
            rows: 0,
            last_step: None,
            first_loss: None,
            occasion: Occasion::Asked,
            original: Some(Original::of(model)?),
            fixed,
            free,
        })
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let (checkpoint, name) = (Checkpoint::open(folder)?, folder.display());
        let note: Value = serde_json::from_str(checkpoint.note().unwrap_or_default()).unwrap_or_default();
        let parsed = || Position::deserialize(&note).map_err(|error| format!("{name} is damaged: {error}"));
        match note["shardstep_train"].as_u64() {
            Some(1) => Ok(parsed()?.upgraded(&checkpoint)),
            Some(VERSION) => Ok(parsed()?),
            Some(other) => {
                Err(format!("{name} has format {other}, and this shardstep reads 1 to {VERSION}").into())
            }
            None => Err(format!("{name} is damaged: it has no note of `shardstep train`").into()),
        }
    }

    /// Version 1 has no number for a weight decay that was left at its default, and only its weights show the tying.
    fn upgraded(mut self, checkpoint: &Checkpoint) -> Self {
        self.fixed.insert(TYING.into(), json!(!has_head(checkpoint)));
        let since = [(ADAPTER, json!(null)), ("--text-field", json!(null)), ("--pack", json!(false))];
        self.fixed.extend(by_flag(since));
        let default =
            if self.fixed.get("--optimizer").is_some_and(|rule| rule == "adamw") { "0.1" } else { "0" };
        if let Some(decay @ Value::Null) = self.free.get_mut("--weight-decay") {
            *decay = default.into();
        }
        Position { began_with: 1, ..self }
    }

    /// The values that the run has for `flag`, as they would be typed.
    pub fn values_of(&self, flag: &str) -> Vec<String> {
        match self.fixed.get(flag).or(self.free.get(flag)) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(values)) => values.iter().map(shown).collect(),
            Some(value) => vec![shown(value)],
        }
    }

    /// How the run's data becomes rows.
    pub fn rules(&self) -> Rules {
        if self.began_with == 1 { Rules::Version1 } else { Rules::Current }
    }

    /// Moves to where `saved` is, and gives a line for each setting that has changed since.
    pub fn resume(&mut self, saved: &Position) -> Result<Vec<String>, String> {
        let own = std::mem::replace(&mut self.fixed, saved.fixed.clone());
        self.fix(own)?;
        (self.began_with, self.step, self.rows) = (saved.began_with, saved.step, saved.rows);
        (self.last_step, self.first_loss) = (saved.last_step, saved.first_loss);
        Ok(changes(&saved.free, &self.free))
    }

    /// Ties the run to the data that has `fingerprint`, unless it is tied to other data.
    pub fn use_data(&mut self, fingerprint: u64) -> Result<(), String> {
        self.fix(by_flag([(DATA, json!(format!("rows with the hash {fingerprint:016x}")))]))
    }

    /// Adds fixed settings, none of which may have another value already.
    fn fix(&mut self, more: Settings) -> Result<(), String> {
        if let Some(change) = changes(&self.fixed, &more).first() {
            return Err(refusal(change));
        }
        self.fixed.extend(more);
        Ok(())
    }
}
