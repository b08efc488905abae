//! Reading a file of prompts, however an editor or a shell saved it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use shardstep::models::Result;
use shardstep_training::Format;

use super::rows::Row;

const MAX_BYTES: u64 = 64 << 20;

/// Each line of a file that is not blank, after the words that name it. The path `-` is standard input.
pub fn read(path: &Path) -> Result<Vec<(String, Row)>> {
    let (name, reader): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
        Some("-") => ("standard input".to_owned(), Ok(Box::new(io::stdin()))),
        _ => (path.display().to_string(), File::open(path).map(|file| Box::new(file) as _)),
    };
    let mut bytes = Vec::new();
    reader
        .and_then(|reader| reader.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("{name} has more than {} MiB of prompts; split it", MAX_BYTES >> 20).into());
    }
    split(&name, &bytes)
}

fn split(name: &str, bytes: &[u8]) -> Result<Vec<(String, Row)>> {
    let text = decode(bytes).replace("\r\n", "\n");
    let mut prompts = Vec::new();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let place = format!("line {number} of {name}");
        if line.contains('\0') {
            return Err(format!("{place} is not valid text; save it as UTF-8").into());
        }
        // Files that were joined have a byte order mark at the start of each part.
        let line = line.trim_start_matches('\u{feff}');
        if !line.trim().is_empty() {
            prompts.push((place, line.to_owned()));
        }
    }
    let format = Format::of(Path::new(name), &text);
    if ![Format::Text, Format::JsonLines].contains(&format) {
        return Err(format!(
            "{name} is {}, but a file of prompts has one on each line, as plain text or JSON Lines; --prompt takes any text",
            format.name()
        )
        .into());
    }
    if prompts.is_empty() {
        return Err(format!("there is no prompt in {name}").into());
    }
    let row = |(place, line): (String, String)| {
        let row = if format == Format::Text { Ok(Row::Text(line)) } else { Row::parse(&line) };
        row.map_err(|problem| format!("{place} {problem}").into()).map(|row| (place, row))
    };
    prompts.into_iter().map(row).collect()
}

/// UTF-16 after its byte order mark, and otherwise UTF-8. Whatever is invalid becomes NUL, which no text has.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            let chunks = bytes.utf8_chunks();
            return chunks
                .flat_map(|chunk| [chunk.valid(), if chunk.invalid().is_empty() { "" } else { "\0" }])
                .collect();
        }
    };
    let units = bytes.chunks(2).map(|pair| pair.try_into().map_or(0, unit));
    char::decode_utf16(units).map(|character| character.unwrap_or('\0')).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_encoding_and_line_end_gives_the_same_prompts() {
        let windows = "\u{feff}café 🙂\r\n \t\r\n two \r\n";
        let files = [
            "café 🙂\n\n two ".into(),
            "café 🙂\r\r two \r\r".into(),
            windows.into(),
            utf16(windows, u16::to_le_bytes),
            utf16(windows, u16::to_be_bytes),
        ];
        let expected = [("line 1 of f", "café 🙂"), ("line 3 of f", " two ")]
            .map(|(a, b)| (a.into(), Row::Text(b.into())));
        for file in files {
            assert_eq!(split("f", &file).unwrap(), expected);
        }
    }

    #[test]
    fn what_is_not_text_is_refused_with_its_line() {
        let cut_short = [utf16("\u{feff}a\nb\n", u16::to_le_bytes), vec![b'c']].concat();
        for (file, expected) in [
            (b"fine\r\ncaf\xe9\r\n".to_vec(), "line 2 of f is not valid text"),
            (utf16("no mark", u16::to_le_bytes), "line 1 of f is not valid text"),
            (cut_short, "line 3 of f is not valid text"),
            (b"\n \n".to_vec(), "there is no prompt in f"),
        ] {
            assert!(split("f", &file).unwrap_err().to_string().starts_with(expected));
        }
    }
}
