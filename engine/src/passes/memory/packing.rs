//! Packs live ranges into an arena: in the order of their births or, where that leaves fewer gaps, from the largest down.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Range,
};

/// The time to pack from the largest down grows with the square of their number.
const MOST_REPACKED: usize = 4096;

/// Bytes that are in use for a while.
#[derive(Clone, Copy)]
pub(super) struct LiveRange {
    pub bytes: usize,
    /// The first and the last instruction that use them.
    pub first: usize,
    pub last: usize,
}

/// The start of each of `ranges`, which are in the order of their births, and the arena's size.
/// The error is the position of one that no address can reach the end of.
pub(super) fn pack(ranges: &[LiveRange]) -> Result<(Vec<usize>, usize), usize> {
    let (mut gaps, mut live, mut starts) =
        (Gaps::new(), BinaryHeap::<Reverse<(usize, usize)>>::new(), Vec::new());
    for (id, new) in ranges.iter().enumerate() {
        while let Some(&Reverse((_, old))) = live.peek().filter(|next| next.0.0 < new.first) {
            live.pop();
            gaps.free(starts[old]..starts[old] + ranges[old].bytes);
        }
        starts.push(if new.bytes == 0 { 0 } else { gaps.take(new.bytes).ok_or(id)? });
        live.extend((new.bytes > 0).then_some(Reverse((new.last, id))));
    }
    let end = starts.iter().zip(ranges).map(|(start, range)| start + range.bytes).max().unwrap_or(0);
    Ok(from_largest(ranges, end).unwrap_or((starts, end)))
}

/// The free parts of an arena without an end.
struct Gaps {
    /// The end of each, by its start.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_length: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn new() -> Self {
        Gaps { ends: [(0, usize::MAX)].into(), by_length: [(usize::MAX, 0)].into() }
    }

    fn add(&mut self, gap: Range<usize>) {
        self.ends.insert(gap.start, gap.end);
        self.by_length.insert((gap.len(), gap.start));
    }

    /// Removes the gap at `start`, if there is one, and gives its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.ends.remove(&start).inspect(|end| _ = self.by_length.remove(&(end - start, start)))
    }

    /// The start of the tightest gap that holds `bytes`, which are then no longer free.
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(_, start) = self.by_length.range((bytes, 0)..).next()?;
        let rest = start + bytes..self.remove(start)?;
        if !rest.is_empty() {
            self.add(rest);
        }
        Some(start)
    }

    fn free(&mut self, Range { mut start, end }: Range<usize>) {
        if let Some((&before, _)) = self.ends.range(..start).next_back().filter(|gap| *gap.1 == start) {
            self.remove(before);
            start = before;
        }
        let end = self.remove(end).unwrap_or(end);
        self.add(start..end);
    }
}

/// As [`pack`], if that gives a smaller arena than `limit`.
fn from_largest(ranges: &[LiveRange], limit: usize) -> Option<(Vec<usize>, usize)> {
    if ranges.len() > MOST_REPACKED {
        return None;
    }
    let mut order = Vec::from_iter(0..ranges.len());
    order.sort_by_key(|&id| Reverse(ranges[id].bytes));
    // In the order of their starts.
    let mut placed: Vec<(Range<usize>, usize)> = Vec::new();
    for id in order {
        let (new, mut start) = (ranges[id], 0usize);
        let meets = |old: &LiveRange| old.first <= new.last && new.first <= old.last;
        for (taken, _) in placed.iter().filter(|(_, old)| meets(&ranges[*old])) {
            if start.saturating_add(new.bytes) <= taken.start {
                break;
            }
            start = start.max(taken.end);
        }
        let end = start.checked_add(new.bytes).filter(|&end| end < limit)?;
        placed.insert(placed.partition_point(|(taken, _)| taken.start < start), (start..end, id));
    }
    let mut starts = vec![0; ranges.len()];
    placed.iter().for_each(|(taken, id)| starts[*id] = taken.start);
    Some((starts, placed.iter().map(|(taken, _)| taken.end).max().unwrap_or(0)))
}
