//! What the planner makes of a tensor-parallel Llama.

use std::fs;

use serde_json::json;
use shardstep::{DType, Device};
use shardstep_models::{Config, Generator, Model};

use super::greedy;
use crate::support::on;

const LAYERS: usize = 16;

fn llama_1b() -> Config {
    let config = json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": LAYERS, "num_attention_heads": 32, "num_key_value_heads": 8,
        "rope_theta": 500000.0, "tie_word_embeddings": true,
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Config::read(folder.path()).unwrap()
}

#[test]
fn a_layer_of_llama_1b_costs_two_all_reduces_and_no_weight_moves() {
    let config = llama_1b();
    for (mesh, prompts) in [("tp=2", 1), ("tp=3", 1), ("tp=8", 1), ("dp=2,tp=2", 4)] {
        let plan = on(Device::Cpu, mesh, |job| {
            let model = Model::create(job, config, DType::BF16).shapes()?;
            Generator::new(job, &model, &greedy(&vec![vec![0; 32]; prompts], 128))?.decode_plan()
        });
        let is_collective =
            |line: &&str| !["mesh ", "input ", "output "].iter().any(|word| line.starts_with(word));
        let collectives: Vec<_> = plan.lines().filter(is_collective).collect();
        let listing = format!("on {mesh}:\n{}", collectives.join("\n"));
        assert!(collectives.iter().all(|line| line.starts_with("all-reduce over tp")), "{listing}");
        assert!(!plan.contains("moves input"), "{listing}");
        // The split vocabulary adds one for the embedding, and one for the choice of a token.
        assert_eq!(collectives.len(), 2 * LAYERS + 2, "{listing}");
        for line in plan.lines().filter(|line| line.starts_with("input") && line.contains("_proj.weight")) {
            assert!(line.contains("over tp"), "{line}");
        }
    }
}
