//! Sampled tokens follow the model's distribution, and depend only on the seed.

use shardstep::models::Request;
use shardstep::{DType, Device};

use super::{generate, greedy, greedy_cases, load, next_logits, tiny};
use crate::support::on;

const DRAWS: usize = 2000;

/// The probability of each token, by the textbook: a softmax, a sort, and a running sum.
fn distribution(logits: &[f32], &Request { temperature, top_p, .. }: &Request) -> Vec<f64> {
    let mut weights: Vec<_> = logits.iter().map(|&logit| f64::from(logit / temperature).exp()).collect();
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    let needed = weights.iter().sum::<f64>() * f64::from(top_p.unwrap_or(1.0));
    let mut kept = 0.0;
    for token in order {
        if kept < needed { kept += weights[token] } else { weights[token] = 0.0 }
    }
    weights.iter().map(|weight| weight / kept).collect()
}

fn check_distribution(device: Device) {
    let folder = tiny("llama");
    let prompt = greedy_cases(&folder).0.remove(0);
    on(device, "tp=2", |job| {
        let model = load(job, &folder, DType::F32)?;
        let logits: Vec<_> = next_logits(job, &model, std::slice::from_ref(&prompt))?.into_iter().collect();
        for (temperature, top_p) in [(0.7, None), (1.5, Some(0.5)), (1.0, Some(1e-6))] {
            let mut request = greedy(&vec![prompt.clone(); DRAWS], 1);
            (request.temperature, request.top_p, request.seed) = (temperature, top_p, 1);
            let drawn = generate(job, &model, &request)?.concat();
            for (token, probability) in distribution(&logits, &request).into_iter().enumerate() {
                let count = drawn.iter().filter(|&&id| id as usize == token).count() as f64;
                let mean = probability * DRAWS as f64;
                let allowed = if mean == 0.0 { 0.0 } else { 2.0 + 5.0 * (mean * (1.0 - probability)).sqrt() };
                assert!(
                    (count - mean).abs() <= allowed,
                    "at {temperature} and {top_p:?}, {token} came {count} times, not {mean}"
                );
            }
        }
        Ok(())
    });
}

fn sample(device: Device, mesh: &str, seed: u64, temperature: f32) -> Vec<Vec<u32>> {
    let folder = tiny("qwen3");
    let mut request = greedy(&greedy_cases(&folder).0, 8);
    (request.temperature, request.top_p, request.seed) = (temperature, Some(0.9), seed);
    on(device, mesh, |job| generate(job, &load(job, &folder, DType::F32)?, &request))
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
    assert_eq!(sample(Device::Cuda, "tp=2", 7, 1.0), sample(Device::Cpu, "tp=1", 7, 1.0));
}
