//! JSON Lines and JSON arrays, neither of which is held whole.

use std::{
    cell::Cell,
    fmt,
    io::{self, BufRead, Read},
};

use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::Value;

use super::{
    DataSource,
    fields::Object,
    records::{MOST_ROW_BYTES, Record, Records},
};
use crate::{Error, Result};

pub(super) fn read_lines(source: &DataSource, input: &mut dyn BufRead, records: &mut Records) -> Result {
    let mut number = 0;
    loop {
        let mut bytes = Vec::new();
        let read = input.take(MOST_ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes);
        if read.map_err(|error| source.unreadable(error))? == 0 {
            return Ok(());
        }
        // There are several lines where carriage returns alone end them.
        for line in bytes.strip_suffix(b"\r\n").unwrap_or(&bytes).split(|&byte| byte == b'\r') {
            number += 1;
            let size = if bytes.len() > MOST_ROW_BYTES { bytes.len() } else { line.len() };
            if !records.add(number, size, Record::Line(line.to_vec()))? {
                return Ok(());
            }
        }
    }
}

/// The row on a line, unless that is blank.
pub(super) fn object(source: &DataSource, number: usize, line: &[u8]) -> Result<Option<Object>> {
    let line = source.text(number, line)?.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(None);
    }
    match serde_json::from_str(line) {
        Ok(Value::Object(row)) => Ok(Some(row)),
        Ok(_) => Err(source.refuse(number, "is not a JSON object; each row needs a line of its own")),
        Err(error) => {
            let cause = error.to_string().replace(" at line 1 ", " at ");
            Err(source.refuse(number, format_args!("is not a whole JSON object: {cause}")))
        }
    }
}

pub(super) fn read_array(source: &DataSource, input: &mut dyn BufRead, records: &mut Records) -> Result {
    let (element, mut outcome) = (Cell::default(), None);
    let mut parser = serde_json::Deserializer::from_reader(Counted { input, line: 1, element: &element });
    let parsed =
        parser.deserialize_seq(Elements { source, records, element: &element, outcome: &mut outcome });
    let refusal = |error: serde_json::Error| match error.is_io() {
        true => source.unreadable(error),
        false => source.refuse(error.line(), format_args!("is not valid JSON: {error}")),
    };
    outcome.unwrap_or_else(|| parsed.and_then(|()| parser.end()).map_err(refusal))
}

/// The line on which the latest element of an array has begun, and its bytes so far.
type Element = Cell<Option<(usize, usize)>>;

/// The parser reads it a byte at a time, and never past the end of an object.
struct Counted<'a> {
    input: &'a mut dyn BufRead,
    line: usize,
    element: &'a Element,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            self.line += usize::from(byte == b'\n');
            let first = (!byte.is_ascii_whitespace() && byte != b',').then_some((self.line, 0));
            self.element.set(self.element.get().or(first).map(|(line, bytes)| (line, bytes + 1)));
        }
        match self.element.get().filter(|(_, bytes)| *bytes > MOST_ROW_BYTES) {
            Some((line, _)) => Err(io::Error::other(format!(
                "the row on line {line} is longer than {} MiB",
                MOST_ROW_BYTES >> 20
            ))),
            None => Ok(count),
        }
    }
}

struct Elements<'a, 'b> {
    source: &'a DataSource<'a>,
    records: &'a mut Records<'b>,
    element: &'a Element,
    /// Why it has stopped early.
    outcome: &'a mut Option<Result<(), Error>>,
}

impl<'de> Visitor<'de> for Elements<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<(), A::Error> {
        self.element.set(None);
        while let Some(value) = all.next_element()? {
            let (line, bytes) = self.element.take().unwrap_or_default();
            let goes_on = match value {
                Value::Object(row) => self.records.add(line, bytes, Record::Fields(row)),
                _ => Err(self.source.refuse(line, "has an element that is not a JSON object")),
            };
            if !matches!(goes_on, Ok(true)) {
                *self.outcome = Some(goes_on.map(drop));
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
