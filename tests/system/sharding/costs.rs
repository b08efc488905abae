//! The cost model against published figures, and choosing a mesh by it.

use std::time::Duration;

use serde_json::Value;
use shardstep::{Candidate, DType, Device, Job, Launch, Placement, Plan, Reduce, Tensor};

use crate::{
    models::json,
    support::{Outcome, assert_fails, on, oracle, report},
};

/// The seconds of one of nccl-tests' collectives along the axis `x`, whose larger buffer has so many `bytes`.
fn collective(launch: Launch, op: &str, bytes: usize) -> f64 {
    let plan = launch.plan(|job| {
        let (ranks, op) = (job.axis_size("x").unwrap(), op.to_owned());
        let shape = [ranks, if op == "alltoall" { bytes / 2 } else { bytes / 2 / ranks }];
        let array = job.create(|| Tensor::zeros(shape, DType::BF16));
        let array = if op.contains("reduce") { array } else { array.shard("*", 0, "x") }.shapes()?;
        let step = job.step(move |x: &Tensor| {
            let parts =
                || x.local(Placement::new()).global(shape, Placement::new().pending(Reduce::Sum, "x"));
            match &op[..] {
                "all_gather" => x.replicate("x"),
                "alltoall" => x.shard(1, "x"),
                "all_reduce" => parts().replicate("x"),
                _ => parts().shard(0, "x"),
            }
        });
        Ok(step.plan(&array)?)
    });
    let plan = report(&plan.unwrap());
    let [only] = &plan["collectives"].as_array().unwrap()[..] else { panic!("{op}: {plan}") };
    let [listed, played] =
        [&only["seconds"], &plan["time"]["communication"]].map(|seconds| seconds.as_f64().unwrap());
    assert!((listed / played - 1.0).abs() < 0.01, "{op} is listed with {listed} s, and takes {played} s");
    listed
}

#[test]
fn oracle_collectives_are_within_a_quarter_of_nccls() {
    let rows = json(oracle().join("clusters/nccl_h100.json"))["rows"].take();
    let large =
        Vec::from_iter(rows.as_array().unwrap().iter().filter(|row| row[2].as_u64() >= Some(1 << 20)));
    assert_eq!(large.len(), 120);
    for row in large {
        let seconds = collective(
            Launch::new(&format!("x={}", row[1])),
            row[0].as_str().unwrap(),
            row[2].as_u64().unwrap() as usize,
        );
        let ratio = seconds * 1e6 / row[3].as_f64().unwrap();
        assert!((0.75..=1.25).contains(&ratio), "{row}: {ratio}");
    }
}

#[test]
fn a_ring_across_hosts_uses_the_adapters_of_its_own_ranks() {
    let time = |mesh| collective(Launch::new(mesh), "all_gather", 1 << 30);
    let (within, all_adapters, one_adapter) =
        (time("x=8"), time("x=16"), collective(Launch::new("x=16").ranks_per_host(1), "all_gather", 1 << 30));
    assert!(
        all_adapters < 1.5 * within && one_adapter > 6.0 * all_adapters,
        "{within} {all_adapters} {one_adapter}"
    );
}

fn matmul(job: &Job, rows: usize) -> Outcome<Plan> {
    let weight = job.create(|| Tensor::zeros([16384, 16384], DType::BF16));
    let weight = if job.axis_size("tp").is_some() { weight.shard("*", 1, "tp") } else { weight }.shapes()?;
    let x = job.create(|| Tensor::zeros([rows, 16384], DType::BF16));
    let x = if job.axis_size("dp").is_some() { x.shard("*", 0, "dp") } else { x }.shapes()?;
    Ok(job.step(|weight: &Tensor, x: &Tensor| x.matmul(*weight)).plan(&weight, &x)?)
}

#[test]
fn each_gpu_has_its_own_speeds_and_memory() {
    let plan = |gpu, rows| report(&Launch::new("dp=1").gpu(gpu).plan(|job| matmul(job, rows)).unwrap());
    let ratio = |[a, b]: [Value; 2]| a["seconds"].as_f64().unwrap() / b["seconds"].as_f64().unwrap();
    // The two differ in their memory alone.
    assert!((1.35..1.45).contains(&ratio(["h100", "H 200"].map(|gpu| plan(gpu, 1)))));
    assert!((1.0..1.01).contains(&ratio(["h100", "h200"].map(|gpu| plan(gpu, 16384)))));
    assert_eq!(["a100-40gb", "a100"].map(|gpu| plan(gpu, 1 << 20)["fits"] == true), [false, true]);
    assert_fails(Launch::new("dp=1").gpu("h101").plan(|_| Ok(())), &["`h101`", "h100, ", "b200"]);
}

#[test]
fn the_fastest_candidate_that_fits_is_chosen_and_runs() {
    on(Device::Cpu, "all=4", |job| {
        let meshes = job.meshes(&["dp", "tp"]);
        assert_eq!(meshes, ["tp=4", "dp=2,tp=2", "dp=4"]);
        let candidates = Vec::from_iter(meshes.iter().map(|mesh| Candidate::new(mesh, 8)));
        let fastest = |limit| job.fastest(&candidates, limit, |job, &rows| matmul(job, rows));
        let names = |found: Vec<Candidate<usize>>| Vec::from_iter(found.into_iter().map(|own| own.mesh));
        assert_eq!(names(fastest(None)?), meshes);
        assert_eq!(names(fastest(Some(300 << 20))?), meshes[..2]);
        assert_fails(fastest(Some(1 << 20)), &["no mesh fits in 1.0 MiB", "`tp=4`, needs 128."]);
        assert_fails(job.fastest(&candidates, None, |_, _| Err("refused".into())), &["refused"]);

        let job = job.with_mesh("dp=2,tp=2")?;
        let ones = job
            .create(|| Tensor::ones([4, 4], DType::F32))
            .shard("*", 0, "dp")
            .shard("*", 1, "tp")
            .init(0)?;
        assert_eq!(job.step(|x: &Tensor| x.sum(..)).run(&ones)?.item::<f32>()?, 16.0);
        assert_fails(job.with_mesh("dp=3"), &["rank count of 3"]);
        Ok(())
    });
}

#[test]
fn of_many_guesses_only_the_promising_are_planned() {
    let found = Launch::new("dp=1").plan(|job| {
        // All guesses are a thousand times too long.
        let guess = |rows: usize| {
            Candidate::new(format!("a{rows}=1"), rows).guess(Duration::from_micros(800 * rows as u64), 1)
        };
        Ok(job.fastest(&Vec::from_iter((1..500).rev().map(|at| guess(1024 * at))), None, |job, &rows| {
            matmul(job, rows)
        })?)
    });
    // Five must be found, and two are planned at a time.
    assert_eq!(Vec::from_iter(found.unwrap().iter().map(|own| own.settings / 1024)), [1, 2, 3, 4, 5, 6]);
}
