//! The collectives that the suite runs.

use shardstep_collectives::{Collective, Element, Piece, Reduce};

/// Enough `f32` for two rounds on the host and for several blocks on a GPU, and a multiple of nothing.
const LARGE: usize = 20_011;

/// One collective, as all members of a group take part in it.
#[derive(Debug)]
pub struct Case {
    /// By member. One that has none sits this case out.
    pub parts: Vec<Option<Collective>>,
    pub element: Element,
    /// The number of elements in each input and output, which is more than the collective uses.
    pub length: usize,
    /// Whether the inputs include NaNs and sums that depend on their order.
    pub rough: bool,
}

impl Case {
    fn by_member(size: usize, element: Element, part: impl Fn(usize) -> Option<Collective>) -> Case {
        let parts: Vec<_> = (0..size).map(part).collect();
        let length = parts.iter().flatten().map(extent).max().unwrap() + 3;
        Case { parts, element, length, rough: false }
    }

    fn same(size: usize, element: Element, collective: Collective) -> Case {
        Case::by_member(size, element, |_| Some(collective.clone()))
    }
}

fn extent(collective: &Collective) -> usize {
    let end = |pieces: &[Piece]| pieces.iter().map(|piece| piece.offset + piece.count).max().unwrap();
    match collective {
        Collective::AllGather { pieces } | Collective::ReduceScatter { pieces, .. } => end(pieces),
        Collective::AllToAll { send, receive } => end(send).max(end(receive)),
        Collective::AllReduce { count, .. }
        | Collective::Broadcast { count, .. }
        | Collective::Send { count, .. }
        | Collective::Receive { count, .. } => *count,
    }
}

/// A piece of `count(member)` elements for each member, with `gap` elements before each.
fn pieces(size: usize, gap: usize, count: impl Fn(usize) -> usize) -> Vec<Piece> {
    let mut end = 0;
    let piece = |member| {
        let piece = Piece { offset: end + gap, count: count(member) };
        end = piece.offset + piece.count;
        piece
    };
    (0..size).map(piece).collect()
}

/// The cases for a group of `size`. Only a backend that combines members `in_order` gets rough ones.
pub fn cases(size: usize, in_order: bool) -> Vec<Case> {
    let mut cases = reductions(size, in_order);
    cases.extend(gathers_and_scatters(size));
    for (root, count) in [(0, 5), (size - 1, LARGE), (size / 2, 0)] {
        cases.push(Case::same(size, Element::F32, Collective::Broadcast { root, count }));
    }
    cases.push(all_to_all(size, Element::I32, |_, _| 8));
    cases.push(all_to_all(size, Element::U8, |from, to| (2 * from + to) % 3 * 37));
    if size > 1 {
        cases.extend([send(size, 0, size - 1, LARGE), send(size, size - 1, 0, 0), send(size, 1, 0, 1)]);
    }
    cases
}

fn reductions(size: usize, rough: bool) -> Vec<Case> {
    use Element::*;
    let all_reduce =
        |element, op, count| Case { rough, ..Case::same(size, element, Collective::AllReduce { op, count }) };
    let mut cases = Vec::from([0, 1, LARGE].map(|count| all_reduce(F32, Reduce::Sum, count)));
    for (index, element) in [U8, I32, I64, F16, BF16, F32, F64].into_iter().enumerate() {
        cases.push(all_reduce(element, Reduce::Sum, 131));
        cases.push(all_reduce(element, [Reduce::Max, Reduce::Min][index % 2], 131));
    }
    cases
}

fn gathers_and_scatters(size: usize) -> Vec<Case> {
    let mut backwards = pieces(size, 1, |member| member % 3 * 7);
    backwards.reverse();
    let layouts = [
        (Element::F32, pieces(size, 0, |_| 12)),
        (Element::F32, pieces(size, 0, |member| [LARGE / size, 0, 3][member % 3])),
        (Element::BF16, backwards),
        (Element::I64, pieces(size, 0, |_| 0)),
    ];
    let both = |(element, pieces): (Element, Vec<Piece>)| {
        let scatter = Collective::ReduceScatter { op: Reduce::Sum, pieces: pieces.clone() };
        [scatter, Collective::AllGather { pieces }].map(|collective| Case::same(size, element, collective))
    };
    layouts.into_iter().flat_map(both).collect()
}

fn all_to_all(size: usize, element: Element, count: fn(usize, usize) -> usize) -> Case {
    Case::by_member(size, element, |member| {
        let (send, receive) =
            (pieces(size, 0, |to| count(member, to)), pieces(size, 2, |from| count(from, member)));
        Some(Collective::AllToAll { send, receive })
    })
}

fn send(size: usize, from: usize, to: usize, count: usize) -> Case {
    Case::by_member(size, Element::F16, |member| match member {
        _ if member == from => Some(Collective::Send { to, count }),
        _ if member == to => Some(Collective::Receive { from, count }),
        _ => None,
    })
}
