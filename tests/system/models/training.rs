//! Gradients and ten steps of AdamW for the oracle's dense models, on every kind of mesh.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;
use shardstep::models::{Config, Model, Pretrained};
use shardstep::{Array, Checkpoint, DType, Device, Job, Optimizer, Schedule, Tensor, Tree, ndarray::ArrayD};
use shardstep_training::{Layout, Origin, Progress, Row, Trainer, Training};

use super::{assert_close, expected, load, reference::dense_models, tiny};
use crate::support::{Outcome, on};

const IGNORED: i64 = -100;

fn has(folder: &Path, name: &str) -> bool {
    Checkpoint::open(folder.join("expected.safetensors")).unwrap().names().any(|own| own.starts_with(name))
}

pub(super) fn trained_models() -> Vec<PathBuf> {
    let folders: Vec<_> = dense_models().into_iter().filter(|folder| has(folder, "train_losses")).collect();
    assert!(folders.iter().any(|folder| has(folder, "grad.")));
    folders
}

pub fn rows(folder: &Path) -> Vec<Row> {
    let ids = expected(folder, "input_ids");
    ids.outer_iter().map(|row| row.iter().map(|&id| id as u32).collect()).collect()
}

/// The oracle's settings.
pub fn training(rows: usize, length: usize) -> Training {
    Training {
        rows,
        length,
        micro_batches: 1,
        interleave: 1,
        recompute: false,
        offload: false,
        dtype: DType::F32,
        base_dtype: DType::F32,
        layout: Layout::Padded,
        dropout: 0.0,
        seed: 0,
        optimizer: Optimizer::adamw(0.9, 0.95, 1e-8).weight_decay(0.1).clip(1.0),
        schedule: Schedule::new(1e-3),
        memory_limit: None,
        is_of_version_1: false,
    }
}

pub(super) fn trainer<'a>(
    job: &'a Job,
    folder: &Path,
    origin: Origin,
    change: impl FnOnce(&mut Training),
) -> Outcome<Trainer<'a>> {
    let (config, rows) = (Config::read(folder)?, rows(folder));
    let mut work = training(rows.len(), rows[0].len() - 1);
    change(&mut work);
    let plan = work.plan(job, &config)?;
    Trainer::new(job, &Pretrained::new(folder, config.clone()), work, &plan, origin)
}

pub(super) fn steps(trainer: &mut Trainer, folder: &Path, count: usize) -> Outcome<Vec<Progress>> {
    (0..count).map(|_| trainer.step(&rows(folder))?.finish()).collect()
}

pub(super) fn losses(steps: &[Progress]) -> ArrayD<f32> {
    shardstep::ndarray::Array1::from_iter(steps.iter().map(|step| step.loss)).into_dyn()
}

pub(super) fn check_gradients(job: &Job, folder: &Path) -> Outcome {
    let axes: Vec<_> =
        job.axes().into_iter().map(|axis| axis.0).filter(|axis| axis.ends_with("dp")).collect();
    let mut step = job.step(move |model: &Model, ids: Tensor, labels: Tensor| {
        let ids = axes.iter().fold(ids, |ids, axis| ids.shard(0, axis));
        let targets = labels.narrow(1, 1, ids.dim(1) - 1);
        let losses = model.logits(ids.narrow(1, 0, ids.dim(1) - 1)).cross_entropy(targets, Some(IGNORED));
        let loss = losses.sum(..) / targets.ne(IGNORED).sum(..);
        (loss, loss.grad(model).named_tensors())
    });
    let model = load(job, folder, DType::F32)?;
    let integers = |name| expected(folder, name).mapv(|id| id as i64);
    for (labels, suffix) in [("input_ids", ""), ("labels_masked", "_masked")] {
        let (loss, gradients) = step.run(&model, &integers("input_ids"), &integers(labels))?;
        assert_close(&loss.gather()?, &expected(folder, &format!("loss{suffix}")), 1e-5, folder);
        assert_gradients(folder, &gradients, |name| expected(folder, &format!("grad{suffix}.{name}")))?;
    }
    Ok(())
}

