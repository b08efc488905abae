//! The plans of an engine's steps, and how much of a workload fits the memory.

use shardstep::{Array, Create, Data, Device, Job, Plan, Step};

use super::{
    batch::Batch,
    forward::{Forward, State},
    request::LEAST_LENGTH,
    workload::{Tier, Workload},
};
use crate::{Result, decoder::paged::PAGE, model::Model, placement};

/// The share of the free memory that an engine may take. The rest is for graphs and libraries.
const SHARE: f64 = 0.94;
/// On a CPU other programs need memory too, so a cache that nothing else bounds takes half of it, and no more than this.
const MOST_HOST_CACHE: usize = 4 << 30;
/// For each logit, the copies in all programs, and what sampling makes of them.
const BYTES_FOR_LOGIT: usize = 40;

/// The plan of a decode step, and the [sizes](Workload::sizes) that it is for.
pub(super) struct Planned {
    pub plan: Plan,
    pub sizes: [usize; 3],
}

pub(super) fn local_bytes(data: &impl Data) -> usize {
    data.named_arrays().iter().map(|(_, array)| array.local_bytes()).sum()
}

/// The first rank has the largest shards. All ranks get its figure, so that they decide alike.
fn first_rank_bytes(job: &Job, data: &impl Data) -> Result<usize> {
    Ok(job.on_first_rank(|| Ok::<_, String>(local_bytes(data).to_string()))?.parse()?)
}

impl Workload {
    /// Whether only a plan can say where the weights and the cache lie.
    pub fn needs_plan(&self, job: &Job) -> bool {
        self.memory_limit.is_some() || placement::stages(job) > 1
    }

    /// The usual use of this workload, or else the least, with what `plan` gives for it.
    pub fn first_plan(&self, job: &Job, plan: impl Fn(&Workload) -> Result<Plan>) -> Result<Planned> {
        self.limits.usual_or_least(&self.config, |limits| {
            let work = Workload::of(job, limits, &self.config, self.dtype, self.memory_limit)?;
            Ok(Planned { plan: plan(&work)?, sizes: work.sizes() })
        })
    }

    /// The plan of the decode step, which also places the weights.
    ///
    /// Under a memory limit they lie by the names of the axes after all, if that fits and is no slower than what the planner finds.
    pub fn plan(&self, job: &Job) -> Result<Plan> {
        let (model, tier) = (|| job.create(|| Model::blank(&self.config, self.dtype)), self.decoding());
        let named = || -> Result<Plan> {
            let model = self.config.shard(job, model()).shapes()?;
            self.plan_step(&self.forward(job, tier), tier, &model, self.placed_state(job, None).shapes()?)
        };
        let Some(limit) = self.memory_limit else { return named() };
        let planned = self.plan_for(job, &model().unplaced()?);
        let is_better = |plan: &Plan| {
            plan.peak() <= limit && !planned.as_ref().is_ok_and(|other| other.cost() < plan.cost())
        };
        named().ok().filter(is_better).map_or(planned, |plan| Ok(plan.within(limit)))
    }

    /// The plan of the decode step for weights that lie as those of `model` do.
    pub fn plan_for(&self, job: &Job, model: &Model<Array>) -> Result<Plan> {
        let state = match self.memory_limit {
            Some(_) => self.state(job).unplaced()?,
            None => self.placed_state(job, None).shapes()?,
        };
        let step = self.memory_limit.into_iter().fold(self.forward(job, self.decoding()), Step::peak_limit);
        self.plan_step(&step, self.decoding(), model, state)
    }

    /// The plan of the decode step, and that of reading a chunk of the prompts with all where the first has it. The chunk
    /// shrinks until that fits too.
    pub fn plans(&self, job: &Job) -> Result<[Plan; 2]> {
        let decode = self.plan(job)?;
        let model =
            job.create(|| Model::blank(&self.config, self.dtype)).follow(&decode, "model").shapes()?;
        let (mut work, limit) = (self.clone(), self.memory_limit.unwrap_or_else(|| job.gpu_memory()));
        loop {
            let (reading, smaller) =
                (work.plan_reading(job, &model, Some(&decode))?, work.clone().with_chunk(work.chunk / 2));
            if smaller == work || reading.peak() <= limit || decode.peak() > limit {
                return Ok([
                    decode.tokens(self.limits.running),
                    reading.tokens(self.lanes.min(self.limits.running) * work.chunk),
                ]);
            }
            work = smaller;
        }
    }

    /// The cache as `plan` places it, or else the names of the axes.
    pub fn placed_state<'a>(&self, job: &Job, plan: Option<&Plan>) -> Create<'a, State<Array>> {
        match plan {
            Some(plan) => self.state(job).follow(plan, "state"),
            None => placement::state(job, &self.config, self.state(job)),
        }
    }

