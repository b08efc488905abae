//! Counts and times, in Prometheus's text format.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use hyper::StatusCode;

use super::queue::Queue;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics {
    responses: Mutex<BTreeMap<u16, u64>>,
    pub first_token: Histogram,
    pub duration: Histogram,
}

/// How many times were within each bound, and their sum.
#[derive(Default)]
pub struct Histogram(Mutex<([u64; BOUNDS.len()], f64)>);

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let (counts, sum) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        counts
            .iter_mut()
            .zip(BOUNDS)
            .for_each(|(count, bound)| *count += u64::from(time.as_secs_f64() <= bound));
        *sum += time.as_secs_f64();
    }

    fn samples(&self) -> Vec<String> {
        let (counts, sum) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let bucket = |(bound, count)| format!("_bucket{{le=\"{bound}\"}} {count}").replace("inf", "+Inf");
        let totals = [format!("_sum {sum}"), format!("_count {}", counts[BOUNDS.len() - 1])];
        BOUNDS.iter().zip(counts).map(bucket).chain(totals).collect()
    }
}

impl Metrics {
    pub fn count_response(&self, status: StatusCode) {
        *self.responses.lock().unwrap_or_else(PoisonError::into_inner).entry(status.as_u16()).or_default() +=
            1;
    }

    pub fn text(&self, queue: &Queue) -> String {
        let (engine, mut text) = (queue.statistics(), String::new());
        let mut add = |name: &str, kind: &str, help: &str, samples: Vec<String>| {
            text += &format!("# HELP shardstep_{name} {help}\n# TYPE shardstep_{name} {kind}\n");
            text.extend(samples.iter().map(|sample| format!("shardstep_{name}{sample}\n")));
        };
        for (name, help, value) in [
            ("answers_running", "Answers that the engine is working on.", engine.running),
            ("answers_waiting", "Answers that wait for a turn or for memory.", engine.waiting),
            ("answers_admitted", "Answers of all open requests, which the queue limits.", queue.admitted()),
            ("warm", "1 once the server has finished compiling in its idle time.", queue.is_warm().into()),
            ("cache_tokens", "Tokens that the cache can hold.", engine.cache_tokens),
            ("cache_used_tokens", "Tokens of the cache that answers are using.", engine.used_cache_tokens),
        ] {
            add(name, "gauge", help, vec![format!(" {value}")]);
        }
        for (name, help, value) in [
            ("steps_total", "Steps of the engine.", engine.steps),
            ("prompt_tokens_total", "Tokens of prompts that were computed.", engine.prompt_tokens),
            ("cached_tokens_total", "Tokens of prompts that were found in the cache.", engine.cached_tokens),
            ("new_tokens_total", "Tokens that were generated.", engine.new_tokens),
            (
                "preemptions_total",
                "Times that an answer gave up its memory, to be computed again.",
                engine.preemptions,
            ),
        ] {
            add(name, "counter", help, vec![format!(" {value}")]);
        }
        let responses = self.responses.lock().unwrap_or_else(PoisonError::into_inner);
        let responses = responses.iter().map(|(status, count)| format!("{{status=\"{status}\"}} {count}"));
        add("responses_total", "counter", "HTTP responses by status.", responses.collect());
        add(
            "first_token_seconds",
            "histogram",
            "From admission to the first token.",
            self.first_token.samples(),
        );
        add("request_seconds", "histogram", "From admission to the last token.", self.duration.samples());
        text
    }
}
