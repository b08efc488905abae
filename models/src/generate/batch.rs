//! From the lanes' shares of a step to the arrays that it takes.

use shardstep::ndarray::{Array2, Array3, ArrayD};

use super::{
    forward::{ID, Inputs, LENGTH, POSITION, SEAT, fields_of},
    scheduler::{Scheduler, Share, Ticket},
    workload::{Tier, Workload},
};
use crate::decoder::paged::PAGE;

/// Lanes are padded to one length with zeros, which make a token that sees nothing and writes where nothing is read.
pub(super) struct Batch {
    tokens: ArrayD<i64>,
    pages: Vec<ArrayD<i64>>,
    slots: Vec<ArrayD<i64>>,
    answering: ArrayD<i64>,
    ends: ArrayD<i64>,
    decoding: usize,
    keys: usize,
    pub prompt_tokens: usize,
    /// In each lane, the sequences that get a token.
    pub answers: Vec<Vec<Ticket>>,
}

impl Batch {
    /// Nothing but padding.
    pub fn empty(work: &Workload) -> Self {
        let (list, pools) = (padded(&vec![Vec::new(); work.lanes]), work.windows().len());
        Batch {
            tokens: Array3::zeros((work.lanes, fields_of(pools)[0], 1)).into_dyn(),
            pages: vec![list.clone(); pools],
            slots: vec![list.clone(); pools],
            answering: list.clone(),
            ends: list,
            decoding: 0,
            keys: 1,
            prompt_tokens: 0,
            answers: vec![Vec::new(); work.lanes],
        }
    }

    pub fn of(scheduler: &mut Scheduler, shares: &[Share]) -> Self {
        let most = |count: fn(&Share) -> usize| shares.iter().map(count).max().unwrap_or(0);
        let (decoding, pools) = (most(|share| share.decoding.len()), scheduler.lanes[0].pools.len());
        let mut tokens =
            Array3::zeros((shares.len(), fields_of(pools)[0], decoding + most(Share::read_tokens)));
        let lists = vec![Vec::new(); shares.len()];
        let (mut pages, mut slots, mut answering) =
            (vec![lists.clone(); pools], vec![lists.clone(); pools], lists);
        let (mut keys, mut answers, mut ends) = (1, vec![Vec::new(); shares.len()], answering.clone());
        let mut prompt_tokens = 0;
        for (lane, share) in shares.iter().enumerate() {
            let mut next = 0;
            for (number, piece) in share.pieces().enumerate() {
                let (sequence, decodes) =
                    (&scheduler.sequences[&piece.ticket], number < share.decoding.len());
                next = if decodes { next } else { next.max(decoding) };
                let places = || piece.positions.clone().zip(next..);
                for (position, at) in places() {
                    tokens[[lane, ID, at]] = sequence.prompt.ids.get(position).map_or(-1, |&id| id.into());
                    for (field, value) in
                        [(POSITION, position), (LENGTH, sequence.len()), (SEAT, sequence.seat)]
                    {
                        tokens[[lane, field, at]] = value as i64;
                    }
                }
                for (index, pool) in scheduler.lanes[lane].pools.iter().enumerate() {
                    let seen = pool.first_seen(piece.positions.start)..piece.positions.end;
                    // Where the first position that it sees comes to lie in the list.
                    let start = if decodes {
                        pages[index][lane].len() * PAGE + seen.start % PAGE
                    } else {
                        slots[index][lane].len()
                    };
                    for (position, at) in places() {
                        let [first, end] =
                            [pool.first_seen(position), position + 1].map(|own| own - seen.start + start);
                        for (field, value) in
                            fields_of(index).into_iter().zip([sequence.slot(index, position), first, end])
                        {
                            tokens[[lane, field, at]] = value as i64;
                        }
                    }
                    match decodes {
                        true => pages[index][lane]
                            .extend(sequence.pages(index, seen).iter().map(|&page| i64::from(page))),
                        false => slots[index][lane]
                            .extend(seen.map(|position| sequence.slot(index, position) as i64)),
                    }
                }
                keys = if decodes { keys.max(piece.positions.end) } else { keys };
                prompt_tokens +=
                    (piece.positions.start..piece.positions.end.min(sequence.prompt_length)).len();
                next += piece.positions.len();
                ends[lane].extend((!decodes).then(|| (next - decoding) as i64));
                if scheduler.expect(piece) {
                    answering[lane].push(next as i64 - 1);
                    answers[lane].push(piece.ticket);
                }
            }
        }
        let [pages, slots] = [pages, slots].map(|pools| pools.iter().map(|lists| padded(lists)).collect());
        Batch {
            tokens: tokens.into_dyn(),
            pages,
            slots,
            answering: padded(&answering),
            ends: padded(&ends),
            decoding,
            keys,
            prompt_tokens,
            answers,
        }
    }

    /// The least bounds that hold it.
    pub fn tier(&self) -> Tier {
        Tier { decoding: self.decoding, tokens: self.tokens.shape()[2] }
    }

    /// What the program for `tier` takes after the model and the state.
    pub fn arguments(
        &self,
        work: &Workload,
        tier: Tier,
    ) -> (Inputs<&ArrayD<i64>>, &[usize], usize, Vec<usize>) {
        let inputs = Inputs {
            tokens: &self.tokens,
            pages: self.pages.iter().filter(|_| tier.decoding > 0).collect(),
            slots: self.slots.iter().filter(|_| tier.reads()).collect(),
            answering: tier.reads().then_some(&self.answering),
            ends: (tier.reads() && work.is_recurrent()).then_some(&self.ends),
        };
        let fields = [SEAT].into_iter().chain((0..self.pages.len()).map(|pool| fields_of(pool)[0]));
        let places = fields.filter(|_| work.is_lone(tier)).map(|field| self.tokens[[0, field, 0]] as usize);
        (
            inputs,
            if tier.mixes() { std::slice::from_ref(&self.decoding) } else { &[] },
            self.keys,
            places.collect(),
        )
    }
}

/// `[lanes, the longest or 1]`.
fn padded(lists: &[Vec<i64>]) -> ArrayD<i64> {
    let mut all = Array2::zeros((lists.len(), lists.iter().map(Vec::len).fold(1, usize::max)));
    for (mut row, list) in all.rows_mut().into_iter().zip(lists) {
        row.as_slice_mut().into_iter().for_each(|row| row[..list.len()].copy_from_slice(list));
    }
    all.into_dyn()
}
