//! A user's own function in stages.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use shardstep::{
    Array, AttentionOptions, Check, Device, Job, Pipeline, Size, Step, Tensor, ndarray::Array2, scope,
};

use super::{
    assert_near,
    plans::{collectives, plan},
    values,
};
use crate::support::{self, Outcome, assert_fails, counting, on, report};

const LAYERS: usize = 6;

fn new_weights() -> Vec<Tensor> {
    (0..LAYERS).map(|_| Tensor::randn([5, 5]) * 0.5).collect()
}

/// The last layer also reads the first one's result, and the first weight.
fn forward(weights: &[Tensor], x: Tensor) -> Tensor {
    let first = x.matmul(weights[0]).tanh();
    let layer = |x: Tensor, at: usize| scope(format!("layer{at}"), || x.matmul(weights[at]).tanh());
    ((1..LAYERS).fold(first, layer) + first).matmul(weights[0].transpose(0, 1))
}

/// Gradient descent on three micro-batches, without any norm that would make the stages wait for each other.
fn descent(job: &Job) -> Step<(&'static mut Vec<Tensor>, Tensor), Tensor> {
    let step = job.step(|weights: &mut Vec<Tensor>, x: Tensor| {
        let parts = (0..3).map(|part| {
            let loss = forward(weights, x.narrow(0, 2 * part, 2)).square().mean(..);
            (loss, loss.grad(weights))
        });
        let add = |(a, of_a): (Tensor, Vec<Tensor>), (b, of_b): (Tensor, Vec<Tensor>)| {
            (a + b, of_a.into_iter().zip(of_b).map(|(a, b)| a + b).collect())
        };
        let (loss, gradients) = parts.reduce(add).unwrap();
        weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= 0.1 * gradient);
        loss
    });
    step.names(["weights", "x"])
}

fn batch() -> Array2<f32> {
    counting(6, 5).mapv(f32::sin)
}

/// Two steps, from weights that lie as planned, against the same without a pipeline. Gives the weights.
fn check(job: &Job, pipeline: Pipeline) -> Outcome<Vec<Array>> {
    let plan =
        descent(job).pipeline(pipeline.clone()).plan(&mut job.create(new_weights).shapes()?, &batch())?;
    let mut staged = job.create(new_weights).follow(&plan, "weights").init(3)?;
    let mut whole = job.create(new_weights).init(3)?;
    let (mut step, mut plain) = (descent(job).pipeline(pipeline).follow(&plan), descent(job));
    for _ in 0..2 {
        assert_near(&values(&step.run(&mut staged, &batch())?), &values(&plain.run(&mut whole, &batch())?));
    }
    staged.iter().zip(&whole).for_each(|(staged, whole)| assert_near(&values(staged), &values(whole)));
    Ok(staged)
}

fn stages_of(weights: &[Array]) -> Vec<String> {
    weights.iter().map(|weight| weight.placement().replace("only at ", "").replace(" of pp", "")).collect()
}

on_each_device!(
    cuts_are_balanced_or_marked,
    weights_may_lie_on_every_stage,
    sizes_vary_and_the_host_is_called
);

fn cuts_are_balanced_or_marked(device: Device) {
    on(device, "pp=3", |job| {
        let weights = check(job, Pipeline::new("pp").interleave(2))?;
        assert_eq!(stages_of(&weights), ["0", "1", "2", "0", "1", "2"]);
        assert_eq!(weights[1].local_shape(), if job.rank() == 1 { [5, 5] } else { [0, 0] });
        let marked = Pipeline::new("pp").cut_before("layer4").cut_before("layer5");
        assert_eq!(stages_of(&check(job, marked)?), ["0", "0", "0", "0", "1", "2"]);
        Ok(())
    });
}

fn weights_may_lie_on_every_stage(device: Device) {
    on(device, "pp=2", |job| {
        let [mut staged, mut whole] = [job.create(new_weights).init(3)?, job.create(new_weights).init(3)?];
        descent(job).pipeline(Pipeline::new("pp")).run(&mut staged, &batch())?;
        descent(job).run(&mut whole, &batch())?;
        staged.iter().zip(&whole).for_each(|(staged, whole)| assert_near(&values(staged), &values(whole)));
        Ok(())
    });
}

fn sizes_vary_and_the_host_is_called(device: Device) {
    on(device, "pp=3", |job| {
        let (weights, calls) = (check(job, Pipeline::new("pp"))?, Arc::new(AtomicUsize::new(0)));
        let counter = calls.clone();
        let function = move |weights: &Vec<Tensor>, x: Tensor| {
            let counter = counter.clone();
            let y =
                forward(weights, x).on_host::<f32>(move |_| Ok(_ = counter.fetch_add(1, Ordering::Relaxed)));
            y.matmul(weights[3])
        };
        let step = || job.step(function.clone()).vary("1", 0, &Size::new("rows", 0..=9));
        let (mut staged, mut plain) = (step().pipeline(Pipeline::new("pp")), step());
        for x in [4, 0, 9].map(|rows| counting(rows, 5).mapv(f32::cos)) {
            assert_near(&values(&staged.run(&weights, &x)?), &values(&plain.run(&weights, &x)?));
        }
        assert_eq!(calls.load(Ordering::Relaxed), 6);
        Ok(())
    });
}

