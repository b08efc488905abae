//! What rank 0 does for a run between its steps.

use std::{ops::Range, path::PathBuf, time::Instant};

use shardstep::models::{Error, Result};
use shardstep_training::{Companions, Order, Progress, Row, WEIGHTS};

use super::{
    contents::{self, CURVE, Saved},
    folder::Folder,
    health::Health,
    log::{Log, Record},
    material::Tokens,
    saving::Timer,
};

pub struct Keeper {
    pub data: Tokens,
    pub validation: Option<Tokens>,
    pub order: Order,
    /// `None` with `--no-save`.
    pub folder: Option<Folder>,
    pub companions: Companions,
    pub log: Log,
    pub health: Health,
    pub timer: Timer,
}

/// A step that has ended.
pub struct Outcome {
    pub step: u64,
    /// Of its rows.
    pub positions: Range<u64>,
    pub tokens: usize,
    pub progress: Progress,
    pub validation_loss: Option<f64>,
    pub tokens_per_second: f64,
    pub peak_bytes: usize,
}

impl Keeper {
    pub fn rows(&self, positions: Range<u64>) -> Result<Vec<Row>> {
        positions.map(|position| self.data.rows.row(self.order, position)).collect()
    }

    pub fn validation_rows(&self, positions: Range<u64>) -> Result<Vec<Row>> {
        positions
            .filter_map(|position| Some(self.validation.as_ref()?.rows.row(Order::File, position)))
            .collect()
    }

    /// Judges a step and reports it. A good one proves the weights that it began with.
    pub fn record(&mut self, outcome: Outcome) -> Result {
        let Outcome { step, tokens, progress, validation_loss, tokens_per_second, .. } = outcome;
        let Progress { loss, grad_norm, rate: lr, skipped } = progress;
        let record = Record { step, loss, grad_norm, lr, tokens, skipped, validation_loss };
        let follows_an_update = self.health.good_rows.is_some();
        self.health.observe(&progress, outcome.positions);
        if let Some(folder) = &self.folder {
            folder.require_same()?;
            if self.health.symptom.is_none() && (follows_an_update || !folder.has_earlier_run()) {
                self.approve()?;
            }
            self.log.record(&record, tokens_per_second, outcome.peak_bytes)?;
        }
        self.log.show(&record, tokens_per_second)?;
        match self.health.symptom.clone().filter(|_| self.health.is_hopeless()) {
            Some(symptom) => Err(self.give_up(step, &symptom)),
            None => Ok(()),
        }
    }

    /// Judges a trial step, which began with the weights after `step`.
    pub fn judge(&mut self, step: u64, progress: &Progress) -> Result {
        self.health.diagnose(progress).map_or(Ok(()), |symptom| Err(self.give_up(step, &symptom)))
    }

    fn approve(&mut self) -> Result {
        let Some(folder) = &mut self.folder else { return Ok(()) };
        folder.approve()?;
        self.log.write_to(folder.path())?;
        if folder.steps().is_empty() { Ok(()) } else { self.keep_tokens() }
    }

    /// For when the run is resumed. A run that this one replaces must have gone.
    fn keep_tokens(&mut self) -> Result {
        let Some(folder) = self.folder.as_mut().filter(|folder| !folder.has_earlier_run()) else {
            return Ok(());
        };
        [&mut self.data].into_iter().chain(&mut self.validation).try_for_each(|tokens| tokens.keep(folder))
    }

    /// Takes back what was saved of bad weights, and words the error.
    pub fn give_up(&mut self, step: u64, symptom: &str) -> Error {
        if let Some(Err(error)) = self.folder.as_mut().map(Folder::reject) {
            self.log.console.note(error.to_string());
        }
        let latest = self.folder.as_ref().and_then(|folder| {
            Some(contents::checkpoint(folder.path(), *folder.steps().last()?).display().to_string())
        });
        let advice = match (latest, self.health.good_rows.is_some()) {
            (Some(path), true) => format!("{path} is the last good checkpoint; --resume with a lower --lr"),
            (Some(path), false) => format!("No step from {path} went well"),
            (None, true) => "Nothing was saved or replaced by it; start again with a lower --lr".into(),
            (None, false) => "No step went well, so look at the model's weights and at the data".into(),
        };
        format!("the run has diverged by step {step}: {symptom}. {advice}").into()
    }

    fn folder(&mut self) -> Result<&mut Folder> {
        Ok(self.folder.as_mut().ok_or("the run has no folder")?)
    }

    /// The name of the folder of drafts, within the run's.
    pub fn drafts(&mut self) -> Result<PathBuf> {
        Ok(self.folder()?.drafts()?.file_name().unwrap_or_default().into())
    }

    /// Completes a checkpoint that the ranks began to write among the drafts at `start`.
    pub fn add_checkpoint(&mut self, saved: Saved, start: Instant) -> Result {
        let draft = contents::checkpoint(&self.folder()?.drafts()?, saved.step);
        self.companions.write(&draft)?;
        let curve = self.log.save()?;
        self.folder()?.add_checkpoint(saved)?;
        curve.map_or(Ok(()), |curve| self.folder()?.write(CURVE, &curve))?;
        self.timer.saved(saved.occasion, start);
        self.keep_tokens()?;
        self.log.restart_clock();
        Ok(())
    }

    /// Makes the model among the drafts, whose weights are proven, the run's.
    pub fn add_model(&mut self) -> Result {
        self.approve()?;
        let Keeper { folder: Some(folder), companions, log, .. } = self else { return Ok(()) };
        folder.thin_out()?;
        log.save()?.map_or(Ok(()), |curve| folder.write(CURVE, &curve))?;
        // Files may have come since the start.
        folder.require_room(0..0, companions)?;
        folder.add_model(companions)?;
        let what = if companions.weights() == WEIGHTS { "model" } else { "adapter" };
        log.console.note(format!("the {what} is in {}", folder.path().display()));
        Ok(())
    }
}
