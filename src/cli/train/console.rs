//! Standard output, standard error and the progress bar. A thread writes them, so that no step waits for a reader.

use std::{
    io::{self, Write},
    ops::Range,
    sync::{
        Arc, OnceLock,
        mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    },
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shardstep::models::Result;

use crate::cli::output::print;

/// How long a run that is told to end, or has failed, waits for a reader.
const PATIENCE: Duration = Duration::from_secs(2);

enum Message {
    Line(String),
    Note(String),
    Status(u64, String),
}

pub struct Console {
    messages: Option<Sender<Message>>,
    /// Closes when all is written.
    writing: Option<Receiver<()>>,
    failure: Arc<OnceLock<String>>,
}

/// Writes a note at once. A terminal that has gone is no reason to end a run.
pub fn note(text: &str) {
    let _nobody_reads = writeln!(io::stderr(), "note: {text}");
}

impl Console {
    /// For the steps after the first of `steps`, and up to the last.
    pub fn new(steps: Range<u64>) -> Result<Self> {
        let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left")?;
        let ((messages, received), (is_writing, writing)) = (channel(), channel());
        let failure = Arc::new(OnceLock::new());
        let failed = failure.clone();
        thread::Builder::new().name("console".into()).spawn(move || {
            let _until_the_end = is_writing;
            let bar = ProgressBar::new(steps.end).with_style(style).with_finish(ProgressFinish::AndClear);
            let bar = bar.with_position(steps.start).with_message("compiling");
            bar.tick();
            for message in received {
                match message {
                    Message::Line(text) => {
                        if let Err(error) = bar.suspend(|| print(&(text + "\n"))) {
                            failed.get_or_init(|| error.to_string());
                        }
                    }
                    Message::Note(text) => bar.suspend(|| note(&text)),
                    Message::Status(step, text) => {
                        bar.set_message(text);
                        bar.set_position(step);
                        if step == steps.start + 1 {
                            // Its time is mostly that of compiling.
                            bar.reset_eta();
                        }
                    }
                }
            }
        })?;
        Ok(Console { messages: Some(messages), writing: Some(writing), failure })
    }

    pub fn line(&self, text: String) {
        self.send(Message::Line(text));
    }

    pub fn note(&self, text: String) {
        self.send(Message::Note(text));
    }

    pub fn status(&self, step: u64, text: String) {
        self.send(Message::Status(step, text));
    }

    fn send(&self, message: Message) {
        let _thread_has_ended = self.messages.as_ref().map(|messages| messages.send(message));
    }

    /// Why standard output takes no more, if it does not.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Waits until all is written, or for a short while once `is_hurried`.
    pub fn finish(&mut self, is_hurried: impl Fn() -> bool) {
        self.messages = None;
        let Some(writing) = self.writing.take() else { return };
        while writing.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) && !is_hurried() {}
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.finish(|| true);
    }
}
