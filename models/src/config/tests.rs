//! Both spellings of a config, and the options that are refused.

use serde_json::json;

use super::{rope::RopeScaling, *};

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
    assert_eq!(
        (old.ropes[0].theta, &old.ropes[0].scaling),
        (5e5, &RopeScaling::Linear { factor: 2.0, turned: 4 })
    );
}

#[test]
fn absent_and_null_fields_take_their_defaults() {
    let llama = parse(json!({"head_dim": null, "rope_scaling": null, "partial_rotary_factor": 1.0})).unwrap();
    assert_eq!((llama.layer(0).mixer.heads(), llama.ropes[0].size, llama.tied), ([6, 1], 8, false));
    assert_eq!(parse(json!({"model_type": "qwen3"})).unwrap().ropes[0].size, 128);
    let gpt2 = parse(json!({"model_type": "gpt2", "n_inner": null})).unwrap();
    assert_eq!((gpt2.layer(0).hidden, gpt2.tied, gpt2.activation), (Some(192), true, Activation::GeluTanh));
    parse(json!({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": false})).unwrap();
}

#[test]
fn fields_that_change_nothing_are_accepted() {
    let window = ["full_attention", "sliding_attention"];
    let cases = [
        ("llama", json!({"architectures": ["FSDPLlamaForCausalLM"]})),
        ("llama", json!({"architectures": ["MistralForCausalLM"]})),
        (
            "llama",
            json!({"architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "a.B"}}),
        ),
        ("llama", json!({"sliding_window": 2048, "attention_chunk_size": 2048})),
        ("llama", json!({"sliding_window": 128, "layer_types": ["full_attention", "attention"]})),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 4}})),
        ("llama", json!({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 1e4}})),
        ("llama", json!({"add_cross_attention": true, "output_router_logits": true, "pretraining_tp": 2})),
        ("llama", json!({"transformers_weights": "model.safetensors", "per_layer_config": {}})),
        ("llama", json!({"pad_token_id": 100, "initializer_range": 0, "hidden_act": "swish"})),
        ("qwen2", json!({"use_sliding_window": true, "sliding_window": 128, "max_window_layers": 2})),
        ("qwen2", json!({"use_sliding_window": true, "sliding_window": null, "max_window_layers": 0})),
        ("qwen2", json!({"dual_chunk_attention_config": {"chunk_size": 64}})),
        ("qwen3", json!({"use_sliding_window": true, "sliding_window": 32768, "layer_types": window})),
        ("mixtral", json!({"sliding_window": 131_072, "rope_scaling": {}, "rope_parameters": {}})),
        ("mixtral", json!({"output_router_logits": true, "router_aux_loss_coef": 0})),
        ("gpt2", json!({"reorder_and_upcast_attn": true, "pad_token_id": 1, "n_ctx": 7})),
    ];
    for (model_type, mut changes) in cases {
        let plain = json!({"model_type": model_type, "num_key_value_heads": 2});
        changes.as_object_mut().unwrap().extend(plain.as_object().unwrap().clone());
        assert_eq!(parse(changes.clone()).unwrap(), parse(plain).unwrap(), "{changes}");
    }
}

#[test]
fn sizes_are_read_under_their_other_names() {
    let gpt2 =
        json!({"model_type": "gpt2", "n_head": null, "num_attention_heads": 3, "max_position_embeddings": 9});
    assert_eq!(parse(gpt2).map(|config| (config.most_head_parts(), config.context)).unwrap(), (3, 9));
    let mixtral = parse(json!({"model_type": "mixtral", "num_key_value_heads": 2, "num_experts": 3}));
    assert_eq!(mixtral.unwrap().experts(), Some(3));
}

#[test]
fn the_original_context_is_the_top_levels_or_the_scalings_or_the_context() {
    let with = |top: Option<u32>, own: Option<u32>| {
        let scaling = json!({
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": own,
        });
        parse(json!({"original_max_position_embeddings": top, "rope_scaling": scaling})).unwrap()
    };
    assert_eq!(with(Some(64), Some(256)), with(None, Some(64)));
    assert_eq!(with(None, None), with(None, Some(2048)));
    assert_ne!(with(None, None), with(None, Some(64)));
}

#[test]
fn unsupported_and_absurd_values_are_refused_by_name() {
    let cases = [
        (json!({"model_type": "bert"}), "model_type is \"bert\""),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "architectures"),
        (json!({"hidden_act": "mish"}), "hidden_act is \"mish\""),
        (json!({"rope_scaling": {"rope_type": "axial", "factor": 4}}), "rope_scaling.rope_type is \"axial\""),
        (json!({"rope_scaling": {"type": "longrope", "factor": 4}}), "rope_scaling.short_factor is missing"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "rope_parameters.full_attention"),
        (json!({"rope_scaling": {"factor": 4}}), "rope_scaling.rope_type is missing"),
        (json!({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {}}), "differs"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor is 0.5"),
        (json!({"sliding_window": 128}), "sliding_window is 128"),
        (json!({"sliding_window": 2047}), "sliding_window is 2047"),
        (json!({"model_type": "gpt2", "sliding_window": 128}), "sliding_window is 128"),
        (json!({"attention_chunk_size": 128}), "attention_chunk_size is 128"),
        (
            json!({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}),
            "it is turned off",
        ),
        (
            json!({"model_type": "gemma3_text", "head_dim": 8, "num_key_value_heads": 2, "attn_logit_softcapping": 5}),
            "attn_logit_softcapping",
        ),
        (
            json!({"model_type": "gemma2", "num_key_value_heads": 2, "use_bidirectional_attention": true}),
            "use_bidirectional_attention",
        ),
        (
            json!({"model_type": "gemma4", "num_key_value_heads": 2, "num_kv_shared_layers": 1}),
            "num_kv_shared_layers is 1",
        ),
        (json!({"model_type": "deepseek_v3", "scoring_func": "softmax"}), "scoring_func"),
        (json!({"model_type": "deepseek_v3", "n_group": 7}), "n_group is 7"),
        (
            json!({"model_type": "qwen3_5", "num_key_value_heads": 2, "attn_output_gate": false}),
            "attn_output_gate",
        ),
        (
            json!({"quantization_config": {"quant_method": "bitsandbytes"}}),
            "quant_method is \"bitsandbytes\"",
        ),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 8}}), "bits is 8"),
        (
            json!({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}}),
            "version is \"gemv\"",
        ),
        (json!({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}), "fmt is \"e5m2\""),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), "layer_types"),
        (json!({"layer_types": ["full_attention"]}), "a list of 2 strings"),
        (
            json!({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}),
            "auto_map",
        ),
        (json!({"is_causal": false}), "is_causal is false"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
        (json!({"transformers_weights": "other.safetensors"}), "transformers_weights"),
        (json!({"configuration_files": ["config.4.0.0.json"]}), "configuration_files"),
        (json!({"model_type": "gpt2", "n_head": 3}), "num_attention_heads is 6, which differs from n_head"),
        (json!({"pad_token_id": "0"}), "pad_token_id"),
        (json!({"initializer_range": -1}), "initializer_range"),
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
