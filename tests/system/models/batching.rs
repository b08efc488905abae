//! An answer does not depend on what runs beside it, on what the cache holds, or on how small that is.

use std::{fs, path::Path};

use shardstep::models::{Engine, Event, Generator, Limits, Model, Pretrained, Prompt, Statistics, Stop};
use shardstep::{Array, DType, Device, Job, Tensor, ndarray::Array2};

use super::{
    families::{family, for_each},
    json, load, tiny,
};
use crate::support::{Outcome, on};

/// Between them they have every kind of cache: windows, lent keys, latents, recurrent states, and keys that must be read again.
const FAMILIES: [&str; 6] = ["mistral", "gemma4", "deepseek_v3", "qwen3_5", "gpt_oss", "phi3"];
const LENGTH: usize = 48;

fn limits(running: usize, cache_tokens: usize) -> Limits {
    let mut limits = Limits::default();
    (limits.running, limits.length, limits.cache_tokens) = (running, Some(LENGTH), Some(cache_tokens));
    limits
}

/// Half of them begin with a part of one text.
fn prompts(count: usize, vocab: usize) -> Vec<Prompt> {
    let mut random = fastrand::Rng::with_seed(3);
    let common = Vec::from_iter((0..LENGTH).map(|_| random.u32(..vocab as u32)));
    let prompt = |number: usize| {
        let mut ids = common[..if number.is_multiple_of(2) { random.usize(14..36) } else { 0 }].to_vec();
        ids.extend((0..random.usize(1..12)).map(|_| random.u32(..vocab as u32)));
        let mut prompt = Prompt::new(ids, random.usize(1..30));
        prompt.sampling.logprobs = Some(number % 3);
        prompt
    };
    (0..count).map(prompt).collect()
}

/// So many prompts arrive at each step, and every seventh is cancelled after its first token.
fn serve(mut engine: Engine, prompts: &[Prompt], arriving: usize) -> Outcome<(Vec<Vec<Event>>, Statistics)> {
    let (mut answers, mut queue) = (vec![Vec::new(); prompts.len()], prompts.iter().enumerate());
    while queue.len() > 0 || !engine.is_idle() {
        queue.by_ref().take(arriving).try_for_each(|(id, prompt)| engine.add(id, prompt.clone()))?;
        for event in engine.step()? {
            if event.prompt % 7 == 6 {
                engine.cancel(event.prompt);
            }
            answers[event.prompt].push(event);
        }
    }
    let statistics = engine.statistics();
    assert_eq!((statistics.running, statistics.waiting, statistics.used_cache_tokens), (0, 0, 0));
    Ok((answers, statistics))
}

/// Compares each token and its log-probabilities with a pass over its text alone, without a cache.
fn check_answers(job: &Job, model: &Model<Array>, prompts: &[Prompt], answers: &[Vec<Event>]) -> Outcome {
    let mut texts = Vec::new();
    for (number, (prompt, events)) in prompts.iter().zip(answers).enumerate() {
        let length = prompt.ids.len() + events.len();
        let stop = if events.len() == prompt.max_new_tokens { Stop::Length } else { Stop::Context };
        if number % 7 != 6 {
            assert_eq!(length, LENGTH.min(prompt.ids.len() + prompt.max_new_tokens));
            assert_eq!(events[events.len() - 1].stop, Some(stop));
        }
        let ids =
            Vec::from_iter(prompt.ids.iter().copied().chain(events.iter().map(|event| event.token.unwrap())));
        // Each is a row of its own, as LongRoPE's frequencies depend on the length.
        let chosen = (0..events.len()).filter(|at| at % 5 == 0 || at + 1 == events.len());
        texts.extend(chosen.map(|at| (ids[..prompt.ids.len() + at].to_vec(), &events[at], number)));
    }
    let ids = Array2::from_shape_fn((texts.len(), LENGTH), |(row, at)| {
        texts[row].0.get(at).map_or(0, |&id| i64::from(id))
    });
    let lengths = Array2::from_shape_fn((texts.len(), 1), |(row, _)| texts[row].0.len() as i64);
    let mut step = job.step(|model: &Model, ids: Tensor, lengths: Tensor| {
        model
            .head(model.pass(ids).lengths(lengths).hidden().gather(1, lengths.unsqueeze(2) - 1))
            .log_softmax(-1)
    });
    let all = step.run(model, &ids, &lengths)?.gather::<f32>()?;
    for ((text, event, number), expected) in texts.iter().zip(all.outer_iter()) {
        let (expected, found) = (Vec::from_iter(expected.iter().copied()), event.logprobs.as_ref().unwrap());
        let mut sorted = expected.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        assert_eq!(found.top.len(), number % 3);
        let chosen = (event.token.unwrap(), found.chosen);
        for (&(token, value), best) in
            [(&chosen, &sorted[0])].into_iter().chain(found.top.iter().zip(&sorted))
        {
            let error = (value - best).abs().max((value - expected[token as usize]).abs());
            assert!(error < 2e-3, "answer {number} is off by {error} after {} tokens", text.len());
        }
    }
    Ok(())
}

