//! What a step would do with given arguments.

use std::{fmt, sync::Arc, time::Duration};

use shardstep_sharding::{Layout, Mesh};

use crate::{
    error::{Error, Result},
    explain::{CandidateRow, Report, StepRow},
    passes::options::Solution,
};

/// The placements, collectives, cost and memory of a step. [`Step::plan`](crate::Step) makes one.
///
/// It prints as text, which begins with whether it fits and where its time and memory go. For each collective it gives the line that caused it, its axes, its bytes as a
/// function of the sizes that vary, and the runner-up that it beat.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) report: Report,
    pub(super) solution: Arc<Solution>,
}

/// A mesh and your own settings, such as a number of micro-batches, for [`Job::fastest`](crate::Job::fastest) to choose among.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate<S = ()> {
    /// Such as `dp=2,tp=4`.
    pub mesh: String,
    /// What the function that plans it gets.
    pub settings: S,
    /// The time of a call: as planned, as guessed, or else zero.
    pub time: Duration,
    /// Likewise, the [peak](Plan::peak) of a rank's memory.
    pub memory: usize,
}

impl<S> Candidate<S> {
    /// One that is always planned.
    pub fn new(mesh: impl Into<String>, settings: S) -> Self {
        Candidate { mesh: mesh.into(), settings, time: Duration::ZERO, memory: 0 }
    }

    /// With a rough guess, it is planned only if it looks promising, by how far off other guesses have turned out to be.
    /// So there may be thousands of candidates.
    #[must_use]
    pub fn guess(self, time: Duration, memory: usize) -> Self {
        Candidate { time, memory, ..self }
    }
}

impl Plan {
    /// The bytes that a rank holds in arguments, results and scratch space, with every size at its bound.
    pub fn memory(&self) -> usize {
        self.report.memory.total - self.report.memory.runtime
    }

    /// The same, with what CUDA and its libraries take on a GPU.
    pub fn peak(&self) -> usize {
        self.report.memory.total
    }

    /// An estimate of a call's time on the job's [GPU](crate::Launch::gpu), at the hints of the sizes or else at their bounds.
    pub fn cost(&self) -> Duration {
        Duration::try_from_secs_f64(self.report.seconds).unwrap_or(Duration::MAX)
    }

    /// Says that a call works on so many tokens, so that the plan also gives its tokens a second.
    #[must_use]
    pub fn tokens(mut self, count: usize) -> Self {
        self.report.tokens_per_second = Some(count as f64 / self.report.seconds.max(f64::MIN_POSITIVE));
        self
    }

    /// Has the verdict compare the peak with this `limit`, and not with the GPU's memory.
    #[must_use]
    pub fn within(mut self, limit: usize) -> Self {
        self.report.memory.limit = Some(limit);
        self.report.make_room(0);
        self
    }

    /// Adds the summary of an `other` step on the same arguments. The two share their scratch space, so the memory
    /// becomes that of both.
    #[must_use]
    pub fn beside(mut self, name: &str, other: &Plan) -> Self {
        let Report { seconds, tokens_per_second, memory, .. } = other.report;
        self.report.other_steps.push(StepRow {
            name: name.into(),
            seconds,
            tokens_per_second,
            memory: memory.total,
        });
        self.report.make_room(memory.total);
        self
    }

    /// Adds the `candidates` that this plan was chosen from, with what `describe` says of their settings.
    #[must_use]
    pub fn among<S>(mut self, candidates: &[Candidate<S>], describe: impl Fn(&S) -> String) -> Self {
        let tokens = self.report.tokens_per_second.map(|rate| rate * self.report.seconds);
        let row = |Candidate { mesh, settings, time, memory }: &Candidate<S>| CandidateRow {
            mesh: mesh.clone(),
            settings: describe(settings),
            seconds: time.as_secs_f64(),
            tokens_per_second: tokens.map(|tokens| tokens / time.as_secs_f64()),
            memory: *memory,
        };
        self.report.candidates = candidates.iter().map(row).collect();
        self
    }

    /// How many ops it has chosen a strategy for, which is what its making has cost.
    pub(crate) fn ops(&self) -> usize {
        self.solution.ops()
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