/// The attention reads no weight, so each stage computes it for itself.
#[test]
fn each_stage_that_needs_an_op_with_several_results_has_all_of_it() {
    let function = |weights: &Vec<Tensor>, x: Tensor| {
        let mixed = x.attention(x.cos(), x.sin(), AttentionOptions::new().causal());
        weights.iter().fold(mixed, |y, &weight| y.matmul(weight).tanh() + mixed)
    };
    on(Device::Cpu, "pp=3", |job| {
        let weights = job.create(new_weights).init(3)?;
        let staged = job.step(function).pipeline(Pipeline::new("pp")).run(&weights, &batch())?;
        assert_near(&values(&staged), &values(&job.step(function).run(&weights, &batch())?));
        Ok(())
    });
}

#[test]
fn the_debug_mode_follows_a_pipeline() {
    let run = |poison: f32| {
        support::job(Device::Cpu, "pp=2,dp=2").debug(Check::Values).run(|job| {
            let mut weights = check(job, Pipeline::new("pp"))?;
            weights[LAYERS - 1] =
                job.array(&Array2::from_elem((5, 5), poison), shardstep::Placement::new().only(1, "pp"))?;
            Ok(descent(job).pipeline(Pipeline::new("pp")).run(&mut weights, &batch()).map(drop)?)
        })
    };
    run(1.0).unwrap();
    assert_fails(run(f32::NAN), &["`weights.5` has a NaN on rank 2"]);
}

#[test]
fn mistakes_are_named() {
    on(Device::Cpu, "pp=2", |job| {
        let mut weights = job.create(new_weights).shapes()?;
        let over = || Pipeline::new("pp");
        for (pipeline, cause) in [
            (Pipeline::new("stages"), "has no axis `stages`"),
            (over().interleave(0), "not from 1 to 1024 chunks"),
            (over().interleave(usize::MAX), "not from 1 to 1024 chunks"),
            (over().interleave(4), "needs 8 chunks, but the step's weights allow at most 6"),
            (over().cut_before("block*"), "`block*` matches no scope; the step has `layer1`"),
            (over().cut_before("layer*"), "needs 2 chunks, but the marked cuts give 6"),
        ] {
            assert_fails(descent(job).pipeline(pipeline).plan(&mut weights, &batch()), &[cause]);
        }
        assert_fails(descent(job).recompute("layer").plan(&mut weights, &batch()), &["matches no scope"]);
        let mut split = job.create(new_weights).shard("2", 0, "pp").shapes()?;
        assert_fails(
            descent(job).pipeline(over()).plan(&mut split, &batch()),
            &["`weights.2` is dim 0 over pp"],
        );

        let refusal = |change: fn(Tensor) -> Tensor| {
            let step = job.step(move |weights: &Vec<Tensor>, x: Tensor| forward(weights, change(x)).sum(..));
            step.pipeline(over()).plan(&weights, &batch())
        };
        assert_fails(refusal(|x| x.shard(0, "pp")), &["`shard` at", "uses that axis too"]);
        assert_fails(
            refusal(|x| x.filter(0, x.sum(1).gt(0), None)),
            &["a pipeline cannot take a size from the data"],
        );
        assert_fails(
            job.step(|x: Tensor| x.exp()).pipeline(over()).plan(&batch()),
            &["no forward pass through arrays"],
        );
        Ok(())
    });
}

#[test]
fn a_tied_weight_and_its_gradient_travel_once_in_a_step() {
    on(Device::Cpu, "pp=3", |job| {
        let plan = descent(job)
            .pipeline(Pipeline::new("pp"))
            .plan(&mut job.create(new_weights).shapes()?, &batch())?;
        let of_weights = collectives(&plan).into_iter().filter(|one| one["tensor"] == "f32[5, 5]");
        let ends: Vec<_> = of_weights.map(|one| format!("{} {}", one["from"], one["to"])).collect();
        assert_eq!(
            ends,
            [r#""only at 0 of pp" "only at 2 of pp""#, r#""only at 2 of pp" "only at 0 of pp""#]
        );
        Ok(())
    });
}

#[test]
fn the_report_has_the_schedule_its_bubble_and_each_stage() {
    let with =
        |interleave| plan("pp=2,tp=2", 16, 4, |work| (work.micro_batches, work.interleave) = (4, interleave));
    let (plain, interleaved) = (with(1), with(2));
    let bubbles = [&plain, &interleaved].map(|plan| report(plan)["pipeline"]["bubble"].as_f64().unwrap());
    // Equal chunks would give 1/5 and 1/9.
    assert!((0.19..0.26).contains(&bubbles[0]) && (0.11..bubbles[0]).contains(&bubbles[1]), "{bubbles:?}");
    let text = plain.to_string();
    for line in
        ["pipeline along pp: 1F1B, micro-batches 4", "  runs F0 F1 B0 F2 B1 F3 B2 B3\n", "  runs F0 B0 F1 B1"]
    {
        assert!(text.contains(line), "{line}");
    }
    assert!(
        interleaved.to_string().contains("  runs F0.0 F1.0 F0.1 B0.1")
            && plain.to_html().contains("Stage 1 holds")
    );
    // Besides the micro-batches' activations and gradients, only a few numbers travel.
    let sends = collectives(&plain).into_iter().filter(|one| one["kind"] == "send").count();
    assert!((8..16).contains(&sends), "{sends}");
}
