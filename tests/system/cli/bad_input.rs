//! Bad input gets one message and a failure, from threads and under `mpirun`.

use std::fs;

use safetensors::SafeTensors;
use serde_json::json;

use super::{Scratch, assert_refused, launchers, list};

/// Runs two ranks on `model` with `flags`, in each way. They see no GPU.
#[track_caller]
fn check(model: &Scratch, flags: &[&str], cause: &str) {
    for launcher in launchers() {
        let mut command = launcher();
        command.env("CUDA_VISIBLE_DEVICES", "").env("OMPI_MCA_odls_base_sigkill_timeout", "0");
        assert_refused(command.arg("--model").arg(model.path()).args(flags), cause);
    }
}

#[track_caller]
fn check_model(damage: impl FnOnce(&Scratch), cause: &str) {
    let model = Scratch::new();
    damage(&model);
    check(&model, &["--prompt", "w1"], cause);
}

fn remove(file: &str) -> impl FnOnce(&Scratch) {
    move |model| fs::remove_file(model.path().join(file)).unwrap()
}

fn edit_weights(edit: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&Scratch) {
    |model| {
        let mut bytes = fs::read(model.path().join("model.safetensors")).unwrap();
        edit(&mut bytes);
        model.write("model.safetensors", bytes);
    }
}

#[test]
fn oracle_a_missing_checkpoint_is_refused() {
    check_model(|model| fs::remove_dir_all(model.path()).unwrap(), "there is no folder");
    check_model(remove("config.json"), "has no config.json");
    check_model(remove("model.safetensors"), "has no model.safetensors");
    check_model(remove("tokenizer.json"), "no tokenizer.json");
}

#[test]
fn oracle_a_damaged_checkpoint_is_refused() {
    check_model(edit_weights(|bytes| bytes.truncate(bytes.len() - 1)), "truncated");
    check_model(edit_weights(|bytes| bytes.truncate(20)), "truncated");
    check_model(|model| model.write("config.json", "{\"model_type\": "), "config.json is not a JSON object");
    let fill_with_nan = |bytes: &mut Vec<u8>| {
        let data = SafeTensors::read_metadata(bytes).unwrap().1.data_len();
        bytes.iter_mut().rev().take(data).for_each(|byte| *byte = 0xff);
    };
    check_model(edit_weights(fill_with_nan), "NaN");
}

#[test]
fn oracle_a_mismatched_checkpoint_is_refused() {
    let change = |field: &'static str, by: isize| {
        move |model: &Scratch| model.configure(field, model.size(field).saturating_add_signed(by))
    };
    check_model(change("intermediate_size", 1), "has shape");
    check_model(change("num_hidden_layers", 1), "has no tensor `model.layers.");
    check_model(change("num_hidden_layers", -1), "has no place for `model.layers.");
}

#[test]
fn oracle_an_unsupported_model_is_refused() {
    check_model(|model| model.configure("model_type", "bert"), "model_type is \"bert\"");
    check_model(|model| model.configure("rope_scaling", json!({"rope_type": "axial"})), "\"axial\"");
}

#[test]
fn oracle_an_adapter_without_its_weights_or_its_base_is_refused() {
    let add = |model: &Scratch| model.write("adapter_config.json", json!({"peft_type": "LORA"}).to_string());
    check_model(add, "has no adapter_model.safetensors");
    let alone = |model: &Scratch| {
        add(model);
        remove("config.json")(model);
        remove("model.safetensors")(model);
    };
    check_model(alone, "`base_model_name_or_path` is null");
}

#[test]
fn oracle_a_bad_prompt_is_refused() {
    let model = Scratch::new();
    let (vocab, context) = (model.size("vocab_size"), model.size("max_position_embeddings"));
    check(&model, &["--prompt", "w1", "--prompt-ids", &vocab.to_string()], "prompt 2 has the token id");
    check(&model, &["--prompt-ids", "1,-2"], "\"-2\" is not a token id");
    check(&model, &["--prompt", ""], "prompt 1 is empty");
    check(&model, &["--prompt-ids", ""], "the prompt is empty");
    check(&model, &[], "there is no prompt in standard input");
    check(&model, &["--prompt-ids", &list(&vec![1; context + 1])], &format!("context of {context}"));
    check(&model, &["--prompt", "w1", "--chat"], "has no chat template");
}

#[test]
fn oracle_a_job_that_cannot_start_is_refused() {
    let model = Scratch::new();
    check(&model, &["--prompt", "w1", "--mesh", "tp=3"], "tp=3");
    check(&model, &["--prompt", "w1", "--mesh", "cp=2"], "the axis `cp`");
    check(&model, &["--prompt", "w1", "--device", "cuda"], "CUDA");
    check(&model, &["--prompt", "w1", "--top-p", "0"], "above 0");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn oracle_a_build_without_mpi_refuses_a_launcher() {
    let launched =
        [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2"), ("OMPI_COMM_WORLD_LOCAL_RANK", "0")];
    let model = Scratch::new();
    assert_refused(super::generate(model.path()).args(["--prompt", "w1"]).envs(launched), "--features mpi");
}
