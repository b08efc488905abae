//! Running the scheduler's steps.

use std::{collections::VecDeque, time::Instant};

use shardstep::{Array, Job};

use super::{
    batch::Batch,
    events::{Event, Flight, Ledger, Statistics},
    request::{Prompt, Stop},
    sampling::{Choice, Needs},
    scheduler::{Scheduler, Share, Ticket},
    session::{Program, Session},
    workload::Workload,
};
use crate::{Result, decoder::paged::PAGE, model::Model, placement};

/// Continues prompts that come and go at any step. [`Generator::engine`](super::Generator::engine) makes one.
///
/// All ranks make the same calls with the same arguments, and get the same events. So where prompts arrive on one rank, that
/// must share them, as with [`Job::on_first_rank`].
pub struct Engine<'a> {
    job: &'a Job,
    model: &'a Model<Array>,
    session: &'a mut Session,
    scheduler: Scheduler,
    length: usize,
    flights: VecDeque<Flight>,
    ledger: Ledger,
    warm_ups: usize,
}

impl<'a> Engine<'a> {
    pub(super) fn new(
        job: &'a Job,
        model: &'a Model<Array>,
        session: &'a mut Session,
        asked: &Workload,
    ) -> Self {
        let work = Workload { limits: asked.limits.clone(), ..session.work.clone() };
        let cache_tokens = work.windows().first().map_or(0, |&window| work.pages(window) * PAGE * work.lanes);
        Engine {
            job,
            model,
            length: asked.length.min(work.length),
            ledger: Ledger::new(Statistics {
                cache_bytes: session.cache_bytes(),
                cache_tokens,
                ..Statistics::default()
            }),
            scheduler: Scheduler::new(work, placement::stages(job)),
            session,
            flights: VecDeque::new(),
            warm_ups: 0,
        }
    }

    /// The most tokens of a prompt with its answer.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Queues a `prompt`, whose events will have this `id`. If it fails its [check](Prompt::check), or an unfinished one has that
    /// id, the engine stays as it was.
    pub fn add(&mut self, id: usize, prompt: Prompt) -> Result {
        prompt.check(&self.model.config, self.length)?;
        if self.scheduler.ticket(id).is_some() {
            return Err(format!("an unfinished prompt has the id {id} already").into());
        }
        match prompt.max_new_tokens {
            0 => self.ledger.events.push(Event {
                prompt: id,
                token: None,
                stop: Some(Stop::Length),
                logprobs: None,
                cached_tokens: 0,
            }),
            _ => self.scheduler.add(id, prompt, self.length),
        }
        Ok(())
    }

    /// Ends the answer with this `id`, if there is one, and frees its memory. It has no further event.
    pub fn cancel(&mut self, id: usize) {
        self.scheduler.ticket(id).into_iter().for_each(|ticket| self.scheduler.remove(ticket));
        self.ledger.events.retain(|event| event.prompt != id);
    }

    /// Whether all answers have had their last event.
    pub fn is_idle(&self) -> bool {
        self.scheduler.sequences.is_empty() && self.ledger.events.is_empty()
    }

    /// Starts a step, and gives the events of an earlier one, if there is any. So the device never waits for the host.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        if self.flights.is_empty() {
            self.ledger.clock = Instant::now();
        }
        let shares = self.scheduler.next();
        if shares.iter().flat_map(Share::pieces).next().is_some() {
            self.launch(&shares)?;
            // In a pipeline, the next step takes the sequences of the oldest.
            self.land_all_but((placement::stages(self.job) - 1).max(1))?;
        } else if let Some(later) = self.flights.len().checked_sub(1) {
            self.land_all_but(later)?;
        } else if !self.scheduler.sequences.is_empty() {
            return Err("internal error in shardstep: no answer can go on".into());
        }
        if self.scheduler.sequences.is_empty() {
            self.flights.clear();
        }
        Ok(std::mem::take(&mut self.ledger.events))
    }

    /// While it is idle, compiles one more of the programs that prompts may need, so that none has to wait for that.
    /// Tells whether there was any.
    pub fn warm_up(&mut self) -> Result<bool> {
        let programs = &self.session.programs;
        // A short prompt needs the smallest of each kind, and a long one the largest.
        let mut order = Vec::from_iter(programs.iter().position(|program| program.tier.reads()));
        order.extend([0, programs.len() - 1].into_iter().chain(1..programs.len() - 1));
        let draws = Needs { draws: true, ..Needs::default() };
        let plain = order.iter().map(|&program| (program, Needs::default()));
        let sampled = [draws, Needs { top_p: true, ..draws }]
            .into_iter()
            .flat_map(|needs| [(0, needs), (programs.len() - 1, needs)]);
        let Some((program, needs)) = plain.chain(sampled).nth(self.warm_ups).filter(|_| self.is_idle())
        else {
            return Ok(false);
        };
        self.warm_ups += 1;
        self.start(&Batch::empty(&self.session.work), program, needs)?;
        Ok(true)
    }

    /// Its figures so far.
    pub fn statistics(&self) -> Statistics {
        let (scheduler, lanes) = (&self.scheduler, self.scheduler.lanes.iter());
        Statistics {
            running: scheduler.running(),
            waiting: scheduler.waiting(),
            used_cache_tokens: lanes
                .filter_map(|lane| lane.pools.first())
                .map(|pool| pool.used() * PAGE)
                .sum(),
            cached_tokens: scheduler.cached_tokens,
            preemptions: scheduler.preemptions,
            ..self.ledger.statistics
        }
    }

    fn launch(&mut self, shares: &[Share]) -> Result {
        let batch = Batch::of(&mut self.scheduler, shares);
        let program = self.session.choose(batch.tier())?;
        if !self.session.programs[program].has_run {
            // Earlier tokens should not wait for a compilation.
            self.land_all_but(0)?;
        }
        let choice = self.start(&batch, program, Needs::default())?;
        let reads_prompts = batch.prompt_tokens > 0 || batch.tier().reads();
        self.ledger.statistics.steps += 1;
        self.ledger.statistics.prompt_tokens += batch.prompt_tokens as u64;
        self.flights.push_back(Flight { choice, answers: batch.answers, reads_prompts });
        Ok(())
    }

    fn start(&mut self, batch: &Batch, program: usize, needs: Needs) -> Result<Choice<Array>> {
        let Session { work, state, programs, chooser, .. } = &mut *self.session;
        let Program { tier, step, has_run, .. } = &mut programs[program];
        let (inputs, decoding, keys, places) = batch.arguments(work, *tier);
        let logits = step.view(self.model, &mut *state, inputs, decoding, keys, &places[..])?;
        *has_run = true;
        // Penalties need the tokens of the step before, which the host reads while the model runs.
        if let Some(flight) = self.flights.pop_front_if(|_| state.latest.is_some()) {
            self.ledger.land(&flight, &mut self.scheduler)?;
        }
        let of_lane = |tickets: &Vec<Ticket>| {
            tickets.iter().map(|ticket| self.scheduler.sequences.get(ticket)).collect()
        };
        let rows = Vec::from_iter(batch.answers.iter().map(of_lane));
        chooser.start(
            self.job,
            logits,
            &mut state.latest,
            &rows,
            if tier.tokens == 1 { 1 } else { work.seats },
            needs,
        )
    }

    fn land_all_but(&mut self, count: usize) -> Result {
        while self.flights.len() > count
            && let Some(flight) = self.flights.pop_front()
        {
            self.ledger.land(&flight, &mut self.scheduler)?;
        }
        Ok(())
    }
}
