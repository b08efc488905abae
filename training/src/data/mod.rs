//! A file of training data as rows of token ids, which lie in temporary files and not in memory.

mod fields;
mod json_lines;
mod order;
mod store;
#[cfg(test)]
mod tests;
mod text;
mod version1;

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use order::Order;
use shardstep_models::models::Tokenizer;
use store::Writer;
pub use store::{Dataset, Row};

use crate::{Error, Format, Result};

/// The format is told from at least this many bytes and lines of a file.
const HEAD_BYTES: usize = 64 << 10;
const HEAD_LINES: usize = 4;

/// Which rules turn a file into tokens. A run keeps those that it began with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    /// Those of a run whose note has `shardstep_train` = 1.
    Version1,
    /// Those of a new run.
    Current,
}

/// How a file becomes rows.
pub struct Reading<'a> {
    /// For text.
    pub tokenizer: Option<&'a Tokenizer>,
    /// Every id must be below this.
    pub vocab: usize,
    /// A row has at most this many tokens, and one more, which is only a target.
    pub length: usize,
    /// The folder for the temporary files.
    pub spool: &'a Path,
    /// Is asked now and then whether to give up.
    pub is_cancelled: &'a (dyn Fn() -> bool + Sync),
    /// The rules to read by.
    pub rules: Rules,
}

impl Reading<'_> {
    /// Reads a whole file of text or JSON Lines, or gives `None` if that is cancelled.
    pub fn read(&self, path: &Path) -> Result<Option<Dataset>> {
        let source = DataSource { reading: self, path };
        let unreadable = |error| source.unreadable(error);
        let file = File::open(path).map_err(unreadable)?;
        let bar = ProgressBar::new(file.metadata().map_err(unreadable)?.len())
            .with_finish(ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes} {eta}")?);
        let decoded =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bar.wrap_read(file));
        let mut rest = BufReader::new(decoded);
        let head = head(&mut rest).map_err(unreadable)?;

        let (input, mut rows) = (&mut head.as_slice().chain(rest), Writer::new(self.spool, self.length)?);
        let format = match self.rules {
            Rules::Version1 => version1::read(&source, &head, input, &mut rows),
            Rules::Current => source.read(&head, input, &mut rows),
        }?;
        if (self.is_cancelled)() {
            return Ok(None);
        }
        match rows.finish(format.name())? {
            data if data.rows == 0 => {
                Err(format!("{} has nothing to train on: that takes two tokens in a row", path.display())
                    .into())
            }
            data => Ok(Some(data)),
        }
    }
}

/// The first lines of `input`.
fn head(input: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let (mut input, mut head, mut lines) = (input.take(json_lines::MOST_LINE_BYTES), Vec::new(), 0);
    while head.len() < HEAD_BYTES || lines < HEAD_LINES {
        let start = head.len();
        if input.read_until(b'\n', &mut head)? == 0 {
            break;
        }
        lines += usize::from(!head[start..].trim_ascii().is_empty());
    }
    Ok(head)
}

/// A file that is being read.
struct DataSource<'a> {
    reading: &'a Reading<'a>,
    path: &'a Path,
}

impl DataSource<'_> {
    /// Reads `input`, which starts with `head`, into `rows`.
    fn read(&self, head: &[u8], input: &mut dyn BufRead, rows: &mut Writer) -> Result<Format> {
        if head.contains(&0) {
            self.text(1, head)?;
        }
        let format = Format::of(self.path, &String::from_utf8_lossy(head));
        let document = |line| self.tokenizer(line, self.reading.tokenizer)?.document();
        let refuse = |remedy: &str| {
            let (path, format) = (self.path.display(), format.name());
            Err(format!("{path} is {format}, but the data must be text or JSON Lines; {remedy}").into())
        };
        match format {
            Format::Text => text::read(self, input, rows, document(1)?),
            Format::JsonLines => json_lines::read(self, input, rows, &|line, row| {
                fields::check_all_is_learnt(row).map_err(|why| self.refuse(line, why))?;
                fields::ids(self, line, row, |text| {
                    let mut document = document(line)?;
                    let mut ids = document.push(text).map_err(|error| self.untokenizable(line, error))?;
                    ids.extend(document.finish().map_err(|error| self.untokenizable(line, error))?);
                    Ok(ids)
                })
            }),
            Format::JsonArray => refuse("put each object on a line of its own, as `jq -c '.[]'` does"),
            Format::Table => refuse("write each row as {\"text\": \"...\"}, or name plain text *.txt"),
            Format::LfsPointer => refuse("fetch the file itself with `git lfs pull`"),
        }?;
        Ok(format)
    }

    fn refuse(&self, line: usize, problem: impl Display) -> Error {
        format!("line {line} of {} {problem}", self.path.display()).into()
    }

    fn unreadable(&self, error: io::Error) -> Error {
        format!("cannot read {}: {error}", self.path.display()).into()
    }

    fn untokenizable(&self, line: usize, error: Error) -> Error {
        format!("cannot tokenize the text from line {line} of {}: {error}", self.path.display()).into()
    }

    /// The tokenizer that the text on `line` needs.
    fn tokenizer<T>(&self, line: usize, tokenizer: Option<T>) -> Result<T> {
        tokenizer.ok_or_else(|| {
            self.refuse(line, "is text, but the model has no tokenizer.json; give `input_ids`")
        })
    }

    /// `bytes`, which begin on `line`, as text.
    fn text<'b>(&self, line: usize, bytes: &'b [u8]) -> Result<&'b str> {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let valid = valid.split('\0').next().unwrap_or_default();
        if valid.len() < bytes.len() {
            return Err(self.refuse(
                line + valid.matches('\n').count(),
                "is not valid text; save it as UTF-8, uncompressed",
            ));
        }
        Ok(valid)
    }

    /// Adds `ids`, which are from `line` or after it, to the current document of `rows`.
    fn push(&self, rows: &mut Writer, line: usize, ids: &[u32]) -> Result {
        let vocab = self.reading.vocab;
        match ids.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => {
                Err(self.refuse(line, format_args!("has the token id {id}, but the model has only {vocab}")))
            }
            None => rows.push(ids),
        }
    }
}
