//! Collectives on host memory, as messages between the members. Threads and MPI share this code.

use std::{ops::Range, rc::Rc};

use crate::{
    Collective, Element, Endpoint, Error, Piece, Reduce, Result,
    collective::{Route, Routes},
    element::reduce,
    group::Group,
    mailbox::{Kind, Message},
};

/// From this size on, an all-reduce saves more by sharing out the work than a second round costs.
const TWO_ROUND_BYTES: usize = 64 << 10;

/// A group of ranks that exchange host memory. Ranks that share several groups use them in one order.
pub struct HostGroup {
    endpoint: Rc<Endpoint>,
    group: Group,
    name: String,
}

impl HostGroup {
    /// The group of `ranks`, which include this one. All its members list them in the same order.
    pub fn new(endpoint: &Rc<Endpoint>, ranks: &[usize]) -> Result<Self> {
        let group = Group::new(endpoint, ranks)?;
        Ok(HostGroup { endpoint: Rc::clone(endpoint), group, name: format!("ranks {ranks:?}") })
    }

    /// This rank's position in the group.
    pub fn member(&self) -> usize {
        self.group.member
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.group.ranks.len()
    }

    /// Runs `collective` to its end. A buffer that it does not use may be empty.
    pub fn run(&self, collective: &Collective, element: Element, input: &[u8], output: &mut [u8]) -> Result {
        let routes = collective.routes(&self.group, element, input.len(), output.len())?;
        let (name, group) = (collective.name(), &self.name);
        let call = match routes.reduce {
            Some(op) => format!("{name} ({op:?} of {element:?}) among {group}"),
            None => format!("{name} ({element:?}) among {group}"),
        };
        match *collective {
            Collective::AllReduce { op, count }
                if self.size() > 2 && count * element.bytes() >= TWO_ROUND_BYTES =>
            {
                self.reduce_in_two_rounds(op, count, element, input, output)
            }
            _ => self.exchange(&call, &routes, element, input, output),
        }
    }

    fn reduce_in_two_rounds(
        &self,
        op: Reduce,
        count: usize,
        element: Element,
        input: &[u8],
        output: &mut [u8],
    ) -> Result {
        let edge = |member: usize| (count.div_ceil(self.size()) * member).min(count);
        let piece = |member| Piece { offset: edge(member), count: edge(member + 1) - edge(member) };
        let pieces: Vec<_> = (0..self.size()).map(piece).collect();
        let mut share = vec![0; pieces[self.member()].count * element.bytes()];
        self.run(&Collective::ReduceScatter { op, pieces: pieces.clone() }, element, input, &mut share)?;
        self.run(&Collective::AllGather { pieces }, element, &share, output)
    }

    fn exchange(
        &self,
        call: &str,
        routes: &Routes,
        element: Element,
        input: &[u8],
        output: &mut [u8],
    ) -> Result {
        self.endpoint.enter(call)?;
        let own = self.send(call, &routes.sends, input);
        let receive =
            |route: &Route| (route.member != self.member()).then(|| self.receive(call, route)).transpose();
        let messages = routes.receives.iter().map(receive).collect::<Result<Vec<_>>>()?;
        self.endpoint.flush(call)?;
        let parts: Vec<_> =
            messages.iter().map(|message| message.as_ref().map_or(own, Message::payload)).collect();
        match routes.reduce {
            Some(op) => reduce(op, element, &parts, &mut output[routes.receives[0].bytes.clone()]),
            None => {
                for (route, part) in routes.receives.iter().zip(parts) {
                    output[route.bytes.clone()].copy_from_slice(part);
                }
            }
        }
        Ok(())
    }

    /// Sends the other members their pieces, and returns this member's.
    fn send<'a>(&self, call: &str, routes: &[Route], input: &'a [u8]) -> &'a [u8] {
        let mut own: &[u8] = &[];
        let mut last: Option<(&Range<usize>, Message)> = None;
        for Route { member, bytes } in routes {
            let piece = &input[bytes.clone()];
            if *member == self.member() {
                own = piece;
                continue;
            }
            // Members that get the same piece share one copy of it.
            last.take_if(|(sent, _)| *sent != bytes);
            let (_, message) = last.get_or_insert_with(|| (bytes, Message::new(Kind::Data, call, piece)));
            self.endpoint.send(self.group.ranks[*member], message.clone());
        }
        own
    }

    fn receive(&self, call: &str, route: &Route) -> Result<Message> {
        let (rank, sender) = (self.endpoint.rank(), self.group.ranks[route.member]);
        let message = self.endpoint.receive(sender, call)?;
        let (sent, expected) = (message.payload().len(), route.bytes.len());
        if sent != expected {
            let reason =
                format!("in {call}, rank {sender} sent {sent} bytes, but rank {rank} expected {expected}");
            return Err(self.endpoint.fail(Error::Invalid(reason)));
        }
        Ok(message)
    }
}
