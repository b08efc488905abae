//! Finds the steps of a stage that can run together on a few vectors at a time.
//!
//! A step on its own passes over a whole tile, so loads wait for memory and then arithmetic leaves it idle. A chain
//! takes a short chunk through all its steps, whose values stay in the first cache, and the two overlap.

use std::ops::Range;

use super::step::{Address, Level, StepId, TileStep, Work};
use crate::{dtype::DType, ir::graph::scalar::MapOp};

/// The most steps in a chain. The chunks of more would leave the first cache.
const LONGEST: usize = 40;

/// A position in a chain's links. Each link has one chunk of values.
pub(super) type LinkId = usize;

/// The elementwise ops that a chain can do.
#[derive(Clone, Copy, Debug)]
pub(super) enum ChainOp {
    Copy,
    Neg,
    Abs,
    Exp,
    Sqrt,
    Tanh,
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
}

impl ChainOp {
    fn of(op: MapOp) -> Option<Self> {
        Some(match op {
            MapOp::Cast => ChainOp::Copy,
            MapOp::Neg => ChainOp::Neg,
            MapOp::Abs => ChainOp::Abs,
            MapOp::Exp => ChainOp::Exp,
            MapOp::Sqrt => ChainOp::Sqrt,
            MapOp::Tanh => ChainOp::Tanh,
            MapOp::Add => ChainOp::Add,
            MapOp::Sub => ChainOp::Sub,
            MapOp::Mul => ChainOp::Mul,
            MapOp::Div => ChainOp::Div,
            MapOp::Max => ChainOp::Max,
            MapOp::Min => ChainOp::Min,
            _ => return None,
        })
    }
}

/// How a chain gets one value.
#[derive(Clone, Copy, Debug)]
pub(super) enum Link {
    /// From the register of an earlier step.
    Input(usize),
    /// From a register that has a lane for each row.
    Spread(usize),
    Load(Address),
    Store(Address, LinkId),
    /// An op of one operand has it twice.
    Map(ChainOp, [LinkId; 2]),
    /// The condition is a register that is the same at all points.
    Select(usize, [LinkId; 2]),
}

/// Neighbouring steps on `f32`.
#[derive(Clone, Debug)]
pub(super) struct Chain {
    /// Its part of the stage's body.
    pub part: Range<usize>,
    pub links: Vec<Link>,
    /// The values that later steps read, and their registers.
    pub outputs: Vec<(LinkId, usize)>,
}

/// The chains among the steps of `body`, in their order.
pub(super) fn find(steps: &[TileStep], body: &[StepId]) -> Vec<Chain> {
    let fits = |id: StepId| link(steps, id, |_| 0).is_some();
    let (mut chains, mut start) = (Vec::new(), 0);
    for part in body.chunk_by(|&a, &b| fits(a) && fits(b)).flat_map(|part| part.chunks(LONGEST)) {
        if part.len() > 1 {
            chains.push(Chain::new(steps, body, start..start + part.len()));
        }
        start += part.len();
    }
    chains
}

/// Step `id` as a link, if it can be one. `link_of` finds the link of an operand.
fn link(steps: &[TileStep], id: StepId, mut link_of: impl FnMut(StepId) -> LinkId) -> Option<Link> {
    let is_f32 = |id: StepId| steps[id].dtype == DType::F32;
    Some(match (&steps[id].work, &steps[id].operands[..]) {
        _ if !is_f32(id) => return None,
        (Work::Spread, &[value]) => Link::Spread(steps[value].register),
        (&Work::Load(address), []) => Link::Load(address),
        (&Work::Store(address), &[value]) => Link::Store(address, link_of(value)),
        (Work::Map(MapOp::Select), &[condition, a, b]) if steps[condition].level == Level::Fixed => {
            Link::Select(steps[condition].register, [a, b].map(link_of))
        }
        (&Work::Map(op), &[a]) if is_f32(a) => Link::Map(ChainOp::of(op)?, [link_of(a); 2]),
        (&Work::Map(op), &[a, b]) if is_f32(a) && is_f32(b) => {
            Link::Map(ChainOp::of(op)?, [a, b].map(link_of))
        }
        _ => return None,
    })
}

impl Chain {
    fn new(steps: &[TileStep], body: &[StepId], part: Range<usize>) -> Self {
        let (mut links, mut outputs, mut found) = (Vec::new(), Vec::new(), vec![None; steps.len()]);
        for &id in &body[part.clone()] {
            let own = link(steps, id, |operand| {
                *found[operand].get_or_insert_with(|| {
                    links.push(Link::Input(steps[operand].register));
                    links.len() - 1
                })
            });
            found[id] = Some(links.len());
            if body[part.end..].iter().any(|&later| steps[later].operands.contains(&id)) {
                outputs.push((links.len(), steps[id].register));
            }
            links.extend(own);
        }
        Chain { part, links, outputs }
    }

    /// Those of its loads and stores, and for each whether it is stored.
    pub fn addresses(&self) -> impl Iterator<Item = (Address, bool)> {
        self.links.iter().filter_map(|link| match *link {
            Link::Load(address) => Some((address, false)),
            Link::Store(address, _) => Some((address, true)),
            _ => None,
        })
    }
}
