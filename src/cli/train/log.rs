//! What rank 0 reports of each step: on standard output, in a progress bar, and in the run's folder.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    ops::Range,
    path::{Path, PathBuf},
    time::Instant,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use shardstep_models::Result;

use super::{
    curve::{self, Point},
    folder::{CURVE, METRICS},
};
use crate::cli::output::print;

/// Without `--json`, a line is printed once in this many steps.
const TEXT_EVERY: u64 = 10;

/// A line of `--json`. A number that is not finite becomes `null`.
#[derive(Serialize)]
pub struct Record {
    pub step: u64,
    pub loss: f32,
    pub grad_norm: f32,
    pub lr: f64,
    pub tokens: usize,
    pub skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation_loss: Option<f64>,
}

/// A line of the metrics file.
#[derive(Serialize)]
struct Metrics<'a> {
    #[serde(flatten)]
    record: &'a Record,
    tokens_per_second: f64,
    peak_bytes: usize,
}

pub struct Log {
    json: bool,
    /// The steps before the first and up to the last.
    steps: Range<u64>,
    bar: ProgressBar,
    lap: Instant,
    files: Option<Files>,
}

struct Files {
    folder: PathBuf,
    metrics: File,
    points: Vec<Point>,
}

impl Log {
    pub fn new(json: bool, steps: Range<u64>, folder: Option<&Path>) -> Result<Self> {
        let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left")?;
        let bar = ProgressBar::new(steps.end).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = bar.with_position(steps.start).with_message("compiling");
        bar.tick();
        let open =
            |folder| Files::open(folder, steps.start).map_err(|error| unwritable(folder, METRICS, error));
        Ok(Log { json, files: folder.map(open).transpose()?, steps, bar, lap: Instant::now() })
    }

    /// The tokens per second of a step that has just ended.
    pub fn speed(&mut self, tokens: usize) -> f64 {
        tokens as f64 / std::mem::replace(&mut self.lap, Instant::now()).elapsed().as_secs_f64()
    }

    /// Leaves the time since the last step out of the next one's speed.
    pub fn restart_clock(&mut self) {
        self.lap = Instant::now();
    }

    pub fn note(&self, text: &str) {
        self.bar.suspend(|| eprintln!("note: {text}"));
    }

    pub fn record(&mut self, record: &Record, tokens_per_second: f64, peak_bytes: usize) -> Result {
        let &Record { step, loss, grad_norm, validation_loss, .. } = record;
        if let Some(Files { folder, metrics, points }) = &mut self.files {
            let line = serde_json::to_string(&Metrics { record, tokens_per_second, peak_bytes })? + "\n";
            metrics.write_all(line.as_bytes()).map_err(|error| unwritable(folder, METRICS, error))?;
            points.push(Point { step, loss: Some(loss.into()), validation_loss });
        }
        if record.skipped {
            self.note(&format!("step {step} changed nothing, as the norm of its gradients is {grad_norm}"));
        }
        let is_first = step == self.steps.start + 1;
        let status = format!("loss {loss:.4}, {tokens_per_second:.0} tokens/s");
        if self.json {
            self.bar.suspend(|| print(&(serde_json::to_string(record)? + "\n")))?;
        } else if is_first || step == self.steps.end || step % TEXT_EVERY == 0 || validation_loss.is_some() {
            let validation =
                validation_loss.map(|loss| format!(", validation loss {loss:.4}")).unwrap_or_default();
            self.bar.suspend(|| print(&format!("step {step}: {status}{validation}\n")))?;
        }
        self.bar.set_message(status);
        self.bar.set_position(step);
        if is_first {
            // Its time is mostly that of compiling.
            self.bar.reset_eta();
        }
        Ok(())
    }

    /// Makes the metrics so far outlast a crash, and draws them.
    pub fn save(&self) -> Result {
        let Some(Files { folder, metrics, points }) = &self.files else { return Ok(()) };
        metrics.sync_all().map_err(|error| unwritable(folder, METRICS, error))?;
        Ok(fs::write(folder.join(CURVE), curve::draw(points))
            .map_err(|error| unwritable(folder, CURVE, error))?)
    }
}

fn unwritable(folder: &Path, name: &str, error: io::Error) -> String {
    format!("cannot write {}: {error}", folder.join(name).display())
}

impl Files {
    /// Keeps the lines up to `step`. Later ones are of steps that will be done again.
    fn open(folder: &Path, step: u64) -> io::Result<Self> {
        let metrics = File::options().read(true).append(true).create(true).open(folder.join(METRICS))?;
        let (mut reader, mut line, mut points, mut end) =
            (BufReader::new(&metrics), Vec::new(), Vec::new(), 0);
        let mut kept = 0;
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            end += line.len() as u64;
            match Point::deserialize(&mut serde_json::Deserializer::from_slice(&std::mem::take(&mut line))) {
                Ok(point) if point.step > step => break,
                Ok(point) => points.push(point),
                Err(_) => continue,
            }
            kept = end;
        }
        metrics.set_len(kept)?;
        Ok(Files { folder: folder.into(), metrics, points })
    }
}
