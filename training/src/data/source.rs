//! One file of data: opening it, and naming the place of a mistake in it.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    DataFormat, Reading, Rules, Writer,
    fields::RowReader,
    json, parquet,
    records::{MOST_ROW_BYTES, Records},
    table, text, version1,
};
use crate::{Error, Format, Result};

/// A file's head has at least this many bytes and lines.
const HEAD_BYTES: usize = 64 << 10;
const HEAD_LINES: usize = 4;
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

/// A file that is being read.
#[derive(Clone, Copy)]
pub(super) struct DataSource<'a> {
    pub reading: &'a Reading<'a>,
    pub path: &'a Path,
    /// What places in it are counted in.
    pub unit: &'static str,
}

impl DataSource<'_> {
    /// Adds its rows to `rows`, and gives what it was read as.
    pub fn read(&self, rows: &mut Writer) -> Result<DataFormat> {
        let unreadable = |error| self.unreadable(error);
        let file = File::open(self.path).map_err(unreadable)?;
        let found = file.metadata().map_err(unreadable)?;
        let bar = ProgressBar::new(found.len()).with_finish(ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes} {eta}")?);
        let (mut bytes, is_compressed) = decompressed(bar.wrap_read(&file)).map_err(unreadable)?;
        let named =
            self.reading.options.format.or(DataFormat::of(self.path).filter(|&own| own != DataFormat::Text));
        if named == Some(DataFormat::Parquet) && self.reading.rules == Rules::Current {
            // Its index is at its end, so it must be a file.
            let mut whole = file.try_clone().map_err(unreadable)?;
            if is_compressed || !found.is_file() {
                whole = tempfile::tempfile_in(self.reading.spool).map_err(unreadable)?;
                io::copy(&mut bytes, &mut whole).map_err(unreadable)?;
            }
            let source = DataSource { unit: "row", ..*self };
            source.read_rows(rows, |reader, records| parquet::read(&source, reader, whole, &bar, records))?;
            return Ok(DataFormat::Parquet);
        }
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut rest = BufReader::new(decoded);
        let head = head(&mut rest).map_err(unreadable)?;
        let input = &mut head.as_slice().chain(rest);
        if self.reading.rules == Rules::Version1 {
            return version1::read(self, &head, input, rows);
        }
        let format = self.format(named, &head)?;
        match format {
            DataFormat::Text => {
                text::read(self, input, rows, self.tokenizer(1, self.reading.tokenizer)?.document()?)
            }
            DataFormat::Json => self.read_rows(rows, |_, records| json::read_array(self, input, records)),
            DataFormat::JsonLines => {
                self.read_rows(rows, |_, records| json::read_lines(self, input, records))
            }
            _ => self.read_rows(rows, |reader, records| {
                table::read(self, reader, (format, &head), input, records)
            }),
        }?;
        Ok(format)
    }

    fn read_rows(&self, rows: &mut Writer, read: impl FnOnce(&RowReader, &mut Records) -> Result) -> Result {
        let reader = RowReader::new(self.reading)?;
        let tokens = |row: &_| reader.tokens(row);
        let mut records = Records::new(self, rows, &tokens);
        let outcome = read(&reader, &mut records);
        // A mistake in an earlier row comes first.
        records.flush().and(outcome)
    }

    /// What is not `named` is text, or JSON Lines if it looks so. Rows of any other kind are never taken for text.
    fn format(&self, named: Option<DataFormat>, head: &[u8]) -> Result<DataFormat> {
        let refuse =
            |what: &str, remedy: &str| Err(format!("{} is {what}; {remedy}", self.path.display()).into());
        if head.starts_with(b"PAR1") && head.contains(&0) {
            return refuse("Parquet", "name it *.parquet, or give --format parquet");
        }
        if head.contains(&0) {
            self.text(1, head)?;
        }
        let seen = Format::of(self.path, &String::from_utf8_lossy(head));
        match (named, seen) {
            (_, Format::LfsPointer) => refuse(seen.name(), "fetch the file itself with `git lfs pull`"),
            (Some(DataFormat::Json | DataFormat::JsonLines), _) => {
                Ok(if head.trim_ascii_start().starts_with(b"[") {
                    DataFormat::Json
                } else {
                    DataFormat::JsonLines
                })
            }
            (Some(format), _) => Ok(format),
            (None, Format::Text) => Ok(DataFormat::Text),
            (None, Format::JsonLines) => Ok(DataFormat::JsonLines),
            (None, Format::JsonArray) => {
                refuse(seen.name(), "give --format json, or --format text to learn it as it is")
            }
            (None, Format::Table) => {
                refuse(seen.name(), "give --format csv, or --format text to learn it as it is")
            }
        }
    }

    pub fn refuse(&self, place: usize, problem: impl Display) -> Error {
        format!("{} {place} of {} {problem}", self.unit, self.path.display()).into()
    }

    pub fn unreadable(&self, error: impl Display) -> Error {
        format!("cannot read {}: {error}", self.path.display()).into()
    }

    pub fn untokenizable(&self, line: usize, error: Error) -> Error {
        format!("cannot tokenize the text from line {line} of {}: {error}", self.path.display()).into()
    }

    /// The tokenizer that the text on `line` needs.
    pub fn tokenizer<T>(&self, line: usize, tokenizer: Option<T>) -> Result<T> {
        tokenizer.ok_or_else(|| self.refuse(line, NO_TOKENIZER))
    }

    /// `bytes`, which begin on `line`, as text.
    pub fn text<'b>(&self, line: usize, bytes: &'b [u8]) -> Result<&'b str> {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let valid = valid.split('\0').next().unwrap_or_default();
        if valid.len() < bytes.len() {
            return Err(
                self.refuse(line + valid.matches('\n').count(), "is not valid text; save it as UTF-8")
            );
        }
        Ok(valid)
    }

    /// Refuses `ids`, which are from `place` or after it, if the model lacks one.
    pub fn check<'b>(&self, place: usize, ids: &'b [u32]) -> Result<&'b [u32]> {
        let vocab = self.reading.vocab;
        match ids.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => {
                Err(self.refuse(place, format_args!("has the token id {id}, but the model has only {vocab}")))
            }
            None => Ok(ids),
        }
    }

    /// Adds `ids`, which are from `line` or after it, to the current document of `rows`.
    pub fn push(&self, rows: &mut Writer, line: usize, ids: &[u32]) -> Result {
        rows.push(self.check(line, ids)?)
    }
}

