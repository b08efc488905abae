//! Checkpoints of real size: those of the hub, and those that `make_checkpoint.py` writes.

use shardstep::{DType, Device};

use super::{assert_close, expected, generate, greedy, ids, json, load, made_checkpoint, next_logits};
use crate::support::on;

#[cfg(feature = "hub")]
#[test]
fn oracle_real_checkpoints_give_the_reference_tokens() {
    use shardstep::models::{Files, Tokenizer, download};

    let models = json(crate::support::oracle().join("models/real.json"));
    for (name, reference) in models.as_object().unwrap() {
        let folder = on(Device::Cpu, "tp=1", |job| download(job, name, Files::Weights));
        let tokenizer = Tokenizer::read(&folder).unwrap().unwrap();
        let cases = reference["prompts"].as_array().unwrap();
        let lists = |field: &str| cases.iter().map(|case| ids(&case[field])).collect::<Vec<Vec<u32>>>();
        let (prompts, answers) = (lists("prompt_ids"), lists("greedy_ids"));
        for ((case, prompt), answer) in cases.iter().zip(&prompts).zip(&answers) {
            assert_eq!(&tokenizer.encode(case["prompt"].as_str().unwrap()).unwrap(), prompt, "{name}");
            let mut stream = tokenizer.stream(prompt);
            let text: String = answer.iter().map(|&id| stream.push(id).unwrap()).collect();
            assert_eq!(text + &stream.pending().unwrap(), case["greedy_text"].as_str().unwrap(), "{name}");
        }
        let request = greedy(&prompts, answers[0].len());
        for mesh in ["tp=1", "tp=2", "tp=4"] {
            let found =
                on(Device::Cpu, mesh, |job| generate(job, &load(job, &folder, DType::F32)?, &request));
            assert_eq!(found, answers, "{name} on {mesh}");
        }
    }
}

/// The logits are within `tolerance`, and the tokens part from transformers' only at a tie as close as that.
fn check_made(kind: &str, mesh: &str, dtype: DType, tolerance: f32) {
    let folder = made_checkpoint(kind);
    let cases = json(folder.join("expected.json"));
    let cases = cases.as_array().unwrap();
    let prompts: Vec<Vec<u32>> = cases.iter().map(|case| ids(&case["prompt_ids"])).collect();
    let request = greedy(&prompts, ids::<u32>(&cases[0]["greedy_ids"]).len());
    let (logits, answers) = on(Device::Cuda, mesh, |job| {
        let model = load(job, &folder, dtype)?;
        Ok((next_logits(job, &model, &prompts)?, generate(job, &model, &request)?))
    });
    assert_close(&logits, &expected(&folder, "logits"), tolerance, &folder);
    for (case, answer) in cases.iter().zip(answers) {
        let reference: Vec<u32> = ids(&case["greedy_ids"]);
        assert_eq!(answer.len(), reference.len());
        if let Some(step) = answer.iter().zip(&reference).position(|(a, b)| a != b) {
            let margin = case["margins"][step].as_f64().unwrap() as f32;
            assert!(
                margin <= tolerance,
                "{kind} as {dtype} on {mesh}: token {step} differs, at a margin of {margin}"
            );
        }
    }
}

const F32_TOLERANCE: f32 = 1e-3;
/// `bf16` has steps of 1/16 between logits from 8 to 16.
const BF16_TOLERANCE: f32 = 0.25;

#[test]
#[ignore = "needs a GPU"]
fn gpu_trained_checkpoint_matches_transformers() {
    for mesh in ["tp=1", "tp=2", "tp=4"] {
        check_made("trained", mesh, DType::F32, F32_TOLERANCE);
        check_made("trained", mesh, DType::BF16, BF16_TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_llama_1b_checkpoint_matches_transformers() {
    check_made("llama-1b", "tp=1", DType::F32, F32_TOLERANCE);
    for mesh in ["tp=1", "tp=4"] {
        check_made("llama-1b", mesh, DType::BF16, BF16_TOLERANCE);
    }
}
