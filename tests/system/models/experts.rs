//! The oracle's Mixtral, with its experts split in every way.

use std::fs;

use shardstep::models::Model;
use shardstep::{DType, Device, Job, Tensor, Tree, ndarray::Array2};
use shardstep_training::Origin;

use super::{
    assert_close, load, reference, stored, tiny,
    training::{assert_gradients, check_gradients, check_steps, trainer},
};
use crate::support::{Outcome, on};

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
    for mesh in ["ep=1", "ep=2", "ep=3", "ep=4", "ep=2,tp=2", "fsdp=2,ep=2"] {
        check(Device::Cpu, mesh);
    }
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

on_each_device!(oracle_no_token_is_dropped_when_all_choose_the_same_experts);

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
    on(Device::Cpu, "ep=3", |job| {
        trainer(job, &folder, Origin::Pretrained(&folder), |_| {})?.export(out.path())
    });
    let [theirs, ours] = [&folder, out.path()].map(|folder| folder.join("model.safetensors"));
    let bytes = fs::read(&theirs).unwrap();
    for name in safetensors::SafeTensors::deserialize(&bytes).unwrap().names() {
        assert_eq!(stored(&ours, name), stored(&theirs, name), "{name}");
    }
}
