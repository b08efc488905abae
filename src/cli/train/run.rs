//! The steps of a run, as each rank takes part in them.

use std::{
    num::NonZeroU64,
    ops::Range,
    path::{Path, PathBuf},
    time::Instant,
};

use serde::{Serialize, de::DeserializeOwned};
use shardstep::models::Result;
use shardstep::{Device, Job};
use shardstep_training::{Started, Trainer, count_targets};

use super::{
    Train,
    contents::{self, Occasion, Saved},
    folder::Folder,
    keeper::{Keeper, Outcome},
    position::Position,
};
use crate::cli::sharing::from_first_rank;
use crate::cli::stopping::Signals;

pub struct Run<'a> {
    pub flags: &'a Train,
    pub job: &'a Job,
    pub signals: &'a Signals,
    /// Only rank 0 has one.
    pub keeper: Option<Keeper>,
    pub trainer: Trainer<'a>,
    pub position: Position,
    /// `None` with `--no-save`.
    pub out: Option<PathBuf>,
    pub validation_rows: u64,
    /// The position at which `--epochs` end, which cuts the last batch short.
    pub end: Option<u64>,
}

/// A step that is yet to be reported.
struct Pending {
    step: u64,
    positions: Range<u64>,
    tokens: usize,
    started: Started,
}

