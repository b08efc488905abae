//! The folder that a run writes to, as rank 0 keeps it.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use shardstep_models::{Result, is_exported};

pub const METRICS: &str = "metrics.jsonl";
pub const CURVE: &str = "loss.svg";
const CHECKPOINT: &str = "checkpoint-";
/// Ends the hidden name of whatever is being written or removed.
const PARTIAL: &str = ".partial";

pub struct Folder {
    path: PathBuf,
    /// Keeps other runs out.
    _lock: File,
}

pub fn checkpoint(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("{CHECKPOINT}{step}"))
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix(CHECKPOINT)?.parse().ok().filter(|step| name == format!("{CHECKPOINT}{step}"))
}

fn is_output(name: &str) -> bool {
    step_of(name).is_some() || is_exported(name) || [METRICS, CURVE].contains(&name)
}

impl Folder {
    /// Makes the folder if need be, and changes nothing in it. It may not be that of the `model`.
    pub fn open(path: &Path, model: &Path) -> Result<Self> {
        let name = path.display();
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path));
        let lock = lock.map_err(|error| format!("cannot use the folder {name}: {error}"))?;
        if path.canonicalize()? == model.canonicalize()? {
            return Err(format!("{name} holds the model to start from; give --out another folder").into());
        }
        // Some network file systems have no locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(format!("another run is writing to {name}").into());
        }
        Ok(Folder { path: path.into(), _lock: lock })
    }

    /// Fails if a run that starts afresh would replace anything. The log of one that is resumed does not count.
    pub fn require_vacant(&self, is_resumed: bool) -> Result {
        let is_taken =
            |name: &String| is_output(name) && !(is_resumed && [METRICS, CURVE].contains(&&**name));
        let Some(name) = self.names()?.into_iter().find(is_taken) else { return Ok(()) };
        let remedy = if is_resumed { "but no checkpoint; give" } else { "already; give --resume," };
        Err(format!("{} has {name} {remedy} --overwrite or another --out", self.path.display()).into())
    }

    /// The steps that have a checkpoint, in rising order.
    pub fn checkpoints(&self) -> Result<Vec<u64>> {
        let mut steps: Vec<_> = self.names()?.iter().filter_map(|name| step_of(name)).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// Removes what a run that was killed left half written and, with `everything`, all other output too.
    pub fn clear(&self, everything: bool) -> Result {
        let is_debris = |name: &&String| {
            let inner = name.strip_prefix('.').and_then(|name| name.strip_suffix(PARTIAL));
            inner.is_some_and(|name| {
                is_output(name) || name.rsplit_once('.').is_some_and(|(name, _)| is_output(name))
            })
        };
        let names = self.names()?;
        names.iter().filter(is_debris).try_for_each(|name| self.erase(name))?;
        names.iter().filter(|name| everything && is_output(name)).try_for_each(|name| self.remove(name))
    }

    /// Removes all checkpoints but the latest `count`.
    pub fn keep(&self, count: usize) -> Result {
        let mut old = self.checkpoints()?.into_iter().rev().skip(count);
        old.try_for_each(|step| self.remove(&format!("{CHECKPOINT}{step}")))
    }

    /// Hides it first, so that no half of a checkpoint is ever seen.
    fn remove(&self, name: &str) -> Result {
        let hidden = format!(".{name}{PARTIAL}");
        fs::rename(self.path.join(name), self.path.join(&hidden)).map_err(|error| self.stuck(name, error))?;
        self.erase(&hidden)
    }

    fn erase(&self, name: &str) -> Result {
        let path = self.path.join(name);
        let erased = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        Ok(erased.map_err(|error| self.stuck(name, error))?)
    }

    fn stuck(&self, name: &str, error: io::Error) -> String {
        format!("cannot remove {}: {error}", self.path.join(name).display())
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names: io::Result<Vec<_>> =
            fs::read_dir(&self.path).and_then(|entries| entries.map(name).collect());
        let mut names = names.map_err(|error| format!("cannot read {}: {error}", self.path.display()))?;
        names.sort();
        Ok(names)
    }
}
