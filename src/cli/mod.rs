//! The command line: results on standard output, from rank 0; all else on standard error.

mod arguments;
mod doctor;
mod explain;
mod generate;
mod lines;
mod links;
mod output;
mod prompts;
mod sharing;
mod train;

use std::process::ExitCode;

use arguments::Command;
use shardstep::Launch;

const USAGE_FAILURE: u8 = 2;

pub fn main() -> ExitCode {
    let outcome = match Command::read() {
        Ok(Command::Generate(generate)) => generate.launch(),
        Ok(Command::Train(train)) => train.launch(),
        Ok(Command::Explain(explain)) => explain.run(),
        Ok(Command::Links(links)) => links.run(),
        Ok(Command::Doctor(doctor)) => doctor.run(),
        Err(usage) => return report_usage(&usage),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.to_string().starts_with(output::READER_LEFT) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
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
