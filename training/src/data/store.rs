//! Rows of tokens on disk: the tokens, and where each row lies among them.
//!
//! The file that a run keeps has a line of JSON, then each token as a `u32`, and then each row's start and length as `u64`s.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Order, Row};
use crate::Result;

const VERSION: u64 = 1;
const MOST_HEADER_BYTES: u64 = 64 << 20;

/// What reading the data has shown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Each file, and what it was read as, such as "text" or "JSON Lines".
    pub files: Vec<(String, String)>,
    /// How many documents and conversations the rows come from.
    pub documents: u64,
    /// How many tokens those have.
    pub tokens: u64,
    /// How many of them are predicted.
    pub targets: u64,
    /// How many rows there are.
    pub rows: u64,
    /// The most tokens that one has, without its last.
    pub longest: usize,
    /// Tells it from other data, and from the same data in other rows.
    pub fingerprint: u64,
    /// How many documents were left out, as they had fewer than two tokens.
    pub(super) too_short: u64,
    /// How many examples had no answer, lost all their answers to the limit on a row's length, or lost a part of them.
    pub(super) unanswered: u64,
    pub(super) too_long: u64,
    pub(super) cut: u64,
    /// The limit at which none would have lost any.
    pub(super) needed: usize,
}

impl Summary {
    /// A clause for each way in which data was lost, with rows of this `length`.
    pub fn losses(&self, length: usize) -> Vec<String> {
        let longer = format!("are longer than --seq-len {length} (all fit in {})", self.needed);
        let causes = [
            ("rows of fewer than two tokens, which are left out".into(), self.too_short),
            ("rows without an answer, which are left out".into(), self.unanswered),
            (format!("rows that {longer}, which are cut at their end"), self.cut),
            (format!("rows whose prompts {longer}, which are left out"), self.too_long),
        ];
        causes
            .into_iter()
            .filter(|cause| cause.1 > 0)
            .map(|(cause, count)| format!("{cause}: {count}"))
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    shardstep_tokens: u64,
    /// Of what the tokens were made from, and of the bytes that follow.
    key: u64,
    hash: u64,
    token_bytes: u64,
    summary: Summary,
}

/// The rows of some files.
pub struct Dataset {
    /// What they are.
    pub summary: Summary,
    /// Each file, with the byte at which its part begins.
    pub(super) ids: (File, u64),
    pub(super) spans: (File, u64),
}

impl Dataset {
    /// How a file of [`Dataset::save`] begins.
    pub const OPENING: &str = "{\"shardstep_tokens\":";

    /// The row that follows `position` others in `order`. The rows repeat without end.
    pub fn row(&self, order: Order, position: u64) -> Result<Row> {
        let read = || -> io::Result<Row> {
            let mut span = [[0; size_of::<u64>()]; 2];
            let offset = order.row(position, self.summary.rows) * size_of_val(&span) as u64;
            self.spans.0.read_exact_at(span.as_flattened_mut(), self.spans.1 + offset)?;
            let [start, len] = span.map(u64::from_le_bytes);
            let mut ids = vec![[0; size_of::<u32>()]; len as usize];
            self.ids.0.read_exact_at(ids.as_flattened_mut(), self.ids.1 + start * size_of::<u32>() as u64)?;
            Ok(ids.into_iter().map(u32::from_le_bytes).collect())
        };
        read().map_err(|error| format!("cannot read the data's tokens: {error}").into())
    }

    /// Moves rows that were just read to a file, which [`Dataset::open`] takes with the same `key`.
    pub fn save(&mut self, path: &Path, key: u64) -> io::Result<()> {
        let (mut ids, mut spans, mut hasher) = (&self.ids.0, &self.spans.0, Xxh3::new());
        ids.rewind().and(spans.rewind())?;
        let token_bytes = add_to_hash(&mut hasher, ids)?;
        add_to_hash(&mut hasher, spans)?;
        let header = Header {
            shardstep_tokens: VERSION,
            key,
            hash: hasher.digest(),
            token_bytes,
            summary: self.summary.clone(),
        };
        let (mut file, header) = (File::create_new(path)?, serde_json::to_string(&header)? + "\n");
        file.write_all(header.as_bytes())?;
        ids.rewind().and(spans.rewind())?;
        io::copy(&mut ids.chain(spans), &mut file)?;
        (self.ids, self.spans) =
            ((file.try_clone()?, header.len() as u64), (file, header.len() as u64 + token_bytes));
        Ok(())
    }

    /// The rows in a file, unless it is missing, damaged, of another version or for another `key`.
    pub fn open(path: &Path, key: u64) -> Option<Self> {
        let (file, mut line) = (path.is_file().then(|| File::open(path).ok())??, Vec::new());
        let mut reader = BufReader::new(&file);
        let start = reader.by_ref().take(MOST_HEADER_BYTES).read_until(b'\n', &mut line).ok()? as u64;
        let (header, mut hasher): (Header, _) = (serde_json::from_slice(&line).ok()?, Xxh3::new());
        let is_whole = (header.shardstep_tokens, header.key) == (VERSION, key)
            && add_to_hash(&mut hasher, reader).is_ok()
            && hasher.digest() == header.hash;
        let (ids, spans) = ((file.try_clone().ok()?, start), (file, start.checked_add(header.token_bytes)?));
        is_whole.then_some(Dataset { summary: header.summary, ids, spans })
    }
}

/// Gives the number of bytes.
pub(super) fn add_to_hash(hasher: &mut Xxh3, input: impl Read) -> io::Result<u64> {
    let (mut input, mut total) = (BufReader::with_capacity(1 << 20, input), 0);
    while let bytes @ [_, ..] = input.fill_buf()? {
        let count = bytes.len();
        hasher.update(bytes);
        input.consume(count);
        total += count as u64;
    }
    Ok(total)
}
