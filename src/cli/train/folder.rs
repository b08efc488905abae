//! The folder that a run writes to, as rank 0 keeps it.
//!
//! All but the metrics is written in a hidden folder of drafts, and then renamed. Nothing is removed or replaced
//! until the weights that take its place are *proven*: a step that began with them has gone well.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    mem,
    num::NonZeroUsize,
    ops::Range,
    path::{Path, PathBuf},
};

use shardstep::models::Result;
use shardstep_training::{ADAPTER_CONFIG, Companions};
use tempfile::TempDir;

use super::{
    Output,
    contents::{self, BYPRODUCTS, Contents, METRICS, OUTDATED, OUTDATED_TEXT, Saved, checkpoint_name},
    saving,
};
use crate::cli::overwriting::{Identity, Named};

/// Holds the runs that were given no folder.
const RUNS: &str = "runs";
const RUN: &str = "run-";
const DRAFTS: &str = ".shardstep-drafts.";
/// Ends the hidden name of whatever is being written or removed.
const PARTIAL: &str = ".partial";

pub struct Folder {
    path: PathBuf,
    /// Keeps other runs out, and tells this folder from another that takes its name.
    lock: File,
    is_new: bool,
    keep: Option<NonZeroUsize>,
    drafts: Option<TempDir>,
    /// The names of an earlier run's files, which this one replaces.
    earlier: Vec<String>,
    /// This run's checkpoints, in rising order. While `earlier` has names, they wait among the drafts.
    proven: Vec<Saved>,
    unproven: Vec<Saved>,
    /// Whether the model is marked as outdated only for the sake of `unproven`.
    is_mark_unproven: bool,
}

impl Folder {
    /// Makes the folder if need be, and changes nothing in it. The run must be able to leave all `inputs` alone.
    pub fn open(flags: &Output, model: &Path, inputs: &[Named]) -> Result<Self> {
        let is_new = !flags.out.as_deref().is_some_and(Path::exists);
        let path = flags.out.clone().map_or_else(new_run, Ok)?;
        let name = path.display().to_string();
        let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
        let lock = lock.map_err(|error| format!("cannot use the folder {name}: {error}"))?;
        if Identity::of(&path) == Identity::of(model) {
            return Err(format!("{name} holds the model to start from; give --out another folder").into());
        }
        // Some network file systems have no locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(format!("another run is writing to {name}").into());
        }
        let Contents { checkpoints, own, foreign } = Contents::of(&path)?;
        spare(inputs, &path, &own)?;

