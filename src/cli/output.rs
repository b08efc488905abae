//! Writing to standard output.

use std::io::{self, ErrorKind, Write};

use shardstep_models::Result;

/// The error when the reader has left, as `head` does. It ends the job, but needs no report.
pub const READER_LEFT: &str = "standard output was closed";

/// The words for a write to standard output that failed.
pub fn unwritable(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::BrokenPipe => READER_LEFT.to_owned(),
        _ => format!("cannot write to standard output: {error}"),
    }
}

/// Prints a whole result.
pub fn print(text: &str) -> Result {
    Ok(io::stdout().write_all(text.as_bytes()).map_err(unwritable)?)
}
