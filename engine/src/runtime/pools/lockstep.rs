//! Keeps the ranks at the same point of the same program.

use std::{
    collections::HashMap,
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Deref,
    rc::Rc,
};

use shardstep_launch::Rank;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};

/// A hash that is equal on all ranks for equal values.
pub(crate) fn digest(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Lines that spell out what a digest covers. They are made only if ranks disagree.
pub(super) type Details<'a> = &'a dyn Fn() -> Vec<String>;

/// Values that the user gave a rank, and that other ranks must have been given too.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// For a shard, the lowest rank that holds it. Otherwise [`Claim::WHOLE`].
    part: u64,
    hash: u64,
}

impl Claim {
    const WHOLE: u64 = u64::MAX;

    /// `None` if there is no other rank.
    pub fn new(ranks: &Lockstep, first_replica: Option<usize>, bytes: &[u8]) -> Option<Claim> {
        let part = first_replica.map_or(Claim::WHOLE, |rank| rank as u64);
        (ranks.size() > 1).then(|| Claim { part, hash: xxh3_64(bytes) })
    }
}

/// What a rank brings to an agreement.
pub(crate) struct Stance<'a> {
    pub digest: u64,
    pub details: Details<'a>,
    pub vote: bool,
    /// Each with the position of its array. Ranks may have different ones.
    pub claims: &'a [(usize, Claim)],
    /// Words for the array at a position.
    pub name: &'a dyn Fn(usize) -> String,
}

impl<'a> Stance<'a> {
    pub fn new(digest: u64, details: Details<'a>) -> Self {
        Stance { digest, details, vote: false, claims: &[], name: &|_| "the array".into() }
    }
}

/// A rank, with the exchanges by which it checks that the others do as it does.
pub(crate) struct Lockstep(pub Rc<Rank>);

impl Deref for Lockstep {
    type Target = Rank;

    fn deref(&self) -> &Rank {
        &self.0
    }
}

impl Lockstep {
    /// Checks that all ranks are at `action` with the same `digest`.
    pub(crate) fn agree(&self, action: &str, digest: u64, details: Details) -> Result {
        self.agree_on(action, &Stance::new(digest, details)).map(drop)
    }

    /// Checks that all ranks are at `action` with the same `lines`.
    pub(crate) fn agree_on_lines(&self, action: &str, lines: &[String]) -> Result {
        self.agree(action, digest(lines), &|| lines.to_vec())
    }

    /// As [`Lockstep::agree`]. The same exchange compares the claims, and tells whether any rank's vote is true.
    pub(crate) fn agree_on(&self, action: &str, stance: &Stance) -> Result<bool> {
        let _span = tracing::debug_span!("agree", rank = self.index()).entered();
        let claims = stance.claims.iter().flat_map(|(at, claim)| [*at as u64, claim.part, claim.hash]);
        let all = self.share_words(action, [stance.digest, stance.vote.into()].into_iter().chain(claims))?;
        let disagree = |ranks: [usize; 2], how: String| {
            Err(Error::new(format!("ranks {} and {} disagree in {action}: {how}", ranks[0], ranks[1])))
        };
        if let Some(other) = all.iter().position(|words| words[0] != all[0][0]) {
            let texts = self.all_gather(action, (stance.details)().join("\n").as_bytes())?;
            let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&texts[rank]));
            let how = difference(first.lines(), second.lines())
                .map(|[a, b]| format!("rank 0 has {a}, but rank {other} has {b}"));
            return disagree([0, other], how.unwrap_or("their details look alike, but are not".into()));
        }
        let mut seen = HashMap::new();
        for (rank, words) in all.iter().enumerate() {
            for &[at, part, hash] in words[2..].as_chunks().0 {
                let (first, expected) = *seen.entry((at, part)).or_insert((rank, hash));
                if hash != expected {
                    let why = match part {
                        Claim::WHOLE => "the whole array on each. `array_from_shard` takes a rank's own part",
                        _ => "the same shard on both",
                    };
                    let name = (stance.name)(at as usize);
                    return disagree(
                        [first, rank],
                        format!("they have different values for {name}, which is {why}"),
                    );
                }
            }
        }
        Ok(all.iter().any(|words| words[1] != 0))
    }

    /// Every rank's `words`.
    pub(crate) fn share_words(
        &self,
        action: &str,
        words: impl Iterator<Item = u64>,
    ) -> Result<Vec<Vec<u64>>> {
        let all = self.all_gather(action, &words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
        Ok(all
            .iter()
            .map(|bytes| bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
            .collect())
    }

    /// Does `work`, which may take one rank far longer than another, and then waits for all without a
    /// deadline. If it fails on any rank, it does so on all. The ranks must just have met, or one that had
    /// stalled before this would be waited for as well.
    pub(crate) fn slowly<T>(&self, action: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = work();
        let all = self.share(action, result.as_ref().map(|_| "").map_err(Error::to_string))?;
        match all.iter().enumerate().find_map(|(rank, outcome)| Some((rank, outcome.clone().err()?))) {
            Some((rank, error)) if all.iter().any(Result::is_ok) => {
                Err(Error::new(format!("on rank {rank}: {error}")))
            }
            Some((_, error)) => Err(error),
            None => result,
        }
    }

    /// Does `work` on rank 0 alone, however long it takes, and gives all ranks its text or its error.
    pub(crate) fn on_first_rank<E: Display>(
        &self,
        work: impl FnOnce() -> Result<String, E>,
    ) -> Result<String> {
        const ACTION: &str = "work on the first rank";
        self.barrier(ACTION)?;
        let result = if self.index() == 0 { work() } else { Ok(String::new()) };
        self.share(ACTION, result.as_deref().map_err(E::to_string))?.swap_remove(0)
    }

    /// As [`Lockstep::on_first_rank`], for work that gives no text.
    pub(crate) fn do_on_first_rank<E: Display>(&self, work: impl FnOnce() -> Result<(), E>) -> Result {
        self.on_first_rank(|| work().map(|()| String::new())).map(drop)
    }

    /// Every rank's `result`.
    fn share(&self, action: &str, result: Result<&str, String>) -> Result<Vec<Result<String>>> {
        let text = result.as_deref().unwrap_or_else(String::as_str);
        let message = [&[result.is_err().into()], text.as_bytes()].concat();
        let all = self.patiently(|| self.all_gather(action, &message))?;
        let read = |message: &Vec<u8>| {
            let text = String::from_utf8_lossy(&message[1..]).into_owned();
            if message[0] == 0 { Ok(text) } else { Err(Error::new(text)) }
        };
        Ok(all.iter().map(read).collect())
    }
}

/// The first lines in which two descriptions differ.
pub(crate) fn difference<'a>(
    mut first: impl Iterator<Item = &'a str>,
    mut second: impl Iterator<Item = &'a str>,
) -> Option<[&'a str; 2]> {
    loop {
        match (first.next(), second.next()) {
            (None, None) => return None,
            (a, b) if a == b => {}
            (a, b) => return Some([a, b].map(|line| line.unwrap_or("nothing more"))),
        }
    }
}
