//! The meshes and the savings with which a model may be trained, and a rough guess of how each would do.

use std::{array, fmt, time::Duration};

use shardstep::{Array, Candidate, DType, Data, Job};
use shardstep_models::models::{Config, Model};

use crate::{
    Result,
    batch::Layout,
    lines::sharers,
    step::{MOST_MICRO_BATCHES, Training},
};

/// The axes that talk most come last, where their ranks share a host.
const AXES: [&str; 6] = ["pp", "dp", "fsdp", "ep", "cp", "tp"];
/// More ranks than this are pointless unless each gets heads of its own.
const MOST_TENSOR_RANKS: usize = 8;
const MOST_ADVISED_RANKS: usize = 16_384;
const LEAST_CONTEXT_TOKENS: usize = 128;
const SAMPLE_LAYERS: [usize; 2] = [4, 8];
/// In a batch of this many tokens, the time and the memory of the weights no longer count.
const MANY_TOKENS: usize = 1 << 21;
/// Casting the weights and adding up their gradients takes as long as the work on so many tokens.
const FIXED_TOKENS: f64 = 600.0;
/// Starting a layer's kernels takes about this long, however little they do.
const LAYER_SECONDS: f64 = 120e-6;
/// A layer's norms and sums take this long for each byte of the residual stream, which `tp` does not split.
const RESIDUAL_BYTE_SECONDS: f64 = 13e-12;

/// The settings of a step that save memory, and are chosen with its mesh.
#[derive(Clone, Copy, Debug)]
pub struct Savings {
    /// As [`Training::micro_batches`].
    pub micro_batches: usize,
    /// As [`Training::recompute`].
    pub recompute: bool,
}

/// As flags of the command line.
impl fmt::Display for Savings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "--micro-batches {}{}",
            self.micro_batches,
            if self.recompute { " --recompute" } else { "" }
        )
    }
}

/// What a model takes on one rank.
#[derive(Clone, Copy)]
struct Needs<'a> {
    config: &'a Config,
    /// How many parameters it has outside its experts, and in them.
    dense: f64,
    experts: f64,
    /// The bytes that stay between steps, for each parameter.
    state: f64,
    /// The seconds and the saved bytes of a token.
    seconds: f64,
    saved: f64,
}

impl Training {
    /// The meshes of the job's ranks on which this fits the GPU, or its memory limit, the fastest first. `micro_batches`
    /// are chosen too unless they are given, and so is recomputation unless it is on. All ranks call this together.
    pub fn meshes(
        &self,
        job: &Job,
        config: &Config,
        micro_batches: Option<usize>,
    ) -> Result<Vec<Candidate<Savings>>> {
        let work = Training { memory_limit: None, ..self.clone() };
        let needs = job.slowly(|| job.plan_on("dp=1", |job| work.needs(job, config)))?;
        let candidates = job.slowly(|| work.candidates(job, &job.meshes(&AXES), needs, micro_batches))?;
        let plan = |job: &Job, &savings: &Savings| work.with(savings).plan(job, config);
        job.fastest(&candidates, self.memory_limit, plan).map_err(|error| {
            let room = self.memory_limit.unwrap_or(job.gpu_memory());
            let is_too_small = candidates.iter().all(|candidate| candidate.memory > room / 2);
            let ranks = is_too_small.then(|| work.enough_ranks(job, needs, room)).flatten();
            format!(
                "{error}{}",
                ranks.map(|ranks| format!("; about {ranks} ranks would do")).unwrap_or_default()
            )
            .into()
        })
    }

    /// This step with other `savings`, placed by the names of the axes.
    pub fn with(&self, Savings { micro_batches, recompute }: Savings) -> Training {
        Training { micro_batches, recompute, memory_limit: None, ..self.clone() }
    }

