//! A file of training data as rows of token ids, which lie in temporary files and not in memory.

mod json_lines;
mod order;
mod store;
mod text;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
pub use order::Order;
use store::Writer;
pub use store::{Dataset, Row};

use crate::{Result, Tokenizer, progress};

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
    /// Reads a whole file, or gives `None` if that is cancelled. It is JSON Lines if its name or its first line says so.
    pub fn read(&self, path: &Path) -> Result<Option<Dataset>> {
        let unreadable = |error: io::Error| format!("cannot read {}: {error}", path.display());
        let file = File::open(path).map_err(unreadable)?;
        let bar = progress::bytes("reading", file.metadata().map_err(unreadable)?.len());
        let decoded =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bar.wrap_read(file));
        let (mut rest, mut head) = (BufReader::new(decoded), Vec::new());
        let mut limited = rest.by_ref().take(json_lines::MOST_LINE_BYTES);
        while limited.read_until(b'\n', &mut head).map_err(unreadable)? > 0 && head.trim_ascii().is_empty() {}
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_json =
            ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known) || json_lines::is_row(&head);

        let input = &mut head.as_slice().chain(rest);
        let mut source = Source { reading: self, path, rows: Writer::new(self.spool, self.length)? };
        if is_json { json_lines::read(&mut source, input) } else { text::read(&mut source, input) }?;
        if (self.is_cancelled)() {
            return Ok(None);
        }
        match source.rows.finish(if is_json { "JSON Lines" } else { "text" })? {
            data if data.rows == 0 => {
                Err(format!("{} has nothing to train on: that takes two tokens in a row", path.display())
                    .into())
            }
            data => Ok(Some(data)),
        }
    }
}

/// A file that is being read.
struct Source<'a> {
    reading: &'a Reading<'a>,
    path: &'a Path,
    rows: Writer,
}

impl Source<'_> {
    fn refuse(&self, line: usize, problem: impl std::fmt::Display) -> crate::Error {
        format!("line {line} of {} {problem}", self.path.display()).into()
    }

    fn unreadable(&self, error: io::Error) -> crate::Error {
        format!("cannot read {}: {error}", self.path.display()).into()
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

    fn encode(&self, line: usize, text: &str, begins_document: bool) -> Result<Vec<u32>, String> {
        let place = || format!("line {line} of {}", self.path.display());
        let lacking =
            || format!("{} is text, but the model has no tokenizer.json; give `input_ids`", place());
        let tokenizer = self.reading.tokenizer.ok_or_else(lacking)?;
        let ids = if begins_document { tokenizer.encode(text) } else { tokenizer.encode_verbatim(text) };
        ids.map_err(|error| format!("cannot tokenize {}: {error}", place()))
    }

    /// Adds `ids`, which are from `line` or soon after it, to the current document.
    fn push(&mut self, line: usize, ids: &[u32]) -> Result {
        let vocab = self.reading.vocab;
        match ids.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => {
                Err(self.refuse(line, format_args!("has the token id {id}, but the model has only {vocab}")))
            }
            None => self.rows.push(ids),
        }
    }
}
