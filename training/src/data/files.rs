//! Which files hold the data, and what their names say of them.

use std::{
    fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::Result;

/// How a file holds its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataFormat {
    /// An object on each line.
    JsonLines,
    /// An array of objects. People give both either name, so the first character tells them apart.
    Json,
    /// Apache Parquet.
    Parquet,
    /// A table with a header, and usually with commas.
    Csv,
    /// The same, usually with tabs.
    Tsv,
    /// One document.
    Text,
}

/// From the end of a file's name.
impl FromStr for DataFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(match name.to_lowercase().as_str() {
            "jsonl" | "ndjson" => DataFormat::JsonLines,
            "json" => DataFormat::Json,
            "parquet" => DataFormat::Parquet,
            "csv" => DataFormat::Csv,
            "tsv" => DataFormat::Tsv,
            "txt" | "text" => DataFormat::Text,
            _ => return Err("expected jsonl, json, parquet, csv, tsv or text"),
        })
    }
}

impl DataFormat {
    /// The one that a file's name gives, before any `.gz` or `.zst`.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let name = [".gz", ".zst", ".zstd"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
        name.rsplit_once('.')?.1.parse().ok()
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            DataFormat::JsonLines => "JSON Lines",
            DataFormat::Json => "a JSON array",
            DataFormat::Parquet => "Parquet",
            DataFormat::Csv => "CSV",
            DataFormat::Tsv => "TSV",
            DataFormat::Text => "text",
        }
    }
}

/// `paths`, with each folder's files of data in its place. The run's own folder, `spool`, has none.
pub(super) fn listed(paths: &[PathBuf], spool: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            add_files(path, &mut Vec::from_iter(spool.canonicalize()), &mut files)?;
        } else {
            files.push(path.clone());
        }
        if files.len() == before {
            let kinds = "*.jsonl, *.json, *.parquet, *.csv, *.tsv or *.txt";
            return Err(format!("the folder {} has no file named {kinds}", path.display()).into());
        }
    }
    Ok(files)
}

/// In the order of their names, and from its inner folders too. None of the `seen` is entered, so that links cannot loop.
fn add_files(folder: &Path, seen: &mut Vec<PathBuf>, files: &mut Vec<PathBuf>) -> Result {
    let unreadable = |error| format!("cannot read {}: {error}", folder.display());
    seen.push(folder.canonicalize().map_err(unreadable)?);
    let entries = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<_> = entries.map_err(unreadable)?;
    entries.retain(|path| !path.file_name().unwrap_or_default().to_string_lossy().starts_with('.'));
    entries.sort();
    for path in entries {
        if !path.is_dir() {
            files.extend(DataFormat::of(&path).map(|_| path));
        } else if !path.canonicalize().is_ok_and(|real| seen.contains(&real)) {
            add_files(&path, seen, files)?;
        }
    }
    Ok(())
}
