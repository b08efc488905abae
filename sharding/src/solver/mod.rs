//! Chooses a strategy for every op of a graph, so that the whole costs least.
//!
//! A tensor is made in one layout, and may be moved once to a second that its users share. Each user takes it
//! from the cheaper of the two. [`search`] minimises that cost at given sizes, and [`select`] chooses among
//! such plans when sizes are unbacked.

mod crossover;
mod eliminate;
mod improve;
mod menus;
mod outline;
mod plan;
mod prices;
mod search;
mod select;
mod tables;
mod terms;
#[cfg(test)]
mod tests;

pub use plan::{Choice, Crossover, Reshard, RunnerUp, SolvedPlan};
pub use prices::trips;
pub use select::{SizeRange, solve};

use crate::{Expr, Layout, Rule};

/// How a tensor comes to be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// It takes its operand, if it has one, in one given layout, and has another.
    Fixed {
        /// The layout of the operand.
        operand: Layout,
        /// The value's own layout.
        result: Layout,
    },
    /// An op makes it from its operands, by any one of these rules.
    Computed(Vec<Rule>),
    /// It is its operand, in the layout that is chosen for the earlier value at this position.
    Like(usize),
    /// It is one of several results of an op, and lies as that op's strategy leaves it. It has no operands, so
    /// nothing can move between the two.
    Projection {
        /// The position of the op's value, which has no dimensions and no users. If its layout is fixed, all its
        /// results have that layout.
        producer: usize,
        /// A position in [`Rule::results`].
        result: usize,
    },
    /// It is its operand, in any layout.
    Result {
        /// Whether a reduction may stay pending.
        may_be_partial: bool,
    },
}

impl Origin {
    /// A tensor that lies in `layout`, or is moved there.
    pub fn at(layout: Layout) -> Origin {
        Origin::Fixed { operand: layout.clone(), result: layout }
    }
}

/// How long a value takes up memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Life {
    /// Never: it is a view, or is computed where it is read.
    None,
    /// Until its last user has run.
    Short,
    /// Throughout, as an argument or a result does.
    Long,
}

/// A tensor of the graph to be planned.
#[derive(Clone, Debug, Hash)]
pub struct Value {
    /// How it comes to be.
    pub origin: Origin,
    /// The positions of earlier values.
    pub operands: Vec<usize>,
    /// The global shape.
    pub shape: Vec<Expr>,
    /// The size of one element.
    pub element_bytes: usize,
    /// How long it takes up memory.
    pub life: Life,
    /// Whether it is part of a backward pass. Those are planned after the rest, in a large graph.
    pub is_backward: bool,
    /// The lengths of the loops that it is made in. Making it and moving it are paid for in each trip.
    pub loops: Vec<Expr>,
}

impl Value {
    /// Its layout, if it is an input that the user placed.
    fn argument(&self) -> Option<&Layout> {
        match &self.origin {
            Origin::Fixed { result, .. } if self.operands.is_empty() => Some(result),
            _ => None,
        }
    }
}
