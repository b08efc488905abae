//! Sampled tokens follow the model's distribution, and depend only on the seed.

use shardstep::models::{Generator, Limits, Prompt, Sampling};
use shardstep::{DType, Device};

use super::{generate, greedy, greedy_cases, load, next_logits, tiny};
use crate::support::on;

const DRAWS: usize = 2000;

/// The probability of each token, by the textbook: a softmax, a sort, and a running sum.
fn distribution(logits: &[f32], &Sampling { temperature, top_k, top_p, min_p, .. }: &Sampling) -> Vec<f64> {
    let mut weights: Vec<_> = logits.iter().map(|&logit| f64::from(logit / temperature).exp()).collect();
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    order.iter().skip(top_k).filter(|_| top_k > 0).for_each(|&token| weights[token] = 0.0);
    let (needed, least) =
        (weights.iter().sum::<f64>() * f64::from(top_p), weights[order[0]] * f64::from(min_p));
    let mut kept = 0.0;
    for token in order {
        if kept < needed && weights[token] >= least { kept += weights[token] } else { weights[token] = 0.0 }
    }
    weights.iter().map(|weight| weight / kept).collect()
}

fn check_distribution(device: Device) {
    let folder = tiny("llama");
    let prompt = greedy_cases(&folder).0.remove(0);
    on(device, "tp=2", |job| {
        let model = load(job, &folder, DType::F32)?;
        let logits: Vec<_> = next_logits(job, &model, std::slice::from_ref(&prompt))?.into_iter().collect();
        let mut generator = Generator::new(job);
        for settings in [
            (0.7, 0, 1.0, 0.0),
            (1.5, 0, 0.5, 0.0),
            (1.0, 0, 1e-6, 0.0),
            (3.0, 6, 0.7, 0.0),
            (2.0, 0, 1.0, 0.3),
        ] {
            let mut request = greedy(&vec![prompt.clone(); DRAWS], 1);
            let own = &mut request.sampling;
            ((own.temperature, own.top_k, own.top_p, own.min_p), own.seed) = (settings, 1);
            let drawn = generator.run(&model, &request)?.concat();
            for (token, probability) in distribution(&logits, &request.sampling).into_iter().enumerate() {
                let count = drawn.iter().filter(|&&id| id as usize == token).count() as f64;
                let mean = probability * DRAWS as f64;
                let allowed = if mean == 0.0 { 0.0 } else { 2.0 + 5.0 * (mean * (1.0 - probability)).sqrt() };
                assert!(
                    (count - mean).abs() <= allowed,
                    "with {settings:?}, {token} came {count} times, not {mean}"
                );
            }
        }
        Ok(())
    });
}

fn sample(device: Device, mesh: &str, seed: u64, temperature: f32) -> Vec<Vec<u32>> {
    let folder = tiny("qwen3");
    let mut request = greedy(&greedy_cases(&folder).0, 8);
    (request.sampling.temperature, request.sampling.top_p, request.sampling.seed) = (temperature, 0.9, seed);
    on(device, mesh, |job| generate(job, &load(job, &folder, DType::F32)?, &request))
}

/// Each prompt has other settings. All are greedy, so that their tokens can be worked out from the logits.
fn check_penalties(device: Device) {
    let folder = tiny("llama");
    let settings = [
        (0.0, 0.0, 1.0, 0.0),
        (1.5, 0.0, 1.0, 0.0),
        (-2.0, 1.0, 1.0, 0.0),
        (0.0, 0.0, 0.4, 0.0),
        (0.0, 2.0, 1.3, 9.0),
    ];
    let prompts = settings.map(|(presence, frequency, repetition, bias)| {
        let mut prompt = Prompt::new(vec![0, 7, 9, 7], 10);
        let own = &mut prompt.sampling;
        (own.presence_penalty, own.frequency_penalty, own.repetition_penalty) =
            (presence, frequency, repetition);
        own.logit_bias.extend((bias > 0.0).then_some((0, bias)));
        prompt
    });
    on(device, "tp=2", |job| {
        let (model, mut generator) = (load(job, &folder, DType::F32)?, Generator::new(job));
        let mut engine = generator.engine(&model, &Limits::of(&prompts))?;
        prompts.iter().enumerate().try_for_each(|(id, prompt)| engine.add(id, prompt.clone()))?;
        let (mut texts, mut events, mut before) =
            (prompts.clone().map(|prompt| prompt.ids), Vec::new(), Vec::new());
        while !engine.is_idle() {
            events.extend(engine.step()?);
        }
        for event in &events {
            before.push(texts[event.prompt].clone());
            texts[event.prompt].extend(event.token);
        }
        for ((event, text), logits) in
            events.iter().zip(&before).zip(next_logits(job, &model, &before)?.outer_iter())
        {
            let (presence, frequency, repetition, bias) = settings[event.prompt];
            let score = |token: u32| {
                let (logit, count) =
                    (logits[token as usize], text[4..].iter().filter(|&&id| id == token).count() as f32);
                let factor = if text.contains(&token) { repetition } else { 1.0 };
                let logit = if logit > 0.0 { logit / factor } else { logit * factor };
                logit - presence * count.min(1.0) - frequency * count + if token == 0 { bias } else { 0.0 }
            };
            assert!(
                (0..logits.len() as u32).all(|other| score(other) <= score(event.token.unwrap()) + 1e-3),
                "{event:?}"
            );
        }
        assert!(events.len() == 50 && texts[2..].iter().all(|text| *text != texts[0]), "{texts:?}");
        Ok(())
    });
}

#[test]
fn oracle_each_prompt_has_its_own_penalties() {
    check_penalties(Device::Cpu);
}

#[test]
fn oracle_samples_follow_the_distribution() {
    check_distribution(Device::Cpu);
}

#[test]
fn oracle_the_seed_decides_the_samples_on_any_mesh() {
    let first = sample(Device::Cpu, "tp=1", 7, 1.0);
    assert_eq!(first, sample(Device::Cpu, "tp=3", 7, 1.0));
    assert_eq!(first, sample(Device::Cpu, "dp=2,tp=2", 7, 1.0));
    assert_ne!(first, sample(Device::Cpu, "tp=1", 8, 1.0));
}

/// At this temperature the noise alone decides, so noise that repeats would repeat the token.
#[test]
fn oracle_each_step_draws_anew() {
    for answer in sample(Device::Cpu, "tp=1", 7, 1e4) {
        assert!(answer.windows(2).filter(|pair| pair[0] == pair[1]).count() < 3, "{answer:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_samples_are_those_of_the_cpu() {
    check_distribution(Device::Cuda);
    check_penalties(Device::Cuda);
    assert_eq!(sample(Device::Cuda, "tp=2", 7, 1.0), sample(Device::Cpu, "tp=1", 7, 1.0));
}
