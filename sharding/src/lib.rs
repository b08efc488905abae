//! Sizes, meshes, layouts and the planner of shardstep.

mod cost;
mod layout;
mod mesh;
mod route;
mod rule;
mod size;
mod solver;

pub use cost::{Cost, Costs, DEFAULT_SIZE, Link};
pub use layout::{Cut, Layout, Placement, Reduction};
pub use mesh::{Mesh, MeshError};
pub use route::{Move, Step, route};
pub use rule::{Factor, Linear, Pin, Rule};
pub use size::{Atom, Expr, Role, Term, Var};
pub use solver::{Choice, Origin, Plan, Reshard, Value, solve};
