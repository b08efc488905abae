//! A training run, as each rank takes part in it. Only rank 0 reads the data and keeps the folder and the log.

use std::{
    env,
    num::{NonZeroU64, NonZeroUsize},
    ops::Range,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use serde::{Deserialize, Serialize};
use shardstep::{Device, Job};
use shardstep_models::{
    Config, Dataset, Order, Origin, Reading, Result, Row, Rules, Started, Tokenizer, Trainer, Wanted,
};

use super::{
    DEFAULT_LENGTH, Train,
    folder::{self, Folder},
    log::{Log, Record},
    position::Position,
};
use crate::cli::sharing::from_first_rank;

/// What rank 0 holds. On the other ranks it stays empty.
#[derive(Default)]
struct Keeper {
    folder: Option<Folder>,
    data: Option<Dataset>,
    validation: Option<Dataset>,
    log: Option<Log>,
}

/// What rank 0 has found.
#[derive(Serialize, Deserialize)]
struct Survey {
    rows: u64,
    validation_rows: u64,
    /// The most targets in any row.
    length: usize,
    fingerprint: u64,
    /// The steps that can be resumed from.
    checkpoints: Vec<u64>,
}

pub fn run(flags: &Train, job: &Job, is_told_to_stop: &AtomicBool) -> Result {
    let is_told_to_stop = || is_told_to_stop.load(Ordering::Relaxed);
    let wanted = if flags.from_scratch { Wanted::Tokenizer } else { Wanted::Weights };
    let (model, config) = flags.common.find_model(job, wanted, true)?;
    job.agree("the flags", &(flags.from_scratch, flags.steps, &flags.data, &flags.recipe, &flags.output))?;
    let length = flags.data.seq_len.map_or(config.context.min(DEFAULT_LENGTH), NonZeroUsize::get);
    let batch = flags.data.batch.get();
    // Reading the data may take long, so mistakes in the flags come first.
    flags.recipe.training(job, &flags.common, (batch, length), 1)?.check(job, config)?;

    let mut keeper = Keeper::default();
    let survey = from_first_rank(job, || keeper.survey(flags, &model, &config, length, &is_told_to_stop))?;
    let Some(survey) = survey else {
        note(job, "SIGTERM came before the first step, so nothing was saved");
        return Ok(());
    };
    let steps = flags.steps.map_or(survey.rows.div_ceil(batch as u64), NonZeroU64::get);
    let work = flags.recipe.training(job, &flags.common, (batch, survey.length), steps)?;
    let mut position = Position::start(flags, &config, &work, survey.fingerprint);
    let out = flags.output.out.as_deref();
    let trainer = match out.zip(survey.checkpoints.split_last()) {
        Some((out, (&latest, earlier))) => {
            let path = folder::checkpoint(out, latest);
            let advise = |error: shardstep_models::Error| match earlier.last() {
                Some(step) => format!("{error}. To resume from step {step}, remove {}", path.display()),
                None => error.to_string(),
            };
            let saved = job.slowly(|| Position::read(&path).map_err(advise))?;
            let changes = position.resume(&saved)?;
            if position.step > steps {
                return Err(
                    format!("{} is past the run's {steps} steps; give more --steps", path.display()).into()
                );
            }
            let plan = work.plan(job, config)?;
            let trainer =
                Trainer::new(job, config, work, &plan, Origin::Checkpoint(&path)).map_err(advise)?;
            note(job, &format!("resuming from {}", path.display()));
            changes.iter().for_each(|change| note(job, change));
            trainer
        }
        None => {
            let origin = if flags.from_scratch { Origin::Scratch } else { Origin::Pretrained(&model) };
            let plan = work.plan(job, config)?;
            Trainer::new(job, config, work, &plan, origin)?
        }
    };
    from_first_rank(job, || keeper.begin(flags, position.step..steps))?;

    let mut run = Run { flags, job, keeper, trainer, position, validation_rows: survey.validation_rows };
    if run.train(steps, &is_told_to_stop)?
        && let Some(out) = out
    {
        run.trainer.export(&model, out)?;
        run.keeper.note(&format!("the model is in {}", out.display()));
    }
    Ok(())
}

fn note(job: &Job, text: &str) {
    if job.rank() == 0 {
        eprintln!("note: {text}");
    }
}

impl Keeper {
    /// Checks the folder and reads the data. `None` if that was cancelled.
    fn survey(
        &mut self,
        flags: &Train,
        model: &Path,
        config: &Config,
        length: usize,
        is_cancelled: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Survey>> {
        let (output, mut checkpoints) = (&flags.output, Vec::new());
        if let Some(out) = &output.out {
            let folder = self.folder.insert(Folder::open(out, model)?);
            if output.resume {
                checkpoints = folder.checkpoints()?;
            }
            if checkpoints.is_empty() && !output.overwrite {
                folder.require_vacant(output.resume)?;
            }
            if checkpoints.is_empty() && output.resume {
                eprintln!("note: {} has no checkpoint, so the run starts afresh", out.display());
            }
        }
        let (tokenizer, spool) = (Tokenizer::read(model)?, output.out.clone().unwrap_or_else(env::temp_dir));
        let reading = Reading {
            tokenizer: tokenizer.as_ref(),
            vocab: config.vocab,
            length,
            spool: &spool,
            is_cancelled,
            rules: Rules::Current,
        };
        let read = |path: &Path| {
            let data = reading.read(path)?;
            if let Some(count @ 1..) = data.as_ref().map(|data| data.too_short) {
                eprintln!(
                    "note: {} has rows of fewer than two tokens, which are left out: {count}",
                    path.display()
                );
            }
            Ok::<_, shardstep_models::Error>(data)
        };
        self.data = read(&flags.data.data)?;
        self.validation = flags.data.validation.as_deref().map(read).transpose()?.flatten();
        let Some(data) = self.data.as_ref().filter(|_| !is_cancelled()) else { return Ok(None) };
        let (validation_rows, longest) =
            self.validation.as_ref().map_or((0, 0), |data| (data.rows, data.longest));
        let (rows, length) = (data.rows, data.longest.max(longest));
        Ok(Some(Survey { rows, validation_rows, length, fingerprint: data.fingerprint, checkpoints }))
    }

    /// Makes the first changes to the folder.
    fn begin(&mut self, flags: &Train, steps: Range<u64>) -> Result {
        self.folder.iter().try_for_each(|folder| folder.clear(flags.output.overwrite))?;
        let log = self.log.insert(Log::new(flags.common.json, steps, flags.output.out.as_deref())?);
        if self.folder.is_none() {
            log.note("there is no --out, so nothing will be saved");
        }
        Ok(())
    }

    fn note(&self, text: &str) {
        self.log.iter().for_each(|log| log.note(text));
    }
}

struct Run<'a> {
    flags: &'a Train,
    job: &'a Job,
    keeper: Keeper,
    trainer: Trainer<'a>,
    position: Position,
    validation_rows: u64,
}

/// A step that is yet to be reported.
struct Pending {
    step: u64,
    tokens: usize,
    started: Started,
}

/// The rows at `positions` of the data that rank 0 has.
fn rows(job: &Job, data: Option<&Dataset>, order: Order, positions: Range<u64>) -> Result<Vec<Row>> {
    from_first_rank(job, || positions.filter_map(|position| Some(data?.row(order, position))).collect())
}

fn targets(rows: &[Row]) -> usize {
    rows.iter().map(|row| row.len() - 1).sum()
}

impl Run<'_> {
    /// Goes on to step `last`, and tells whether it got there.
    fn train(&mut self, last: u64, is_told_to_stop: &dyn Fn() -> bool) -> Result<bool> {
        let (flags, mut pending) = (self.flags, None);
        while self.position.step < last {
            let positions = self.position.rows..self.position.rows + flags.data.batch.get() as u64;
            (self.position.step, self.position.rows) = (self.position.step + 1, positions.end);
            let (step, rows) =
                (self.position.step, rows(self.job, self.keeper.data.as_ref(), flags.order(), positions)?);
            // A step starts before the one ahead of it is read, so that a GPU never waits for the host.
            let earlier =
                pending.replace(Pending { step, tokens: targets(&rows), started: self.trainer.step(&rows)? });
            self.report(earlier, false)?;

            let is_due = |every: NonZeroU64| step % every == 0;
            let stops = step < last && self.job.any(is_told_to_stop())?;
            let validates = self.validation_rows > 0 && (step == last || is_due(flags.data.validate_every));
            let saves = step == last || stops || flags.output.save_every.is_some_and(is_due);
            if validates || saves || self.job.device() == Device::Cpu {
                self.report(pending.take(), validates)?;
            }
            if let Some(out) = flags.output.out.as_deref().filter(|_| saves) {
                self.save(out)?;
            }
            if stops {
                self.keeper.note(&format!(
                    "stopped by SIGTERM after step {step}, which is saved; go on with --resume"
                ));
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn report(&mut self, pending: Option<Pending>, validates: bool) -> Result {
        let Some(Pending { step, tokens, started }) = pending else { return Ok(()) };
        let progress = started.finish()?;
        let speed = self.keeper.log.as_mut().map_or(0.0, |log| log.speed(tokens));
        let validation_loss = validates.then(|| self.validation_loss()).transpose()?;
        let (loss, grad_norm, lr, skipped) =
            (progress.loss, progress.grad_norm, progress.rate, progress.skipped);
        let record = Record { step, loss, grad_norm, lr, tokens, skipped, validation_loss };
        self.keeper.log.iter_mut().try_for_each(|log| log.record(&record, speed, self.job.usage().peak_bytes))
    }

    fn validation_loss(&mut self) -> Result<f64> {
        let (batch, mut total, mut count) = (self.flags.data.batch.get(), 0.0, 0);
        for first in (0..self.validation_rows).step_by(batch) {
            let positions = first..self.validation_rows.min(first + batch as u64);
            let rows = rows(self.job, self.keeper.validation.as_ref(), Order::File, positions)?;
            (total, count) = (total + self.trainer.total_loss(&rows)?, count + targets(&rows));
        }
        self.keeper.log.iter_mut().for_each(Log::restart_clock);
        Ok(total / count as f64)
    }

    fn save(&mut self, out: &Path) -> Result {
        let Keeper { folder, log, .. } = &mut self.keeper;
        from_first_rank(self.job, || log.iter().try_for_each(Log::save))?;
        self.trainer.checkpoint(
            &folder::checkpoint(out, self.position.step),
            &serde_json::to_string(&self.position)?,
        )?;
        let surplus = folder.as_ref().zip(self.flags.output.keep);
        from_first_rank(self.job, || surplus.map_or(Ok(()), |(folder, count)| folder.keep(count.get())))?;
        log.iter_mut().for_each(Log::restart_clock);
        Ok(())
    }
}
