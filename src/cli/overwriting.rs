//! Keeping a command's outputs off its inputs, however their paths are spelt or linked.

use std::{
    ffi::OsString,
    fs,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use clap::{ArgMatches, error::ErrorKind};

use super::{model, train::contents};

/// The flags whose paths are written. Any other flag's path is read.
const OUTPUTS: [&str; 4] = ["trace", "record_hashes", "html", "out"];

/// A path, and the flag that leads to it.
pub struct Named {
    pub flag: String,
    pub path: PathBuf,
}

/// What tells a file or a folder from all others.
#[derive(PartialEq)]
pub struct Identity {
    device: u64,
    inode: u64,
    /// For one that is yet to be made, its name in the folder with those numbers.
    name: Option<OsString>,
}

impl Identity {
    pub fn of_existing(found: &fs::Metadata) -> Self {
        Identity { device: found.dev(), inode: found.ino(), name: None }
    }

    /// `None` for a device or a pipe, which writing does not empty.
    pub fn of(path: &Path) -> Option<Self> {
        if let Ok(found) = path.metadata() {
            return (found.is_file() || found.is_dir()).then(|| Self::of_existing(&found));
        }
        let folder = path::absolute(path).ok()?.parent()?.metadata().ok()?;
        Some(Identity { name: Some(path.file_name()?.into()), ..Self::of_existing(&folder) })
    }
}

fn named(flag: &str, paths: Vec<PathBuf>) -> impl Iterator<Item = Named> {
    paths.into_iter().map(move |path| Named { flag: flag.into(), path })
}

/// The paths that were given to output flags, or to all others.
fn given(matches: &ArgMatches, are_outputs: bool) -> Vec<Named> {
    let mut found = Vec::new();
    for id in matches.ids().map(|id| id.as_str()).filter(|id| OUTPUTS.contains(id) == are_outputs) {
        let paths = matches.try_get_many::<PathBuf>(id).ok().flatten().into_iter().flatten();
        found.extend(named(&format!("--{}", id.replace('_', "-")), paths.cloned().collect()));
    }
    found
}

/// The files that a subcommand with these flags may read.
pub fn inputs(matches: &ArgMatches) -> Vec<Named> {
    let mut inputs = given(matches, false);
    let within = |input: &Named| {
        named(
            &input.flag,
            Vec::from_iter(
                fs::read_dir(&input.path).into_iter().flatten().flatten().map(|entry| entry.path()),
            ),
        )
        .collect::<Vec<_>>()
    };
    inputs.extend(Vec::from_iter(inputs.iter().flat_map(within)));
    for flag in model::Source::FLAGS {
        let name = matches.try_get_one::<String>(flag).ok().flatten();
        inputs.extend(named(&format!("--{flag}"), name.map(|name| model::files(name)).unwrap_or_default()));
    }
    inputs.extend(named("standard input", vec!["/dev/stdin".into()]));
    inputs
}

/// Refuses an output file that is also an input, a part of a run, or another output.
pub fn check(subcommand: &str, matches: &ArgMatches) -> Result<(), clap::Error> {
    let (folders, files): (Vec<_>, Vec<_>) = given(matches, true)
        .into_iter()
        .partition(|output| ["train", "export"].contains(&subcommand) && output.flag == "--out");
    if files.is_empty() {
        return Ok(());
    }
    let mut taken = inputs(matches);
    for Named { flag, path } in &folders {
        taken.extend(named(flag, contents::files_of_run(path)));
    }
    for output in files {
        let Some(identity) = Identity::of(&output.path) else { continue };
        if let Some(other) = taken.iter().find(|other| Identity::of(&other.path).as_ref() == Some(&identity))
        {
            let [path, other_path] = [&output.path, &other.path].map(|path| path.display());
            let message = format!(
                "{} {path} would overwrite {other_path}, the file of {}; give it another name\n",
                output.flag, other.flag
            );
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        }
        taken.push(output);
    }
    Ok(())
}