/// Compares gradients, by path, with what is `wanted` for each stored name.
pub(super) fn assert_gradients(
    folder: &Path,
    gradients: &[(String, Array)],
    wanted: impl Fn(&str) -> ArrayD<f32>,
) -> Outcome {
    let stored = Checkpoint::open(folder)?;
    for (path, gradient) in gradients {
        let whole = gradient.gather::<f32>()?;
        let of_expert = |(expert, part)| (path.replace(".experts.", &format!(".experts.{expert}.")), part);
        let parts: Vec<_> = match path.contains(".experts.") {
            true => whole.outer_iter().enumerate().map(of_expert).collect(),
            false => vec![(path.clone(), whole.view())],
        };
        for (path, part) in parts {
            let name = stored.names().find(|name| format!(".{path}").ends_with(&format!(".{name}"))).unwrap();
            let wanted = wanted(name);
            assert_close(&part.to_shape(wanted.shape())?.into_owned(), &wanted, 2e-5, &folder.join(name));
        }
    }
    Ok(())
}

/// Checks at most `count` steps, and the logits after them if those are all that the oracle has.
pub(super) fn check_steps(
    job: &Job,
    folder: &Path,
    count: usize,
    change: impl FnOnce(&mut Training),
) -> Outcome {
    let (all_losses, norms) = (expected(folder, "train_losses"), expected(folder, "train_grad_norms"));
    let mut trainer = trainer(job, folder, Origin::FILES, change)?;
    let before = job.usage();
    for (at, step) in steps(&mut trainer, folder, count.min(norms.len()))?.into_iter().enumerate() {
        let is_close =
            (step.loss - all_losses[at]).abs() <= 2e-5 && (step.grad_norm / norms[at] - 1.0).abs() <= 5e-5;
        assert!(
            is_close,
            "{}: step {at} has {step:?}, not {} and {}",
            folder.display(),
            all_losses[at],
            norms[at]
        );
    }
    let graphs = usize::from(job.device() == Device::Cuda);
    assert_eq!((job.usage().compiles, job.usage().captures), (before.compiles + 1, before.captures + graphs));
    if count >= norms.len() {
        let ids = expected(folder, "input_ids").mapv(|id| id as i64);
        let logits = job.step(Model::logits).run(trainer.model().unwrap(), &ids)?.gather()?;
        assert_close(&logits, &expected(folder, "train_final_logits"), 1e-3, folder);
    }
    Ok(())
}

fn check(device: Device, mesh: &str, folders: &[PathBuf]) {
    on(device, mesh, |job| {
        folders
            .iter()
            .filter(|folder| has(folder, "grad."))
            .try_for_each(|folder| check_gradients(job, folder))?;
        folders.iter().try_for_each(|folder| check_steps(job, folder, usize::MAX, |_| {}))
    });
}

macro_rules! meshes {
    ($($name:ident: $mesh:literal, $model:literal;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn oracle_models_train() {
                check(Device::Cpu, $mesh, &trained_models());
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_oracle_model_trains() {
                check(Device::Cuda, $mesh, &[tiny($model)]);
            }
        }
    )*};
}

// The batch has three rows, so most of these split it unevenly, and one leaves a rank without any.
meshes! {
    one_rank: "fsdp=1", "gpt2";
    dp2: "dp=2", "qwen2";
    dp3: "dp=3", "gpt2";
    fsdp2: "fsdp=2", "qwen3";
    fsdp4: "fsdp=4", "llama";
    tp2: "tp=2", "qwen2";
    tp3: "tp=3", "qwen3";
    fsdp2_tp2: "fsdp=2,tp=2", "llama";
}

#[test]
fn oracle_models_train_in_micro_batches() {
    let cases = [("dp=1", 3), ("dp=2", 2), ("fsdp=2,tp=2", 2), ("dp=2,fsdp=2", 3)];
    for (folder, (mesh, count)) in trained_models().iter().cycle().zip(cases) {
        on(Device::Cpu, mesh, |job| check_steps(job, folder, usize::MAX, |work| work.micro_batches = count));
    }
}

