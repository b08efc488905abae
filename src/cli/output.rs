//! Writing to standard output.

use std::io::{self, ErrorKind, IsTerminal, Write};

use shardstep::models::Result;

/// The error when the reader has left, as `head` does. It ends the job, but needs no report.
pub const READER_LEFT: &str = "standard output was closed";

/// The words for a write to standard output that failed.
pub fn unwritable(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::BrokenPipe => READER_LEFT.to_owned(),
        _ => format!("cannot write to standard output: {error}"),
    }
}

/// Whether standard output may reach a terminal. A launcher passes it on, and does not say where to.
pub fn may_be_terminal() -> bool {
    io::stdout().is_terminal() || !matches!(shardstep_launch::launched_ranks(), Ok(None))
}

/// `text` with nothing that a terminal would obey. Control characters other than line feeds and tabs are spelt as
/// JSON spells them, so JSON keeps its meaning.
pub fn without_controls(text: &str) -> String {
    let spell = |character: char| match character {
        '\n' | '\t' => character.to_string(),
        _ if character.is_control() => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    text.chars().map(spell).collect()
}

/// Prints a whole result.
pub fn print(text: &str) -> Result {
    Ok(io::stdout().write_all(text.as_bytes()).map_err(unwritable)?)
}
