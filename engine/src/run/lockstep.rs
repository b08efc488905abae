//! Keeps the ranks at the same point of the same program.

use std::{
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
};

use super::pool::Pool;
use crate::{Error, Result};

/// A hash that is equal on all ranks for equal values.
pub(super) fn digest(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Lines that spell out what a digest covers. They are made only if ranks disagree.
pub(super) type Details<'a> = &'a dyn Fn() -> Vec<String>;

impl Pool {
    /// Checks that all ranks are at `action` with the same `digest`.
    pub fn agree(&self, action: &str, digest: u64, details: Details) -> Result {
        self.agree_and_vote(action, digest, false, details).map(drop)
    }

    /// As [`Pool::agree`], and tells from the same exchange whether any rank's `vote` is true.
    pub fn agree_and_vote(&self, action: &str, digest: u64, vote: bool, details: Details) -> Result<bool> {
        let digest = digest.to_le_bytes();
        let all = self.ranks.all_gather(action, &[&[vote.into()][..], &digest].concat())?;
        let Some(other) = all.iter().position(|message| message[1..] != all[0][1..]) else {
            return Ok(all.iter().any(|message| message[0] != 0));
        };
        let texts = self.ranks.all_gather(action, details().join("\n").as_bytes())?;
        let difference =
            difference(&String::from_utf8_lossy(&texts[0]), other, &String::from_utf8_lossy(&texts[other]));
        Err(Error::new(format!("ranks 0 and {other} disagree in {action}: {difference}")))
    }

    /// Does `work`, which may take one rank far longer than another, and then waits for all without a
    /// deadline. If it fails on any rank, it does so on all.
    pub fn slowly<T>(&self, action: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = work();
        let all = self.share(action, result.as_ref().map(|_| "").map_err(Error::to_string));
        let value = result?;
        all.map(|_| value)
    }

    /// Does `work` on rank 0 alone, however long it takes, and gives all ranks its text or its error.
    pub fn on_first_rank<E: Display>(&self, work: impl FnOnce() -> Result<String, E>) -> Result<String> {
        let result = if self.rank() == 0 { work() } else { Ok(String::new()) };
        self.share("work on the first rank", result.as_deref().map_err(E::to_string))
    }

    /// The error of the lowest rank that has one, or else rank 0's text.
    fn share(&self, action: &str, result: Result<&str, String>) -> Result<String> {
        let text = result.as_deref().unwrap_or_else(String::as_str);
        let message = [&[result.is_err().into()], text.as_bytes()].concat();
        let all = self.ranks.patiently(|| self.ranks.all_gather(action, &message))?;
        let text = |message: &[u8]| String::from_utf8_lossy(&message[1..]).into_owned();
        match all.iter().find(|message| message[0] != 0) {
            Some(failure) => Err(Error::new(text(failure))),
            None => Ok(text(&all[0])),
        }
    }
}

/// The first line in which the details of rank 0 and of rank `other` differ.
fn difference(first: &str, other: usize, second: &str) -> String {
    let (mut first, mut second) = (first.lines(), second.lines());
    loop {
        match (first.next(), second.next()) {
            (None, None) => return "their details look alike, but are not".into(),
            (a, b) if a == b => {}
            (a, b) => {
                let [a, b] = [a, b].map(|line| line.unwrap_or("nothing more"));
                return format!("rank 0 has {a}, but rank {other} has {b}");
            }
        }
    }
}