fn check_small_cache(job: &Job, folder: &Path) -> Outcome {
    let lanes: usize = ["dp", "ep"].iter().filter_map(|axis| job.axis_size(axis)).product();
    let (source, limits, mut generator) =
        (Pretrained::open(job, folder)?, limits(6 * lanes, 112 * lanes), Generator::new(job));
    let (model, prompts) = (generator.load(&source, DType::F32, &limits)?, prompts(30, source.config.vocab));
    let (answers, statistics) = serve(generator.engine(&model, &limits)?, &prompts, 2)?;
    assert!(statistics.preemptions > 0 || lanes > 1, "{statistics:?}");
    assert_eq!(statistics.cached_tokens > 0, !folder.ends_with("qwen3_5"), "{statistics:?}");
    check_answers(job, &source.load(job, DType::F32)?, &prompts, &answers)
}

/// The prompts have more tokens than a step takes, so some are read in two chunks.
fn check_chunks(job: &Job, folder: &Path) -> Outcome {
    let model = load(job, folder, DType::F32)?;
    let mut prompts = prompts(250, model.config().vocab);
    for (prompt, number) in prompts.iter_mut().zip(0..) {
        prompt.ids.resize(45, number % 50);
        prompt.max_new_tokens = 3;
    }
    let (mut generator, limits) = (Generator::new(job), limits(250, 250 * 64));
    let mut engine = generator.engine(&model, &limits)?;
    while engine.warm_up()? {}
    let compiles = job.usage().compiles;
    let (answers, statistics) = serve(engine, &prompts, 250)?;
    assert!(statistics.prompt_tokens > 8000 && statistics.preemptions == 0, "{statistics:?}");
    assert!(job.usage().compiles <= compiles + 3, "only the choice of log-probabilities is new");
    check_answers(job, &model, &prompts, &answers)
}

fn check(device: Device, mesh: &str, names: &[&str], check: fn(&Job, &Path) -> Outcome) {
    let folder =
        |&name: &&str| Some(family(name)).filter(|folder| folder.exists()).unwrap_or_else(|| tiny(name));
    for_each(&Vec::from_iter(names.iter().map(folder)), |folder| on(device, mesh, |job| check(job, folder)));
}

#[test]
fn oracle_a_small_cache_changes_no_answer() {
    check(Device::Cpu, "tp=1", &[&FAMILIES[..], &["gpt2"]].concat(), check_small_cache);
}

#[test]
fn oracle_groups_and_stages_take_their_own_requests() {
    check(Device::Cpu, "dp=2,tp=2", &["gemma4", "qwen3_5"], check_small_cache);
    check(Device::Cpu, "pp=2,dp=2", &["llama", "qwen3_5"], check_small_cache);
    check(Device::Cpu, "ep=2", &["gpt_oss"], check_small_cache);
}

#[test]
fn oracle_prompts_are_read_in_chunks() {
    check(Device::Cpu, "tp=1", &["gemma4", "qwen3_5"], check_chunks);
}

#[test]
fn oracle_a_model_may_have_no_layer_with_attention() {
    let (original, folder) = (family("qwen3_5"), tempfile::tempdir().unwrap());
    let mut config = json(original.join("config.json"));
    config["text_config"]["num_hidden_layers"] = 2.into();
    config["text_config"]["layer_types"] = vec!["linear_attention"; 2].into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let bytes = fs::read(original.join("model.safetensors")).unwrap();
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| !name.contains("layers.2."));
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors")).unwrap();
    on(Device::Cpu, "tp=1", |job| check_chunks(job, folder.path()));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_a_small_cache_changes_no_answer_on_one_rank() {
    check(Device::Cuda, "tp=1", &FAMILIES[1..4], check_small_cache);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_groups_and_stages_take_their_own_requests() {
    check(Device::Cuda, "pp=2,dp=2", &["llama"], check_small_cache);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_prompts_are_read_in_chunks() {
    check(Device::Cuda, "tp=1", &["mistral"], check_chunks);
}

#[test]
fn oracle_a_prefix_is_read_once_and_a_refused_prompt_changes_nothing() {
    on(Device::Cpu, "tp=1", |job| {
        let (model, mut generator) = (load(job, &tiny("llama"), DType::F32)?, Generator::new(job));
        let (mut engine, prompt) =
            (generator.engine(&model, &limits(4, 256))?, Prompt::new((0..40).collect(), 2));
        (0..4).try_for_each(|id| engine.add(id, prompt.clone()))?;
        for (id, ids, cause) in
            [(3, vec![1], "the id 3"), (4, vec![1; LENGTH], "no room"), (4, vec![1 << 20], "out of range")]
        {
            assert!(engine.add(id, Prompt::new(ids, 1)).unwrap_err().to_string().contains(cause));
        }
        let mut events = Vec::new();
        while !engine.is_idle() {
            events.extend(engine.step()?);
        }
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.cached_tokens)), [0, 32, 32, 32].repeat(2));
        assert_eq!(engine.statistics().prompt_tokens, 40 + 3 * 8);
        Ok(())
    });
}

#[test]
fn oracle_under_a_tight_limit_fewer_answers_run_and_they_stay_long() {
    const LIMIT: usize = 700_000;
    on(Device::Cpu, "tp=1", |job| {
        let (source, mut generator) =
            (Pretrained::open(job, tiny("llama"))?, Generator::new(job).memory_limit(LIMIT));
        let model = generator.load(&source, DType::F32, &Limits::default())?;
        let mut engine = generator.engine(&model, &Limits::default())?;
        assert!(engine.length() >= 128.min(source.config.context), "{}", engine.length());
        while engine.warm_up()? {}
        let (answers, _) = serve(engine, &prompts(300, source.config.vocab), 300)?;
        assert!(answers.iter().all(|events| !events.is_empty()));
        assert!(job.usage().peak_bytes <= LIMIT, "{:?}", job.usage());
        Ok(())
    });
}
