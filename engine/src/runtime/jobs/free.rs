//! How much memory the ranks have left.

use sysinfo::System;

use crate::{
    error::Result,
    runtime::pools::lockstep::{Lockstep, digest},
};

const ACTION: &str = "a look at the free memory";

pub(super) fn least_share(ranks: &Lockstep) -> Result<usize> {
    ranks.barrier(ACTION)?;
    let words = match ranks.gpu() {
        Some(gpu) => [gpu.free_bytes()? as u64, digest(&gpu.properties().uuid)],
        None => [
            of_host(),
            (0..ranks.size()).position(|rank| ranks.share_a_host(rank, ranks.index())).unwrap_or(0) as u64,
        ],
    };
    let all = ranks.share_words(ACTION, words.into_iter())?;
    let share = |own: &Vec<u64>| own[0] as usize / all.iter().filter(|other| other[1] == own[1]).count();
    Ok(all.iter().map(share).min().unwrap_or(0))
}

/// A container's limit counts too. The files that it has cached make way when memory is needed.
fn of_host() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let of_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    of_container.into_iter().fold(system.available_memory(), u64::min)
}
