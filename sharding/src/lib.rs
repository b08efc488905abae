//! Sizes, meshes, layouts and the planner of shardstep.

mod size;

pub use size::{Atom, Expr, Role, Term, Var};