        let is_log = |name: &&String| BYPRODUCTS.contains(&name.as_str());
        let problem = if flags.overwrite {
            let mut strangers = checkpoints.iter().filter_map(|saved| {
                contents::stranger_in(&contents::checkpoint(&path, saved.step)).transpose()
            });
            strangers.next().transpose()?.map(|file| not_ours(&file))
        } else if flags.resume {
            let file = own.iter().find(|file| checkpoints.is_empty() && !is_log(file));
            file.map(|file| format!("{name} has {file} but no checkpoint; give --overwrite or another --out"))
        } else {
            let taken =
                |file| format!("{name} has {file} already; give --resume, --overwrite or another --out");
            foreign.first().map(|file| not_ours(&path.join(file))).or(own.first().map(taken))
        };
        if let Some(problem) = problem {
            return Err(problem.into());
        }
        let (earlier, proven) = if flags.overwrite { (own, Vec::new()) } else { (Vec::new(), checkpoints) };
        let (keep, unproven) = (flags.keep, Vec::new());
        Ok(Folder {
            path,
            lock,
            is_new,
            keep,
            drafts: None,
            earlier,
            proven,
            unproven,
            is_mark_unproven: false,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The steps that the run can be resumed from, in rising order.
    pub fn steps(&self) -> Vec<u64> {
        self.proven.iter().map(|saved| saved.step).collect()
    }

    /// Whether an earlier run's files are yet to be removed.
    pub fn has_earlier_run(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// Fails if `steps` and an export would replace what no run wrote. Gives the other such files of a model.
    pub fn require_room(&self, steps: Range<u64>, companions: &Companions) -> Result<Vec<PathBuf>> {
        let mut strangers = Vec::new();
        for name in Contents::of(&self.path)?.foreign {
            let path = self.path.join(&name);
            let is_in_the_way = match (contents::step_of(&name), companions.get(&name)) {
                (Some(step), _) => steps.contains(&step),
                (_, Some(bytes)) => contents::read(&path).as_deref() != Some(bytes),
                // Another's weights or adapter would also be taken for the run's.
                _ if contents::is_weights(&name) || [ADAPTER_CONFIG, OUTDATED].contains(&name.as_str()) => {
                    true
                }
                _ if BYPRODUCTS.contains(&name.as_str()) => true,
                _ => {
                    strangers.push(path);
                    continue;
                }
            };
            if is_in_the_way {
                return Err(not_ours(&path).into());
            }
        }
        Ok(strangers)
    }

    /// Fails if the folder's name has come to mean another one, or none.
    pub fn require_same(&self) -> Result {
        if Identity::of(&self.path) == Some(Identity::of_existing(&self.lock.metadata()?)) {
            return Ok(());
        }
        let name = self.path.display();
        Err(format!("{name} was removed or replaced during the run, which writes nothing more to it").into())
    }

    /// The folder in which to write what is then added. Making it removes what a run that was killed left.
    pub fn drafts(&mut self) -> Result<PathBuf> {
        self.require_same()?;
        if let Some(drafts) = &self.drafts {
            return Ok(drafts.path().into());
        }
        for name in contents::names(&self.path)?.iter().filter(|name| is_debris(name)) {
            erase(&self.path.join(name))?;
        }
        let drafts = tempfile::Builder::new().prefix(DRAFTS).suffix(PARTIAL).tempdir_in(&self.path);
        let drafts = drafts.map_err(|error| format!("cannot write to {}: {error}", self.path.display()))?;
        Ok(self.drafts.insert(drafts).path().into())
    }

    /// Writes a small file, which appears whole.
    pub fn write(&mut self, name: &str, text: &str) -> Result {
        self.write_with(name, |path| fs::write(path, text))
    }

    /// Has `write` make a file, which appears whole.
    pub fn write_with(&mut self, name: &str, write: impl FnOnce(&Path) -> io::Result<()>) -> Result {
        write(&self.drafts()?.join(name)).map_err(|error| self.unwritable(name, error))?;
        self.publish(name)
    }

    /// Adds a checkpoint that lies whole among the drafts.
    pub fn add_checkpoint(&mut self, saved: Saved) -> Result {
        if !self.has_earlier_run() {
            if contents::has_export(&self.path) && !self.path.join(OUTDATED).exists() {
                self.write(OUTDATED, OUTDATED_TEXT)?;
                self.is_mark_unproven = true;
            }
            self.publish(&checkpoint_name(saved.step))?;
        }
        self.unproven.push(saved);
        Ok(())
    }

    /// Adds the model that lies among the drafts, with its weights last.
    pub fn add_model(&mut self, companions: &Companions) -> Result {
        companions.names().chain([companions.weights()]).try_for_each(|name| self.publish(name))?;
        self.remove(OUTDATED)
    }

    /// The weights are proven, so what they replace goes.
    pub fn approve(&mut self) -> Result {
        if self.has_earlier_run() {
            // The checkpoints and the metrics go last, as they tell whose the rest is if this is cut short.
            let mut names = mem::take(&mut self.earlier);
            names.sort_by_key(|name| (name == METRICS, contents::step_of(name), contents::is_weights(name)));
            names.iter().try_for_each(|name| self.remove(name))?;
            self.unproven.clone().iter().try_for_each(|saved| self.publish(&checkpoint_name(saved.step)))?;
        }
        if self.unproven.is_empty() {
            return Ok(());
        }
        self.is_mark_unproven = false;
        self.proven.append(&mut self.unproven);
        self.thin_out()
    }

    /// Removes the checkpoints that have had their time, but none that somebody has put a file into.
    pub fn thin_out(&mut self) -> Result {
        for step in saving::surplus(&self.proven, self.keep) {
            self.proven.retain(|saved| saved.step != step);
            if let Ok(None) = contents::stranger_in(&contents::checkpoint(&self.path, step)) {
                self.remove(&checkpoint_name(step))?;
            }
        }
        Ok(())
    }

    /// The weights have gone bad, so the checkpoints that were not proven go.
    pub fn reject(&mut self) -> Result {
        let unproven = mem::take(&mut self.unproven);
        if !self.has_earlier_run() {
            unproven.iter().try_for_each(|saved| self.remove(&checkpoint_name(saved.step)))?;
        }
        if mem::take(&mut self.is_mark_unproven) { self.remove(OUTDATED) } else { Ok(()) }
    }

    fn publish(&mut self, name: &str) -> Result {
        let renamed = fs::rename(self.drafts()?.join(name), self.path.join(name));
        Ok(renamed.and_then(|()| self.lock.sync_all()).map_err(|error| self.unwritable(name, error))?)
    }

    /// Hides it first, so that no half of a checkpoint is ever seen.
    fn remove(&mut self, name: &str) -> Result {
        let (path, hidden) = (self.path.join(name), self.drafts()?.join("removed"));
        match fs::rename(&path, &hidden) {
            Ok(()) => erase(&hidden),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(stuck(&path, error).into()),
        }
    }

    fn unwritable(&self, name: &str, error: io::Error) -> String {
        format!("cannot write {}: {error}", self.path.join(name).display())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.drafts = None;
        if self.is_new && self.require_same().is_ok() {
            let _is_not_empty = fs::remove_dir(&self.path);
        }
    }
}

/// Makes a folder whose number is above those of the runs before.
fn new_run() -> Result<PathBuf, String> {
    let runs = Path::new(RUNS);
    let unusable = |error| format!("cannot make a folder in {RUNS}/: {error}; give --out or --no-save");
    fs::create_dir_all(runs).map_err(unusable)?;
    let number = |name: &String| name.strip_prefix(RUN)?.parse::<u32>().ok().map(u64::from);
    let mut last = contents::names(runs).unwrap_or_default().iter().filter_map(number).max().unwrap_or(0);
    loop {
        last += 1;
        let path = runs.join(format!("{RUN}{last}"));
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| path).map_err(unusable),
        }
    }
}

/// Fails if an input is one of a run's `own` entries in `folder`, or lies in one.
fn spare(inputs: &[Named], folder: &Path, own: &[String]) -> Result {
    let own: Vec<_> = own.iter().filter_map(|name| Some((Identity::of(&folder.join(name))?, name))).collect();
    for Named { flag, path } in inputs {
        let Ok(real) = path.canonicalize() else { continue };
        let mut holders = real.ancestors().filter_map(Identity::of);
        if let Some((_, name)) = holders.find_map(|holder| own.iter().find(|entry| entry.0 == holder)) {
            let entry = folder.join(name);
            return Err(format!(
                "{flag} is read from {}, which a run in that folder may replace; give --out another folder",
                entry.display()
            )
            .into());
        }
    }
    Ok(())
}

fn not_ours(path: &Path) -> String {
    format!(
        "{} was not written by `shardstep train`, or has been changed; move it away, or give --out another folder",
        path.display()
    )
}

fn is_debris(name: &str) -> bool {
    let Some(inner) = name.strip_prefix('.').and_then(|name| name.strip_suffix(PARTIAL)) else {
        return false;
    };
    let stem = inner.rsplit_once('.').map(|parts| parts.0);
    name.starts_with(DRAFTS) || contents::is_output(inner) || stem.is_some_and(contents::is_output)
}

fn erase(path: &Path) -> Result {
    let erased = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    Ok(erased.map_err(|error| stuck(path, error))?)
}

fn stuck(path: &Path, error: io::Error) -> String {
    format!("cannot remove {}: {error}", path.display())
}
