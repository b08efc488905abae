//! What lies in a run's folder, and whether a run wrote it. A name alone does not say, as other programs use the same.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardstep::models::{Pretrained, Result};
use shardstep_training::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Dataset, WEIGHTS};

use super::{curve, events, log};
use crate::cli::model;

pub const METRICS: &str = "metrics.jsonl";
pub const CURVE: &str = "loss.svg";
pub const EVENTS: &str = "events.out.tfevents.shardstep";
pub const TOKENS: [&str; 2] = ["data.tokens", "validation.tokens"];
/// What a run may have written before it has a checkpoint.
pub const BYPRODUCTS: [&str; 5] = [METRICS, CURVE, EVENTS, TOKENS[0], TOKENS[1]];
/// The config and the weights of a model, and those of an adapter.
const EXPORTS: [[&str; 2]; 2] = [[CONFIG, WEIGHTS], [ADAPTER_CONFIG, ADAPTER_WEIGHTS]];
/// Is there while the exported model is of an earlier step than the latest checkpoint.
pub const OUTDATED: &str = "model.outdated";
pub const OUTDATED_TEXT: &str = "model.safetensors is from an earlier step than the latest checkpoint.\n";
pub const MANIFEST: &str = "checkpoint.json";
const CHECKPOINT: &str = "checkpoint-";
/// The metadata of a safetensors file that we wrote lies within this many bytes of its start.
const HEAD_BYTES: u64 = 4096;

/// Why a checkpoint was written, which decides how long it is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Occasion {
    /// The end of a run, a signal, or `--save-every`.
    #[default]
    Asked,
    /// `--save-minutes`.
    Timed,
    /// In case a signal leaves no time for one.
    Spare,
}

/// A checkpoint of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Saved {
    pub step: u64,
    pub occasion: Occasion,
}

/// The entries of a folder that have the name of a run's output.
#[derive(Default)]
pub struct Contents {
    /// In rising order.
    pub checkpoints: Vec<Saved>,
    /// All that a run wrote, with those.
    pub own: Vec<String>,
    pub foreign: Vec<String>,
}

pub fn checkpoint_name(step: u64) -> String {
    format!("{CHECKPOINT}{step}")
}

pub fn checkpoint(folder: &Path, step: u64) -> PathBuf {
    folder.join(checkpoint_name(step))
}

pub fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix(CHECKPOINT)?.parse().ok().filter(|&step| name == checkpoint_name(step))
}

fn file_names() -> impl Iterator<Item = &'static str> {
    Pretrained::FILES.iter().copied().chain(Pretrained::ADAPTER_FILES).chain(BYPRODUCTS).chain([OUTDATED])
}

pub fn is_weights(name: &str) -> bool {
    EXPORTS.iter().any(|files| files[1] == name)
}

pub fn is_output(name: &str) -> bool {
    step_of(name).is_some() || file_names().any(|known| known == name)
}

/// The names in a folder, sorted.
pub fn names(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names: io::Result<Vec<_>> = fs::read_dir(folder).and_then(|entries| entries.map(name).collect());
    let mut names = names.map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    names.sort();
    Ok(names)
}

fn checkpoints(folder: &Path, names: &[String]) -> Vec<Saved> {
    let saved = |name: &String| Some(Saved { step: step_of(name)?, occasion: saved_as(&folder.join(name))? });
    let mut all: Vec<_> = names.iter().filter_map(saved).collect();
    all.sort_by_key(|saved| saved.step);
    all
}

/// The latest checkpoint of the run in `folder`, if it is one.
pub fn latest(folder: &Path) -> Option<PathBuf> {
    Some(checkpoint(folder, checkpoints(folder, &names(folder).ok()?).last()?.step))
}

/// The files that a run in `folder` has or will have, as far as their names are known.
pub fn files_of_run(folder: &Path) -> Vec<PathBuf> {
    let saved = checkpoints(folder, &names(folder).unwrap_or_default());
    let inner = saved.iter().flat_map(|saved| model::files_in(&checkpoint(folder, saved.step)));
    file_names().map(|name| folder.join(name)).chain(inner).collect()
}

/// `None` unless `train` wrote the folder `checkpoint`. A damaged one counts, so that it is not passed over in silence.
pub fn saved_as(checkpoint: &Path) -> Option<Occasion> {
    let manifest = open(&checkpoint.join(MANIFEST)).map(BufReader::new);
    let Some(manifest): Option<Value> = manifest.and_then(|file| serde_json::from_reader(file).ok()) else {
        return is_our_safetensors(&checkpoint.join("rank-00000.safetensors")).then_some(Occasion::Asked);
    };
    let note = manifest["note"].as_str().filter(|note| note.contains("\"shardstep_train\""))?;
    let note: Value = serde_json::from_str(note).unwrap_or_default();
    Some(Occasion::deserialize(&note["occasion"]).unwrap_or_default())
}

