//! The command line: results on standard output, from rank 0; all else on standard error.

mod arguments;
mod generate;
mod lines;
mod output;
mod prompts;

use std::process::ExitCode;

use arguments::{Command, Common, DType, Device};
use shardstep::Launch;

const USAGE_FAILURE: u8 = 2;

pub fn main() -> ExitCode {
    let outcome = match Command::read() {
        Ok(Command::Generate(generate)) => generate.common.launch().run(|job| generate.run(job)),
        Err(usage) => return report_usage(&usage),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.to_string() == output::READER_LEFT => ExitCode::FAILURE,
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

impl Common {
    fn launch(&self) -> Launch {
        let mut launch = Launch::new(&self.mesh);
        if let Some(ranks) = self.ranks {
            launch = launch.ranks(ranks.get());
        }
        if let Some(timeout) = self.timeout {
            launch = launch.timeout(timeout);
        }
        match self.device {
            Device::Auto => launch,
            Device::Cpu => launch.device(shardstep::Device::Cpu),
            Device::Cuda => launch.device(shardstep::Device::Cuda),
        }
    }

    fn dtype(&self) -> Option<shardstep::DType> {
        self.dtype.map(|dtype| match dtype {
            DType::F32 => shardstep::DType::F32,
            DType::Bf16 => shardstep::DType::BF16,
            DType::F16 => shardstep::DType::F16,
        })
    }
}
