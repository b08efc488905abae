//! The speed of a model on several requests, as a line of JSON for each: `generation DIR BATCHxPROMPT[+NEW]..`.
//!
//! Only the config in `DIR` is read, and the weights are random. Each request runs once to compile, and is then
//! timed as often as the variable `RUNS` says, or five times. `generation.py` runs this beside the peers.

use std::{num::NonZeroUsize, path::Path};

use serde_json::json;
use shardstep::models::{Config, Generator, Model, Request, Result, Statistics};
use shardstep::{DType, Data, Job, launch};

/// The prompt gives one token, and the first decode step another. Neither counts as decoding.
const NEW_TOKENS: usize = 128 + 2;

fn median(timings: &[Statistics], figure: impl Fn(&Statistics) -> f64) -> f64 {
    let mut figures: Vec<_> = timings.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn measure(job: &Job, folder: &Path, requests: &[String]) -> Result {
    let runs = std::env::var("RUNS").map_or(Ok(5), |text| text.parse::<NonZeroUsize>().map(usize::from))?;
    let config = Config::read(folder)?;
    let model = job.create(|| Model::new(&config, DType::BF16)).init(0)?;
    let bytes = |part: &str| -> usize {
        let own = model.named_arrays().into_iter().filter(|(path, _)| path.contains(part));
        own.map(|(_, array)| array.bytes()).sum()
    };
    // A token reads only a row of a table that is not also the head.
    let (experts, tables) =
        (bytes(".experts."), bytes(if config.tied { "embed_tokens_per_layer" } else { "embed_tokens" }));
    for text in requests {
        let (batch, length) = text.split_once('x').ok_or("a request is such as 8x32")?;
        let (length, new) = length
            .split_once('+')
            .map_or(Ok((length, NEW_TOKENS)), |(length, new)| new.parse().map(|new| (length, new)))?;
        let (batch, length): (usize, usize) = (batch.parse()?, length.parse()?);
        let mut random = fastrand::Rng::with_seed(0);
        let mut prompt = |_| (0..length).map(|_| random.u32(..config.vocab as u32)).collect();
        let (request, mut generator) =
            (Request::new((0..batch).map(&mut prompt).collect(), new), Generator::new(job));
        let timings =
            (0..=runs).map(|_| generator.stream(&model, &request, |_| Ok(()))).collect::<Result<Vec<_>>>()?;

        let decode = median(&timings[1..], |one| one.later_tokens as f64 / one.later_steps.as_secs_f64());
        let prefill = median(&timings[1..], |one| (batch * length) as f64 / one.prefill.as_secs_f64());
        job.print(json!({
            "request": text, "decode_tokens_per_s": decode, "prefill_tokens_per_s": prefill,
            "dense_bytes": bytes("") - experts - tables, "expert_bytes": experts, "cache_bytes": timings[0].cache_bytes,
        }));
    }
    Ok(())
}

fn main() -> Result {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [folder, requests @ ..] = &words[..] else {
        return Err("usage: generation DIR BATCHxPROMPT..".into());
    };
    Ok(launch("tp=1", |job| measure(job, Path::new(folder), requests))?)
}
