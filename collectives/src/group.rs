//! The members of a group, as one of them sees it.

use crate::{Endpoint, Error, Result};

/// A checked list of ranks that includes this one.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// Each member's rank in the job.
    pub ranks: Vec<usize>,
    /// This rank's position in `ranks`.
    pub member: usize,
}

impl Group {
    pub fn new(endpoint: &Endpoint, ranks: &[usize]) -> Result<Self> {
        let invalid = |reason: String| Error::Invalid(format!("the group {ranks:?} {reason}"));
        let mut seen = vec![false; endpoint.size()];
        for &rank in ranks {
            match seen.get_mut(rank) {
                None => return Err(invalid(format!("does not fit a job of {} ranks", endpoint.size()))),
                Some(true) => return Err(invalid(format!("lists rank {rank} twice"))),
                Some(seen) => *seen = true,
            }
        }
        let member = ranks.iter().position(|&rank| rank == endpoint.rank());
        let member = member.ok_or_else(|| invalid(format!("lacks this rank, {}", endpoint.rank())))?;
        Ok(Group { ranks: ranks.to_vec(), member })
    }
}
