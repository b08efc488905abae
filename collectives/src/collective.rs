//! What a collective moves, and its checked form as byte ranges between pairs of members.

use std::ops::Range;

use crate::{Element, Error, Reduce, Result, group::Group};

/// A run of elements in a buffer. It may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    /// The position of the first element.
    pub offset: usize,
    /// The number of elements.
    pub count: usize,
}

/// One operation from an input buffer to a distinct output buffer.
///
/// Members are numbered by their position in the group, and a list has one piece per member. Where no
/// piece is given, the elements lie at the start of the buffer. The rest of the output is left as it is.
/// All members pass equal values, except to the last three kinds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Collective {
    /// Every output gets the first `count` elements of all inputs, combined by `op`.
    AllReduce { op: Reduce, count: usize },
    /// The input of member `i` goes to `pieces[i]` of every output.
    AllGather { pieces: Vec<Piece> },
    /// The output of member `i` gets `pieces[i]` of all inputs, combined by `op`.
    ReduceScatter { op: Reduce, pieces: Vec<Piece> },
    /// Every output, the root's too, gets `count` elements of the input of `root`. No other input is read.
    Broadcast { root: usize, count: usize },
    /// `send[i]` of the input goes to member `i`, and `receive[i]` of the output comes from it.
    AllToAll { send: Vec<Piece>, receive: Vec<Piece> },
    /// `count` elements of the input go to the member `to`. This may wait until they are received.
    Send { to: usize, count: usize },
    /// `count` elements of the output come from the member `from`.
    Receive { from: usize, count: usize },
}

/// The bytes of a buffer that go to, or come from, one member.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub member: usize,
    pub bytes: Range<usize>,
}

/// One member's part in a collective. Routes are in member order, and lie inside their buffers.
/// Empty ones are kept, so that members notice when they disagree about a size.
#[derive(Debug)]
pub(crate) struct Routes {
    pub sends: Vec<Route>,
    pub receives: Vec<Route>,
    /// With this, all `receives` have the same bytes, and are combined.
    pub reduce: Option<Reduce>,
}

type Pieces = Vec<(usize, Piece)>;

impl Collective {
    /// What both ends of each route call this operation.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Collective::AllReduce { .. } => "an all-reduce",
            Collective::AllGather { .. } => "an all-gather",
            Collective::ReduceScatter { .. } => "a reduce-scatter",
            Collective::Broadcast { .. } => "a broadcast",
            Collective::AllToAll { .. } => "an all-to-all",
            Collective::Send { .. } | Collective::Receive { .. } => "a send and receive",
        }
    }

    /// Checks this operation against a group and the sizes, in bytes, of the two buffers.
    pub(crate) fn routes(
        &self,
        group: &Group,
        element: Element,
        input: usize,
        output: usize,
    ) -> Result<Routes> {
        let (sends, receives) = self.pieces(group)?;
        let own = |pieces: &Pieces| pieces.iter().find(|p| p.0 == group.member).map(|p| p.1.count);
        if own(&sends) != own(&receives) {
            return Err(self.invalid("a member must receive from itself just what it sends to itself".into()));
        }
        let reduce = match *self {
            Collective::AllReduce { op, .. } | Collective::ReduceScatter { op, .. } => Some(op),
            _ => None,
        };
        let sends = self.in_bytes(sends, element, input, "input")?;
        let receives = self.in_bytes(receives, element, output, "output")?;
        if reduce.is_none() && overlap(&receives) {
            return Err(self.invalid("pieces of the output overlap".into()));
        }
        Ok(Routes { sends, receives, reduce })
    }

    fn pieces(&self, group: &Group) -> Result<(Pieces, Pieces)> {
        let size = group.ranks.len();
        let start = |count| Piece { offset: 0, count };
        let all = |count| (0..size).map(|member| (member, start(count))).collect::<Pieces>();
        let listed = |pieces: &[Piece]| match pieces.len() {
            length if length == size => Ok(pieces.iter().copied().enumerate().collect::<Pieces>()),
            length => Err(self.invalid(format!("{length} pieces were given for {size} members"))),
        };
        let known = |member: usize| match member < size {
            true => Ok(member),
            false => Err(self.invalid(format!("a group of {size} has no member {member}"))),
        };
        Ok(match self {
            Collective::AllReduce { count, .. } => (all(*count), all(*count)),
            Collective::AllGather { pieces } => {
                let receives = listed(pieces)?;
                (all(pieces[group.member].count), receives)
            }
            Collective::ReduceScatter { pieces, .. } => (listed(pieces)?, all(pieces[group.member].count)),
            Collective::Broadcast { root, count } => {
                let mut receives = all(0);
                receives[known(*root)?].1.count = *count;
                (all(if *root == group.member { *count } else { 0 }), receives)
            }
            Collective::AllToAll { send, receive } => (listed(send)?, listed(receive)?),
            Collective::Send { to, count } => (vec![(known(*to)?, start(*count))], vec![]),
            Collective::Receive { from, count } => (vec![], vec![(known(*from)?, start(*count))]),
        })
    }

    fn in_bytes(&self, pieces: Pieces, element: Element, length: usize, buffer: &str) -> Result<Vec<Route>> {
        let size = element.bytes();
        let route = |(member, Piece { offset, count })| match offset.checked_add(count) {
            _ if count == 0 => Ok(Route { member, bytes: 0..0 }),
            Some(end) if end <= length / size => Ok(Route { member, bytes: offset * size..end * size }),
            _ => Err(self.invalid(format!(
                "{count} elements at offset {offset} do not fit the {buffer}, which holds {}",
                length / size
            ))),
        };
        pieces.into_iter().map(route).collect()
    }

    fn invalid(&self, reason: String) -> Error {
        Error::Invalid(format!("in {}, {reason}", self.name()))
    }
}

fn overlap(routes: &[Route]) -> bool {
    let mut ranges: Vec<_> =
        routes.iter().map(|route| &route.bytes).filter(|bytes| !bytes.is_empty()).collect();
    ranges.sort_by_key(|bytes| bytes.start);
    ranges.windows(2).any(|pair| pair[0].end > pair[1].start)
}
