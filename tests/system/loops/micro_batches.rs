//! A scan whose body takes a gradient, alone and in a pipeline, and other loops in a pipeline.

use shardstep::{Array, Check, DType, Device, Job, Pipeline, Step, Tensor, cond, scan, scope};

use super::{assert_same, noise, unrolled};
use crate::support::{self, Outcome, assert_fails, on};

const LAYERS: usize = 6;

fn new_weights() -> Vec<Tensor> {
    (0..LAYERS).map(|_| Tensor::randn([6, 6]).cast(DType::F64) * 0.5).collect()
}

/// The last layer shares the first one's weight. The third is a recurrence, and the fourth has a branch.
fn loss(weights: &[Tensor], x: Tensor) -> Tensor {
    let layer = |x: Tensor, at: usize| match at {
        2 => scan(x, &Tensor::arange(2), |x, _| (x.matmul(weights[at]).tanh(), ())).0,
        3 => cond(x.sum(..).gt(0), || x.matmul(weights[at]).sin(), || x * weights[at].sum(0)),
        _ => scope(format!("layer{at}"), || x.matmul(weights[at]).tanh()),
    };
    (0..LAYERS).fold(x, layer).matmul(weights[0].transpose(0, 1)).square().mean(..)
}

type Descent = Step<(&'static mut Vec<Tensor>, Tensor), Tensor>;

fn descent(job: &Job, is_written_out: bool) -> Descent {
    let step = job.step(move |weights: &mut Vec<Tensor>, batches: Tensor| {
        let add = |sums: Vec<Tensor>, x: Tensor| {
            let loss = loss(weights, x);
            (sums.into_iter().zip(loss.grad(weights)).map(|(sum, term)| sum + term).collect(), loss)
        };
        let zeros: Vec<_> = weights.iter().map(|weight| weight.zeros_like()).collect();
        let (sums, losses) =
            if is_written_out { unrolled(zeros, batches, add) } else { scan(zeros, &batches, add) };
        weights.iter_mut().zip(sums).for_each(|(weight, sum)| *weight -= 0.1 * sum);
        losses
    });
    step.names(["weights", "batches"])
}

/// Two steps with these `settings`, from weights that lie as planned, against plain ones that are written out.
fn check(job: &Job, count: usize, settings: impl Fn(Descent) -> Descent) -> Outcome {
    let batches = noise(&[count, 4, 6], 1);
    let create = || match job.axis_size("fsdp") {
        Some(_) => job.create(new_weights).shard("*", 0, "fsdp"),
        None => job.create(new_weights),
    };
    let mut whole = job.create(new_weights).init(3)?;
    let mut plain = descent(job, true);
    for is_written_out in [false, true] {
        let plan = settings(descent(job, is_written_out)).plan(&mut create().shapes()?, &batches)?;
        let mut weights: Vec<Array> = job.create(new_weights).follow(&plan, "weights").init(3)?;
        let mut step = settings(descent(job, is_written_out)).follow(&plan);
        for _ in 0..2 {
            assert_same(&[step.run(&mut weights, &batches)?], &[plain.run(&mut whole, &batches)?]);
        }
        assert_same(&weights, &whole);
        whole = job.create(new_weights).init(3)?;
    }
    Ok(())
}

on_each_device!(gradients_add_up, trips_are_the_micro_batches_of_a_pipeline);

fn gradients_add_up(device: Device) {
    on(device, "fsdp=2", |job| check(job, 3, |step| step.recompute("layer*")));
}

fn trips_are_the_micro_batches_of_a_pipeline(device: Device) {
    on(device, "pp=3", |job| check(job, 5, |step| step.pipeline(Pipeline::new("pp"))));
}

#[test]
fn any_schedule_gives_the_same() {
    for (mesh, interleave) in [("pp=2", 1), ("pp=2", 2), ("pp=2,fsdp=2", 3), ("pp=4", 1), ("pp=3", 2)] {
        for count in [1, 2, 7] {
            let pipeline = || Pipeline::new("pp").interleave(interleave);
            on(Device::Cpu, mesh, |job| check(job, count, |step| step.pipeline(pipeline())));
        }
    }
    let staged = |step: Descent| step.pipeline(Pipeline::new("pp"));
    on(Device::Cpu, "pp=2", |job| check(job, 4, |step| staged(step).recompute("layer*").offload()));
    support::job(Device::Cpu, "pp=2").debug(Check::Values).run(|job| check(job, 3, staged)).unwrap();
}

#[test]
fn a_scan_in_a_pipeline_costs_what_its_micro_batches_would() {
    on(Device::Cpu, "pp=3", |job| {
        let [scanned, written_out] = [false, true].map(|is_written_out| {
            let step = descent(job, is_written_out).pipeline(Pipeline::new("pp"));
            let plan =
                step.plan(&mut job.create(new_weights).shapes().unwrap(), &noise(&[8, 4, 6], 1)).unwrap();
            super::report(&plan)
        });
        assert_eq!(scanned["pipeline"]["micro_batches"], 8);
        // The shared weight's gradient travels once, and not in each trip.
        let sent = |report: &serde_json::Value| {
            let all = report["collectives"].as_array().unwrap().iter();
            all.map(|one| one["moved_bytes"].as_u64().unwrap()).sum::<u64>()
        };
        assert!(sent(&scanned) <= sent(&written_out), "{} and {}", sent(&scanned), sent(&written_out));
        Ok(())
    });
}

#[test]
fn trips_that_cannot_overlap_are_refused() {
    let refusal = |function: fn(&Vec<Tensor>, Tensor) -> Tensor| {
        shardstep::Launch::new("pp=2").plan(|job| {
            let step = job.step(function).pipeline(Pipeline::new("pp"));
            Ok(step.plan(&job.create(new_weights).shapes()?, &noise(&[4, 4, 6], 1))?)
        })
    };
    // Each forward pass reads what the backward pass before it gave.
    let waits = refusal(|weights, batches| {
        let body = |shift: Tensor, x: Tensor| (loss(weights, x + shift).grad(&weights[1]).sum(0), ());
        scan(Tensor::zeros([6], DType::F64), &batches, body).0
    });
    assert_fails(waits, &["overlap", "carried from one to the next", "micro_batches.rs"]);
    let twice = refusal(|weights, batches| {
        let gradient = |x: Tensor| loss(weights, x).grad(&weights[1]);
        scan((), &batches, |(), x| ((), gradient(x))).1.sum(0) + gradient(batches.sum(0))
    });
    assert_fails(twice, &["cannot make a pipeline", "only `grad`"]);
}
