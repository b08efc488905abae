//! Batches, long prompts, and where generation stops.

use shardstep::models::Config;
use shardstep::{DType, Device};

use super::{generate, greedy, greedy_cases, load, next_logits, tiny};
use crate::support::on;

/// Each prompt of the oracle with each start of its answer, and the rest of that answer.
fn continued_cases(name: &str, rest: usize) -> (Vec<Vec<u32>>, Vec<Vec<u32>>) {
    let (prompts, answers) = greedy_cases(&tiny(name));
    let cases = prompts.iter().zip(&answers).flat_map(|(prompt, answer)| {
        (0..=answer.len() - rest)
            .map(move |n| ([prompt, &answer[..n]].concat(), answer[n..n + rest].to_vec()))
    });
    cases.unzip()
}

/// So many prompts take several steps to read.
fn check_many_prompts(device: Device) {
    for (name, mesh) in [("gpt2", "tp=1"), ("qwen3", "dp=2,tp=2")] {
        let (prompts, answers) = continued_cases(name, 3);
        let [mut prompts, answers] =
            [prompts, answers].map(|all| Vec::from_iter(all.into_iter().cycle().take(254)));
        prompts.push((1..40).collect());
        on(device, mesh, |job| {
            let model = load(job, &tiny(name), DType::F32)?;
            let found = generate(job, &model, &greedy(&prompts, 3))?;
            assert_eq!(job.usage().compiles, 4, "the cache, reading, decoding and choosing");
            assert_eq!(found[..254], answers);
            assert_eq!(found[254..], generate(job, &model, &greedy(&prompts[254..], 3))?);
            Ok(())
        });
    }
}

/// The cache agrees with a pass over the whole text, and no length costs another compilation or capture.
fn check_long_context(device: Device) {
    let folder = tiny("llama");
    let Config { vocab, context, .. } = Config::read(&folder).unwrap();
    let prompt: Vec<_> = (0..(context / 3).min(600)).map(|i| (i * i % vocab) as u32).collect();
    let run = |steps: usize| {
        on(device, "tp=2", |job| {
            let model = load(job, &folder, DType::F32)?;
            let answer = generate(job, &model, &greedy(std::slice::from_ref(&prompt), steps))?.concat();
            let usage = job.usage();
            let (&last, earlier) = answer.split_last().unwrap();
            let logits = next_logits(job, &model, &[[&prompt, earlier].concat()])?;
            assert!(logits.iter().all(|&logit| logit <= logits[[0, last as usize]] + 1e-3));
            Ok((usage.compiles, usage.captures))
        })
    };
    assert_eq!(run(3), run(prompt.len()));
}

#[test]
fn oracle_many_prompts_share_four_programs() {
    check_many_prompts(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_many_prompts_share_four_programs() {
    check_many_prompts(Device::Cuda);
}

#[test]
fn oracle_a_longer_context_needs_no_new_program() {
    check_long_context(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_a_longer_context_needs_no_new_capture() {
    check_long_context(Device::Cuda);
}

#[test]
fn oracle_each_row_stops_on_its_own() {
    let folder = tiny("gpt2");
    let (prompts, answers) = greedy_cases(&folder);
    on(Device::Cpu, "tp=2", |job| {
        let model = load(job, &folder, DType::F32)?;
        let end = answers[0][2];
        let until_end = |answer: &Vec<u32>| answer.split_inclusive(|&id| id == end).next().unwrap().to_vec();
        let mut request = greedy(&prompts, answers[0].len());
        request.end_ids = vec![end];
        assert_eq!(generate(job, &model, &request)?, answers.iter().map(until_end).collect::<Vec<_>>());

        let context = Config::read(&folder)?.context;
        let filled = generate(job, &model, &greedy(&prompts, usize::MAX))?;
        for ((prompt, answer), filled) in prompts.iter().zip(&answers).zip(filled) {
            assert!(filled.starts_with(answer));
            assert_eq!(prompt.len() + filled.len(), context);
        }
        for count in [0, 1, 2] {
            assert_eq!(generate(job, &model, &greedy(&prompts[..1], count))?, [&answers[0][..count]]);
        }
        Ok(())
    });
}