/// A file that somebody has put into a checkpoint.
pub fn stranger_in(checkpoint: &Path) -> Result<Option<PathBuf>> {
    let is_ours = |name: &str| {
        let rank = name.strip_prefix("rank-").and_then(|name| name.strip_suffix(".safetensors"));
        let is_companion = name != WEIGHTS
            && Pretrained::FILES.iter().chain(&Pretrained::ADAPTER_FILES).any(|known| *known == name);
        name == MANIFEST || is_companion || rank.is_some_and(|rank| rank.parse::<usize>().is_ok())
    };
    Ok(names(checkpoint)?.into_iter().find(|name| !is_ours(name)).map(|name| checkpoint.join(name)))
}

pub fn has_export(folder: &Path) -> bool {
    EXPORTS.iter().any(|[_, weights]| is_our_safetensors(&folder.join(weights)))
}

/// The step of the latest checkpoint in `folder`, unless there is a model beside it that is as new.
pub fn unexported_step(folder: &Path) -> Option<u64> {
    let step = checkpoints(folder, &names(folder).ok()?).last()?.step;
    let has_model = model::files_in(folder)
        .iter()
        .any(|path| path.extension().is_some_and(|extension| extension == "safetensors") && path.exists());
    // The runs whose checkpoints have no config left no mark beside an outdated model.
    let latest = checkpoint(folder, step);
    let is_later = !EXPORTS.iter().any(|[config, _]| latest.join(config).exists())
        && has_export(folder)
        && modified(&latest.join(MANIFEST)) > modified(&folder.join(WEIGHTS));
    (!has_model || folder.join(OUTDATED).exists() || is_later).then_some(step)
}

impl Contents {
    pub fn of(folder: &Path) -> Result<Self> {
        let names = names(folder)?;
        let checkpoints = checkpoints(folder, &names);
        let has_metrics = open(&folder.join(METRICS)).is_some_and(|file| {
            BufReader::new(file).split(b'\n').all(|line| line.is_ok_and(|line| log::is_metrics(&line)))
        });
        // `Job::save` writes the same metadata for any program.
        let is_export =
            |name: &str| is_our_safetensors(&folder.join(name)) && (has_metrics || !checkpoints.is_empty());
        let is_companion = |name: &str| {
            let Some(bytes) = read(&folder.join(name)) else { return false };
            let has_copy = |saved: &Saved| {
                read(&checkpoint(folder, saved.step).join(name)).is_some_and(|copy| copy == bytes)
            };
            // An export writes the config first and the weights last.
            let is_within = |[config, weights]: &[&str; 2]| {
                let times = [config, name, weights].map(|name| modified(&folder.join(name)));
                is_export(weights) && times[0].is_some() && times.is_sorted()
            };
            checkpoints.iter().rev().any(has_copy) || EXPORTS.iter().any(is_within)
        };
        let begins_as = |name: &str, text: &str| {
            head(&folder.join(name)).is_some_and(|head| head.iter().zip(text.bytes()).all(|(&a, b)| a == b))
        };
        let is_own = |name: &String| match (name.as_str(), step_of(name)) {
            (_, Some(step)) => checkpoints.iter().any(|saved| saved.step == step),
            (METRICS, _) => has_metrics,
            (CURVE, _) => begins_as(name, &curve::opening()),
            (OUTDATED, _) => begins_as(name, OUTDATED_TEXT),
            (EVENTS, _) => head(&folder.join(name)).is_some_and(|head| {
                head.iter().all(|&byte| byte == 0)
                    || String::from_utf8_lossy(&head).contains(events::FILE_VERSION)
            }),
            (name, _) if TOKENS.contains(&name) => begins_as(name, Dataset::OPENING),
            (name, _) if is_weights(name) => is_export(name),
            _ => is_companion(name),
        };
        let (own, foreign) = names.into_iter().filter(|name| is_output(name)).partition(is_own);
        Ok(Contents { checkpoints, own, foreign })
    }
}

/// Opens only a regular file, as a named pipe would wait for ever.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

pub fn read(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| fs::read(path).ok())?
}

fn head(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(HEAD_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn is_our_safetensors(path: &Path) -> bool {
    head(path).is_some_and(|head| String::from_utf8_lossy(&head).contains("\"shardstep_"))
}

fn modified(path: &Path) -> Option<std::time::SystemTime> {
    path.metadata().and_then(|found| found.modified()).ok()
}
