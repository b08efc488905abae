//! The oracle's Mixtral, with its experts split in every way.

use std::{fs, path::Path};

use shardstep::models::Model;
use shardstep::{
    DType, Device, Job, Tensor, Tree,
    ndarray::{Array2, Array3},
    nn::{Activation, Dispatch, Dropout, Experts},
};
use shardstep_training::Origin;

use super::{
    assert_close, load, reference, stored, tiny,
    training::{assert_gradients, check_gradients, check_steps, trainer},
};
use crate::support::{Outcome, on, report};

/// The short input leaves an expert idle in every layer.
fn check_idle_experts(job: &Job) -> Outcome {
    let folder = tiny("mixtral");
    let short = |name: &str| stored(&folder.join("expected_short.safetensors"), name);
    let mut step = job.step(|model: &Model, ids: Tensor| {
        let (logits, count) = (model.logits(ids), ids.dim(1) - 1);
        let loss = logits.narrow(1, 0, count).cross_entropy(ids.narrow(1, 1, count), None).mean(..);
        (logits, loss.grad(model).named_tensors())
    });
    let (logits, gradients) =
        step.run(&load(job, &folder, DType::F32)?, &short("input_ids").mapv(|id| id as i64))?;
    assert_close(&logits.gather()?, &short("logits"), 1e-4, &folder);
    assert_gradients(&folder, &gradients, |name| short(&format!("grad.{name}")))
}

fn check(device: Device, mesh: &str) {
    let folder = tiny("mixtral");
    on(device, mesh, |job| {
        reference::check(job, &folder)?;
        check_gradients(job, &folder)?;
        check_idle_experts(job)?;
        check_steps(job, &folder, usize::MAX, |_| {})
    });
}

#[test]
fn oracle_mixtral_on_every_mesh() {
    for mesh in ["ep=1", "ep=2", "ep=3", "ep=4", "ep=2,tp=2", "fsdp=2,ep=2", "dp=2", "dp=2,ep=2"] {
        check(Device::Cpu, mesh);
    }
}

#[test]
fn oracle_experts_train_in_a_pipeline_and_with_a_split_context() {
    for mesh in ["pp=2,ep=2", "cp=2,ep=2"] {
        on(Device::Cpu, mesh, |job| {
            check_steps(job, &tiny("mixtral"), 3, |work| (work.micro_batches, work.recompute) = (2, true))
        });
    }
}

/// With uneven shards, and once with all tokens on the same experts.
fn dispatching_changes_no_answer_and_no_gradient(device: Device) {
    for (mesh, count, chosen) in [("ep=4", 4, 2), ("dp=2,ep=2", 6, 4), ("ep=2,tp=2", 8, 1)] {
        on(device, mesh, |job| {
            let dispatch = Dispatch::new(job, &[(0, "dp"), (0, "ep")], "ep", "tp");
            let new = || Experts::new(16, 10, count, chosen, Activation::Silu);
            let experts = job.create(new).shard("experts.*", 0, "ep").init(1)?;
            let mut step = job.step(move |experts: &Experts, x: Tensor| {
                let both = [dispatch.clone(), Dispatch::default()].map(|dispatch| {
                    let y = experts.dispatch(x, &mut Dropout::default(), &dispatch);
                    let (by_weight, by_x) = y.square().sum(..).grad(&(experts.clone(), x));
                    [y, by_x]
                        .into_iter()
                        .chain(by_weight.named_tensors().into_iter().map(|(_, own)| own))
                        .collect::<Vec<_>>()
                });
                Vec::from(both)
            });
            for spread in [0.0, 1.0] {
                let x = Array3::from_shape_fn((5, 7, 16), |(row, at, column)| {
                    (spread * (row * 31 + at * 7) as f32 + column as f32).sin()
                });
                let [found, wanted] = &step.run(&experts, &x)?[..] else { unreachable!() };
                for (found, wanted) in found.iter().zip(wanted) {
                    assert_close(&found.gather()?, &wanted.gather()?, 1e-4, Path::new(mesh));
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_token_travels_only_to_its_experts_and_back() {
    const SHAPE: [usize; 3] = [8, 64, 256];
    on(Device::Cpu, "ep=8", |job| {
        let dispatch = Dispatch::new(job, &[(0, "ep")], "ep", "tp");
        let experts = job
            .create(|| Experts::new(SHAPE[2], 8, 8, 2, Activation::Silu))
            .shard("experts.*", 0, "ep")
            .init(1)?;
        let x = job.create(|| Tensor::randn(SHAPE)).shard("*", 0, "ep").init(2)?;
        let mut step = job.step(move |experts: &Experts, x: &Tensor| {
            experts.dispatch(*x, &mut Dropout::default(), &dispatch)
        });
        let (plan, before) = (report(&step.plan(&experts, &x)?), job.usage().sent_bytes);
        step.run(&experts, &x)?;
        let collectives = plan["collectives"].as_array().unwrap();
        assert!(collectives.iter().all(|own| own["kind"] == "all-to-all"), "{collectives:#?}");
        // Each token has two experts, which lie on other ranks seven times in eight.
        let needed = (SHAPE[1] * 2 * 2 * SHAPE[2] * size_of::<f32>() * 7 / 8) as u64;
        for bytes in [
            collectives.iter().map(|own| own["moved_bytes"].as_u64().unwrap()).sum(),
            job.usage().sent_bytes - before,
        ] {
            assert!((needed / 2..needed * 3 / 2).contains(&bytes), "{bytes} for {needed}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_mixtral_on_threads() {
    for mesh in ["ep=1", "ep=2", "ep=3", "ep=4", "ep=2,tp=2"] {
        check(Device::Cuda, mesh);
    }
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_mixtral_under_mpirun() {
    let steps = |job: &Job| check_steps(job, &tiny("mixtral"), 2, |_| {});
    crate::support::under_mpirun(2, || on(Device::Cuda, "ep=2", steps));
}

on_each_device!(
    dispatching_changes_no_answer_and_no_gradient,
    oracle_no_token_is_dropped_when_all_choose_the_same_experts
);

fn oracle_no_token_is_dropped_when_all_choose_the_same_experts(device: Device) {
    // Every position of such a row has the same hidden state, as attention mixes equal values.
    let (folder, ids) = (tiny("mixtral"), Array2::from_elem((3, 40), 7i64));
    let logits = on(device, "ep=4", |job| {
        Ok(job.step(Model::logits).run(&load(job, &folder, DType::F32)?, &ids)?.gather::<f32>()?)
    });
    let first = logits.outer_iter().next().unwrap().outer_iter().next().unwrap().to_owned();
    assert_close(&logits, &first.broadcast(logits.shape()).unwrap().to_owned(), 1e-4, &folder);
}

#[test]
fn oracle_an_export_stores_each_expert_as_the_original_does() {
    let (folder, out) = (tiny("mixtral"), tempfile::tempdir().unwrap());
    on(Device::Cpu, "ep=3", |job| trainer(job, &folder, Origin::FILES, |_| {})?.export(out.path()));
    let [theirs, ours] = [&folder, out.path()].map(|folder| folder.join("model.safetensors"));
    let bytes = fs::read(&theirs).unwrap();
    for name in safetensors::SafeTensors::deserialize(&bytes).unwrap().names() {
        assert_eq!(stored(&ours, name), stored(&theirs, name), "{name}");
    }
}
