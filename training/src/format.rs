//! Telling plain text from files of rows, so that those are never taken for text.

use std::path::Path;

use serde::de::IgnoredAny;

/// Only this many lines decide.
const LINES: usize = 200;
/// A table may have this many lines above its header.
const TITLE_LINES: usize = 4;
/// What data sets call their columns of text.
const COLUMNS: [&str; 12] = [
    "text",
    "prompt",
    "completion",
    "instruction",
    "response",
    "question",
    "answer",
    "content",
    "sentence",
    "messages",
    "conversations",
    "input_ids",
];

/// What a file of data or of prompts holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Prose, source code, or anything else without rows.
    Text,
    /// JSON objects, of which some may be damaged.
    JsonLines,
    /// A JSON array, or several.
    JsonArray,
    /// Values between commas, semicolons or tabs.
    Table,
    /// What git leaves in place of a large file that was not fetched.
    LfsPointer,
}

impl Format {
    /// The format of a file, by its name and by `head`, which is its text or the first lines of that.
    pub fn of(path: &Path, head: &str) -> Format {
        let lines = head.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
        let lines = Vec::from_iter(lines.filter(|line| !line.trim().is_empty()).take(LINES));
        let head = head.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_named = |known: &[&str]| known.iter().any(|known| extension == *known);

        if head.starts_with("version https://git-lfs.github.com/spec/") && lines.len() <= 3 {
            Format::LfsPointer
        } else if is_named(&["csv", "tsv"]) {
            Format::Table
        } else if is_array(head) {
            Format::JsonArray
        } else if is_named(&["jsonl", "ndjson", "json"]) || opens_object(head) || are_mostly_objects(&lines) {
            Format::JsonLines
        } else if is_table(&lines, is_named(&["txt", "md"])) {
            Format::Table
        } else {
            Format::Text
        }
    }

    /// Its name, to follow "is" in a message.
    pub fn name(self) -> &'static str {
        match self {
            Format::Text => "text",
            Format::JsonLines => "JSON Lines",
            Format::JsonArray => "a JSON array",
            Format::Table => "a table (CSV or TSV)",
            Format::LfsPointer => "a Git LFS pointer",
        }
    }
}

/// Whether `text` starts as `{"key":` does, or as Python prints that.
fn opens_object(text: &str) -> bool {
    let after_key = text.strip_prefix('{').and_then(|rest| {
        let rest = rest.trim_start();
        let quote = rest.chars().next().filter(|c| ['"', '\''].contains(c))?;
        Some(rest[1..].split_once(quote)?.1)
    });
    after_key.is_some_and(|rest| rest.trim_start().starts_with(':'))
}

fn are_mostly_objects(lines: &[&str]) -> bool {
    let objects = lines.iter().filter(|line| opens_object(line) && line.trim_end().ends_with('}')).count();
    objects > 0 && 2 * objects >= lines.len()
}

fn is_array(head: &str) -> bool {
    let Some(inside) = head.strip_prefix('[') else { return false };
    let mut values = serde_json::Deserializer::from_str(head).into_iter::<IgnoredAny>();
    opens_object(inside.trim_start()) || values.find_map(Result::err).is_none_or(|error| error.is_eof())
}

