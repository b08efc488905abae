//! Which tokens each step takes. It reads no clock and no device, so all ranks come to the same schedule.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use super::{
    pages::Pool,
    request::Prompt,
    sequence::{Hasher, Sequence},
    workload::Workload,
};
use crate::decoder::paged::PAGE;

/// A sequence's place in the order of arrival. Unlike its id, that is never used again.
pub(super) type Ticket = u64;

/// What one lane does in a step.
pub(super) struct Share {
    /// Each of these reads one token.
    pub decoding: Vec<Piece>,
    pub reading: Vec<Piece>,
}

pub(super) struct Piece {
    pub ticket: Ticket,
    pub positions: Range<usize>,
}

pub(super) struct Lane {
    pub pools: Vec<Pool>,
    /// The oldest comes first.
    running: Vec<Ticket>,
    free_seats: Vec<usize>,
}

pub(super) struct Scheduler {
    work: Workload,
    /// With several, each works on other sequences, and a token must reach the host before a step can read it.
    stages: usize,
    /// No page has a recurrent state, so a model with such states gets no hasher, and shares no prefixes.
    hasher: Option<Hasher>,
    pub sequences: HashMap<Ticket, Sequence>,
    tickets: HashMap<usize, Ticket>,
    next_ticket: Ticket,
    waiting: BTreeSet<Ticket>,
    pub lanes: Vec<Lane>,
    pub preemptions: u64,
    pub cached_tokens: u64,
}

impl Share {
    pub fn read_tokens(&self) -> usize {
        self.reading.iter().map(|piece| piece.positions.len()).sum()
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.decoding.iter().chain(&self.reading)
    }
}

impl Scheduler {
    pub fn new(work: Workload, stages: usize) -> Self {
        let lane = |_| Lane {
            pools: work.windows().into_iter().map(|window| Pool::new(window, work.pages(window))).collect(),
            running: Vec::new(),
            free_seats: (1..=work.seats).rev().collect(),
        };
        Scheduler {
            lanes: (0..work.lanes).map(lane).collect(),
            hasher: (!work.is_recurrent()).then(Hasher::default),
            work,
            stages,
            sequences: HashMap::new(),
            tickets: HashMap::new(),
            next_ticket: 0,
            waiting: BTreeSet::new(),
            preemptions: 0,
            cached_tokens: 0,
        }
    }

    pub fn ticket(&self, id: usize) -> Option<Ticket> {
        self.tickets.get(&id).copied()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.sequences.len() - self.waiting()
    }

    pub fn add(&mut self, id: usize, prompt: Prompt, length: usize) {
        self.next_ticket += 1;
        self.tickets.insert(id, self.next_ticket);
        self.waiting.insert(self.next_ticket);
        self.sequences.insert(self.next_ticket, Sequence::new(id, prompt, length));
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.unseat(ticket);
        self.waiting.remove(&ticket);
        self.sequences.remove(&ticket).map(|sequence| self.tickets.remove(&sequence.id));
    }

    /// Lets no later sequence use what the cache holds now, as some of that is not finite.
    pub fn forget_prefixes(&mut self) {
        self.sequences.values_mut().for_each(Sequence::withhold);
        self.lanes.iter_mut().flat_map(|lane| &mut lane.pools).for_each(Pool::forget_prefixes);
    }

    /// The share of each lane in the next step. Those that decode come first, and prompts fill what is left.
    pub fn next(&mut self) -> Vec<Share> {
        let preemptions = self.preemptions;
        let mut shares = Vec::from_iter(
            (0..self.lanes.len()).map(|lane| Share { decoding: self.decode(lane), reading: Vec::new() }),
        );
        let room = self.work.chunk - shares.iter().map(|share| share.decoding.len()).max().unwrap_or(0);
        let mut are_open = Vec::new();
        for (lane, share) in shares.iter_mut().enumerate() {
            let unread = Vec::from_iter(
                self.lanes[lane].running.iter().copied().filter(|ticket| self.sequences[ticket].unread() > 1),
            );
            are_open.push(unread.into_iter().all(|ticket| self.read(ticket, share, room)));
        }
        while self.preemptions == preemptions
            && let Some((ticket, lane)) = self.admit(&are_open)
        {
            are_open[lane] = self.read(ticket, &mut shares[lane], room);
        }
        shares
    }

    /// Notes that a step will choose the token after `piece`, if that ends at the last one.
    pub fn expect(&mut self, piece: &Piece) -> bool {
        let sequence =
            self.sequences.get_mut(&piece.ticket).filter(|sequence| piece.positions.end == sequence.len());
        sequence.map(|sequence| sequence.pending += 1).is_some()
    }

    fn is_long(&self, sequence: &Sequence) -> bool {
        self.work.config.long_past().is_some_and(|past| sequence.len() > past)
    }

    fn parts(&mut self, ticket: Ticket) -> Option<(&mut Sequence, &mut Lane)> {
        let sequence = self.sequences.get_mut(&ticket)?;
        let lane = &mut self.lanes[sequence.lane];
        Some((sequence, lane))
    }

