//! Cutting documents and examples into rows, in two temporary files.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::Xxh3;

use super::{Dataset, Summary, row::PROMPT};
use crate::{Error, Result};

/// Neighbouring rows of a document share a token, so that none is lost as a target.
pub(super) struct Writer {
    pub summary: Summary,
    spool: PathBuf,
    ids: BufWriter<File>,
    spans: BufWriter<File>,
    hasher: Xxh3,
    length: u64,
    /// Where the document and its next row begin among the ids, and where those end.
    document: u64,
    start: u64,
    end: u64,
}

fn unwritable(spool: &Path, error: io::Error) -> Error {
    format!("cannot keep the data's tokens in {}: {error}", spool.display()).into()
}

impl Writer {
    pub fn new(spool: &Path, length: usize) -> Result<Self> {
        let file =
            || tempfile::tempfile_in(spool).map(BufWriter::new).map_err(|error| unwritable(spool, error));
        let (spool, ids, spans, length) = (spool.into(), file()?, file()?, length as u64);
        let (summary, hasher) = (Summary::default(), Xxh3::new());
        Ok(Writer { summary, spool, ids, spans, hasher, length, document: 0, start: 0, end: 0 })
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
        let Summary { too_short, documents, tokens, targets, .. } = &mut self.summary;
        match self.end - self.document {
            0 | 1 => *too_short += 1,
            count => {
                (*documents, *tokens, *targets) = (*documents + 1, *tokens + count, *targets + count - 1)
            }
        }
        (self.document, self.start) = (self.end, self.end);
        Ok(())
    }

    /// Adds a prompt with its `answers` as one row. What does not fit is lost at the end, so that no answer loses its prompt.
    pub fn add_example(&mut self, ids: &[u32], answers: &[bool]) -> Result {
        let last_answer = |count: usize| (1..count).rfind(|&at| answers[at]);
        let count = ids.len().min(self.length as usize + 1);
        let Some(needed) = last_answer(ids.len()) else {
            self.summary.unanswered += 1;
            return Ok(());
        };
        self.summary.needed = self.summary.needed.max(needed);
        let Some(kept) = last_answer(count) else {
            self.summary.too_long += 1;
            return Ok(());
        };
        self.summary.cut += u64::from(kept < needed);
        let count = if kept < needed { kept + 1 } else { count };
        let is_prompt = |at: &usize| *at > 0 && !answers[*at];
        self.push(&Vec::from_iter(
            (0..count).map(|at| if is_prompt(&at) { ids[at] | PROMPT } else { ids[at] }),
        ))?;
        self.end_document()?;
        self.summary.targets -= (0..count).filter(is_prompt).count() as u64;
        Ok(())
    }

    fn add_row(&mut self, inputs: u64) -> Result {
        let span = [self.start, inputs + 1].map(u64::to_le_bytes);
        self.spans.write_all(span.as_flattened()).map_err(|error| unwritable(&self.spool, error))?;
        self.hasher.update(span.as_flattened());
        self.start += inputs;
        self.summary.rows += 1;
        self.summary.longest = self.summary.longest.max(inputs as usize);
        Ok(())
    }

    pub fn finish(self) -> Result<Dataset> {
        let flushed =
            |file: BufWriter<File>| file.into_inner().map_err(|error| unwritable(&self.spool, error.into()));
        let summary = Summary { fingerprint: self.hasher.digest(), ..self.summary };
        Ok(Dataset { summary, ids: (flushed(self.ids)?, 0), spans: (flushed(self.spans)?, 0) })
    }
}
