//! What the planner makes of a tensor-parallel Llama.

use std::fs;

use serde_json::json;
use shardstep::{DType, Launch, Plan};
use shardstep::{
    Job,
    models::{Config, Generator},
};

use crate::support::report;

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

fn decode_plan(mesh: &str, rows: usize, memory_limit: Option<usize>) -> Plan {
    let plan = |job: &Job| {
        let generator = memory_limit.into_iter().fold(Generator::new(job), Generator::memory_limit);
        generator.plans(&llama_1b(), DType::BF16, rows, 160).map(|[decode, _]| decode)
    };
    Launch::new(mesh).plan(plan).unwrap()
}

#[test]
fn given_only_a_limit_the_planner_matches_tensor_parallelism() {
    for (mesh, rows) in [("tp=2", 1), ("tp=8", 1), ("dp=2,tp=4", 8)] {
        let by_hand = decode_plan(mesh, rows, None);
        for limit in [by_hand.peak(), usize::MAX] {
            let planned = decode_plan(mesh, rows, Some(limit));
            assert!(
                planned.peak() <= limit && planned.cost() <= by_hand.cost(),
                "{planned}\nagainst\n{by_hand}"
            );
        }
    }
}

#[test]
fn a_layer_of_llama_1b_costs_two_all_reduces_and_no_weight_moves() {
    for (mesh, prompts) in [("tp=2", 1), ("tp=3", 1), ("tp=8", 1), ("dp=2,tp=2", 4)] {
        let listing = decode_plan(mesh, prompts, None);
        let plan = report(&listing);
        let [collectives, inputs] = ["collectives", "inputs"].map(|list| plan[list].as_array().unwrap());
        for own in collectives {
            assert!(
                own["kind"] == "all-reduce" && own["axes"] == json!(["tp"]) && own["moves_input"].is_null(),
                "{listing}"
            );
        }
        // The split vocabulary adds one for the embedding.
        assert_eq!(collectives.len(), 2 * LAYERS + 1, "{listing}");
        for input in inputs.iter().filter(|input| input["name"].as_str().unwrap().ends_with("_proj.weight")) {
            assert!(input["placement"].as_str().unwrap().contains("over tp"), "{input}");
        }
    }
}