/// Whether `lines` are records of one width. Text can look so by chance, so a file that `is_named_text` also needs a
/// header with a known column.
fn is_table(lines: &[&str], is_named_text: bool) -> bool {
    if !is_named_text && lines.len() > 1 && COLUMNS.contains(&lines[0].trim_matches('"')) {
        return true;
    }
    let mut guesses = (0..lines.len().min(TITLE_LINES + 1)).flat_map(|title| b",;\t".map(|by| (title, by)));
    guesses.any(|(title, delimiter)| {
        let text = lines[title..].join("\n");
        let mut reader = csv::ReaderBuilder::new();
        let reader =
            reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let records = Vec::from_iter(reader.into_records().flatten());
        let [first, rest @ ..] = &records[..] else { return false };
        let fitting = rest.iter().filter(|record| record.len() == first.len()).count();

        let is_name = |field: &str| field.trim().chars().all(|c| c.is_alphanumeric() || " _-.:#".contains(c));
        let is_known = |field: &str| COLUMNS.contains(&&*field.trim().to_lowercase());
        let has_header = first.iter().all(|field| is_name(field) && field.split_whitespace().count() <= 3)
            && first.iter().any(is_known);
        // Prose has a space after its commas, and code has nothing before its tabs or after its semicolons.
        let is_tight = first.iter().skip(1).all(|field| !field.is_empty() && !field.starts_with(' '))
            && first.iter().filter(|field| !field.is_empty()).count() > 1;
        // The last record may have been cut short.
        let is_even = fitting > title + 1 && fitting + usize::from(rest.len() > 9) >= rest.len();
        // The first name may be missing, as pandas leaves that of its index.
        let has_columns = first.iter().skip(1).any(|field| !field.trim().is_empty());
        let fits_header = if lines.len() == 1 { is_tight } else { fitting > 0 && 2 * fitting >= rest.len() };
        has_columns && (has_header && fits_header || !is_named_text && is_tight && is_even)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_format(expected: Format, name: &str, texts: &[&str]) {
        for text in texts {
            for text in [text.to_string(), format!("\u{feff}\r\n{}", text.replace('\n', "\r\n\r\n"))] {
                assert_eq!(Format::of(Path::new(name), &text), expected, "{name}: {text:?}");
            }
        }
    }

    #[test]
    fn rows_are_known_without_a_name() {
        let objects = [
            "{\"text\": \"a\"}\n",
            "xt\": \"a\"}\n{\"text\": \"b\"}\n",
            "My data\n{\"text\": \"a\"}\n{\"text\": \"b\"}",
            "{\"text\": \"a\", \"score\": NaN}",
            "{'text': 'a'}\n",
            "{\n  \"text\": [\n",
        ];
        let arrays =
            ["[{\"text\": \"a\", \"b\": NaN}]", "[\n  {\n    \"text\": ", "[\"a\", \"b", "[1, 2]\n[3]\n"];
        let tables = [
            "id,text\n",
            "id,text\n1,a cat\n",
            "ID;Text\n1;\"one; two\nthree\"\n;\n2;b\n",
            "Pets of 2024\nid\ttext\n1\ta, b\n",
            ",text\n0,a\n1,b\n",
            "text, label\na cat, 1\na dog, or two, 0\n",
        ];
        for name in ["/dev/stdin", "data.txt"] {
            assert_format(Format::JsonLines, name, &objects);
            assert_format(Format::JsonArray, name, &arrays);
            assert_format(Format::Table, name, &tables);
        }
        let unlabelled =
            ["1,a cat\n2,\"a dog, too\"\n3,a hen\n", "body\tstars\ngood\t5\nbad\t1", "text\na cat\n"];
        assert_format(Format::Table, "/dev/stdin", &unlabelled);
        assert_format(Format::Text, "data.txt", &unlabelled);
        assert_format(Format::Table, "DATA.CSV", &["a cat"]);
        assert_format(Format::JsonLines, "data.JSONL", &["a cat"]);
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n";
        assert_format(Format::LfsPointer, "data.jsonl", &[pointer]);
    }

    #[test]
    fn prose_and_code_are_text() {
        let texts = [
            "",
            "Well, said he.\nYes, said she.\nNo, said I.\n",
            "Text, images and sound are all that we have.\nThey came, and went.\n",
            "Question\nWhy?\nAnswer\nBecause.\n",
            "[1] A footnote.\n",
            "[package]\nname = \"a\"\n",
            "{{Infobox}}\n{% if a %}\n",
            "\"Go,\" he said.\n\"No,\" she said.\n\"Why,\" he said.\n",
            "use a;\nuse b;\nuse c;\nuse d;\n",
            "all:\n\tcc a.c\n\tcc b.c\n\tcc c.c\n\tcc d.c\n",
            "rows = [\n    {\"a\": 1},\n    {\"a\": 2},\n    {\"a\": 3}\n]\n",
            "# Data\nA row looks so:\n{\"text\": \"a\"}\nThat is all.\n",
            "f(\n    text,\n    other,\n    third,\n)\n",
            include_str!("format.rs"),
        ];
        assert_format(Format::Text, "/dev/stdin", &texts);
    }
}
