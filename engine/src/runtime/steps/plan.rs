//! What a step would do with given arguments.

use std::{fmt, sync::Arc, time::Duration};

use shardstep_sharding::{Layout, Mesh};

use crate::{
    error::{Error, Result},
    explain::Report,
    passes::options::Solution,
};

/// The placements, collectives, cost and memory of a step. [`Step::plan`](crate::Step) makes one.
///
/// It prints as text. For each collective that gives the line that caused it, its axes, its bytes as a
/// function of the sizes that vary, and the runner-up that it beat.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) report: Report,
    pub(super) solution: Arc<Solution>,
}

impl Plan {
    /// The bytes that a rank holds in arguments, results and scratch space, with every size at its bound.
    pub fn memory(&self) -> usize {
        self.report.memory.total
    }

    /// The cost by which the planner compares plans: an estimate of a call's time.
    pub fn cost(&self) -> Duration {
        Duration::try_from_secs_f64(self.report.seconds).unwrap_or(Duration::MAX)
    }

    /// The plan as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.report).unwrap_or_default()
    }

    /// The plan as a page that draws the mesh, the shards and the costs, and needs no other file.
    pub fn to_html(&self) -> String {
        self.report.to_html()
    }

    /// The path of a tree's `leaf` in `parameter`, which may be just one tensor.
    pub(crate) fn path(&self, parameter: &str, leaf: &str) -> String {
        let is_tensor = self.report.inputs.iter().any(|input| input.name == parameter);
        if is_tensor { parameter.into() } else { format!("{parameter}.{leaf}") }
    }

    /// The layout of the input at `path`, which must have `shape`.
    pub(crate) fn layout(&self, path: &str, shape: &[usize], mesh: &Mesh) -> Result<Layout> {
        if *mesh != self.solution.mesh {
            return Err(Error::new(format!(
                "the plan is for the mesh `{}`, not `{mesh}`",
                self.solution.mesh
            )));
        }
        let inputs = &self.report.inputs;
        let Some(at) = inputs.iter().position(|input| input.name == path) else {
            let paths = crate::pattern::sample(inputs.iter().map(|input| &input.name));
            return Err(Error::new(format!("the plan has no input `{path}`; it has {paths}")));
        };
        if inputs[at].shape.len() != shape.len() {
            return Err(Error::new(format!("`{path}` has the shape {shape:?}, unlike that in the plan")));
        }
        Ok(self.solution.inputs[at].clone())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.fmt(f)
    }
}
