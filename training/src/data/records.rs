//! The rows of a file on their way to tokens, a few megabytes at a time and on all cores.

use rayon::prelude::*;

use super::{
    DataSource, Writer,
    fields::{Object, Tokens},
    json,
};
use crate::Result;

pub(super) const MOST_ROW_BYTES: usize = 64 << 20;
const BYTES_AT_ONCE: usize = 4 << 20;
/// About what a row takes in memory besides its text.
const ROW_BYTES: usize = 256;

pub(super) enum Record {
    /// A line of JSON, which may be blank.
    Line(Vec<u8>),
    Fields(Object),
}

/// Gives the tokens of a row, or else what is wrong with it.
type Tokenize<'a> = &'a (dyn Fn(&Object) -> Result<Tokens, String> + Sync);

pub(super) struct Records<'a> {
    source: &'a DataSource<'a>,
    rows: &'a mut Writer,
    tokenize: Tokenize<'a>,
    /// Each with its place in the file.
    waiting: Vec<(usize, Record)>,
    bytes: usize,
}

impl<'a> Records<'a> {
    pub fn new(source: &'a DataSource<'a>, rows: &'a mut Writer, tokenize: Tokenize<'a>) -> Self {
        Records { source, rows, tokenize, waiting: Vec::new(), bytes: 0 }
    }

    /// Takes a row of so many `bytes`, and says whether to go on.
    pub fn add(&mut self, place: usize, bytes: usize, record: Record) -> Result<bool> {
        if bytes > MOST_ROW_BYTES {
            return Err(self
                .source
                .refuse(place, format_args!("is longer than {} MiB", MOST_ROW_BYTES >> 20)));
        }
        self.waiting.push((place, record));
        self.bytes += bytes + ROW_BYTES;
        if self.bytes >= BYTES_AT_ONCE {
            self.flush()?;
        }
        Ok(!(self.source.reading.is_cancelled)())
    }

    pub fn flush(&mut self) -> Result {
        let (source, tokenize) = (self.source, self.tokenize);
        let tokens = |(place, record)| {
            let row = match record {
                Record::Line(line) => json::object(source, place, &line)?,
                Record::Fields(row) => Some(row),
            };
            row.map(|row| Ok((place, tokenize(&row).map_err(|why| source.refuse(place, why))?))).transpose()
        };
        self.bytes = 0;
        let all: Vec<Result<_>> = std::mem::take(&mut self.waiting).into_par_iter().map(tokens).collect();
        for found in all {
            match found? {
                Some((place, Tokens { ids, answers: Some(answers) })) => {
                    self.rows.add_example(source.check(place, &ids)?, &answers)?
                }
                Some((place, Tokens { ids, .. })) => {
                    source.push(self.rows, place, &ids).and_then(|()| self.rows.end_document())?
                }
                None => {}
            }
        }
        Ok(())
    }
}
