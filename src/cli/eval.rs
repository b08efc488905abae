//! `shardstep eval`: a model's loss and perplexity on some data.

use std::env;

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;
use shardstep::models::{Files, Result, Tokenizer};
use shardstep::{Job, Optimizer, Schedule};
use shardstep_training::{Evaluator, Layout, Order, Reading, Row, Rules, Training};

use super::{
    arguments::{Common, Inspection, Ranks, Running},
    data::{self, Rows},
    output::print,
    sharing::from_first_rank,
    train::DEFAULT_MESH,
};

#[derive(Args)]
pub struct Eval {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    inspection: Inspection,
}

/// The line of `--json`.
#[derive(Serialize)]
struct Score {
    loss: f64,
    perplexity: f64,
    tokens: u64,
}

impl Eval {
    pub fn launch(&self) -> Result {
        let launch = self.inspection.apply(self.running.apply(self.ranks.launch(DEFAULT_MESH)));
        self.common.run(launch, |job| self.run(job))
    }

    fn run(&self, job: &Job) -> Result {
        if self.ranks.are_auto() {
            return Err(
                "--mesh auto chooses for generate and train; give eval a mesh, or --memory-limit".into()
            );
        }
        let source = self.common.find_model(job, Files::Weights, true)?;
        job.agree("the flags", &self.rows)?;
        let (batch, length, dtype) =
            (self.rows.batch.get(), self.rows.length(&source.config), self.common.training_dtype(job)?);
        let work = Training {
            rows: batch,
            length,
            layout: Layout::Padded,
            micro_batches: 1,
            interleave: 1,
            recompute: false,
            offload: false,
            dtype,
            base_dtype: dtype,
            dropout: 0.0,
            seed: 0,
            optimizer: Optimizer::sgd(0.0),
            schedule: Schedule::new(0.0),
            memory_limit: self.common.memory_limit,
            is_of_version_1: false,
        };
        work.check_sizes(job, &source.config)?;
        let mut rows = None;
        let summary = from_first_rank(job, || {
            let tokenizer = Tokenizer::read(&source.tokenizer_folder)?;
            let reading = Reading {
                tokenizer: tokenizer.as_ref(),
                vocab: source.config.vocab,
                length,
                spool: &env::temp_dir(),
                is_cancelled: &|| false,
                rules: Rules::Current,
                options: self.rows.options(),
            };
            let summary =
                &rows.insert(reading.read(&self.rows.data)?.ok_or("the reading was cancelled")?).summary;
            data::notes(summary, length).iter().for_each(|note| eprintln!("note: {note}"));
            Ok(summary.clone())
        })?;
        let work = Training {
            length: summary.longest,
            layout: Layout::of(&summary, summary.longest, self.rows.pack),
            ..work
        };
        let (mut evaluator, mut total) = (Evaluator::new(job, &source, work)?, 0.0);
        let bar = if job.rank() == 0 { ProgressBar::new(summary.rows) } else { ProgressBar::hidden() };
        let bar = bar.with_finish(ProgressFinish::AndClear);
        for first in (0..summary.rows).step_by(batch) {
            let positions = first..summary.rows.min(first + batch as u64);
            let read = || positions.filter_map(|at| Some(rows.as_ref()?.row(Order::File, at))).collect();
            total += evaluator.total_loss(&from_first_rank::<Vec<Row>>(job, read)?)?;
            bar.inc(batch as u64);
        }
        drop(bar);
        let (loss, tokens) = (total / summary.targets as f64, summary.targets);
        let score = Score { loss, perplexity: loss.exp(), tokens };
        from_first_rank(job, || match self.common.json {
            true => print(&(serde_json::to_string(&score)? + "\n")),
            false => {
                print(&format!("loss {loss:.4}, perplexity {:.4}, over {tokens} tokens\n", score.perplexity))
            }
        })
    }
}
