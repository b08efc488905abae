//! Sizes, meshes, layouts and the planner of shardstep.

mod layout;
mod mesh;
mod size;

pub use layout::{Cut, Layout, Placement, Reduction};
pub use mesh::{Mesh, MeshError};
pub use size::{Atom, Expr, Role, Term, Var};
