//! The oracle's models, with their configs and weights written in the other ways that transformers reads.

use std::{collections::BTreeMap, fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use shardstep::models::{Config, Model, Pretrained};
use shardstep::{DType, Device, ndarray::Axis};
use shardstep_training::{Companions, Origin};
use tempfile::TempDir;

use super::{
    assert_close, expected, json, load, stored, tiny,
    training::{check_steps, losses, rows, steps, trainer},
};
use crate::support::on;

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";

/// A copy of one of the oracle's models, with `changes` to its config.
fn variant(name: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let mut config = json(tiny(name).join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// The type, shape and bytes of each tensor.
type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn edit_weights(folder: &Path, edit: impl FnOnce(&mut Tensors)) {
    let file = folder.join("model.safetensors");
    let bytes = fs::read(&file).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut tensors: Tensors =
        views.map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into()))).collect();
    edit(&mut tensors);
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    fs::write(file, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Gives the weights that were exported to `out` the config of the model in `folder`.
fn describe(folder: &Path, out: &Path) {
    Companions::of(&shardstep::models::Pretrained::new(folder, Config::read(folder).unwrap()))
        .unwrap()
        .write(out)
        .unwrap();
}

fn check_logits(device: Device, mesh: &str, folder: &Path) {
    let ids = expected(folder, "input_ids").mapv(|id| id as i64);
    let logits = on(device, mesh, |job| {
        Ok(job.step(Model::logits).run(&load(job, folder, DType::F32)?, &ids)?.gather()?)
    });
    assert_close(&logits, &expected(folder, "logits"), 1e-4, folder);
}

#[test]
fn oracle_a_stored_head_that_differs_is_not_tied() {
    for name in ["llama_bf16", "llama"] {
        let model = variant(name, json!({"tie_word_embeddings": true}));
        assert_eq!(Config::read(model.path()).unwrap(), Config::read(&tiny(name)).unwrap());
        assert_ne!(Config::declared(model.path()).unwrap(), Config::read(&tiny(name)).unwrap());
        check_logits(Device::Cpu, "tp=2", model.path());
    }
}

#[test]
fn oracle_a_head_that_is_wrongly_called_tied_is_trained_resumed_and_exported() {
    let (model, out) = (variant("llama", json!({"tie_word_embeddings": true})), tempfile::tempdir().unwrap());
    let (folder, saved) = (model.path(), out.path().join("checkpoint"));
    let wanted = expected(folder, "train_losses");
    let first = on(Device::Cpu, "fsdp=2,tp=2", |job| {
        let mut trainer = trainer(job, folder, Origin::FILES, |_| {})?;
        let first = steps(&mut trainer, folder, 3)?;
        trainer.checkpoint(&saved, "").map(|()| first)
    });
    let rest = on(Device::Cpu, "pp=2", |job| {
        let mut trainer = trainer(job, folder, Origin { checkpoint: Some(&saved), ..Origin::FILES }, |_| {})?;
        let rest = steps(&mut trainer, folder, wanted.len() - first.len())?;
        trainer.export(out.path()).map(|()| rest)
    });
    assert_close(&losses(&[first, rest].concat()), &wanted, 2e-5, folder);

    describe(folder, out.path());
    assert_eq!(json(out.path().join("config.json"))["tie_word_embeddings"], false);
    let ids = expected(folder, "input_ids").mapv(|id| id as i64);
    let logits = on(Device::Cpu, "tp=1", |job| {
        Ok(job.step(Model::logits).run(&load(job, out.path(), DType::F32)?, &ids)?.gather()?)
    });
    assert_close(&logits, &expected(folder, "train_final_logits"), 1e-3, folder);
}

#[test]
fn oracle_a_stored_copy_of_the_embedding_stays_tied() {
    let is_tied_with = |change: fn(&mut Dtype, &mut Vec<u8>)| {
        let model = variant("qwen2", json!({}));
        edit_weights(model.path(), |tensors| {
            let mut head = tensors[EMBEDDING].clone();
            change(&mut head.0, &mut head.2);
            tensors.insert(HEAD.into(), head);
        });
        check_logits(Device::Cpu, "tp=1", model.path());
        Config::read(model.path()).unwrap() == Config::read(&tiny("qwen2")).unwrap()
    };
    assert!(is_tied_with(|_, _| {}));
    assert!(is_tied_with(|dtype, bytes| {
        let widen = |&bytes| f64::from(f32::from_le_bytes(bytes)).to_le_bytes();
        (*dtype, *bytes) = (Dtype::F64, bytes.as_chunks().0.iter().flat_map(widen).collect());
    }));
    // The least bit of the last element.
    assert!(!is_tied_with(|_, bytes| *bytes.iter_mut().nth_back(3).unwrap() ^= 1));
}

#[test]
fn oracle_a_tied_embedding_may_be_stored_as_the_head() {
    for (name, embedding) in [("qwen2", EMBEDDING), ("gpt2", "wte.weight")] {
        let model = variant(name, json!({}));
        edit_weights(model.path(), |tensors| {
            let tensor = tensors.remove(embedding).unwrap();
            tensors.insert(HEAD.into(), tensor);
        });
        on(Device::Cpu, "tp=2", |job| check_steps(job, model.path(), 2, |_| {}));
    }
}

#[test]
fn oracle_the_original_context_at_the_top_level_wins() {
    let mut scaling = json(tiny("llama").join("config.json"))["rope_scaling"].take();
    let original = std::mem::replace(&mut scaling["original_max_position_embeddings"], 16.into());
    let model =
        variant("llama", json!({"rope_scaling": scaling, "original_max_position_embeddings": original}));
    check_logits(Device::Cpu, "tp=1", model.path());
}

#[test]
fn oracle_weights_load_in_the_type_that_the_config_gives() {
    for (name, declared, wanted) in [
        ("llama", json!("bfloat16"), DType::BF16),
        ("llama_bf16", json!("float32"), DType::F32),
        ("llama_bf16", Value::Null, DType::BF16),
    ] {
        let model = variant(name, json!({"dtype": declared, "torch_dtype": null}));
        let (folder, ids) = (model.path(), expected(model.path(), "input_ids").mapv(|id| id as i64));
        let found = on(Device::Cpu, "tp=1", |job| {
            let model = load(job, folder, Pretrained::open(job, folder)?.dtype()?)?;
            Ok(job.step(Model::logits).run(&model, &ids)?.dtype())
        });
        assert_eq!(found, wanted, "{name} as {declared}");
    }
}

on_each_device!(
    oracle_the_padding_token_learns_nothing_from_lookups,
    oracle_router_jitter_applies_only_in_training
);

fn oracle_the_padding_token_learns_nothing_from_lookups(device: Device) {
    let id = rows(&tiny("llama"))[0][1] as usize;
    let model = variant("llama", json!({"pad_token_id": id}));
    let folder = model.path();
    let lost = expected(folder, &format!("grad.{EMBEDDING}")).index_axis(Axis(0), id).mapv(|x| x * x).sum();
    let whole = expected(folder, "train_grad_norms")[0];
    let norm = (whole * whole - lost).sqrt();
    assert!(whole / norm > 1.0005, "{whole} and {norm} are too close to tell apart");
    check_logits(device, "tp=2", folder);
    for (mesh, recompute) in [("tp=1", false), ("fsdp=2,tp=2", false), ("pp=2,cp=2", true)] {
        let step = on(device, mesh, |job| {
            let mut trainer = trainer(job, folder, Origin::FILES, |work| work.recompute = recompute)?;
            Ok(steps(&mut trainer, folder, 1)?[0])
        });
        assert!((step.grad_norm / norm - 1.0).abs() <= 5e-5, "{step:?} on {mesh}, not {norm}");
    }
}

fn oracle_router_jitter_applies_only_in_training(device: Device) {
    let model = variant("mixtral", json!({"router_jitter_noise": 0.2}));
    let (folder, rows) = (model.path(), rows(model.path()));
    let plain = expected(folder, "train_losses")[0];
    let [one, split] = ["ep=1", "ep=2"].map(|mesh| {
        on(device, mesh, |job| {
            let mut trainer = trainer(job, folder, Origin::FILES, |_| {})?;
            let validation = trainer.total_loss(&rows)? as f32 / (rows.len() * (rows[0].len() - 1)) as f32;
            assert!((validation - plain).abs() <= 2e-5, "{validation}, not {plain}");
            Ok(steps(&mut trainer, folder, 1)?[0].loss)
        })
    });
    assert!(
        (one - split).abs() <= 2e-5 && (1e-4..0.3).contains(&(one - plain).abs()),
        "{one}, {split}, {plain}"
    );
}

#[test]
fn oracle_a_balancing_loss_changes_only_training() {
    let model = variant("mixtral", json!({"output_router_logits": true, "router_aux_loss_coef": 0.02}));
    check_logits(Device::Cpu, "ep=1", model.path());
    let (loss, plain) = on(Device::Cpu, "ep=1", |job| {
        let (mut trainer, rows) =
            (trainer(job, model.path(), Origin::FILES, |_| {})?, super::training::rows(model.path()));
        let plain = trainer.total_loss(&rows)? / shardstep_training::count_targets(&rows) as f64;
        Ok((f64::from(trainer.step(&rows)?.finish()?.loss), plain))
    });
    // Even routing gives the weight times the experts that a token chooses, which are 2.
    assert!((0.03..0.1).contains(&(loss - plain)), "{loss} and {plain}");
}

#[test]
fn oracle_new_weights_follow_the_config() {
    let model = variant("llama", json!({"initializer_range": 0.5, "pad_token_id": -2}));
    let (folder, out) = (model.path(), tempfile::tempdir().unwrap());
    on(Device::Cpu, "tp=2", |job| trainer(job, folder, Origin::RANDOM, |_| {})?.export(out.path()));
    describe(folder, out.path());
    let weight = |name| stored(&out.path().join("model.safetensors"), name);
    for name in [EMBEDDING, HEAD, "model.layers.0.mlp.up_proj.weight"] {
        assert!((weight(name).std(0.0) - 0.5).abs() < 0.05, "{name}");
    }
    let is_zero: Vec<_> = weight(EMBEDDING).outer_iter().map(|row| row.iter().all(|&x| x == 0.0)).collect();
    assert_eq!(is_zero, Vec::from_iter((0..is_zero.len()).map(|id| id == is_zero.len() - 2)));
}
