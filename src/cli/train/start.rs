//! From a run's flags to its first step. Only rank 0 reads the data and keeps the folder.

use std::{
    env,
    num::{NonZeroU64, NonZeroUsize},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use shardstep::models::{Config, Error, Files, Pretrained, Result, Tokenizer};
use shardstep::{Checkpoint, Job};
use shardstep_training::{Companions, Dataset, Origin, Reading, Rules, Trainer, Training, has_head};

use super::{
    DEFAULT_LENGTH, Train, console, contents,
    folder::Folder,
    health::Health,
    keeper::Keeper,
    log::Log,
    position::{self, Position},
    recipe::Shape,
    run::Run,
    saving::Timer,
    stopping::Signals,
};
use crate::cli::{model::ModelFolders, overwriting, sharing::from_first_rank};

/// The engine's words for files that are not as it wrote them. Any other error leaves a checkpoint good.
const SIGNS_OF_DAMAGE: [&str; 6] = [
    "is damaged",
    "is truncated",
    "is not a valid safetensors file",
    "has only a part of",
    "it has neither",
    "No such file",
];

/// What rank 0 has read.
struct Material {
    companions: Companions,
    data: Dataset,
    validation: Option<Dataset>,
}

/// What all ranks know of that.
#[derive(Serialize, Deserialize)]
struct Survey {
    rows: u64,
    validation_rows: u64,
    /// The most targets in any row.
    length: usize,
    fingerprint: u64,
}

/// The checkpoint that a run goes on from.
struct Latest {
    path: PathBuf,
    /// The step of the one before it.
    fallback: Option<u64>,
}

impl Latest {
    /// The folder with the config and the tokenizer that the run started with, if it has kept them.
    /// Fails if `config` is another.
    fn description(&self, config: &Config) -> Result<Option<PathBuf>> {
        let Ok(ModelFolders { folder, .. }) = ModelFolders::of(&self.path) else { return Ok(None) };
        let [old, new] = [self.tied_as_saved(Config::read(&folder)?)?, config.clone()]
            .map(|config| format!("{config:#?}"));
        match old.lines().zip(new.lines()).find(|(old, new)| old != new) {
            Some((old, new)) => {
                let [old, new] = [old, new].map(|line| line.trim_matches([' ', ',', '{', '(']));
                Err(position::refusal(&format!("--model: `{old}` before, `{new}` now")).into())
            }
            None => Ok(Some(folder)),
        }
    }

    /// `config`, with a head of its own just if the checkpoint has one.
    fn tied_as_saved(&self, mut config: Config) -> Result<Config> {
        config.tied = !has_head(&Checkpoint::open(&self.path)?);
        Ok(config)
    }

    fn advise(&self, error: Error) -> String {
        let message = error.to_string();
        match self.fallback.filter(|_| SIGNS_OF_DAMAGE.iter().any(|sign| message.contains(sign))) {
            Some(step) => format!("{message}. To resume from step {step}, remove {}", self.path.display()),
            None => message,
        }
    }
}

fn note(job: &Job, text: &str) {
    if job.rank() == 0 {
        console::note(text);
    }
}

fn end_early(job: &Job, signal: &str) -> Result {
    note(job, &format!("{signal} came before the first step, so nothing was saved"));
    Ok(())
}

/// Starts or resumes the run that the `given` flags describe.
pub fn run(given: &Train, job: &Job, signals: &Signals) -> Result {
    let wanted = if given.from_scratch { Files::Tokenizer } else { Files::Weights };
    let model = given.common.find_model(job, wanted, true)?;
    let mut config = model.config.clone();
    job.agree("the flags", &(given.from_scratch, given.steps, &given.data, &given.recipe, &given.output))?;
    let (folder, out, latest) = open_folder(given, job, &model)?;

    let read_note =
        |latest: &Latest| job.slowly(|| Position::read(&latest.path).map_err(|e| latest.advise(e)));
    let saved = latest.as_ref().map(read_note).transpose()?;
    let resumed = saved.as_ref().map(|saved| given.resuming(saved)).transpose()?;
    let flags = resumed.as_ref().unwrap_or(given);
    let length = flags.data.seq_len.map_or(config.context.min(DEFAULT_LENGTH), NonZeroUsize::get);
    let (batch, dtype) = (flags.data.batch.get(), flags.common.training_dtype(job)?);
    let mut position = Position::start(flags, &config, Config::declared(&model.folder)?.tied, dtype, length);
    let (mut changes, mut described_in) = (Vec::new(), model.folder.clone());
    if let Some((latest, saved)) = latest.as_ref().zip(saved.as_ref()) {
        changes = position.resume(saved)?;
        config = latest.tied_as_saved(config)?;
        described_in = latest.description(&config)?.unwrap_or(described_in);
    }
    let is_of_version_1 = position.rules() == Rules::Version1;
    let training = |length, steps| {
        let work = flags.recipe.training(job, &flags.common, (batch, length), steps, flags.from_scratch);
        work.map(|work| Training { is_of_version_1, ..work })
    };
    // Reading the data may take long, so mistakes in the flags come first.
    let unchosen =
        |work: Training| if flags.ranks.are_auto() { Training { interleave: 1, ..work } } else { work };
    unchosen(training(length, 1)?).check(job, &config)?;

    let mut material = None;
    let survey = from_first_rank(job, || {
        let companions = Companions::read(&described_in, &config)?;
        let steps = position.step + 1..flags.steps.map_or(u64::MAX, |last| last.get().saturating_add(1));
        let strangers = folder.as_ref().map(|folder| folder.require_room(steps, &companions)).transpose()?;
        for path in strangers.unwrap_or_default() {
            note(job, &format!("{} stays beside the model, though it is not from this run", path.display()));
        }
        let (tokenizer, spool) = (Tokenizer::read(&described_in)?, out.clone().unwrap_or_else(env::temp_dir));
        let reading = Reading {
            tokenizer: tokenizer.as_ref(),
            vocab: config.vocab,
            length,
            spool: &spool,
            is_cancelled: &|| signals.has_arrived(),
            rules: position.rules(),
        };
        let data = read(&reading, &flags.data.data)?;
        let validation =
            flags.data.validation.as_ref().map(|path| read(&reading, path)).transpose()?.flatten();
        material = data.map(|data| Material { companions, data, validation });
        Ok(material.as_ref().map(Material::survey))
    })?;
    let survey = match (signals.on_any_rank(job)?, survey) {
        (None, Some(survey)) => survey,
        (signal, _) => return end_early(job, signal.unwrap_or("a signal")),
    };

    position.use_data(survey.fingerprint)?;
    let last = last_step(flags, survey.rows, &position, saved.as_ref())?;
    let moved_end = position.last_step.replace(last).filter(|&old| old != last);
    if let Some(old) = moved_end.filter(|_| flags.recipe.schedule == Shape::Cosine) {
        changes.push(format!("--steps: {old} before, {last} now, which moves the cosine and so the rate"));
    }
    let (mut work, mut chosen) = (training(survey.length, last)?, None);
    if flags.ranks.are_auto() {
        let best = work.meshes(job, &config, flags.recipe.micro_batches())?.swap_remove(0);
        note(job, &format!("chose --mesh {} {}", best.mesh, best.settings));
        (work, chosen) = (work.with(best.settings), Some(job.with_mesh(&best.mesh)?));
    }
    let job = chosen.as_ref().unwrap_or(job);
    let (work, plan) = work.settled(job, &config)?;
    let trainer = match &latest {
        Some(latest) => {
            let origin = Origin::Checkpoint(&latest.path);
            let trainer =
                Trainer::new(job, &config, work, &plan, origin).map_err(|error| latest.advise(error))?;
            note(job, &format!("resuming from {}", latest.path.display()));
            changes.iter().for_each(|change| note(job, change));
            trainer
        }
        None if flags.from_scratch => Trainer::new(job, &config, work, &plan, Origin::Scratch)?,
        None => Trainer::new(job, &config, work, &plan, Origin::Pretrained(&model.weights))?,
    };
    signals.begin_work();
    if let Some(signal) = signals.on_any_rank(job)? {
        return end_early(job, signal);
    }

    let keep = |Material { companions, data, validation }| {
        let log = Log::new(flags.common.json, position.step..last)?;
        if let Some(out) = out.as_ref().filter(|_| flags.output.out.is_none()) {
            log.console.note(format!("the run is saved in {}", out.display()));
        }
        let health = Health::new(config.vocab, position.first_loss);
        let timer = Timer::new(flags.output.save_minutes, job.usage().held_bytes * job.ranks());
        Ok::<_, Error>(Keeper {
            data,
            validation,
            order: flags.order(),
            folder,
            companions,
            log,
            health,
            timer,
        })
    };
    let keeper = material.map(keep).transpose()?;
    Run { flags, job, signals, keeper, trainer, position, out, validation_rows: survey.validation_rows }
        .go(last)
}

/// The run's folder for rank 0, and for all ranks its path and the checkpoint to go on from.
fn open_folder(
    flags: &Train,
    job: &Job,
    model: &Pretrained,
) -> Result<(Option<Folder>, Option<PathBuf>, Option<Latest>)> {
    let (output, mut folder) = (&flags.output, None);
    if output.no_save {
        return Ok((None, None, None));
    }
    let (chosen, steps): (Option<PathBuf>, Vec<u64>) = from_first_rank(job, || {
        let inputs = overwriting::inputs(&Train::matches(None)?);
        let folder = folder.insert(Folder::open(output, &model.folder, &inputs)?);
        if output.resume && folder.steps().is_empty() {
            console::note(&format!(
                "{} has no checkpoint, so the run starts afresh",
                folder.path().display()
            ));
        }
        Ok((output.out.is_none().then(|| folder.path().into()), folder.steps()))
    })?;
    let out = output.out.clone().or(chosen);
    let latest = out.as_ref().zip(steps.split_last()).map(|(out, (&step, earlier))| Latest {
        path: contents::checkpoint(out, step),
        fallback: earlier.last().copied(),
    });
    Ok((folder, out, latest))
}

/// Reads a file of data, and says what it holds. `None` if that was cancelled.
fn read(reading: &Reading, path: &Path) -> Result<Option<Dataset>> {
    let Some(data) = reading.read(path)? else { return Ok(None) };
    let counted = |count: u64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let [documents, tokens, rows] =
        [(data.documents, "document"), (data.tokens, "token"), (data.rows, "row")]
            .map(|(count, noun)| counted(count, noun));
    let name = path.display();
    console::note(&format!("read {name} as {}: {documents}, {tokens}, {rows}", data.format));
    if data.too_short > 0 {
        console::note(&format!(
            "{name} has rows of fewer than two tokens, which are left out: {}",
            data.too_short
        ));
    }
    Ok(Some(data))
}

impl Material {
    fn survey(&self) -> Survey {
        let Dataset { rows, longest, fingerprint, .. } = self.data;
        let (validation_rows, other) =
            self.validation.as_ref().map_or((0, 0), |data| (data.rows, data.longest));
        Survey { rows, validation_rows, length: longest.max(other), fingerprint }
    }
}

/// The step that ends the run. Without `--steps` it completes one pass over `rows`, whatever batches came before.
fn last_step(flags: &Train, rows: u64, position: &Position, saved: Option<&Position>) -> Result<u64, String> {
    let step = position.step;
    let old_batch = saved.and_then(|saved| saved.values_of("--batch").first()?.parse().ok()).unwrap_or(1);
    match flags.steps.map(NonZeroU64::get) {
        Some(last) if step > last => {
            Err(format!("the checkpoint of step {step} is past the run's {last} steps; give more --steps"))
        }
        Some(last) => Ok(last),
        None if position.rows >= rows.saturating_add(old_batch) => {
            Err(format!("the checkpoint of step {step} is past one pass over the data; give --steps"))
        }
        None => Ok(step + rows.saturating_sub(position.rows).div_ceil(flags.data.batch.get() as u64)),
    }
}