    fn unseat(&mut self, ticket: Ticket) {
        let Some((sequence, lane)) = self.parts(ticket).filter(|(sequence, _)| sequence.seat != 0) else {
            return;
        };
        lane.running.retain(|&other| other != ticket);
        lane.free_seats.push(sequence.seat);
        sequence.stop(&mut lane.pools);
        self.waiting.insert(ticket);
    }

    /// If pages run out, the youngest sequences give up theirs, and are read again later.
    fn decode(&mut self, lane: usize) -> Vec<Piece> {
        for ticket in self.lanes[lane].running.clone() {
            let is_long = self.is_long(&self.sequences[&ticket]);
            let Some(sequence) = self.sequences.get_mut(&ticket) else { continue };
            if sequence.is_long != is_long && sequence.unread() > 0 {
                // Its keys were turned by other frequencies.
                self.unseat(ticket);
                continue;
            }
            sequence.hash(self.hasher.as_ref(), sequence.is_long);
            sequence.publish(&mut self.lanes[lane].pools);
            sequence.slide(&mut self.lanes[lane].pools);
        }
        let (mut pieces, mut at, is_piped) = (Vec::new(), 0, self.stages > 1);
        let most = self.lanes[lane].running.len().div_ceil(self.stages);
        while pieces.len() < most
            && let Some(&ticket) = self.lanes[lane].running.get(at)
            && let Some((sequence, lane)) = self.parts(ticket)
        {
            if sequence.unread() == 1 && !(is_piped && sequence.pending > 0) {
                if sequence.grow(&mut lane.pools, 1) == 0 {
                    let youngest = lane.running[lane.running.len() - 1];
                    self.unseat(youngest);
                    self.preemptions += 1;
                    continue;
                }
                pieces.push(Piece { ticket, positions: sequence.read..sequence.read + 1 });
                sequence.read += 1;
            }
            at += 1;
        }
        pieces
    }

    /// Adds a chunk of a prompt to `share`, whose chunks have `room` for so many tokens. Tells whether another could follow.
    fn read(&mut self, ticket: Ticket, share: &mut Share, room: usize) -> bool {
        // Only the first chunk may see much more than itself.
        let keys = |piece: &Piece, pool: &Pool| piece.positions.end - pool.first_seen(piece.positions.start);
        let (sequence, left) = (&self.sequences[&ticket], room - share.read_tokens());
        let mut piece =
            Piece { ticket, positions: sequence.read..sequence.read + sequence.unread().min(left) };
        let fits = self.lanes[sequence.lane].pools.iter().all(|pool| {
            share.reading.iter().chain([&piece]).map(|piece| keys(piece, pool)).sum::<usize>()
                <= self.work.read_keys(pool.window)
        });
        let Some((sequence, lane)) = self.parts(ticket).filter(|_| fits) else { return false };
        sequence.read += sequence.grow(&mut lane.pools, piece.positions.len());
        // A step writes all keys before it reads any, so a later chunk of this step may use these.
        sequence.publish(&mut lane.pools);
        piece.positions.end = sequence.read;
        let is_whole = sequence.unread() == 0;
        share.reading.extend(Some(piece).filter(|piece| !piece.positions.is_empty()));
        is_whole && share.read_tokens() < room
    }

    /// Seats the sequence that has waited longest in the emptiest lane that is open, if any has pages for all its tokens.
    fn admit(&mut self, are_open: &[bool]) -> Option<(Ticket, usize)> {
        let ticket = *self.waiting.first().filter(|_| self.running() < self.work.limits.running)?;
        let is_long = self.is_long(&self.sequences[&ticket]);
        let sequence = self.sequences.get_mut(&ticket).filter(|sequence| sequence.pending == 0)?;
        sequence.hash(self.hasher.as_ref(), is_long);
        let offer = |(number, lane): (usize, &Lane)| {
            let found =
                (are_open[number] && !lane.free_seats.is_empty()).then(|| sequence.found(&lane.pools))?;
            let has_room = |pool: &Pool| {
                let revived =
                    sequence.shared(pool, found).filter(|&page| page != 0 && pool.is_free(page)).count();
                let unread = (sequence.len() - found * PAGE).min(pool.window.unwrap_or(usize::MAX));
                // Each of the others will soon need a page.
                lane.running.is_empty()
                    || revived + unread.div_ceil(PAGE) + lane.running.len() / 4 <= pool.free()
            };
            lane.pools.iter().all(has_room).then_some((lane.running.len(), std::cmp::Reverse(found), number))
        };
        let (_, std::cmp::Reverse(found), number) = self.lanes.iter().enumerate().filter_map(offer).min()?;
        let lane = &mut self.lanes[number];
        (sequence.lane, sequence.seat) = (number, lane.free_seats.pop()?);
        self.cached_tokens += if sequence.cached.is_none() { (found * PAGE) as u64 } else { 0 };
        sequence.start(&mut lane.pools, found);
        lane.running.push(ticket);
        self.waiting.remove(&ticket);
        Some((ticket, number))
    }
}
