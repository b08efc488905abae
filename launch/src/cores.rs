//! Sharing a host's cores among its ranks.

use std::{fs, num::NonZero, thread};

/// The cores that this thread may run on, as text. Ranks on one host with equal texts compete for them.
pub(crate) fn allowed() -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or_default().trim().into()
}

/// How many whole cores each of `rivals` ranks gets. Zero if they outnumber the cores.
pub(crate) fn share(rivals: usize) -> usize {
    thread::available_parallelism().map_or(1, NonZero::get) / rivals
}
