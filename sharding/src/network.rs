//! The order in which ranks that each hold a sorted shard merge those.

/// The rounds of Batcher's odd-even merge sort for `count` members. In a round, each of some disjoint pairs joins what it
/// has, and its first member keeps the lower half.
pub fn sorting_network(count: usize) -> Vec<Vec<[usize; 2]>> {
    let round = |(run, gap): (usize, usize)| {
        let starts = (gap % run..count).step_by(2 * gap).flat_map(|start| start..start + gap);
        let pairs = starts.map(|low| [low, low + gap]);
        pairs.filter(|&[low, high]| high < count && low / (2 * run) == high / (2 * run)).collect()
    };
    stages(count).map(round).collect()
}

/// For each round, the length of the sorted runs that are being merged, and the distance within each pair.
pub(crate) fn stages(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count.next_power_of_two().ilog2())
        .flat_map(|run| (0..=run).rev().map(move |gap| (1 << run, 1 << gap)))
}

#[cfg(test)]
mod tests {
    use super::sorting_network;

    #[test]
    fn every_list_of_zeros_and_ones_gets_sorted() {
        for count in 1..=12 {
            let rounds = sorting_network(count);
            for bits in 0..1 << count {
                let mut list = Vec::from_iter((0..count).map(|at| bits >> at & 1));
                for &[low, high] in rounds.iter().flatten() {
                    (list[low], list[high]) = (list[low] & list[high], list[low] | list[high]);
                }
                assert!(list.is_sorted(), "{count} members, from {bits:b}");
            }
        }
    }
}
