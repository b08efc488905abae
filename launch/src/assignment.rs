//! Which of the GPUs that it sees each rank takes.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

/// For each rank, a position in its list of `visible` GPUs, which must not be empty.
///
/// The ranks get distinct GPUs if that is possible, and otherwise share as evenly as is: this is an optimal
/// semi-matching. Ranks that see the same GPUs take them in turn.
pub(crate) fn assign<Gpu: Copy + Eq + Hash>(visible: &[Vec<Gpu>]) -> Vec<usize> {
    let mut chosen = vec![0; visible.len()];
    let mut users = HashMap::<Gpu, Vec<usize>>::new();
    for newcomer in 0..visible.len() {
        let moves = moves(newcomer, visible, &users);
        let load = |&at: &usize| users.get(&moves[at].gpu).map_or(0, Vec::len);
        // Of all the GPUs on this augmenting path, only the last gains a user.
        let mut next = (0..moves.len()).min_by_key(load);
        while let Some(Move { rank, position, gpu, makes_room_for }) = next.map(|at| &moves[at]) {
            users.entry(visible[*rank][chosen[*rank]]).or_default().retain(|user| user != rank);
            users.entry(*gpu).or_default().push(*rank);
            (chosen[*rank], next) = (*position, *makes_room_for);
        }
    }
    chosen
}

/// A rank takes a GPU, and leaves its former one to an earlier move.
struct Move<Gpu> {
    rank: usize,
    position: usize,
    gpu: Gpu,
    makes_room_for: Option<usize>,
}

/// A move to each GPU that could bear the `newcomer`, those that displace the fewest ranks first.
fn moves<Gpu: Copy + Eq + Hash>(
    newcomer: usize,
    visible: &[Vec<Gpu>],
    users: &HashMap<Gpu, Vec<usize>>,
) -> Vec<Move<Gpu>> {
    let mut reached = HashSet::new();
    let mut moves_of = |rank: usize, makes_room_for| -> Vec<_> {
        let unreached = visible[rank].iter().enumerate().filter(|(_, gpu)| reached.insert(**gpu));
        unreached.map(|(position, &gpu)| Move { rank, position, gpu, makes_room_for }).collect()
    };
    let (mut moves, mut at) = (moves_of(newcomer, None), 0);
    while at < moves.len() {
        for &user in users.get(&moves[at].gpu).into_iter().flatten() {
            moves.extend(moves_of(user, Some(at)));
        }
        at += 1;
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word has the GPUs that a rank sees, a letter each.
    fn gpus(ranks: &str) -> String {
        let visible: Vec<Vec<_>> = ranks.split(' ').map(|word| word.chars().collect()).collect();
        assign(&visible).into_iter().zip(&visible).map(|(position, gpus)| gpus[position]).collect()
    }

    #[test]
    fn ranks_that_see_the_same_gpus_take_them_in_turn() {
        assert_eq!(gpus("abcd abcd abcd"), "abc");
        assert_eq!(gpus("ab ab ab ab ab"), "ababa");
        assert_eq!(gpus("a a a"), "aaa");
    }

    #[test]
    fn ranks_that_see_different_gpus_get_one_each() {
        assert_eq!(gpus("ab cd ab cd"), "acbd", "those closest to each socket");
        assert_eq!(gpus("abc bca cab"), "abc", "its own first, for each");
        assert_eq!(gpus("ab bc cd a"), "bcda", "the last displaces all others");
    }

    #[test]
    fn no_choice_is_more_even_for_any_four_ranks_on_four_gpus() {
        let loads = |gpus: &[usize]| {
            let mut loads = [0; 4];
            gpus.iter().for_each(|&gpu| loads[gpu] += 1);
            loads.sort_by(|a, b| b.cmp(a));
            loads
        };
        let subsets: Vec<Vec<usize>> =
            (1..16).map(|set| (0..4).filter(|gpu| set >> gpu & 1 == 1).collect()).collect();
        for case in 0..15usize.pow(4) {
            let visible = [1, 15, 225, 3375].map(|unit| subsets[case / unit % 15].clone());
            let choices = visible.iter().fold(vec![Vec::new()], |choices, gpus| {
                choices
                    .iter()
                    .flat_map(|choice| gpus.iter().map(move |&gpu| [&choice[..], &[gpu]].concat()))
                    .collect()
            });
            let ours: Vec<_> =
                assign(&visible).into_iter().zip(&visible).map(|(at, gpus)| gpus[at]).collect();
            assert_eq!(Some(loads(&ours)), choices.iter().map(|choice| loads(choice)).min(), "{visible:?}");
        }
    }
}
