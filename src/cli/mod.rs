//! The command line: results on standard output, from rank 0; all else on standard error.

mod answer;
mod arguments;
mod chat;
mod data;
mod doctor;
mod driver;
mod eval;
mod explain;
mod export;
mod generate;
mod links;
mod loading;
mod model;
mod output;
mod overwriting;
mod printer;
mod sampling;
#[cfg(feature = "serve")]
mod serve;
mod sharing;
mod stopping;
mod train;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser};
use shardstep::Launch;

use self::{
    chat::Chat, doctor::Doctor, eval::Eval, explain::Explain, export::Export, generate::Generate,
    links::MeasureLinks, train::Train,
};

const USAGE_FAILURE: u8 = 2;

/// Runs language models sharded over threads, processes and GPUs.
#[derive(Parser)]
#[command(name = "shardstep", version)]
enum Command {
    /// Continue prompts with a Hugging Face model
    Generate(Box<Generate>),
    /// Hold a conversation with a model in the terminal
    Chat(Box<Chat>),
    /// Answer requests over HTTP, with OpenAI's API
    #[cfg(feature = "serve")]
    Serve(Box<serve::Serve>),
    /// Train a Hugging Face model, or a LoRA adapter for it, on conversations, texts or token ids
    Train(Box<Train>),
    /// Report a model's loss and perplexity on such data
    Eval(Box<Eval>),
    /// Turn a checkpoint or an adapter into a model for transformers
    Export(Box<Export>),
    /// Show a model's plan on any mesh, from its config alone and without a GPU
    Explain(Box<Explain>),
    /// Measure the connections along each mesh axis
    Links(MeasureLinks),
    /// Report the GPUs and libraries that are found, and test a collective
    Doctor(Doctor),
}

impl Command {
    /// The command that this process was given.
    fn read() -> Result<Self, clap::Error> {
        let matches = Self::command().try_get_matches()?;
        matches.subcommand().map_or(Ok(()), |(name, matches)| overwriting::check(name, matches))?;
        let mut command = Self::from_arg_matches(&matches)?;
        match (&mut command, matches.subcommand()) {
            (Command::Generate(generate), Some((_, matches))) => generate.order_prompts(matches),
            (Command::Explain(explain), Some((_, matches))) => explain.check_flags(matches)?,
            _ => {}
        }
        Ok(command)
    }
}

pub fn main() -> ExitCode {
    let outcome = match Command::read() {
        Ok(Command::Generate(generate)) => generate.launch(),
        Ok(Command::Chat(chat)) => chat.launch(),
        #[cfg(feature = "serve")]
        Ok(Command::Serve(serve)) => serve.launch(),
        Ok(Command::Train(train)) => train.launch(),
        Ok(Command::Eval(eval)) => eval.launch(),
        Ok(Command::Export(export)) => export.launch(),
        Ok(Command::Explain(explain)) => explain.run(),
        Ok(Command::Links(links)) => links.run(),
        Ok(Command::Doctor(doctor)) => doctor.run(),
        Err(usage) => return report_usage(&usage),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.to_string().starts_with(output::READER_LEFT) => ExitCode::FAILURE,
        Err(error) => {
            let _nobody_reads = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Prints help or a mistake in the flags once, however many processes a launcher started.
fn report_usage(usage: &clap::Error) -> ExitCode {
    let printed = Launch::new("all=*").device(shardstep::Device::Cpu).run(|job| {
        if job.rank() == 0 {
            usage.print().ok();
        }
        Ok(())
    });
    if printed.is_err() {
        usage.print().ok();
    }
    if usage.use_stderr() { ExitCode::from(USAGE_FAILURE) } else { ExitCode::SUCCESS }
}
