//! The steps that choose tokens, and the settings that they get.

use std::collections::BTreeMap;

use shardstep::{
    Array, Job, Size, Step, Tensor,
    ndarray::{Array3, Array4},
};

use super::{
    request::Sampling,
    sampling::{Choice, Needs, Settings, choose},
    sequence::Sequence,
    session::PATIENCE,
};
use crate::{Result, placement};

type Choose = Step<
    (&'static Tensor, &'static mut Option<Tensor>, Tensor, Option<Tensor>, Option<(Tensor, Tensor)>),
    Choice,
>;

/// Each holds a copy of the logits, so only those that were used last are kept.
const MOST_STEPS: usize = 8;
const LEAST_EDITS: usize = 256;

/// A step for each combination of needs, and for one row or for all seats.
#[derive(Default)]
pub(super) struct Chooser {
    steps: Vec<((Needs, usize), Choose)>,
    /// How often a step has stood in for one that does less, since the last compilation.
    missed: usize,
}

/// The sequence of each row in each lane. Rows without one are padding.
pub(super) type Rows<'a> = [Vec<Option<&'a Sequence>>];

impl Chooser {
    /// Starts choosing from `logits [lanes, rows, vocab]`, with `most_rows`. The work of `least` is done even if no row needs it.
    pub fn start(
        &mut self,
        job: &Job,
        logits: &Array,
        latest: &mut Option<Array>,
        rows: &Rows,
        most_rows: usize,
        least: Needs,
    ) -> Result<Choice<Array>> {
        let &[lanes, count, vocab] = logits.shape() else {
            return Err("the logits have the wrong shape".into());
        };
        let each = || {
            rows.iter().enumerate().flat_map(|(lane, own)| {
                own.iter().enumerate().filter_map(move |(row, own)| Some((lane, row, (*own)?)))
            })
        };
        let changes = Vec::from_iter(each().map(|(.., sequence)| changes(sequence)));
        let mut needs =
            each().fold(least, |needs, (.., sequence)| needs.and(&sequence.prompt.sampling, vocab));
        needs.edits = changes
            .iter()
            .map(BTreeMap::len)
            .max()
            .filter(|&most| most > 0)
            .map_or(0, |most| most.next_power_of_two().max(LEAST_EDITS).min(vocab));

        let needs = self.stand_in(needs, most_rows).unwrap_or(needs);

        let (mut integers, mut floats) =
            (Array3::<i64>::zeros((lanes, count, 2)), Array3::<f32>::zeros((lanes, count, 4)));
        // Of equal tokens the last counts, so the entries that change nothing come first.
        let mut tokens = Array3::<i64>::zeros((lanes, count, needs.edits));
        let mut edits =
            Array4::from_shape_fn((lanes, count, needs.edits, 2), |(.., field)| [1f32, 0.0][field]);
        for ((lane, row, sequence), changes) in each().zip(changes) {
            let own = &sequence.prompt.sampling;
            (integers[[lane, row, 0]], integers[[lane, row, 1]]) = (sequence.seat as i64, key(sequence));
            let temperature = if own.temperature.is_normal() { own.temperature } else { 0.0 };
            let values =
                [temperature, if own.top_k < vocab { own.top_k as f32 } else { 0.0 }, own.top_p, own.min_p];
            (0..).zip(values).for_each(|(field, value)| floats[[lane, row, field]] = value);
            for (at, (token, [penalty, bias])) in (needs.edits - changes.len()..).zip(changes) {
                (tokens[[lane, row, at]], edits[[lane, row, at, 0]], edits[[lane, row, at, 1]]) =
                    (token.into(), penalty, bias);
            }
        }
        let (floats, edits) =
            (needs.draws.then_some(&floats), (needs.edits > 0).then_some((&tokens, &edits)));
        Ok(self.step(job, needs, most_rows).run(logits, latest, &integers, floats, edits)?)
    }

