//! From a run's flags to its first step. Only rank 0 reads the data and keeps the folder.

use std::{env, num::NonZeroU64, path::PathBuf, slice};

use shardstep::models::{Config, Error, Files, Pretrained, Result, Tokenizer};
use shardstep::{Checkpoint, Job};
use shardstep_training::{Companions, Layout, Origin, Reading, Rules, Trainer, Training, has_head};

use super::{
    Train, console,
    contents::{self, TOKENS},
    folder::Folder,
    health::Health,
    keeper::Keeper,
    log::Log,
    material::{Survey, Tokens},
    position::{self, Position},
    recipe::Shape,
    run::Run,
    saving::Timer,
};
use crate::cli::stopping::Signals;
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

/// The checkpoint that a run goes on from.
struct Latest {
    path: PathBuf,
    /// The step of the one before it.
    fallback: Option<u64>,
}

impl Latest {
    /// `model` with the config and the tokenizer that the run started with, if it has kept them. Fails if its config is another.
    fn description(&self, model: &Pretrained) -> Result<Pretrained> {
        let (config, mut kept) = (&model.config, model.clone());
        let Ok(ModelFolders { folder, .. }) = ModelFolders::of(&self.path) else { return Ok(kept) };
        if config.has_adapter() {
            return Ok(kept.with_tokenizer_of(&folder));
        }
        (kept.tokenizer_folder, kept.folder) = (folder.clone(), folder.clone());
        let [old, new] = [self.tied_as_saved(Config::read(&folder)?)?, config.clone()]
            .map(|config| format!("{:#?}", config.as_exported()));
        match old.lines().zip(new.lines()).find(|(old, new)| old != new) {
            Some((old, new)) => {
                let [old, new] = [old, new].map(|line| line.trim_matches([' ', ',', '{', '(']));
                Err(position::refusal(&format!("--model: `{old}` before, `{new}` now")).into())
            }
            None => Ok(kept),
        }
    }

