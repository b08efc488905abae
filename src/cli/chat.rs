//! `shardstep chat`: a conversation in the terminal.

use std::{
    io::{self, IsTerminal},
    num::NonZeroUsize,
    sync::mpsc::Receiver,
    thread,
};

use clap::Args;
use serde_json::{Map, Value, json};
use shardstep::models::{Config, Files, Limits, Prompt, Result, Tokenizer};
use shardstep::{DType, Job};

use super::{
    arguments::{Common, Ranks, Running},
    driver::{self, Driver, Orders, Report},
    generate::DEFAULT_MESH,
    loading::{self, Loaded},
    printer::Printer,
    sampling::Choosing,
    sharing::from_first_rank,
};

const COMMANDS: &str = "/forget drops the oldest exchange, and /clear drops them all";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Chat {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    /// The system message, which opens the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens of each answer [default: what the context has room for]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// The most tokens of the whole conversation [default: the model's context, if the cache holds that]
    #[arg(long, value_name = "N")]
    max_length: Option<NonZeroUsize>,
    #[command(flatten)]
    choosing: Choosing,
}

impl Chat {
    pub fn launch(&self) -> Result {
        self.common.run(self.running.apply(self.ranks.launch(DEFAULT_MESH)), |job| self.run(job))
    }

    fn run(&self, job: &Job) -> Result {
        let source = self.common.find_model(job, Files::Weights, false)?;
        let pattern =
            self.choosing.pattern(job, &source, self.max_new_tokens.unwrap_or(source.config.context))?;
        let opening = Vec::from_iter(self.system.iter().map(|system| message("system", system)));
        let mut tokenizer = None;
        from_first_rank(job, || {
            // A template that is missing, or takes no system message, shows before the model is loaded.
            let trial = [&opening[..], &[message("user", "Hello")]].concat();
            tokenizer.insert(source.tokenizer()?).chat_with(trial, Map::new()).map(drop)
        })?;
        let mut limits = Limits::default();
        (limits.running, limits.length) = (1, self.max_length.map(NonZeroUsize::get));
        loading::with_engine(job, (&self.common, &self.ranks), &source, &limits, |loaded| {
            let Loaded { job, mut engine, dtype, .. } = loaded;
            let (driver, orders, reports) = Driver::new();
            let talking = tokenizer.map(|tokenizer| {
                let (config, length) = (source.config.clone(), engine.length());
                let (json, choosing) = (self.common.json, self.choosing.clone());
                let talk =
                    Conversation { tokenizer, config, length, dtype, json, choosing, pattern, opening };
                thread::spawn(move || talk.hold(&orders, &reports))
            });
            // If the engine fails, that thread may be waiting for a line, so it is left behind.
            driver.run(job, &mut engine)?;
            from_first_rank(job, || talking.map_or(Ok(()), |thread| driver::joined(thread.join())))
        })
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// What the thread that talks to the user needs.
struct Conversation {
    tokenizer: Tokenizer,
    config: Config,
    /// The most tokens that it may have.
    length: usize,
    dtype: DType,
    json: bool,
    choosing: Choosing,
    pattern: Prompt,
    /// The system message, if there is one.
    opening: Vec<Value>,
}

impl Conversation {
    /// Answers each line of standard input.
    fn hold(&self, orders: &Orders, reports: &Receiver<Report>) -> Result {
        let mut printer =
            Printer::new(self.json, Some(&self.tokenizer), &self.choosing, self.config.context, self.dtype);
        printer.continues = false;
        let is_typed = io::stdin().is_terminal();
        let show = |text: &str| is_typed.then(|| eprint!("{text}"));
        show(&format!("Each line is a message. {COMMANDS}. Ctrl-D ends the conversation.\n> "));
        let (mut history, mut turn, mut unanswered) = (Vec::new(), 0, 0);
        for line in io::stdin().lines() {
            let line = line.map_err(|error| format!("cannot read standard input: {error}"))?;
            let line = line.trim_start_matches('\u{feff}');
            match line.trim() {
                "" => {}
                "/clear" => history.clear(),
                "/forget" => drop(history.drain(..history.len().min(2))),
                _ => match self.prompt(&history, line, turn) {
                    Ok(prompt) => {
                        orders.add([(turn, prompt.clone())]);
                        let keep = |text: String| {
                            history.extend([message("user", line), message("assistant", &text)])
                        };
                        printer.print(turn, &[prompt], orders, reports, keep)?;
                        turn += 1;
                    }
                    Err(error) => {
                        eprintln!("note: {error}");
                        unanswered += 1;
                    }
                },
            }
            show("> ");
        }
        show("\n");
        if unanswered > 0 && !is_typed {
            return Err(format!("{unanswered} of {} messages got no answer", turn + unanswered).into());
        }
        Ok(())
    }

    fn prompt(&self, history: &[Value], line: &str, turn: usize) -> Result<Prompt> {
        let ids = self
            .tokenizer
            .chat_with([&self.opening, history, &[message("user", line)]].concat(), Map::new())?;
        if ids.len() >= self.length {
            return Err(format!(
                "the context is full: with this message the conversation has {} tokens, which leaves no room in {}. \
                 The message was left out, and the rest is kept; {COMMANDS}",
                ids.len(),
                self.length
            )
            .into());
        }
        let prompt = driver::like(&self.pattern, ids, turn as u32);
        prompt.check(&self.config, self.length).map(|()| prompt)
    }
}