#[test]
fn oracle_a_model_trains_as_the_planner_places_it() {
    on(Device::Cpu, "a=2,b=2", |job| {
        let (folder, rows) = (tiny("llama"), rows(&tiny("llama")));
        let free = Training { memory_limit: Some(usize::MAX), ..training(rows.len(), rows[0].len() - 1) };
        let limit = free.plan(job, &Config::read(&folder)?)?.memory() / 2;
        check_steps(job, &folder, usize::MAX, |work| work.memory_limit = Some(limit))
    });
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::under_mpirun;

    #[test]
    fn oracle_a_model_trains() {
        under_mpirun(4, || check(Device::Cpu, "fsdp=2,tp=2", &[tiny("gpt2")]));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_oracle_a_model_takes_two_steps_with_nccl() {
        let all: [(_, &[_]); 3] =
            [(2, &["dp=2", "fsdp=2", "tp=2"]), (3, &["dp=3", "tp=3"]), (4, &["fsdp=4", "fsdp=2,tp=2"])];
        for (ranks, meshes) in all {
            under_mpirun(ranks, || {
                for mesh in meshes {
                    on(Device::Cuda, mesh, |job| check_steps(job, &tiny("llama"), 2, |_| {}));
                }
            });
        }
    }
}

on_each_device!(oracle_bf16_follows_f32, oracle_initial_weights_and_dropout_depend_on_no_mesh);

fn oracle_bf16_follows_f32(device: Device) {
    let folder = tiny("llama");
    let exact = expected(&folder, "train_losses");
    let found = on(device, "fsdp=2", |job| {
        let mut trainer = trainer(job, &folder, Origin::FILES, |work| work.dtype = DType::BF16)?;
        Ok(losses(&steps(&mut trainer, &folder, exact.len())?))
    });
    assert_ne!(found, exact);
    assert_close(&found, &exact, 0.05, &folder);
}

fn oracle_initial_weights_and_dropout_depend_on_no_mesh(device: Device) {
    let folder = tiny("gpt2");
    let run = |mesh, micro_batches, seed, dropout| {
        on(device, mesh, |job| {
            let change = |work: &mut Training| {
                (work.micro_batches, work.seed, work.dropout) = (micro_batches, seed, dropout)
            };
            Ok(losses(&steps(&mut trainer(job, &folder, Origin::RANDOM, change)?, &folder, 3)?))
        })
    };
    let alone = run("dp=1", 1, 5, 0.3);
    assert_close(&run("fsdp=2,tp=2", 2, 5, 0.3), &alone, 2e-5, &folder);
    for other in [run("dp=1", 1, 6, 0.3), run("dp=1", 1, 5, 0.0)] {
        assert!((other - &alone).iter().all(|difference| difference.abs() > 1e-4));
    }
}

#[test]
fn fsdp_holds_a_share_of_the_state_while_it_loads_too() {
    let configs = [
        json!({"model_type": "gpt2", "vocab_size": 1001, "n_embd": 128, "n_head": 4, "n_layer": 2}),
        json!({
            "model_type": "llama", "vocab_size": 1001, "hidden_size": 128, "intermediate_size": 300,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        }),
    ];
    for config in configs {
        let folder = tempfile::tempdir().unwrap();
        let (folder, checkpoint) = (folder.path(), folder.path().join("checkpoint"));
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        let peak = |mesh, origin| {
            on(Device::Cpu, mesh, |job| {
                let (config, work) = (Config::read(folder)?, training(4, 8));
                let trainer = Trainer::new(
                    job,
                    &Pretrained::new(folder, config.clone()),
                    work.clone(),
                    &work.plan(job, &config)?,
                    origin,
                )?;
                if job.ranks() == 1 {
                    trainer.checkpoint(&checkpoint, "")?;
                    trainer.export(folder)?;
                }
                Ok(job.usage().peak_bytes as f64)
            })
        };
        let whole = peak("fsdp=1", Origin::RANDOM);
        for origin in
            [Origin::FILES, Origin { checkpoint: Some(&checkpoint), ..Origin::FILES }, Origin::RANDOM]
        {
            let share = peak("fsdp=4", origin) / whole;
            assert!(share <= 1.1 / 4.0, "{config}: rank 0 holds {share} from {origin:?}");
        }
    }
}