    /// `config`, with a head of its own just if the checkpoint has one.
    fn tied_as_saved(&self, mut config: Config) -> Result<Config> {
        if !config.has_adapter() {
            config.tied = !has_head(&Checkpoint::open(&self.path)?);
        }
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
    let find_model = |flags: &Train| {
        flags.common.find_model(job, if flags.from_scratch { Files::Tokenizer } else { Files::Weights }, true)
    };
    let model = find_model(given)?;
    let ends = (given.steps, given.epochs);
    job.agree(
        "the flags",
        &(given.from_scratch, ends, &given.rows, &given.data, &given.recipe, &given.output),
    )?;
    let (folder, out, latest) = open_folder(given, job, &model)?;

    let read_note =
        |latest: &Latest| job.slowly(|| Position::read(&latest.path).map_err(|e| latest.advise(e)));
    let saved = latest.as_ref().map(read_note).transpose()?;
    let resumed = saved.as_ref().map(|saved| given.resuming(saved)).transpose()?;
    let flags = resumed.as_ref().unwrap_or(given);
    let is_remade =
        (flags.from_scratch, flags.common.quantizes()) != (given.from_scratch, given.common.quantizes());
    let model = if is_remade { find_model(flags)? } else { model };
    let mut model = flags.recipe.trained(job, &flags.common, model)?;
    let (batch, length) = (flags.rows.batch.get(), flags.rows.length(&model.config));
    let mut position = Position::start(flags, &model, flags.common.training_dtype(job)?, length)?;
    let (mut changes, mut described) = (Vec::new(), model.clone());
    if let Some((latest, saved)) = latest.as_ref().zip(saved.as_ref()) {
        changes = position.resume(saved)?;
        model.config = latest.tied_as_saved(model.config)?;
        described = latest.description(&model)?;
    }
    if let Some(original) = position.original.as_ref().filter(|_| !model.config.has_adapter()) {
        model.folder = original.tensors(&model)?.into();
    }
    let config = model.config.clone();
    let is_of_version_1 = position.rules() == Rules::Version1;
    let training = |length, steps| {
        let work =
            flags.recipe.training(job, &flags.common, &model, (batch, length), steps, flags.from_scratch);
        work.map(|work| Training { is_of_version_1, ..work })
    };
    // Reading the data may take long, so mistakes in the flags come first.
    let unchosen =
        |work: Training| if flags.ranks.are_auto() { Training { interleave: 1, ..work } } else { work };
    unchosen(training(length, 1)?).check(job, &config)?;

    let mut material = None;
    let survey = from_first_rank(job, || {
        let companions = Companions::of(&described)?;
        let steps = position.step + 1..flags.steps.map_or(u64::MAX, |last| last.get().saturating_add(1));
        let strangers = folder.as_ref().map(|folder| folder.require_room(steps, &companions)).transpose()?;
        for path in strangers.unwrap_or_default() {
            note(job, &format!("{} stays beside the model, though it is not from this run", path.display()));
        }
        let (tokenizer, spool) =
            (Tokenizer::read(&described.tokenizer_folder)?, out.clone().unwrap_or_else(env::temp_dir));
        let mut reading = Reading {
            tokenizer: tokenizer.as_ref(),
            vocab: config.vocab,
            length,
            spool: &spool,
            is_cancelled: &|| signals.has_arrived(),
            rules: position.rules(),
            options: flags.rows.options(),
        };
        let data = Tokens::read(&reading, &flags.rows.data, &flags.output, TOKENS[0])?;
        let mut validation = None;
        if let Some(path) = &flags.data.validation {
            reading.options = flags.rows.options_for(path);
            validation = Tokens::read(&reading, slice::from_ref(path), &flags.output, TOKENS[1])?;
        }
        let summary = |tokens: &Tokens| tokens.rows.summary.clone();
        let survey = data.as_ref().map(|data| Survey {
            data: summary(data),
            validation: validation.as_ref().map(summary).unwrap_or_default(),
        });
        material = data.map(|data| (companions, data, validation));
        Ok(survey)
    })?;
    let survey = match (signals.on_any_rank(job)?, survey) {
        (None, Some(survey)) => survey,
        (signal, _) => return end_early(job, signal.unwrap_or("a signal")),
    };

    position.use_data(survey.data.fingerprint)?;
    let end = flags.epochs.map(|epochs| ((epochs * survey.data.rows as f64).round() as u64).max(1));
    let last = last_step(flags, (survey.data.rows, end), &position, saved.as_ref())?;
    let moved_end = position.last_step.replace(last).filter(|&old| old != last);
    if let Some(old) = moved_end.filter(|_| flags.recipe.schedule != Shape::Constant) {
        let curve = if flags.recipe.schedule == Shape::Cosine { "cosine" } else { "line" };
        changes.push(format!("--steps: {old} before, {last} now, which moves the {curve} and so the rate"));
    }
    let longest = survey.data.longest.max(survey.validation.longest);
    // The dropout of version 1 depends on how its rows lie.
    let layout =
        if is_of_version_1 { Layout::Padded } else { Layout::of(&survey.data, longest, flags.rows.pack) };
    let (mut work, mut chosen) = (Training { layout, ..training(longest, last)? }, None);
    if flags.ranks.are_auto() {
        let best = work.meshes(job, &config, flags.recipe.micro_batches())?.swap_remove(0);
        note(job, &format!("chose --mesh {} {}", best.mesh, best.settings));
        (work, chosen) = (work.with(best.settings), Some(job.with_mesh(&best.mesh)?));
    }
    let job = chosen.as_ref().unwrap_or(job);
    let (work, plan) = work.settled(job, &config)?;
    let origin =
        Origin { is_random: flags.from_scratch, checkpoint: latest.as_ref().map(|latest| &*latest.path) };
    let trainer = Trainer::new(job, &model, work, &plan, origin);
    let trainer = trainer
        .map_err(|error| if let Some(latest) = &latest { latest.advise(error).into() } else { error })?;
    if let Some(latest) = &latest {
        note(job, &format!("resuming from {}", latest.path.display()));
        changes.iter().for_each(|change| note(job, change));
    }
    signals.begin_work();
    if let Some(signal) = signals.on_any_rank(job)? {
        return end_early(job, signal);
    }

    let keep = |(companions, data, validation)| {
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
    Run { flags, job, signals, keeper, trainer, position, out, validation_rows: survey.validation.rows, end }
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

/// The step that ends the run. Without `--steps` it reaches the `end` of the epochs, or else completes one pass over `rows`,
/// whatever batches came before.
fn last_step(
    flags: &Train,
    (rows, end): (u64, Option<u64>),
    position: &Position,
    saved: Option<&Position>,
) -> Result<u64, String> {
    let step = position.step;
    let old_batch = saved.and_then(|saved| saved.values_of("--batch").first()?.parse().ok()).unwrap_or(1);
    match flags.steps.map(NonZeroU64::get) {
        Some(last) if step > last => {
            Err(format!("the checkpoint of step {step} is past the run's {last} steps; give more --steps"))
        }
        Some(last) => Ok(last),
        None if position.rows >= end.unwrap_or(rows).saturating_add(old_batch) => {
            let passes = flags.epochs.map_or("one pass".into(), |epochs| format!("{epochs} passes"));
            Err(format!(
                "the checkpoint of step {step} is past {passes} over the data; give --steps or --epochs"
            ))
        }
        None => {
            Ok(step
                + end.unwrap_or(rows).saturating_sub(position.rows).div_ceil(flags.rows.batch.get() as u64))
        }
    }
}
