//! What communication and arithmetic cost.

use crate::{Cost, Flow, Link, Mesh, Move, Number, ReshardStep, Traffic, Transfer};

/// The prices by which plans are compared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Costs {
    /// One for each mesh axis.
    pub links: Vec<Link>,
    /// The cost of one arithmetic operation.
    pub operation: Cost,
    /// The same for a rule that [uses the tensor cores](crate::Rule::uses_tensor_cores).
    pub tensor_core_operation: Cost,
    /// The cost of each byte that an op streams from memory.
    pub streamed_byte: Cost,
    /// A charge on each byte that a rank holds, which steers the search and is no part of a plan's cost.
    pub held_byte: Cost,
}

impl Costs {
    /// Round prices for ranks in one host, as tests use them. A real job's come from its model of the machine.
    pub fn new(mesh: &Mesh) -> Costs {
        Costs {
            links: vec![Link::WITHIN_HOST; mesh.sizes().len()],
            operation: 50,
            tensor_core_operation: 5,
            streamed_byte: 333,
            held_byte: 0,
        }
    }

    /// Prices that count nothing but the bytes sent.
    pub fn bytes_only(mesh: &Mesh) -> Costs {
        let links = vec![Link { latency: 0, ..Link::WITHIN_HOST }; mesh.sizes().len()];
        Costs { links, operation: 0, tensor_core_operation: 0, streamed_byte: 0, held_byte: 0 }
    }

    /// The cost of one operation, on the tensor cores or not.
    pub fn arithmetic(&self, uses_tensor_cores: bool) -> Cost {
        if uses_tensor_cores { self.tensor_core_operation } else { self.operation }
    }

    /// A collective over `axes` in which the busiest rank moves `bytes`. The slowest axis sets its pace.
    pub fn collective(&self, axes: &[usize], flow: Flow, bytes: u128) -> Cost {
        axes.iter().map(|&axis| self.links[axis].time(flow, bytes)).max().unwrap_or(0)
    }

    /// Packing and unpacking an exchange's boxes add a quarter to the latency of a named collective.
    pub fn exchange(&self, axes: &[usize], bytes: u128) -> Cost {
        self.collective(axes, Flow::Direct, bytes) + self.collective(axes, Flow::Direct, 0) / 4
    }
}

/// A tensor at given sizes, for pricing its moves.
#[derive(Clone, Copy)]
pub struct Cargo<'a> {
    /// The global shape.
    pub shape: &'a [i128],
    /// The size of one element.
    pub element_bytes: usize,
    /// Where it moves.
    pub mesh: &'a Mesh,
    /// What that costs.
    pub costs: &'a Costs,
}

impl Cargo<'_> {
    /// The bytes that the busiest rank moves in `step`.
    pub fn bytes(&self, step: &ReshardStep) -> u128 {
        match step.action {
            Move::Exchange => self.transfer_bytes(&Transfer::between(&step.from, &step.to, self.shape)),
            _ => self.sent(step, step.elements(self.shape, self.mesh)),
        }
    }

    /// The bytes that a rank sends if it passes `elements` to a named collective. Reductions and gathers go
    /// round a ring.
    fn sent(&self, step: &ReshardStep, elements: i128) -> u128 {
        let ranks = self.mesh.group_size(&step.axes);
        let to_all = elements * (self.element_bytes * (ranks - 1)) as i128;
        (match step.action {
            Move::Slice(_) | Move::Unreduce(_) | Move::Exchange => 0,
            Move::AllGather(_) => to_all,
            Move::AllReduce(_) => (2 * to_all).chunk(ranks),
            Move::ReduceScatter(..) | Move::AllToAll { .. } => to_all.chunk(ranks),
        }) as u128
    }

    /// The bytes that the busiest rank sends or receives in `transfer`.
    pub fn transfer_bytes(&self, transfer: &Transfer<i128>) -> u128 {
        if transfer.axes.is_empty() {
            return 0;
        }
        let Traffic { sent, received, .. } = transfer.traffic(self.mesh);
        sent.max(received) * self.element_bytes as u128
    }

    /// What a named collective sends from the average rank. At a femtosecond a byte, it only breaks ties.
    fn mean_bytes(&self, step: &ReshardStep) -> u128 {
        let parts = step.from.shards().map(|(_, axis)| self.mesh.sizes()[axis]).product();
        self.sent(step, self.shape.iter().product::<i128>().chunk(parts))
    }

    /// What `steps` cost the busiest ranks.
    pub fn cost(&self, steps: &[ReshardStep]) -> Cost {
        let cost = |step: &ReshardStep| {
            let ranks = self.mesh.group_size(&step.axes);
            let flow = match step.action {
                Move::Slice(_) | Move::Unreduce(_) => return 0,
                Move::Exchange => return self.costs.exchange(&step.axes, self.bytes(step)),
                Move::AllGather(_) | Move::ReduceScatter(..) => Flow::Ring(ranks),
                Move::AllReduce(_) => Flow::AllReduce(ranks),
                Move::AllToAll { .. } => Flow::AllToAll(ranks),
            };
            self.costs.collective(&step.axes, flow, self.bytes(step)) + self.mean_bytes(step)
        };
        steps.iter().map(cost).sum()
    }
}
