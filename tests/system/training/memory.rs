//! What pipelines, context parallelism, recomputation and offload do to a rank's memory.

use serde_json::Value;
use shardstep::models::Config;
use shardstep::{DType, Device, Launch, Tensor, ndarray::Array2};
use shardstep_training::{Origin, Trainer, Training};

use super::{plans::plan, values};
use crate::{
    models::{tiny, training::training},
    support::{assert_fails, on, report},
};

fn bytes(memory: &Value, part: &str) -> f64 {
    memory[part].as_f64().unwrap()
}

fn scratch(mesh: &str, layers: usize, rows: usize, change: impl Fn(&mut Training) + Sync) -> f64 {
    bytes(&report(&plan(mesh, layers, rows, change))["memory"], "scratch")
}

#[test]
fn under_1f1b_activations_depend_on_the_stages_and_not_on_the_micro_batches() {
    let first_stage = |mesh: &str, layers: usize, interleave: usize, micro_batches: usize| {
        let change = |work: &mut Training| {
            (work.length, work.micro_batches, work.interleave) = (2048, micro_batches, interleave)
        };
        let report = report(&plan(mesh, layers, 8 * micro_batches, change));
        bytes(&report["pipeline"]["stages"][0]["memory"], "scratch")
    };
    for interleave in [1, 2] {
        let growth = first_stage("pp=2", 4, interleave, 16) / first_stage("pp=2", 4, interleave, 4);
        assert!(growth < 1.05, "four times the micro-batches take {growth} times the memory");
    }
    let growth = first_stage("pp=4", 8, 1, 8) / first_stage("pp=2", 4, 1, 8);
    assert!(growth > 1.5, "twice the stages take {growth} times the memory");
}

#[test]
fn micro_batches_share_one_sum_of_gradients() {
    let with = |count| scratch("dp=1", 2, 16, |work| (work.length, work.micro_batches) = (2, count));
    assert!(with(16) < 1.1 * with(3), "{} against {}", with(16), with(3));
}

#[test]
fn four_ranks_each_hold_at_most_035_of_a_long_sequence() {
    let config = Config::read(&tiny("llama")).unwrap();
    let of_tiny = |mesh| {
        let plan = Launch::new(mesh).plan(|job| training(1, config.context).plan(job, &config)).unwrap();
        bytes(&report(&plan)["memory"], "scratch")
    };
    let config_of = |mesh| scratch(mesh, 4, 32, |work| work.length = 2048);
    for share in [of_tiny("cp=4") / of_tiny("cp=1"), config_of("cp=4") / config_of("cp=1")] {
        assert!(share <= 0.35, "{share}");
    }
}

#[test]
fn marked_layers_save_only_their_inputs() {
    let growth = |recompute: bool| {
        let with =
            |layers| scratch("dp=1", layers, 64, |work| (work.length, work.recompute) = (2048, recompute));
        with(6) - with(3)
    };
    assert!(growth(true) < growth(false) / 10.0, "{} against {}", growth(true), growth(false));
}

#[test]
fn a_limit_recomputes_no_more_than_it_must() {
    let limited = |limit| plan("dp=1", 6, 64, |work| (work.length, work.memory_limit) = (2048, limit));
    let free = limited(Some(usize::MAX));
    let plans = [100, 85, 65]
        .map(|percent| free.peak() - free.memory() / 100 * (100 - percent))
        .map(|limit| (limit, limited(Some(limit))));
    assert!(plans.iter().all(|(limit, plan)| plan.peak() <= *limit));
    let costs = plans.map(|(_, plan)| plan.cost());
    assert!(costs[0] == free.cost() && costs[0] < costs[1] && costs[1] < costs[2], "{costs:?}");
    assert!(costs[2] < free.cost() * 4 / 3, "{costs:?}");
}

on_each_device!(oracle_the_plan_predicts_each_stages_arena, a_limit_changes_no_gradient);

fn oracle_the_plan_predicts_each_stages_arena(device: Device) {
    // A GPU's arena also has room for cuBLASLt, and grows by whole pages.
    let slack = if device == Device::Cuda { 34 << 20 } else { 0 };
    for (mesh, recompute) in [("pp=2", false), ("pp=3", true), ("pp=2,cp=2", false)] {
        on(device, mesh, |job| {
            let config = Config::read(&tiny("llama"))?;
            let rows = if device == Device::Cuda { 600 } else { 6 };
            let work = Training { micro_batches: 3, recompute, offload: recompute, ..training(rows, 256) };
            let plan = work.plan(job, &config)?;
            let stage = job.rank() / (job.ranks() / job.axis_size("pp").unwrap());
            let memory = &report(&plan)["pipeline"]["stages"][stage]["memory"];
            let mut trainer = Trainer::new(
                job,
                &shardstep::models::Pretrained::new(tiny("llama"), config),
                work,
                &plan,
                Origin::FILES,
            )?;
            trainer.step(&vec![vec![1; 257]; rows])?.finish()?;
            let (usage, predicted) = (job.usage(), bytes(memory, "scratch") as usize);
            assert!(
                (predicted..=predicted + slack).contains(&usage.scratch_bytes),
                "{usage:?} against {memory}"
            );
            let beyond = usage.held_bytes - usage.scratch_bytes;
            let predicted = (bytes(memory, "arguments") + bytes(memory, "results")) as usize;
            assert!((predicted..=predicted + slack + 64).contains(&beyond), "{usage:?} against {memory}");
            Ok(())
        });
    }
}

