//! How long a step takes. The programs of all stages are played through, each on its streams, and meet at their sends.

use serde::Serialize;
use shardstep_sharding::Mesh;

use super::{kernels::collective_seconds, traffic::Sizes};
use crate::{
    ir::{
        local::Pattern,
        program::{Action, Instruction, Program, Stream},
    },
    passes::target::Target,
};

/// Where a rank's time goes, in seconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct TimeSpent {
    pub matmuls: f64,
    pub attention: f64,
    pub other_kernels: f64,
    /// Collectives and copies, as far as no kernel runs beside them.
    pub communication: f64,
    /// Waiting for other stages of a pipeline.
    pub idle: f64,
}

impl TimeSpent {
    pub fn total(&self) -> f64 {
        self.kernels() + self.communication + self.idle
    }

    fn kernels(&self) -> f64 {
        self.matmuls + self.attention + self.other_kernels
    }

    fn add(&mut self, other: &TimeSpent, times: f64) {
        self.matmuls += other.matmuls * times;
        self.attention += other.attention * times;
        self.other_kernels += other.other_kernels * times;
        self.communication += other.communication * times;
    }
}

/// An instruction, or a whole loop, as the clock sees it.
#[derive(Clone)]
pub(crate) struct Event {
    pub time: TimeSpent,
    stream: Stream,
    /// How far back each event on another stream lies that must have ended. `None` stands for all of them.
    after: Option<Vec<usize>>,
    /// The stage at the other end of a send or a receive.
    peer: Option<usize>,
}

/// What prices the instructions of one plan.
pub(crate) struct Clock<'a> {
    pub mesh: &'a Mesh,
    pub target: &'a Target,
    pub size: Sizes<'a>,
}

impl Clock<'_> {
    /// One for each instruction of `program`, whose streams and kernels have been chosen.
    pub fn events(&self, program: &Program) -> Vec<Event> {
        let event = |(at, instruction): (usize, &Instruction)| {
            let (mut time, mut peer) = (TimeSpent::default(), None);
            let own = || self.target.machine.seconds(program, instruction, self.size);
            match &instruction.action {
                Action::Collective(collective) => {
                    time.communication =
                        collective_seconds(program, collective, self.mesh, self.target, self.size);
                    if let Pattern::Send(other) | Pattern::Receive(other) = collective.pattern {
                        peer = Some(other);
                    }
                }
                _ if instruction.stream != Stream::Main => time.communication = own(),
                Action::Attend(_) => time.attention = own(),
                Action::Matmul(_) => time.matmuls = own(),
                Action::Kernel(kernel) if kernel.nests[0].vector().is_some() => time.matmuls = own(),
                _ => time.other_kernels = own(),
            }
            let waits_for_all = matches!(instruction.action, Action::Control(_) | Action::Host(_));
            let after =
                (!waits_for_all).then(|| instruction.after.iter().map(|earlier| at - earlier).collect());
            Event { time, stream: instruction.stream, after, peer }
        };
        program.instructions.iter().enumerate().map(event).collect()
    }
}

impl Event {
    /// A loop that makes so many `trips` through `body`, which has no sends.
    pub fn of_loop(body: Vec<Event>, trips: f64) -> Event {
        let mut time = TimeSpent::default();
        time.add(&play(&[body]), trips);
        Event { time, stream: Stream::Main, after: None, peer: None }
    }
}

/// How far one stage has come.
#[derive(Default)]
struct Progress {
    /// When each of its events so far ends.
    ends: Vec<f64>,
    /// When each stream is free.
    streams: [f64; 4],
    kernels: TimeSpent,
    /// How long its sends and receives have waited for their other ends.
    waited: f64,
}

impl Progress {
    fn end(&self) -> f64 {
        self.streams.into_iter().fold(0.0, f64::max)
    }

    fn ready(&self, event: &Event) -> f64 {
        let Some(after) = &event.after else { return self.end() };
        let earlier = after.iter().filter_map(|back| self.ends.len().checked_sub(*back));
        earlier.map(|at| self.ends[at]).fold(self.streams[event.stream as usize], f64::max)
    }

    fn run(&mut self, event: &Event, start: f64) {
        self.waited += start - self.ready(event);
        self.streams[event.stream as usize] = start + event.time.total();
        self.ends.push(start + event.time.total());
        self.kernels.add(&TimeSpent { communication: 0.0, ..event.time }, 1.0);
    }
}

/// The time of the stage that has the most work, until all `stages` have ended.
pub(crate) fn play(stages: &[Vec<Event>]) -> TimeSpent {
    let mut all = Vec::from_iter(stages.iter().map(|_| Progress::default()));
    let mut awake = Vec::from_iter(0..stages.len());
    while let Some(stage) = awake.pop() {
        while let Some(event) = stages[stage].get(all[stage].ends.len()) {
            let mut start = all[stage].ready(event);
            if let Some(peer) = event.peer {
                let other = stages.get(peer).and_then(|events| events.get(all[peer].ends.len()));
                let Some(other) = other.filter(|other| other.peer == Some(stage)) else { break };
                start = start.max(all[peer].ready(other));
                all[peer].run(other, start);
                awake.push(peer);
            }
            all[stage].run(event, start);
        }
    }
    let end = all.iter().map(Progress::end).fold(0.0, f64::max);
    let busiest = all.iter().max_by(|a, b| a.kernels.kernels().total_cmp(&b.kernels.kernels()));
    busiest.map_or_else(TimeSpent::default, |own| {
        let rest = (end - own.kernels.kernels()).max(0.0);
        let idle = (own.waited + end - own.end()).min(rest);
        TimeSpent { communication: rest - idle, idle, ..own.kernels }
    })
}