impl Run<'_> {
    /// Goes on to step `last`, unless it is told to stop.
    pub fn go(mut self, last: u64) -> Result {
        let signals = self.signals;
        match self.train(last)? {
            Some(cause) => self.stop(cause)?,
            None => self.finish()?,
        }
        self.keep(|Keeper { log, .. }| {
            log.console.finish(|| signals.has_arrived());
            // What a signal ends may well be a whole pipeline.
            log.console.failure().filter(|_| !signals.has_arrived()).map_or(Ok(()), |error| Err(error.into()))
        })
    }

    /// Does `work` on rank 0, and gives every rank its value or its error.
    fn keep<T: Serialize + DeserializeOwned>(
        &mut self,
        work: impl FnOnce(&mut Keeper) -> Result<T>,
    ) -> Result<T> {
        from_first_rank(self.job, || work(self.keeper.as_mut().ok_or("rank 0 keeps no run")?))
    }

    fn next_positions(&self) -> Range<u64> {
        let (start, batch) = (self.position.rows, self.flags.rows.batch.get() as u64);
        start..(start + batch).min(self.end.filter(|&end| end > start).unwrap_or(u64::MAX))
    }

    /// Gives what stopped the run short of step `last`, if anything did.
    fn train(&mut self, last: u64) -> Result<Option<&'static str>> {
        let (flags, mut pending) = (self.flags, None);
        while self.position.step < last {
            let (step, positions) = (self.position.step + 1, self.next_positions());
            (self.position.step, self.position.rows) = (step, positions.end);
            let rows = self.keep(|keeper| keeper.rows(positions.clone()))?;
            // A step starts before the one ahead of it is read, so that a GPU never waits for the host.
            let started = self.trainer.step(&rows)?;
            let earlier = pending.replace(Pending { step, positions, tokens: count_targets(&rows), started });
            self.report(earlier, false)?;

            let is_due = |every: NonZeroU64| step % every == 0;
            let validates = self.validation_rows > 0 && (step == last || is_due(flags.data.validate_every));
            if validates || self.job.device() == Device::Cpu {
                self.report(pending.take(), validates)?;
            }
            let signal = self.signals.on_any_rank(self.job)?;
            let (is_unread, by_the_clock) =
                self.keep(|keeper| Ok((keeper.log.console.failure().is_some(), keeper.timer.due())))?;
            let cause = signal.or(is_unread.then_some("the loss of standard output")).filter(|_| step < last);
            let is_asked = step == last || cause.is_some() || flags.output.save_every.is_some_and(is_due);
            let occasion = if is_asked { Some(Occasion::Asked) } else { by_the_clock };
            if is_asked || (occasion.is_some() && self.out.is_some()) {
                self.report(pending.take(), false)?;
            }
            if let Some((out, occasion)) = self.out.clone().zip(occasion) {
                self.save(&out, occasion)?;
            }
            if cause.is_some() {
                return Ok(cause);
            }
        }
        Ok(None)
    }

    fn report(&mut self, pending: Option<Pending>, validates: bool) -> Result {
        let Some(Pending { step, positions, tokens, started }) = pending else { return Ok(()) };
        let progress = started.finish()?;
        let tokens_per_second = self.keeper.as_mut().map_or(0.0, |keeper| keeper.log.speed(tokens));
        let validation_loss = validates.then(|| self.validation_loss()).transpose()?;
        let peak_bytes = self.job.usage().peak_bytes;
        let outcome =
            Outcome { step, positions, tokens, progress, validation_loss, tokens_per_second, peak_bytes };
        self.keep(|keeper| keeper.record(outcome))
    }

    fn validation_loss(&mut self) -> Result<f64> {
        let (batch, mut total, mut count) = (self.flags.rows.batch.get(), 0.0, 0);
        for first in (0..self.validation_rows).step_by(batch) {
            let positions = first..self.validation_rows.min(first + batch as u64);
            let rows = self.keep(|keeper| keeper.validation_rows(positions))?;
            (total, count) = (total + self.trainer.total_loss(&rows)?, count + count_targets(&rows));
        }
        self.keeper.iter_mut().for_each(|keeper| keeper.log.restart_clock());
        Ok(total / count as f64)
    }

    /// Writes a checkpoint, unless no step has gone well yet.
    fn save(&mut self, out: &Path, occasion: Occasion) -> Result {
        let start = Instant::now();
        let prepared = self.keep(|keeper| {
            let first_loss = keeper.health.first_loss;
            keeper.health.good_rows.is_some().then(|| Ok((keeper.drafts()?, first_loss))).transpose()
        })?;
        let Some((drafts, first_loss)) = prepared else { return Ok(()) };
        (self.position.first_loss, self.position.occasion) = (first_loss, occasion);
        let (step, drafts) = (self.position.step, out.join(drafts));
        let note = serde_json::to_string(&self.position)?;
        let written = self.trainer.checkpoint(&contents::checkpoint(&drafts, step), &note);
        written.map_err(|error| as_published(&error.to_string(), &drafts, out))?;
        self.keep(|keeper| keeper.add_checkpoint(Saved { step, occasion }, start))
    }

    /// Fails if the last update has ruined the weights. Only one more step can show that, so they are of no use
    /// afterwards. It takes rows that have gone well before, so that the fault cannot be theirs.
    fn try_weights(&mut self) -> Result {
        let (step, next) = (self.position.step, self.next_positions());
        let rows =
            self.keep(|keeper| match (keeper.health.good_rows.clone(), keeper.health.symptom.clone()) {
                (None, Some(symptom)) => Err(keeper.give_up(step, &symptom)),
                (positions, _) => keeper.rows(positions.unwrap_or(next)),
            })?;
        let progress = self.trainer.step(&rows)?.finish()?;
        self.keep(|keeper| keeper.judge(step, &progress))
    }

    /// As [`Run::try_weights`], but only if the last step gave a reason.
    fn try_doubtful_weights(&mut self) -> Result {
        if self.keep(|keeper| Ok(keeper.health.symptom.is_some()))? { self.try_weights() } else { Ok(()) }
    }

    fn stop(&mut self, cause: &str) -> Result {
        self.try_doubtful_weights()?;
        let step = self.position.step;
        self.keep(|Keeper { folder, log, .. }| {
            let words = |folder: &Folder| {
                let out = folder.path().display();
                if folder.has_earlier_run() {
                    format!("stopped by {cause} after step {step}, so the earlier run in {out} stays as it was")
                } else {
                    format!("stopped by {cause} after step {step}, which is saved; go on with --out {out} --resume")
                }
            };
            folder.iter().for_each(|folder| log.console.note(words(folder)));
            Ok(())
        })
    }

    fn finish(&mut self) -> Result {
        let Some(out) = self.out.clone() else { return self.try_doubtful_weights() };
        let drafts = out.join(self.keep(|keeper| {
            let drafts = keeper.drafts()?;
            keeper.companions.write(&out.join(&drafts)).map(|()| drafts)
        })?);
        self.trainer.export(&drafts).map_err(|error| as_published(&error.to_string(), &drafts, &out))?;
        // A recorded run may have no hashes for a step after its last.
        if self.flags.inspection.compares() { self.try_doubtful_weights() } else { self.try_weights() }?;
        self.keep(Keeper::add_model)
    }
}

/// A message about a draft, with the path that the user knows it by.
fn as_published(message: &str, drafts: &Path, out: &Path) -> String {
    message.replace(&*drafts.join("").to_string_lossy(), &out.join("").to_string_lossy())
}
