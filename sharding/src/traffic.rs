//! How much the busiest ranks move in a [`Transfer`], without listing its pieces.

use smallvec::SmallVec;

use crate::{Mesh, Placement, Run, Runs, Side, Span, Transfer, transfer::within};

/// With more ranks than this, the busiest is looked for only at the ends of each axis.
const MOST_SCANNED: usize = 64;

/// The most elements that any rank sends, and the most that any receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The most that a rank sends.
    pub sent: u128,
    /// A rank that sends that much.
    pub sender: usize,
    /// The most that a rank receives.
    pub received: u128,
}

impl Transfer<i128> {
    /// What the busiest ranks move.
    pub fn traffic(&self, mesh: &Mesh) -> Traffic {
        let (mut traffic, targets) = (Traffic::default(), self.targets());
        let involved = |axis: usize| {
            [&self.from, &self.to].iter().any(|side| side.layout.placement(axis) != Placement::Replicate)
        };
        let involved: Vec<_> = (0..mesh.sizes().len()).filter(|&axis| involved(axis)).collect();
        let scans_all = mesh.group_size(&involved) <= MOST_SCANNED;
        let mut coords = vec![0; mesh.sizes().len()];
        loop {
            let loads = targets.iter().map(|(to, only)| self.load(to, only, &coords, mesh));
            let (sent, received) = loads.fold((0, 0), |all, own| (all.0 + own.0, all.1 + own.1));
            if sent > traffic.sent {
                (traffic.sent, traffic.sender) = (sent, mesh.rank(&coords));
            }
            traffic.received = traffic.received.max(received);
            let Some(at) = involved.iter().position(|&axis| coords[axis] + 1 < mesh.sizes()[axis]) else {
                return traffic;
            };
            involved[..at].iter().for_each(|&axis| coords[axis] = 0);
            let axis = involved[at];
            let is_named = |coord| {
                [&self.from, &self.to].iter().any(|s| s.layout.placement(axis) == Placement::Only(coord))
            };
            let last = mesh.sizes()[axis] - 1;
            coords[axis] =
                (coords[axis] + 1..last).find(|&c| scans_all || c == 1 || is_named(c)).unwrap_or(last);
        }
    }

    /// The elements that the rank at `coords` sends to others, and receives from them, for one of the targets.
    fn load(&self, to: &Side<i128>, only: &[Run<i128>], coords: &[usize], mesh: &Mesh) -> (u128, u128) {
        let [has, needs] =
            [&self.from, to].map(|side| side.held(coords, mesh).map(|runs| within(runs, only)));
        let reach = |own: &Option<Runs<i128>>, other: &Side<i128>| {
            own.as_ref().map_or(0, |own| self.reach(own, other, coords, mesh))
        };
        let kept = has.iter().zip(&needs).map(|(has, needs)| {
            has.iter().zip(needs).map(|(has, needs)| has.clone().overlap(needs.clone()).len).product::<i128>()
        });
        let kept: i128 = kept.sum();
        ((reach(&has, to) - kept) as u128, (reach(&needs, &self.from) - kept) as u128)
    }

    /// The sum of `measure` over the chunks of `run` that the group's members hold after `cuts`.
    fn sum_over_members(
        &self,
        run: Run<i128>,
        cuts: &[usize],
        (coords, mesh): (&[usize], &Mesh),
        measure: &impl Fn(Run<i128>) -> i128,
    ) -> i128 {
        let [axis, ref inner @ ..] = *cuts else { return measure(run) };
        let ranks = mesh.sizes()[axis];
        let members = if self.axes.contains(&axis) { 0..ranks } else { coords[axis]..coords[axis] + 1 };
        members
            .map(|coord| {
                self.sum_over_members(run.clone().chunk(ranks, coord), inner, (coords, mesh), measure)
            })
            .sum()
    }

    /// The overlaps of the box `own` with the boxes of `other` on all members of the group, added up.
    fn reach(&self, own: &[Run<i128>], other: &Side<i128>, coords: &[usize], mesh: &Mesh) -> i128 {
        let copies = |axis: usize| match (other.layout.placement(axis), self.axes.contains(&axis)) {
            (Placement::Replicate | Placement::Partial(_), true) => mesh.sizes()[axis] as i128,
            (Placement::Only(coord), false) => (coord == coords[axis]).into(),
            _ => 1,
        };
        let along = |(dim, span): (usize, &Span<i128>)| {
            // The innermost cuts that the group covers join again, unless their runs overlap.
            let cuts = other.layout.axes(dim).enumerate();
            let apart = cuts.filter(|(_, axis)| span.halo > 0 || !self.axes.contains(axis));
            let depth = apart.last().map_or(0, |(at, _)| at + 1);
            let cuts: SmallVec<[usize; 4]> = other.layout.axes(dim).take(depth).collect();
            let overlap = |run| span.run(run).overlap(own[dim].clone()).len;
            self.sum_over_members(Run { start: 0, len: span.extent }, &cuts, (coords, mesh), &overlap)
        };
        (0..coords.len()).map(copies).chain(other.spans.iter().enumerate().map(along)).product()
    }
}