pub(super) const NO_TOKENIZER: &str =
    "is text, but the model has no tokenizer.json; give --tokenizer, or `input_ids`";

/// What `input` holds, and whether it began as gzip or zstd do.
fn decompressed<'a>(mut input: impl Read + 'a) -> io::Result<(Box<dyn Read + 'a>, bool)> {
    let mut start = Vec::new();
    input.by_ref().take(ZSTD.len() as u64).read_to_end(&mut start)?;
    let (is_gzip, is_zstd) = (start.starts_with(GZIP), start == ZSTD);
    let input = io::Cursor::new(start).chain(input);
    Ok(match () {
        () if is_gzip => (Box::new(flate2::read::MultiGzDecoder::new(input)), true),
        () if is_zstd => (Box::new(zstd::Decoder::new(input)?), true),
        () => (Box::new(input), false),
    })
}

/// The first lines of `input`.
fn head(input: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let (mut input, mut head, mut lines) = (input.take(MOST_ROW_BYTES as u64), Vec::new(), 0);
    while head.len() < HEAD_BYTES || lines < HEAD_LINES {
        let start = head.len();
        if input.read_until(b'\n', &mut head)? == 0 {
            break;
        }
        lines += usize::from(!head[start..].trim_ascii().is_empty());
    }
    Ok(head)
}