    /// All of these grow evenly with the layers, so two shallow models tell them.
    fn needs<'a>(&self, job: &Job, config: &'a Config) -> Result<Needs<'a>> {
        let [few, more] = SAMPLE_LAYERS.map(|layers| self.totals(job, config, layers));
        let (few, more, [least, most]) = (few?, more?, SAMPLE_LAYERS.map(|layers| layers as f64));
        let further = (config.layers as f64 - least) / (most - least);
        let [all, experts, state, seconds, saved] =
            array::from_fn(|at| few[at] + (more[at] - few[at]) * further);
        Ok(Needs { config, dense: all - experts, experts, state: state / all, seconds, saved })
    }

    /// With so many `layers`: all parameters, those of experts, the bytes of the state, and a token's seconds and saved bytes.
    fn totals(&self, job: &Job, config: &Config, layers: usize) -> Result<[f64; 5]> {
        let config = &mut config.clone();
        config.layers = layers;
        let model = job.create(|| Model::blank(config, DType::F32)).shapes()?;
        let state = job.create(|| self.new_state(config)).shapes()?;
        let count = |arrays: Vec<(String, &Array)>, part: &str| -> f64 {
            let own = arrays.iter().filter(|(path, _)| path.contains(part));
            own.map(|(_, array)| array.shape().iter().product::<usize>() as f64).sum()
        };
        let (all, experts) = (count(model.named_arrays(), ""), count(model.named_arrays(), ".experts."));
        let base = job.create(|| self.blank_base(config)).shapes()?;
        let bytes = |(_, array): &(String, &Array)| array.bytes() as f64;
        let state: f64 = state.named_arrays().iter().chain(&base.named_arrays()).map(bytes).sum();
        let rows = MANY_TOKENS.div_ceil(self.length);
        let plain = Training {
            rows,
            layout: Layout::Padded,
            micro_batches: 1,
            interleave: 1,
            recompute: false,
            offload: false,
            ..self.clone()
        };
        let (plan, tokens) = (plain.plan(job, config)?, (rows * self.length) as f64);
        Ok([all, experts, state, plan.cost().as_secs_f64() / tokens, (plan.memory() as f64 - state) / tokens])
    }

    fn candidates(
        &self,
        job: &Job,
        meshes: &[String],
        needs: Needs,
        given: Option<usize>,
    ) -> Result<Vec<Candidate<Savings>>> {
        let on_mesh = |mesh: &String| {
            job.plan_on(mesh, |job| {
                let guess = |savings| {
                    let (time, memory) = self.guess(job, needs, savings);
                    Candidate::new(mesh, savings).guess(time, memory)
                };
                Ok(Vec::from_iter(self.savings(job, given).into_iter().map(guess)))
            })
        };
        let useful = meshes.iter().filter(|mesh| !self.is_pointless(needs.config, mesh));
        Ok(useful.map(on_mesh).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Whether `mesh` has more ranks along an axis than this step can keep busy.
    fn is_pointless(&self, config: &Config, mesh: &str) -> bool {
        let size = |axis| {
            let named = mesh.split(',').find_map(|part| part.strip_prefix(axis)?.strip_prefix('='));
            named.and_then(|size| size.parse().ok()).unwrap_or(1)
        };
        let [pp, ep, cp, tp]: [usize; 4] = ["pp", "ep", "cp", "tp"].map(size);
        pp * self.interleave > config.layers
            || (pp == 1 && self.interleave > 1)
            || ep > config.experts().unwrap_or(1)
            || cp > (self.length / LEAST_CONTEXT_TOKENS).max(1)
            || tp > config.most_head_parts().max(MOST_TENSOR_RANKS)
    }

    /// Each micro-batch gives a rank a power of two of rows, or all of them.
    fn savings(&self, job: &Job, given: Option<usize>) -> Vec<Savings> {
        let rows = self.rows.div_ceil(sharers(job));
        let counts = (0..=rows.next_power_of_two().ilog2())
            .map(|power| rows.div_ceil(1 << power).min(MOST_MICRO_BATCHES));
        let mut counts = given.map_or_else(|| counts.collect(), |count| vec![count]);
        counts.dedup();
        let both = |micro_batches| [false, true].map(|recompute| Savings { micro_batches, recompute });
        counts.into_iter().flat_map(both).filter(|savings| savings.recompute || !self.recompute).collect()
    }

    /// The least multiple of the job's ranks, by a power of two, on which this is guessed to fit in `room`.
    fn enough_ranks(&self, job: &Job, needs: Needs, room: usize) -> Option<usize> {
        (1..).map(|power| job.ranks() << power).take_while(|&ranks| ranks <= MOST_ADVISED_RANKS).find(
            |ranks| {
                let meshes = job.plan_on(&format!("dp={ranks}"), |job| Ok(job.meshes(&["fsdp", "cp", "tp"])));
                let candidates =
                    self.candidates(job, &meshes.unwrap_or_default(), needs, None).unwrap_or_default();
                candidates.iter().any(|candidate| candidate.memory + candidate.memory / 8 <= room)
            },
        )
    }

    /// The time of a step on the job's mesh and a rank's bytes.
    fn guess(
        &self,
        job: &Job,
        needs: Needs,
        Savings { micro_batches, recompute }: Savings,
    ) -> (Duration, usize) {
        let Needs { config, dense, experts, state, seconds, saved } = needs;
        let [pp, dp, fsdp, ep, cp, tp] = AXES.map(|axis| job.axis_size(axis).unwrap_or(1));
        let tokens =
            (self.rows.div_ceil(micro_batches).div_ceil(dp * fsdp * ep) * self.length.div_ceil(cp)) as f64;
        let (layers, element) = (config.layers.div_ceil(pp) as f64, self.dtype.bytes() as f64);
        let share = layers / config.layers as f64 / tp as f64;
        let (parameters, hidden) =
            ((dense + experts / ep as f64) * share, tokens * config.width as f64 * element);
        let passes = if recompute { 3.0 } else { 2.0 };
        let talk = |axis, bytes: f64| job.gather_time(axis, bytes as usize).as_secs_f64();

        let work = seconds * share * (tokens * (passes + 1.0) / 3.0 + FIXED_TOKENS / fsdp as f64)
            + layers * (LAYER_SECONDS + RESIDUAL_BYTE_SECONDS * hidden * (1.0 - 1.0 / tp as f64));
        let of_layer = 4.0 * talk("tp", hidden)
            + 2.0 * talk("ep", hidden * ep as f64)
            + talk("cp", hidden * (3 + cp / 4) as f64 / tp as f64);
        let of_weights = 3.0 * 7.0 * talk("fsdp", parameters * element / layers / 7.0);
        // Weights travel beside the work, which hides the shorter of the two in part.
        let micro_batch = work.hypot(layers * of_weights) + layers * passes * of_layer;
        // The gradients of an adapter are too small to count.
        let trained = if config.has_adapter() { 0.0 } else { parameters / fsdp as f64 };
        let gradients: f64 = ["dp", "cp"].iter().map(|axis| 2.0 * talk(axis, trained * element)).sum();
        let time =
            micro_batch * (micro_batches as f64 + (pp - 1) as f64 / self.interleave as f64) + gradients;

        // The residual stream is whole on every rank of `tp`.
        let of_layer =
            (tokens * saved / config.layers as f64 - 2.0 * hidden).max(0.0) / tp as f64 + 2.0 * hidden;
        let activations =
            if recompute { layers * hidden } else { layers * of_layer } * pp.min(micro_batches) as f64;
        let (gradients, working) = (trained * 4.0, of_layer * 2.0 + 3.0 * parameters / layers * element);
        let scratch =
            if micro_batches > 1 { gradients + activations } else { (gradients / 2.0).max(activations) };
        let held = parameters / fsdp as f64 * state + scratch + working;
        (Duration::from_secs_f64(time), (held as usize).saturating_add(job.runtime_memory()))
    }
}