    /// The needs of a compiled step that serves too, while one for just these `needs` is not worth compiling.
    fn stand_in(&mut self, needs: Needs, most_rows: usize) -> Option<Needs> {
        let known =
            || self.steps.iter().filter(|((_, rows), _)| *rows == most_rows).map(|((own, _), _)| *own);
        if known().any(|own| own == needs) {
            return None;
        }
        let other = known().find(|own| own.cover(needs)).filter(|_| self.missed < PATIENCE);
        self.missed = other.map_or(0, |_| self.missed + 1);
        other
    }

    fn step(&mut self, job: &Job, needs: Needs, most_rows: usize) -> &mut Choose {
        let known = self.steps.iter().position(|(key, _)| *key == (needs, most_rows));
        let entry = known.map(|at| self.steps.remove(at)).unwrap_or_else(|| {
            let step = job.step(
                move |logits: &Tensor,
                      latest: &mut Option<Tensor>,
                      integers: Tensor,
                      floats: Option<Tensor>,
                      edits: Option<(Tensor, Tensor)>| {
                    choose(needs, *logits, latest, &Settings { integers, floats, edits })
                },
            );
            let (step, rows) = (
                step.names(["logits", "latest", "rows.integers", "rows.floats", "rows.edits"]),
                Size::new("rows", 1..=most_rows),
            );
            let step =
                if most_rows > 1 { step.vary("logits", 1, &rows).vary("rows.*", 1, &rows) } else { step };
            ((needs, most_rows), placement::pipeline(job).into_iter().fold(step, Step::pipeline))
        });
        self.steps.truncate(MOST_STEPS - 1);
        self.steps.insert(0, entry);
        &mut self.steps[0].1
    }
}

impl Needs {
    fn cover(self, other: Needs) -> bool {
        let amounts = |own: Needs| {
            [
                own.draws.into(),
                own.top_k.into(),
                own.top_p.into(),
                own.edits,
                own.logprobs.map_or(0, |count| count + 1),
            ]
        };
        amounts(self).into_iter().zip(amounts(other)).all(|(own, other)| own >= other)
    }

    fn and(self, own: &Sampling, vocab: usize) -> Self {
        let draws = own.temperature.is_normal();
        let rounded = |count: usize| {
            if count > 0 { count.next_power_of_two().min(Sampling::MOST_LOGPROBS).min(vocab) } else { 0 }
        };
        Needs {
            draws: self.draws || draws,
            top_k: self.top_k || (draws && (1..vocab).contains(&own.top_k)),
            top_p: self.top_p || (draws && own.top_p < 1.0),
            logprobs: self.logprobs.max(own.logprobs.map(rounded)),
            ..self
        }
    }
}

/// The random key of a sequence's next token. It follows from the seed, the prompt's place and the token's place in the answer.
fn key(sequence: &Sequence) -> i64 {
    const SCRAMBLE: u64 = 0xd6e8_feb8_6659_fd93;
    let (prompt, count) = (&sequence.prompt, sequence.prompt.ids.len() - sequence.prompt_length);
    prompt
        .sampling
        .seed
        .wrapping_mul(SCRAMBLE)
        .wrapping_add(u64::from(prompt.place) << 32)
        .wrapping_add(count as u64) as i64
}

/// The repetition penalty and the bias of each token that has any.
fn changes(sequence: &Sequence) -> BTreeMap<u32, [f32; 2]> {
    let own = &sequence.prompt.sampling;
    let penalty =
        |count: u32| own.presence_penalty * count.min(1) as f32 + own.frequency_penalty * count as f32;
    let mut changes = BTreeMap::from_iter(
        sequence.counts.iter().map(|(&token, &count)| (token, [own.repetition_penalty, -penalty(count)])),
    );
    own.logit_bias.iter().for_each(|&(token, bias)| changes.entry(token).or_insert([1.0, 0.0])[1] += bias);
    changes
}
