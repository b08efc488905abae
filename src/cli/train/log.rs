//! What rank 0 reports of each step: on the console, and in the run's metrics.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    ops::Range,
    path::{Path, PathBuf},
    time::Instant,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardstep::models::Result;

use super::{
    console::Console,
    contents::{EVENTS, METRICS},
    curve::{self, Point},
    events,
};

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

/// Whether a run wrote this line of a metrics file, though a crash may have cut it short or left zeros.
pub fn is_metrics(line: &[u8]) -> bool {
    const START: &[u8] = b"{\"step\":";
    match serde_json::from_slice::<Value>(line) {
        Ok(line) => {
            ["step", "skipped", "tokens_per_second", "peak_bytes"].iter().all(|key| line.get(key).is_some())
        }
        Err(_) => line.iter().zip(START).take_while(|pair| *pair.0 != 0).all(|(a, b)| a == b),
    }
}

pub struct Log {
    json: bool,
    /// The steps before the first and up to the last.
    steps: Range<u64>,
    pub console: Console,
    lap: Instant,
    /// The metrics and the events, once they are open, and the bytes that wait for each.
    files: Vec<(PathBuf, File)>,
    unwritten: [Vec<u8>; 2],
    points: Vec<Point>,
}

impl Log {
    pub fn new(json: bool, steps: Range<u64>) -> Result<Self> {
        let (console, lap) = (Console::new(steps.clone())?, Instant::now());
        Ok(Log {
            json,
            steps,
            console,
            lap,
            files: Vec::new(),
            unwritten: Default::default(),
            points: Vec::new(),
        })
    }

    /// Begins to write the metrics in `folder`, if that has not begun. Its lines of steps that are done again go.
    pub fn write_to(&mut self, folder: &Path) -> Result {
        if self.files.is_empty() {
            let path = folder.join(METRICS);
            let (file, points) = reopen(&path, self.steps.start).map_err(|error| unwritable(&path, error))?;
            self.points.splice(..0, points);
            let other = folder.join(EVENTS);
            let events =
                events::reopen(&other, self.steps.start).map_err(|error| unwritable(&other, error))?;
            self.files = vec![(path, file), (other, events)];
        }
        self.flush()
    }

    fn flush(&mut self) -> Result {
        for ((path, file), bytes) in self.files.iter_mut().zip(&mut self.unwritten) {
            file.write_all(&std::mem::take(bytes)).map_err(|error| unwritable(path, error))?;
        }
        Ok(())
    }

    /// The tokens per second of a step that has just ended.
    pub fn speed(&mut self, tokens: usize) -> f64 {
        tokens as f64 / std::mem::replace(&mut self.lap, Instant::now()).elapsed().as_secs_f64()
    }

    /// Leaves the time since the last step out of the next one's speed.
    pub fn restart_clock(&mut self) {
        self.lap = Instant::now();
    }

    /// Adds a step to the metrics.
    pub fn record(&mut self, record: &Record, tokens_per_second: f64, peak_bytes: usize) -> Result {
        let &Record { step, loss, validation_loss, .. } = record;
        let line = serde_json::to_string(&Metrics { record, tokens_per_second, peak_bytes })? + "\n";
        self.unwritten[0].extend(line.bytes());
        self.unwritten[1].extend(events::of_step(record, tokens_per_second));
        self.points.push(Point { step, loss: Some(loss.into()), validation_loss });
        self.flush()
    }

    /// Shows a step on the console.
    pub fn show(&self, record: &Record, tokens_per_second: f64) -> Result {
        let &Record { step, loss, grad_norm, validation_loss, .. } = record;
        if record.skipped {
            self.console
                .note(format!("step {step} changed nothing, as the norm of its gradients is {grad_norm}"));
        }
        let is_at_an_end = step == self.steps.start + 1 || step == self.steps.end;
        let status = format!("loss {loss:.4}, {tokens_per_second:.0} tokens/s");
        if self.json {
            self.console.line(serde_json::to_string(record)?);
        } else if is_at_an_end || step % TEXT_EVERY == 0 || validation_loss.is_some() {
            let validation =
                validation_loss.map(|loss| format!(", validation loss {loss:.4}")).unwrap_or_default();
            self.console.line(format!("step {step}: {status}{validation}"));
        }
        self.console.status(step, status);
        Ok(())
    }

    /// Makes the metrics so far outlast a crash, and gives their picture. `None` while they wait for the file.
    pub fn save(&self) -> Result<Option<String>> {
        let Some((path, file)) = self.files.first() else { return Ok(None) };
        file.sync_all().map_err(|error| unwritable(path, error))?;
        Ok(Some(curve::draw(&self.points)))
    }
}

fn unwritable(path: &Path, error: io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}

/// Keeps the lines up to `step`, and gives their points.
fn reopen(path: &Path, step: u64) -> io::Result<(File, Vec<Point>)> {
    let metrics = File::options().read(true).append(true).create(true).open(path)?;
    let (mut reader, mut line, mut points, mut end) = (BufReader::new(&metrics), Vec::new(), Vec::new(), 0);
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
    Ok((metrics, points))
}
