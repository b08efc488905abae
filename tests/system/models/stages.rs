//! The oracle's models with pipelines, context parallelism, recomputation and offload.

use std::path::Path;

use shardstep::models::{Generator, Limits, Pretrained};
use shardstep::{DType, Device, Job};
use shardstep_training::{Origin, Training};

use super::{
    assert_close, expected, greedy, greedy_cases,
    reference::dense_models,
    tiny,
    training::{check_steps, losses, rows, steps, trained_models, trainer},
};
use crate::support::{Outcome, on};

/// Chunks of a stage, micro-batches, recomputation and offload.
type Case = (usize, usize, bool, bool);

/// Each two settings meet in one of these. There are two stages.
const STAGED: &[Case] = &[
    (1, 3, false, false),
    (2, 3, true, false),
    (2, 1, false, true),
    (1, 1, true, false),
    (1, 3, true, true),
];
const UNSTAGED: &[Case] = &[(1, 1, false, false), (1, 3, true, false), (1, 1, true, true)];

fn apply((interleave, micro_batches, recompute, offload): Case) -> impl FnOnce(&mut Training) {
    move |work| *work = Training { interleave, micro_batches, recompute, offload, ..work.clone() }
}

/// The models take turns, from number `first`.
fn check(device: Device, mesh: &str, cases: &[Case], first: usize) {
    for (&case, folder) in cases.iter().zip(trained_models().iter().cycle().skip(first)) {
        println!("{} with {case:?}", folder.display());
        on(device, mesh, |job| check_steps(job, folder, usize::MAX, apply(case)));
    }
}

macro_rules! meshes {
    ($($name:ident: $mesh:literal, $cases:ident, $first:literal;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn oracle_models_train() {
                check(Device::Cpu, $mesh, $cases, $first);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_oracle_models_train() {
                check(Device::Cuda, $mesh, $cases, $first);
            }
        }
    )*};
}

meshes! {
    pp2: "pp=2", STAGED, 0;
    pp2_tp2: "pp=2,tp=2", STAGED, 1;
    pp2_fsdp2: "pp=2,fsdp=2", STAGED, 2;
    cp2: "cp=2", UNSTAGED, 0;
    cp3: "cp=3", UNSTAGED, 1;
    cp2_tp2: "cp=2,tp=2", UNSTAGED, 2;
}

#[test]
fn oracle_models_train_on_longer_pipelines_and_mixed_meshes() {
    for (first, mesh) in ["pp=4", "dp=2,pp=3", "pp=2,cp=2", "fsdp=2,cp=2"].into_iter().enumerate() {
        check(Device::Cpu, mesh, &[(1, 3, false, false), (1, 2, true, true)], first);
    }
    on(Device::Cpu, "pp=2,ep=2", |job| {
        check_steps(job, &tiny("mixtral"), usize::MAX, apply((1, 2, true, true)))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_a_model_offloads_on_one_rank() {
    check(Device::Cuda, "dp=1", &[(1, 2, false, true)], 0);
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::under_mpirun;

    #[test]
    fn oracle_a_model_trains() {
        under_mpirun(4, || check(Device::Cpu, "pp=2,cp=2", &[(2, 3, true, true)], 0));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_oracle_a_model_takes_two_steps_with_nccl() {
        let all: [(_, &[_]); 3] = [
            (2, &[("pp=2", (2, 3, false, true)), ("cp=2", (1, 1, true, true))]),
            (3, &[("cp=3", UNSTAGED[0])]),
            (
                4,
                &[
                    ("pp=2,tp=2", (1, 2, true, false)),
                    ("pp=2,fsdp=2", (2, 1, false, true)),
                    ("cp=2,tp=2", UNSTAGED[0]),
                ],
            ),
        ];
        for (ranks, meshes) in all {
            under_mpirun(ranks, || {
                for &(mesh, case) in meshes {
                    on(Device::Cuda, mesh, |job| check_steps(job, &tiny("gpt2"), 2, apply(case)));
                }
            });
        }
    }
}

on_each_device!(oracle_dropout_masks_are_those_of_one_rank, oracle_a_pipeline_generates);

fn oracle_dropout_masks_are_those_of_one_rank(device: Device) {
    let folder = tiny("gpt2");
    let run = |mesh, case| {
        on(device, mesh, |job| {
            let change = |work: &mut Training| {
                apply(case)(work);
                work.dropout = 0.3;
            };
            Ok(losses(&steps(&mut trainer(job, &folder, Origin::RANDOM, change)?, &folder, 3)?))
        })
    };
    assert_close(&run("pp=2,cp=2", (2, 2, true, false)), &run("dp=1", UNSTAGED[0]), 2e-5, &folder);
}

fn generate_in_stages(job: &Job, folder: &Path) -> Outcome {
    let (source, (prompts, answers)) = (Pretrained::open(job, folder)?, greedy_cases(folder));
    let (request, mut generator) = (greedy(&prompts, answers[0].len()), Generator::new(job));
    let (model, whole) =
        (generator.load(&source, DType::F32, &Limits::default())?, source.load(job, DType::F32)?);
    assert_eq!(generator.run(&model, &request)?, answers, "{}", folder.display());
    assert!(super::bytes(&model) < super::bytes(&whole));
    Ok(())
}

fn oracle_a_pipeline_generates(device: Device) {
    let exact = dense_models().into_iter().filter(|folder| !folder.ends_with("llama_bf16"));
    for (folder, mesh) in exact.zip(["pp=2", "pp=3", "pp=2,tp=2", "dp=2,pp=2"].into_iter().cycle()) {
        on(device, mesh, |job| generate_in_stages(job, &folder));
    }
}

#[test]
fn oracle_checkpoints_move_between_the_meshes() {
    let (folder, saves) = (tiny("gpt2"), tempfile::tempdir().unwrap());
    let meshes = [("pp=2", 1), ("cp=2,tp=2", 1), ("pp=2,fsdp=2", 2), ("pp=2,tp=2", 1), ("cp=3", 1)];
    let (all, path) = (expected(&folder, "train_losses"), |step: usize| saves.path().join(step.to_string()));
    for (step, (mesh, interleave)) in meshes.into_iter().enumerate().take(all.len() - 1) {
        on(Device::Cpu, mesh, |job| {
            let (saved, rows) = (path(step), rows(&folder));
            let origin =
                if step == 0 { Origin::FILES } else { Origin { checkpoint: Some(&saved), ..Origin::FILES } };
            let mut trainer = trainer(job, &folder, origin, apply((interleave, 2, false, false)))?;
            let loss = trainer.step(&rows)?.finish()?.loss;
            let next = trainer.total_loss(&rows)? as f32 / (rows.len() * (rows[0].len() - 1)) as f32;
            assert!(
                (loss - all[step]).abs().max((next - all[step + 1]).abs()) <= 2e-5,
                "{mesh}: {loss}, {next}"
            );
            trainer.checkpoint(&path(step + 1), "")
        });
    }
}
