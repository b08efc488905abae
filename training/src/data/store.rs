//! Rows of token ids in two temporary files: the ids, and where each row lies among them.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::Xxh3;

use super::Order;
use crate::{Error, Result};

/// Token ids, of which each but the first is predicted from those before it.
pub type Row = Vec<u32>;

/// The rows of a file.
pub struct Dataset {
    /// What the file was read as, such as "text" or "JSON Lines".
    pub format: &'static str,
    /// How many documents the rows come from.
    pub documents: u64,
    /// How many tokens those documents have.
    pub tokens: u64,
    /// How many rows there are.
    pub rows: u64,
    /// The most targets that one has.
    pub longest: usize,
    /// How many documents were left out, as they had fewer than two tokens.
    pub too_short: u64,
    /// Tells it from other data, and from the same data in other rows.
    pub fingerprint: u64,
    ids: File,
    spans: File,
}

impl Dataset {
    /// The row that follows `position` others in `order`. The rows repeat without end.
    pub fn row(&self, order: Order, position: u64) -> Result<Row> {
        let read = || -> io::Result<Row> {
            let mut span = [[0; size_of::<u64>()]; 2];
            let offset = order.row(position, self.rows) * size_of_val(&span) as u64;
            self.spans.read_exact_at(span.as_flattened_mut(), offset)?;
            let [start, len] = span.map(u64::from_le_bytes);
            let mut ids = vec![[0; size_of::<u32>()]; len as usize];
            self.ids.read_exact_at(ids.as_flattened_mut(), start * size_of::<u32>() as u64)?;
            Ok(ids.into_iter().map(u32::from_le_bytes).collect())
        };
        read().map_err(|error| format!("cannot read the data's temporary file: {error}").into())
    }
}

/// Cuts documents into rows. Neighbouring rows share a token, so that none is lost as a target.
pub(super) struct Writer {
    spool: PathBuf,
    ids: BufWriter<File>,
    spans: BufWriter<File>,
    hasher: Xxh3,
    length: u64,
    /// Where the document and its next row begin among the ids, and where those end.
    document: u64,
    start: u64,
    end: u64,
    rows: u64,
    longest: u64,
    too_short: u64,
    documents: u64,
    tokens: u64,
}

fn unwritable(spool: &Path, error: io::Error) -> Error {
    format!("cannot keep the data's tokens in {}: {error}", spool.display()).into()
}

impl Writer {
    pub fn new(spool: &Path, length: usize) -> Result<Self> {
        let file =
            || tempfile::tempfile_in(spool).map(BufWriter::new).map_err(|error| unwritable(spool, error));
        let (spool, ids, spans, length) = (spool.into(), file()?, file()?, length as u64);
        let [document, start, end, rows, longest, too_short, documents, tokens] = [0; 8];
        Ok(Writer {
            spool,
            ids,
            spans,
            hasher: Xxh3::new(),
            length,
            document,
            start,
            end,
            rows,
            longest,
            too_short,
            documents,
            tokens,
        })
    }

    pub fn push(&mut self, ids: &[u32]) -> Result {
        let bytes: Vec<_> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        self.ids.write_all(&bytes).map_err(|error| unwritable(&self.spool, error))?;
        self.hasher.update(&bytes);
        self.end += ids.len() as u64;
        while self.end - self.start > self.length {
            self.add_row(self.length)?;
        }
        Ok(())
    }

    pub fn end_document(&mut self) -> Result {
        if self.end - self.start > 1 {
            self.add_row(self.end - self.start - 1)?;
        }
        match self.end - self.document {
            0 | 1 => self.too_short += 1,
            tokens => (self.documents, self.tokens) = (self.documents + 1, self.tokens + tokens),
        }
        (self.document, self.start) = (self.end, self.end);
        Ok(())
    }

    fn add_row(&mut self, targets: u64) -> Result {
        let span = [self.start, targets + 1].map(u64::to_le_bytes);
        self.spans.write_all(span.as_flattened()).map_err(|error| unwritable(&self.spool, error))?;
        self.hasher.update(span.as_flattened());
        (self.start, self.rows, self.longest) =
            (self.start + targets, self.rows + 1, self.longest.max(targets));
        Ok(())
    }

    pub fn finish(self, format: &'static str) -> Result<Dataset> {
        let Writer { spool, rows, too_short, documents, tokens, .. } = self;
        let flushed =
            |file: BufWriter<File>| file.into_inner().map_err(|error| unwritable(&spool, error.into()));
        let (ids, spans) = (flushed(self.ids)?, flushed(self.spans)?);
        Ok(Dataset {
            format,
            documents,
            tokens,
            rows,
            longest: self.longest as usize,
            too_short,
            fingerprint: self.hasher.digest(),
            ids,
            spans,
        })
    }
}
