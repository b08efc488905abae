//! Both spellings of a config, and the options that are refused.

use serde_json::json;

use super::*;

fn parse(changes: Value) -> Result<Config> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 100, "hidden_size": 48, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 6, "n_embd": 48, "n_head": 6, "n_layer": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    parse::config(&Fields::parse("config.json", &config.to_string())?)
}

#[test]
fn both_spellings_of_rope_agree() {
    let old = parse(json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}})).unwrap();
    let new = json!({"rope_parameters": {"rope_theta": 500000, "rope_type": "linear", "factor": 2.0}});
    assert_eq!(old, parse(new).unwrap());
    let Family::Llama(options) = old.family else { panic!("not a Llama") };
    assert_eq!(options.rope, Rope { theta: 5e5, scaling: RopeScaling::Linear { factor: 2.0 } });
}

#[test]
fn absent_and_null_fields_take_their_defaults() {
    let llama = parse(json!({"head_dim": null, "rope_scaling": null, "partial_rotary_factor": 1.0})).unwrap();
    assert_eq!((llama.kv_heads, llama.group, llama.head_dim, llama.tied), (6, 1, 8, false));
    assert_eq!(parse(json!({"model_type": "qwen3"})).unwrap().head_dim, 128);
    let gpt2 = parse(json!({"model_type": "gpt2", "n_inner": null})).unwrap();
    assert_eq!((gpt2.hidden, gpt2.tied, gpt2.activation), (192, true, Activation::GeluTanh));
    parse(json!({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": false})).unwrap();
}

#[test]
fn unsupported_and_absurd_values_are_refused_by_name() {
    let cases = [
        (json!({"model_type": "bert"}), "model_type is \"bert\""),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "architectures"),
        (json!({"hidden_act": "mish"}), "hidden_act is \"mish\""),
        (json!({"rope_scaling": {"rope_type": "yarn", "factor": 4}}), "rope_scaling.rope_type is \"yarn\""),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), "rope_scaling.type is \"dynamic\""),
        (json!({"rope_scaling": {"factor": 4}}), "rope_scaling.rope_type is missing"),
        (json!({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {}}), "differs"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor is 0.5"),
        (json!({"sliding_window": 128}), "sliding_window is 128"),
        (json!({"model_type": "qwen2", "use_sliding_window": true}), "use_sliding_window is true"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "layer_types"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"model_type": "gpt2", "add_cross_attention": true}), "add_cross_attention"),
        (json!({"model_type": "gpt2", "n_head": 5}), "n_head is 5, which does not divide"),
        (json!({"num_key_value_heads": 4}), "num_key_value_heads is 4, which does not divide"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"num_hidden_layers": 1_000_000_000}), "num_hidden_layers is 1000000000"),
        (json!({"hidden_size": "48"}), "hidden_size is \"48\""),
        (json!({"vocab_size": null}), "vocab_size is missing"),
        (json!({"head_dim": 7}), "must be even"),
        (json!({"rms_norm_eps": -1e-5}), "rms_norm_eps"),
        (json!({"rope_theta": 1e300}), "rope_theta"),
    ];
    for (changes, expected) in cases {
        let message = parse(changes).unwrap_err().to_string();
        assert!(message.starts_with("config.json: ") && message.contains(expected), "{message}");
    }
}
