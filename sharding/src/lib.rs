//! Sizes, meshes, layouts and the planner of shardstep.

mod cost;
mod layout;
mod link;
mod mesh;
mod network;
mod number;
mod route;
mod rule;
mod size;
mod solver;
mod traffic;
mod transfer;

pub use cost::{Cargo, Costs};
pub use layout::{Cut, Layout, Placement, Reduction};
pub use link::{Cost, Fabric, Flow, Link, SECOND};
pub use mesh::{Mesh, MeshError, Ragged};
pub use network::sorting_network;
pub use number::Number;
pub use route::{Move, ReshardStep, Route, route};
pub use rule::{Factor, Linear, Pin, Rule, Shared};
pub use size::{Atom, Expr, Role, Term, Var};
pub use solver::{
    Choice, Crossover, Life, Origin, Reshard, RunnerUp, SizeRange, SolvedPlan, Value, solve, trips,
};
pub use traffic::Traffic;
pub use transfer::{Excerpt, Piece, Run, Runs, Side, Span, Transfer};

/// A digest of this crate's source. Builds with the same one make the same plans.
pub const SOURCE_DIGEST: &str = env!("SHARDSTEP_PLANNER_DIGEST");
