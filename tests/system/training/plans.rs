//! What the compiler makes of a training step.

use std::fs;

use serde_json::{Value, json};
use shardstep::models::Config;
use shardstep::{DType, Device, Launch, Plan, Tensor, ndarray::Array2};
use shardstep_training::Training;

use crate::{
    models::{json, training::training},
    support::{self, report},
};

const VOCAB: usize = 32_000;

pub fn plan(mesh: &str, layers: usize, rows: usize, change: impl Fn(&mut Training) + Sync) -> Plan {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut work = Training { dtype: DType::BF16, ..training(rows, 256) };
    change(&mut work);
    Launch::new(mesh).plan(|job| Ok(work.clone().settled(job, &Config::read(folder.path())?)?.1)).unwrap()
}

pub fn collectives(plan: &Plan) -> Vec<Value> {
    report(plan)["collectives"].as_array().unwrap().clone()
}

#[test]
fn fsdp_gathers_a_weight_in_each_pass_and_scatters_its_gradient() {
    let all = collectives(&plan("fsdp=4", 2, 8, |_| {}));
    let of_weight = |name: &str| {
        let moves =
            all.iter().filter(|one| one["moves_input"].as_str().is_some_and(|path| path.ends_with(name)));
        Vec::from_iter(moves.map(|one| {
            (one["kind"].as_str().unwrap(), one["scope"].as_str().unwrap().starts_with("backward"))
        }))
    };
    for name in ["0.mlp.up_proj.weight", "1.self_attn.q_proj.weight", "lm_head.weight"] {
        assert_eq!(of_weight(name), [("all-gather", false), ("all-gather", true)], "{name}");
    }
    // Seven matrices in each layer, and the head. The rows of the embedding's gradient go to its shards instead.
    assert_eq!(all.iter().filter(|one| one["kind"] == "reduce-scatter").count(), 2 * 7 + 1, "{all:#?}");
}

#[test]
fn under_fsdp_no_layer_stays_whole() {
    // With so few rows, the scratch space is nearly all weights and gradients.
    let memory = |layers, micro_batches| {
        let plan = plan("fsdp=16", layers, 32, |work| (work.length, work.micro_batches) = (2, micro_batches));
        ["arguments", "scratch"].map(|part| report(&plan)["memory"][part].as_f64().unwrap())
    };
    for micro_batches in [1, 2] {
        let ([few_state, few], [many_state, many]) = (memory(8, micro_batches), memory(16, micro_batches));
        // The state is a rank's share of the weights, three times. A whole layer in bf16 is eight shares.
        let shares = (many - few) / ((many_state - few_state) / 3.0);
        assert!(shares < micro_batches as f64 + 0.5, "the scratch space grows by {shares} shares a layer");
    }
}

#[test]
fn the_logits_of_a_split_vocabulary_never_travel() {
    for mesh in ["tp=4", "fsdp=2,tp=2"] {
        let plan = plan(mesh, 1, 8, |_| {});
        let is_logits = |one: &Value| one["tensor"].as_str().unwrap().ends_with(&format!("256, {VOCAB}]"));
        assert!(!collectives(&plan).iter().any(is_logits), "{plan}");
    }
}

#[test]
fn tp_moves_no_weight_and_dp_reduces_each_gradient_once() {
    for micro_batches in [3, 4] {
        let all = collectives(&plan("dp=2,tp=2", 2, 1024, |work| work.micro_batches = micro_batches));
        assert!(
            all.iter().all(|one| one["moves_input"].as_str().is_none_or(|path| path.starts_with("batch"))),
            "{all:#?}"
        );
        let along_dp =
            all.iter().filter(|one| one["axes"] == json!(["dp"]) && one["moved_bytes"].as_u64() > Some(64));
        // Nine weights in each layer, the embedding, the last norm and the head.
        assert_eq!(along_dp.map(|one| one["times"].as_u64().unwrap()).sum::<u64>(), 2 * 9 + 3, "{all:#?}");
    }
}

#[test]
fn given_only_a_limit_the_planner_matches_fsdp_with_tensor_parallelism() {
    for (mesh, rows) in [("fsdp=4,tp=2", 32), ("fsdp=2,tp=4", 4), ("fsdp=8,tp=2", 128)] {
        let by_hand = plan(mesh, 2, rows, |_| {});
        let limit = by_hand.peak();
        let planned = plan(mesh, 2, rows, |work| work.memory_limit = Some(limit));
        assert!(planned.peak() <= limit && planned.cost() <= by_hand.cost(), "{planned}\nagainst\n{by_hand}");
    }
}

#[test]
fn small_gradients_share_one_all_reduce() {
    let folder = tempfile::tempdir().unwrap();
    let timeline = folder.path().join("timeline");
    let run = support::job(Device::Cpu, "dp=2").trace(&timeline).run(|job| {
        let biases =
            job.create(|| Vec::from_iter((0..20).map(|_| Tensor::zeros([3], DType::F32)))).init(0)?;
        let mut step = job.step(|biases: &Vec<Tensor>, x: Tensor| {
            let x = x.keep_sharded(0, "dp");
            (biases.iter().fold(x, |y, &bias| (y + bias) * 2.0) * x).sum(..).grad(biases)
        });
        for (gradient, depth) in step.run(&biases, &Array2::<f32>::ones((5, 3)))?.iter().rev().zip(1..) {
            assert_eq!(super::values(gradient), [5.0 * 2f32.powi(depth); 3]);
        }
        Ok(())
    });
    run.unwrap();
    let events = json(timeline)["traceEvents"].as_array().unwrap().clone();
    assert_eq!(events.iter().filter(|event| event["name"] == "collective" && event["pid"] == 0).count(), 1);
}
