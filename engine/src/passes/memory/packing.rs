//! Packs an arena from the largest buffer down, which often leaves fewer gaps than the order of their births.

use std::{cmp::Reverse, ops::Range};

use crate::ir::kernel::BufferId;

/// The time grows with the square of their number.
const MOST_LIVE_RANGES: usize = 4096;

/// Buffers that follow each other in one place.
pub(super) struct LiveRange {
    pub buffers: Vec<BufferId>,
    pub bytes: Range<usize>,
    /// The first and the last instruction that use it.
    pub first: usize,
    pub last: usize,
}

/// Moves the live ranges if that shortens the arena, and gives its size.
pub(super) fn repack(live_ranges: &mut [LiveRange]) -> usize {
    let old_end = live_ranges.iter().map(|live| live.bytes.end).max().unwrap_or(0);
    if live_ranges.len() > MOST_LIVE_RANGES {
        return old_end;
    }
    live_ranges.sort_by_key(|live| Reverse(live.bytes.len()));
    // In the order of their starts.
    let mut placed: Vec<(Range<usize>, usize)> = Vec::new();
    for (id, new) in live_ranges.iter().enumerate() {
        let meets = |old: &LiveRange| old.first <= new.last && new.first <= old.last;
        let mut start = 0usize;
        for (taken, _) in placed.iter().filter(|(_, old)| meets(&live_ranges[*old])) {
            if start.saturating_add(new.bytes.len()) <= taken.start {
                break;
            }
            start = start.max(taken.end);
        }
        let Some(end) = start.checked_add(new.bytes.len()).filter(|&end| end < old_end) else {
            return old_end;
        };
        placed.insert(placed.partition_point(|(taken, _)| taken.start < start), (start..end, id));
    }
    let end = placed.iter().map(|(taken, _)| taken.end).max().unwrap_or(0);
    placed.into_iter().for_each(|(taken, id)| live_ranges[id].bytes = taken);
    end
}
