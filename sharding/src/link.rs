//! How long a collective takes along one mesh axis.

/// A time in femtoseconds. It is an integer so that all ranks make the same choices.
pub type Cost = u128;

/// The [`Cost`] of one second.
pub const SECOND: Cost = 1_000_000_000_000_000;

/// The connection between the ranks along one mesh axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The cost of any collective.
    pub latency: Cost,
    /// The cost of each byte that a rank sends in a long ring.
    pub byte: Cost,
    /// What the link is made of. Without that, those two are its whole price, as they are for a measured link.
    pub fabric: Option<Fabric>,
}

/// The wires of a [`Link`], as NCCL uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fabric {
    /// The time in which a first piece passes from one GPU of a host to the next, and how many of those a ring may have.
    pub hop: (Cost, usize),
    /// The time in which it passes all hosts.
    pub network_lap: Cost,
    /// A message goes in pieces, each with a fixed overhead, while the next ranks work on earlier ones. With the best
    /// size of piece, that adds the geometric mean of this and the time on the wire.
    pub ramp: Cost,
    /// The cost of each byte between the GPUs of a host.
    pub local_byte: Cost,
    /// The cost in the network of each byte that a rank sends round a ring, in which a host's ranks share their adapters.
    pub ring_byte: Cost,
    /// The same for bytes that go straight to their receivers, each rank's through its own adapter.
    pub direct_byte: Cost,
    /// Whether a switch can add up the parts of an all-reduce.
    pub reduces_in_switch: bool,
}

/// The way in which bytes pass between so many ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// From a rank to a few others.
    Direct,
    /// From each rank to all others.
    AllToAll(usize),
    /// Once round a ring, as in an all-gather or a reduce-scatter.
    Ring(usize),
    /// Twice round it.
    AllReduce(usize),
}

impl Fabric {
    fn lap(&self, ranks: usize) -> Cost {
        self.hop.0 * (ranks.min(self.hop.1) - 1) as Cost + self.network_lap
    }
}

impl Link {
    /// 10 µs and 100 GB/s.
    pub const WITHIN_HOST: Link = Link { latency: SECOND / 100_000, byte: 10_000, fabric: None };

    /// A charge that is less than any gather among its `ranks`, and more than an all-reduce of a few hundred KB costs beyond a reduce-scatter.
    pub(crate) fn reading(&self, ranks: usize) -> Cost {
        self.fabric.map_or(self.latency / 4, |fabric| fabric.lap(ranks) + self.latency * 3 / 4)
    }

    /// The cost of a collective in which a rank sends `bytes`.
    pub fn time(&self, flow: Flow, bytes: u128) -> Cost {
        let Some(fabric) = &self.fabric else { return self.latency + self.byte * bytes };
        let (laps, ranks, network_byte) = match flow {
            Flow::Direct => (0, 2, fabric.direct_byte),
            Flow::AllToAll(ranks) => (1, ranks as u128, fabric.direct_byte),
            Flow::Ring(ranks) => (1, ranks as u128, fabric.ring_byte),
            Flow::AllReduce(ranks) => (2, ranks as u128, fabric.ring_byte),
        };
        // A rank also copies its own chunk, which takes a third of the time of one that it sends.
        let chunk = bytes / (laps * (ranks - 1)).max(1);
        let mut handled = bytes + chunk / 3;
        if fabric.reduces_in_switch && laps == 2 {
            // Each chunk goes to the switch once, and the rank's own again when it is complete, at four fifths of the speed.
            handled = handled.min(chunk * (ranks + 1) * 5 / 4);
        }
        let wire = (handled * fabric.local_byte).max(bytes * network_byte);
        self.latency + laps * fabric.lap(ranks as usize) + wire + fabric.ramp.saturating_mul(wire).isqrt()
    }
}