fn a_limit_changes_no_gradient(device: Device) {
    // With more layers, even the step without a limit makes a few activations again.
    [16, 64].into_iter().for_each(|layers| check_limits(device, layers));
}

fn check_limits(device: Device, layers: usize) {
    on(device, "dp=1", |job| {
        let weights =
            job.create(|| Vec::from_iter((0..layers).map(|_| Tensor::randn([16, 16]) * 0.4))).init(1)?;
        let x = Array2::from_shape_fn((512, 16), |(row, column)| ((row * 7 + column) % 5) as f32 - 2.0);
        let step = || {
            job.step(|weights: &Vec<Tensor>, x: Tensor| {
                weights.iter().fold(x, |x, &weight| x.matmul(weight).gelu()).square().mean(..).grad(weights)
            })
        };
        let (whole, expected) = (step().plan(&weights, &x)?.memory(), step().run(&weights, &x)?);
        for limit in [whole * 3 / 4, whole / 2] {
            for (found, expected) in step().memory_limit(limit).run(&weights, &x)?.iter().zip(&expected) {
                super::assert_near(&super::values(found), &super::values(expected));
            }
        }
        assert_fails(
            step().memory_limit(whole / 20).plan(&weights, &x),
            &["the smallest limit that would fit"],
        );
        Ok(())
    });
}

#[test]
fn offload_takes_what_the_link_can_carry_out_of_the_arena() {
    let memory = |offload: bool, width: usize| {
        let plan = Launch::new("dp=1").plan(|job| {
            let weights = job.create(|| vec![Tensor::zeros([width, width], DType::BF16); 16]).shapes()?;
            let x = job.create(|| Tensor::zeros([32_768, width], DType::BF16)).shapes()?;
            let step = job.step(|weights: &Vec<Tensor>, x: Tensor| {
                weights.iter().fold(x, |x, &weight| x.matmul(weight).gelu()).square().mean(..).grad(weights)
            });
            Ok(if offload { step.offload() } else { step }.plan(&weights, &x)?)
        });
        report(&plan.unwrap())["memory"].clone()
    };
    let saved = |width: usize| {
        let [plain, offloaded] = [false, true].map(|offload| memory(offload, width));
        let saved = bytes(&plain, "total") - bytes(&offloaded, "total");
        assert!(bytes(&plain, "host") == 0.0 && bytes(&offloaded, "host") >= saved);
        saved / bytes(&plain, "total")
    };
    assert!(saved(8192) >= 0.18 && saved(2048) < saved(8192) / 2.0, "{} and {}", saved(8192), saved(2048));
}

/// Logits of 512 MiB are cut into chunks, and those of half the rows are not.
fn a_loss_over_many_classes_never_holds_all_logits(device: Device) {
    on(device, "tp=1", |job| {
        let operands =
            job.create(|| vec![Tensor::randn([2, 2048, 8]), Tensor::randn([32_771, 8]) * 0.1]).init(0)?;
        let [whole, halves] = [&[(0, 2)][..], &[(0, 1), (1, 1)]].map(|parts: &'static [(usize, usize)]| {
            job.step(move |x: &Vec<Tensor>| {
                let targets = (Tensor::arange(4096) * 8).reshape([2, 2048]);
                let loss = |&(start, len): &(usize, usize)| {
                    let logits = Tensor::einsum("btw,vw->btv", x[0].narrow(0, start, len), x[1]);
                    let loss = logits.cross_entropy(targets.narrow(0, start, len), Some(16)).sum(..);
                    [vec![loss / 4096], loss.grad(x)].concat()
                };
                parts
                    .iter()
                    .map(loss)
                    .reduce(|a, b| Vec::from_iter(a.iter().zip(b).map(|(a, b)| *a + b)))
                    .unwrap()
            })
        });
        assert!(whole.plan(&operands)?.memory() < 300 << 20);
        let [found, expected] = [whole, halves].map(|mut step| step.run(&operands).unwrap());
        for (found, expected) in found.iter().map(values).zip(expected.iter().map(values)) {
            assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * b.abs().max(1.0)));
        }
        Ok(())
    });
}

on_each_device!(a_loss_over_many_classes_never_holds_all_logits);
