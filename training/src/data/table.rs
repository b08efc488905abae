//! CSV and TSV, as programs and spreadsheets save them.

use std::io::{self, BufRead, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use super::{
    DataFormat, DataSource,
    fields::RowReader,
    records::{MOST_ROW_BYTES, Record, Records},
};
use crate::Result;

/// The header is among the first rows that are not blank.
const MOST_TITLE_ROWS: usize = 20;
/// Follows the file as a row of its own, unless a quote that is still open swallows it.
const END: &[u8] = b"\n\0\n";

/// `input` begins with `head`.
pub(super) fn read(
    source: &DataSource,
    reader: &RowReader,
    (format, head): (DataFormat, &[u8]),
    input: &mut dyn BufRead,
    records: &mut Records,
) -> Result {
    let Header { delimiter, line: header_line, names } = header(source, reader, format, head)?;
    let (mut table, mut is_first) = (Table::new(input, delimiter), true);
    let is_spaced = |cells: &[String]| cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
    while let Some((line, cells, bytes)) = table.next(source)? {
        if line <= header_line || cells == names {
            continue;
        }
        if std::mem::take(&mut is_first) && is_spaced(&names) && is_spaced(&cells) {
            return Err(source.refuse(
                line,
                "has a space after each separator, which would be learnt; save it without those",
            ));
        }
        if cells.len() < names.len() || !are_blank(&cells[names.len()..]) {
            let (count, columns) = (cells.len(), names.len());
            let advice = "a text with a separator or a line end in it needs quotes";
            return Err(source
                .refuse(line, format_args!("has {count} cells, but the header has {columns}; {advice}")));
        }
        let row = names.iter().cloned().zip(cells.into_iter().map(Into::into)).collect();
        if !records.add(line, bytes, Record::Fields(row))? {
            break;
        }
    }
    Ok(())
}

struct Header {
    delimiter: u8,
    line: usize,
    names: Vec<String>,
}

/// The first row that names the columns of a kind of row, with the separator by which it does so.
fn header(source: &DataSource, reader: &RowReader, format: DataFormat, head: &[u8]) -> Result<Header> {
    let delimiters = if format == DataFormat::Tsv { b"\t,;|" } else { b",;\t|" };
    let mut rows = Vec::new();
    for &delimiter in delimiters {
        let mut input = head;
        let mut table = Table::new(&mut input, delimiter);
        for (line, mut names, _) in std::iter::from_fn(|| table.next(source).ok()?).take(MOST_TITLE_ROWS) {
            names.truncate(names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1));
            rows.push(Header { delimiter, line, names });
        }
    }
    let check = |row: &Header| reader.check_columns(&Vec::from_iter(row.names.iter().map(String::as_str)));
    rows.sort_by_key(|row| (row.line, std::cmp::Reverse(row.names.len())));
    let Some(found) = rows.iter().position(|row| check(row).is_ok()) else {
        source.text(1, head)?;
        let widest = rows.iter().find(|row| row.names.len() > 1).or(rows.first());
        let why = widest.and_then(|row| check(row).err()).unwrap_or("is missing".into());
        return Err(format!("the header of {} {why}", source.path.display()).into());
    };
    let found = rows.swap_remove(found);
    let plain = Vec::from_iter(found.names.iter().map(|name| name.trim().to_lowercase()));
    match plain.iter().enumerate().find(|(at, name)| reader.reads(name) && plain[..*at].contains(name)) {
        Some((_, name)) => Err(source.refuse(found.line, format_args!("has two columns named `{name}`"))),
        None => Ok(found),
    }
}

fn are_blank(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.trim().is_empty())
}

struct Table<'a>(Reader<io::Chain<io::Take<LineFeeds<'a>>, &'static [u8]>>);

impl<'a> Table<'a> {
    fn new(input: &'a mut dyn BufRead, delimiter: u8) -> Self {
        let input = LineFeeds { input, follows_return: false }.take(0).chain(END);
        Table(ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(input))
    }

    /// The next row that is not blank, with its first line and its size.
    fn next(&mut self, source: &DataSource) -> Result<Option<(usize, Vec<String>, usize)>> {
        loop {
            let mut record = ByteRecord::new();
            self.0.get_mut().get_mut().0.set_limit(MOST_ROW_BYTES as u64);
            self.0.read_byte_record(&mut record).map_err(|error| source.unreadable(error))?;
            let bytes = record.as_slice();
            let is_open = bytes.ends_with(END);
            let feeds = bytes.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!is_open);
            let line = (self.0.position().line() as usize).saturating_sub(feeds);
            if self.0.get_ref().get_ref().0.limit() == 0 {
                let most = MOST_ROW_BYTES >> 20;
                return Err(source.refuse(
                    line,
                    format_args!("is longer than {most} MiB, or has a quote that is never closed"),
                ));
            }
            if is_open {
                return Err(source.refuse(line, "has a quote that is never closed"));
            }
            if bytes == b"\0" && !self.0.read_byte_record(&mut ByteRecord::new()).unwrap_or(true) {
                return Ok(None);
            }
            let cell = |cell| Ok(source.text(line, cell)?.trim_start_matches('\u{feff}').to_owned());
            let cells = record.iter().map(cell).collect::<Result<Vec<_>>>()?;
            if !are_blank(&cells) {
                return Ok(Some((line, cells, bytes.len())));
            }
        }
    }
}

/// Makes every line end a line feed, so that lines count alike and a cell is the same text on all systems.
struct LineFeeds<'a> {
    input: &'a mut dyn BufRead,
    follows_return: bool,
}

impl Read for LineFeeds<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.follows_return) && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let ready = self.input.fill_buf()?;
        let ready = &ready[..ready.len().min(buffer.len())];
        let count = ready.iter().position(|&byte| byte == b'\r').map_or(ready.len(), |at| at + 1);
        buffer[..count].copy_from_slice(&ready[..count]);
        self.input.consume(count);
        if let Some(last @ b'\r') = buffer[..count].last_mut() {
            (*last, self.follows_return) = (b'\n', true);
        }
        Ok(count)
    }
}
