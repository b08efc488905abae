//! What rank 0 reads for a run: its rows, which it keeps so that a resumed run need not tokenise them again.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shardstep::models::Result;
use shardstep_training::{Dataset, Reading, Summary};

use super::{Output, console, folder::Folder};
use crate::cli::data;

/// The rows of `--data` or of `--validation`.
pub struct Tokens {
    pub rows: Dataset,
    /// The name and the key under which they are yet to be kept.
    unkept: Option<(&'static str, u64)>,
}

/// What all ranks know of a run's rows.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub data: Summary,
    pub validation: Summary,
}

impl Tokens {
    /// Those of `paths`, from the file `name` if a run that is resumed has them there. `None` if the reading was cancelled.
    pub fn read(
        reading: &Reading,
        paths: &[PathBuf],
        output: &Output,
        name: &'static str,
    ) -> Result<Option<Self>> {
        let (key, path) = (if output.no_save { None } else { reading.key(paths) }, reading.spool.join(name));
        let tokens = match key.filter(|_| output.resume).and_then(|key| Dataset::open(&path, key)) {
            Some(rows) => {
                console::note(&format!(
                    "the data has not changed, so its tokens come from {}",
                    path.display()
                ));
                Some(Tokens { rows, unkept: None })
            }
            None => reading.read(paths)?.map(|rows| Tokens { rows, unkept: key.map(|key| (name, key)) }),
        };
        let notes = tokens.iter().flat_map(|tokens| data::notes(&tokens.rows.summary, reading.length));
        notes.for_each(|note| console::note(&note));
        Ok(tokens)
    }

    /// Puts them into the run's folder, unless they are there.
    pub fn keep(&mut self, folder: &mut Folder) -> Result {
        self.unkept
            .take()
            .map_or(Ok(()), |(name, key)| folder.write_with(name, |path| self.rows.save(path, key)))
    }
}