    /// As much of it as the free memory and the limit hold. The cache gives way if half of it is enough, and else the chunk and the
    /// seats do first. A length that was asked for stays.
    pub fn fitted(&self, job: &Job, model: &Model<Array>, plan: Option<&Plan>) -> Result<Workload> {
        let (free, weights) = ((job.free_memory()? as f64 * SHARE) as usize, first_rank_bytes(job, model)?);
        let limit = self.memory_limit.map_or(usize::MAX, |limit| limit.saturating_sub(job.runtime_memory()));
        let (budget, mut work) = (limit.min(free.saturating_add(weights)), self.clone());
        let room = budget.saturating_sub(weights);
        // What each seat needs in any case, for its logits and any recurrent states, must leave half of the room.
        let for_logits = |work: &Workload| work.seats * self.config.vocab * BYTES_FOR_LOGIT;
        while work.seats > 1
            && (Workload { capacity: 0, ..work.clone() }).cache_bytes(job, plan)? + for_logits(&work)
                > room / 2
        {
            work.seats /= 2;
        }
        let is_open = job.device() == Device::Cpu && self.limits.cache_tokens.is_none();
        let mut for_cache = if is_open { MOST_HOST_CACHE.min(room / 2) } else { room - room / 16 };
        let may_shorten = |work: &Workload| self.limits.length.is_none() && work.length > LEAST_LENGTH;
        loop {
            work.capacity = work.most_capacity(job, plan, for_cache)?;
            let bytes = work.cache_bytes(job, plan)?;
            let excess = match bytes.checked_sub(for_cache) {
                Some(1..) if may_shorten(&work) => {
                    work.length = (work.length - work.length / 8).max(LEAST_LENGTH);
                    continue;
                }
                _ if self.memory_limit.is_none() && bytes <= room / 4 => 0,
                _ => {
                    (work.plan_reading(job, model, plan)?.memory() + for_logits(&work)).saturating_sub(budget)
                }
            };
            let may_shrink = may_shorten(&work) || work.capacity > work.length.next_multiple_of(PAGE);
            let smaller = work.clone().with_chunk(work.chunk / 2);
            match excess {
                0 => return Ok(work),
                _ if may_shrink && excess <= bytes / 2 => for_cache = bytes - excess.max(bytes / 64),
                _ if work.seats > 1 && work.chunk <= 4 * work.seats => work.seats /= 2,
                _ if smaller != work => work = smaller,
                _ if may_shrink && for_cache > 0 => for_cache = if bytes > for_cache { 0 } else { bytes / 2 },
                // The plan that placed the weights has shown that decoding fits.
                _ if self.memory_limit.is_some() && budget == limit => return Ok(work),
                _ => {
                    let (length, [excess, free]) =
                        (work.length, [excess, room].map(|bytes| bytes.div_ceil(1 << 20)));
                    return Err(format!(
                        "a prompt and an answer of {length} tokens need {excess} MiB more than the {free} MiB that the weights leave free"
                    )
                    .into());
                }
            }
        }
    }

    /// The most that keeps a rank's cache within so many `bytes`, but at least that of one sequence.
    fn most_capacity(&self, job: &Job, plan: Option<&Plan>, bytes: usize) -> Result<usize> {
        let (mut low, mut high) = (self.length.div_ceil(PAGE), self.capacity / PAGE);
        while low < high {
            // All usually fits, so that is tried first.
            let pages = if high == self.capacity / PAGE { high } else { (low + high).div_ceil(2) };
            match (Workload { capacity: pages * PAGE, ..self.clone() }).cache_bytes(job, plan)? <= bytes {
                true => low = pages,
                false => high = pages - 1,
            }
        }
        Ok(low * PAGE)
    }

    fn cache_bytes(&self, job: &Job, plan: Option<&Plan>) -> Result<usize> {
        first_rank_bytes(job, &self.placed_state(job, plan).shapes()?)
    }

    fn plan_reading(&self, job: &Job, model: &Model<Array>, plan: Option<&Plan>) -> Result<Plan> {
        let tier = self.reading(self.chunk);
        self.plan_step(&self.forward(job, tier), tier, model, self.placed_state(job, plan).shapes()?)
    }

    fn plan_step(
        &self,
        step: &Forward,
        tier: Tier,
        model: &Model<Array>,
        mut state: State<Array>,
    ) -> Result<Plan> {
        let batch = Batch::empty(self);
        let (inputs, decoding, keys, places) = batch.arguments(self, tier);
        Ok(step.plan(model, &mut state, inputs, decoding, keys, &places[..])?)
    }
}
