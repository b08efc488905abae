//! The flags that say how files of data become rows, for `train` and `eval`.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use clap::{Args, ValueEnum};
use shardstep::models::Config;
use shardstep_training::{DataFormat, DataOptions, Summary};

pub const DEFAULT_BATCH: usize = 8;
pub const DEFAULT_LENGTH: usize = 1024;
/// So many files are named in a note.
const FILES_NAMED: usize = 8;

#[derive(Args, Debug)]
#[command(next_help_heading = "Data")]
pub struct Rows {
    /// A file or folder of conversations, prompts with completions, texts or token ids, as JSON Lines, JSON,
    /// Parquet, CSV, TSV or text; repeatable
    #[arg(long, value_name = "FILE|DIR", required = true, num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// The format of the data, where a name does not tell it, as for a pipe [default: by each file's name]
    #[arg(long, value_name = "jsonl|json|parquet|csv|tsv|text")]
    pub format: Option<DataFormat>,
    /// The column that has each row's text or conversation [default: messages, text and other usual names]
    #[arg(long, value_name = "NAME")]
    pub text_field: Option<String>,
    /// Which tokens of a conversation, or of a prompt with its completion, count in the loss
    #[arg(long, value_enum, default_value_t = LossOn::Answers)]
    pub loss_on: LossOn,
    /// Fill each row to --seq-len with several documents, which do not attend to each other
    #[arg(long)]
    pub pack: bool,
    /// The global batch size: the rows in a step, over all ranks and micro-batches
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::new(DEFAULT_BATCH).unwrap())]
    pub batch: NonZeroUsize,
    /// The most tokens to predict in a row [default: 1024, or the model's context if that is less]
    #[arg(long, value_name = "N")]
    seq_len: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LossOn {
    /// The assistant's turns, or the completion
    Answers,
    All,
}

impl Rows {
    pub fn length(&self, config: &Config) -> usize {
        self.seq_len.map_or(config.context.min(DEFAULT_LENGTH), NonZeroUsize::get)
    }

    pub fn options(&self) -> DataOptions {
        let (format, text_field) = (self.format, self.text_field.clone());
        DataOptions { format, text_field, learns_prompts: self.loss_on == LossOn::All, packs: self.pack }
    }

    /// Those for a further file, whose name counts for more than `--format`.
    pub fn options_for(&self, path: &Path) -> DataOptions {
        DataOptions {
            format: self.format.filter(|_| DataFormat::of(path).is_none() && !path.is_dir()),
            ..self.options()
        }
    }
}

/// What to tell the user about data that was read into rows of this `length`.
pub fn notes(data: &Summary, length: usize) -> Vec<String> {
    let counted = |count: u64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let counts =
        [(data.documents, "document"), (data.tokens, "token"), (data.rows, "row"), (data.targets, "target")];
    let counts = counts.map(|(count, noun)| counted(count, noun)).join(", ");
    let mut files = Vec::from_iter(
        data.files.iter().take(FILES_NAMED).map(|(name, format)| format!("{name} as {format}")),
    );
    let further = (data.files.len() - files.len()) as u64;
    files.extend((further > 0).then(|| counted(further, "further file")));
    let name = if let [(name, _)] = &data.files[..] { name } else { "that data" };
    let losses = data.losses(length).into_iter().map(|loss| format!("{name} has {loss}"));
    [format!("read {}: {counts}", files.join(", "))].into_iter().chain(losses).collect()
}
