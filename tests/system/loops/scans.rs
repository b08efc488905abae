//! Scans: their values, their gradients and their plans.

use std::sync::{Arc, Mutex};

use shardstep::{
    AttentionOptions, Check, DType, Device, Job, Launch, Placement, Plan, Reduce, Size, Tensor, Tree, scan,
    scope,
};

use super::{assert_same, collectives, log_sum, noise, report, unrolled};
use crate::support::{self, Outcome, on};

#[derive(Tree)]
struct Gru<T = Tensor> {
    gate: T,
    mix: T,
}

impl Gru {
    fn cell(&self, hidden: Tensor, x: Tensor) -> (Tensor, Tensor) {
        let gate = (x + hidden.matmul(self.gate)).sigmoid();
        let next = gate * hidden + (1 - gate) * (x + hidden.matmul(self.mix)).tanh();
        (next, next)
    }

    /// The loss of the states `[time, batch, width]`, the states, and the gradients.
    fn learn(&self, xs: Tensor, is_written_out: bool) -> Vec<Tensor> {
        let (first, cell) = (Tensor::zeros(&xs.shape()[1..], xs.dtype()), |hidden, x| self.cell(hidden, x));
        let (last, all) = if is_written_out { unrolled(first, xs, cell) } else { scan(first, &xs, cell) };
        let loss = last.sum(..) + all.square().sum(..);
        [vec![loss, all], loss.grad(&vec![self.gate, self.mix, xs])].concat()
    }
}

fn a_recurrence_and_its_gradient_follow_the_length(job: &Job) -> Outcome {
    let weight = |salt| job.array(&noise(&[6, 6], salt), Placement::new().shard(1, "tp"));
    let gru = Gru { gate: weight(1)?, mix: weight(2)? };
    let step = job.step(|gru: &Gru, xs: Tensor| gru.learn(xs, false));
    let mut step = step.names(["gru", "xs"]).vary("xs", 0, &Size::new("time", 0..=40)).most_variants(1);
    for time in [7, 0, 12, 1] {
        let xs = noise(&[time, 3, 6], 3);
        let expected = job.step(|gru: &Gru, xs: Tensor| gru.learn(xs, true)).run(&gru, &xs)?;
        assert_same(&step.run(&gru, &xs)?, &expected);
    }
    Ok(())
}

fn stacked_layers_are_one_body(job: &Job) -> Outcome {
    let forward = |is_written_out: bool| {
        move |weights: &Tensor, x: Tensor| {
            let layer = |x: Tensor, weight: Tensor| {
                let heads = Tensor::einsum("tw,wkd->ktd", x, weight);
                let mixed = heads.attention(heads, heads, AttentionOptions::new().causal());
                let x = x + Tensor::einsum("ktd,wkd->tw", mixed, weight).gelu();
                (x, x.sum(..))
            };
            let (y, sums) =
                if is_written_out { unrolled(x, *weights, layer) } else { scan(x, weights, layer) };
            vec![y, sums, y.square().mean(..).grad(weights)]
        }
    };
    let (weights, x) =
        (job.array(&(noise(&[3, 8, 2, 4], 1) * 0.3), Placement::new().shard(2, "tp"))?, noise(&[5, 8], 2));
    assert_same(&job.step(forward(false)).run(&weights, &x)?, &job.step(forward(true)).run(&weights, &x)?);
    Ok(())
}

fn any_type_is_carried_and_stacked(job: &Job) -> Outcome {
    let mut step = job.step(|| {
        let init =
            (Tensor::zeros((), DType::I64), Tensor::ones((), DType::I64), Tensor::ones([2], DType::BF16));
        let ((a, _, half), (even, all)) = scan(init, &Tensor::arange(10), |(a, b, half), _| {
            ((b, a + b, half * -0.5), ((a / 2 * 2).eq(a), half))
        });
        (a, half, even, all)
    });
    let (fibonacci, half, even, all) = step.run()?;
    assert_eq!((fibonacci.item::<i64>()?, half.gather::<f32>()?[1]), (55, 1.0 / 1024.0));
    assert!(even.gather::<bool>()?.iter().enumerate().all(|(at, &even)| even == (at % 3 == 0)));
    assert_eq!((all.dtype(), all.gather::<f32>()?[[3, 0]]), (DType::BF16, -0.125));
    Ok(())
}

fn each_trip_draws_its_own_numbers_and_the_gradient_sees_the_same(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor| {
        let (total, drawn) = scan(Tensor::zeros([4], DType::F64), &Tensor::arange(5), |total, _| {
            let drawn = Tensor::randn([4]).cast(DType::F64);
            (total + drawn * x, drawn)
        });
        vec![drawn, drawn.sum(0), total.sum(..).grad(&x)]
    });
    let mut seen = Vec::new();
    for _ in 0..2 {
        let results = step.run(&noise(&[4], 1))?;
        assert_same(&results[1..2], &results[2..]);
        seen.extend(results[0].gather::<f64>()?.iter().map(|value| value.to_bits()));
    }
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen.len(), 2 * 5 * 4);
    Ok(())
}

fn the_host_is_called_once_in_each_trip(job: &Job) -> Outcome {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let mut step = job.step(move |x: Tensor| {
        let (last, ()) = scan(x.shard(0, "tp"), &Tensor::arange(3), |x, _| {
            log_sum(x, &log);
            (x * 2, ())
        });
        last.sum(..).grad(&x)
    });
    assert_eq!(step.run(&shardstep::ndarray::arr1(&[1f32, 2.0]))?.gather::<f32>()?[0], 8.0);
    assert_eq!(*seen.lock().unwrap(), [3.0, 6.0, 12.0]);
    Ok(())
}

fn a_body_may_work_on_local_tensors_and_select_rows(job: &Job) -> Outcome {
    let function = |is_written_out: bool| {
        move |x: Tensor, xs: Tensor| {
            let body = |x: Tensor, row: Tensor| {
                let own = x.local(Placement::new().shard(0, "tp"));
                let norm = own.square().sum(..).all_reduce(Reduce::Sum, "tp").global((), Placement::new());
                let kept = (row * x).masked_select(row.gt(0), None).cumsum(0).square().sum(..);
                (x / norm.sqrt() + row, kept)
            };
            let (last, kept) = if is_written_out { unrolled(x, xs, body) } else { scan(x, &xs, body) };
            [vec![last, kept], (last.sum(..) + kept.sum(..)).grad(&vec![x, xs])].concat()
        }
    };
    let (x, xs) = (noise(&[5], 1), noise(&[4, 5], 2));
    assert_same(&job.step(function(false)).run(&x, &xs)?, &job.step(function(true)).run(&x, &xs)?);
    Ok(())
}

fn the_number_of_trips_may_come_from_the_data(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor| {
        let positive = x.masked_select(x.gt(0), None);
        let (product, ()) = scan(Tensor::ones((), DType::F64), &positive, |product, x| (product * x, ()));
        vec![product, product.grad(&x)]
    });
    let results = step.run(&shardstep::ndarray::arr1(&[2f64, -1.0, 3.0, 0.0, 5.0]))?;
    assert_eq!(results[0].item::<f64>()?, 30.0);
    assert_eq!(Vec::from_iter(results[1].gather::<f64>()?), [15.0, 0.0, 10.0, 0.0, 6.0]);
    Ok(())
}

fn the_backward_pass_may_be_a_step_of_its_own(job: &Job) -> Outcome {
    let weight = |salt| job.array(&noise(&[6, 6], salt), Placement::new().shard(0, "tp"));
    let (gru, xs) = (Gru { gate: weight(1)?, mix: weight(2)? }, noise(&[5, 3, 6], 3));
    let last = |gru: &Gru, xs: Tensor| scan(xs.sum(0), &xs, |hidden, x| gru.cell(hidden, x)).0.sum(..);
    let mut passes = job.passes(last);
    let saved = passes.forward(&gru, &xs)?.1;
    let (Gru { gate, mix }, of_xs) = passes.backward(&saved, 1f64)?;
    let mut whole = job.step(move |gru: &Gru, xs: Tensor| last(gru, xs).grad(&vec![gru.gate, gru.mix, xs]));
    assert_same(&[gate, mix, of_xs], &whole.run(&gru, &xs)?);
    Ok(())
}

behaviours!(
    the_backward_pass_may_be_a_step_of_its_own,
    a_recurrence_and_its_gradient_follow_the_length,
    stacked_layers_are_one_body,
    any_type_is_carried_and_stacked,
    each_trip_draws_its_own_numbers_and_the_gradient_sees_the_same,
    the_host_is_called_once_in_each_trip,
    a_body_may_work_on_local_tensors_and_select_rows,
    the_number_of_trips_may_come_from_the_data,
);

on_each_device!(a_steps_settings_reach_into_its_loops);

fn a_steps_settings_reach_into_its_loops(device: Device) {
    let check = |job: &Job| -> Outcome {
        let gru = Gru {
            gate: job.array(&noise(&[6, 6], 1), Placement::new())?,
            mix: job.array(&noise(&[6, 6], 2), Placement::new())?,
        };
        let step = |is_written_out| {
            job.step(move |gru: &Gru, xs: Tensor| {
                scope("all", || gru.learn(xs.shard(1, "dp").sin(), is_written_out))
            })
        };
        let xs = noise(&[4, 3, 6], 3);
        let expected = step(true).run(&gru, &xs)?;
        for mut step in [
            step(false).recompute("all"),
            step(false).offload(),
            step(false).capture_if(|op| op.name != "tanh"),
        ] {
            (0..2).try_for_each(|_| step.run(&gru, &xs).map(|found| assert_same(&found, &expected)))?;
        }
        Ok(())
    };
    on(device, "dp=2", check);
    support::job(device, "dp=2").debug(Check::Values).run(check).unwrap();
}

#[test]
fn a_long_sum_of_half_floats_keeps_its_small_terms() {
    on(Device::Cpu, "dp=1", |job| {
        let mut step = job.step(|weight: Tensor| {
            let half = weight.cast(DType::BF16);
            let (_, ys) = scan((), &Tensor::ones([2048], DType::BF16), |(), x| ((), x * half));
            ys.cast(DType::F32).sum(..).grad(&weight)
        });
        assert_eq!(step.run(0.5f32)?.item::<f32>()?, 2048.0);
        Ok(())
    });
}

fn plan_of_a_recurrence(time: usize, dtype: DType) -> Plan {
    let plan = |job: &Job| {
        let gru = job
            .create(|| Gru { gate: Tensor::zeros([256, 256], dtype), mix: Tensor::zeros([256, 256], dtype) });
        let xs = job.create(|| Tensor::zeros([time, 4096, 256], dtype)).shard("value", 1, "dp").shapes()?;
        Ok(job.step(|gru: &Gru, xs: Tensor| gru.learn(xs, false)).plan(&gru.shapes()?, &xs)?)
    };
    Launch::new("dp=4").plan(plan).unwrap()
}

#[test]
fn a_long_recurrence_has_the_kernels_of_a_short_one() {
    // With fewer steps, the loops over all states are short enough to share a launch.
    let [short, long] = [16, 2048].map(|time| {
        let report = report(&plan_of_a_recurrence(time, DType::F32));
        let counts = report["kernels"].as_array().unwrap().iter().map(|row| row["count"].as_u64().unwrap());
        counts.collect::<Vec<_>>()
    });
    assert_eq!(short.len(), long.len());
    assert!(long.contains(&2048) && short.iter().all(|&count| count < 100), "{short:?} {long:?}");
}

#[test]
fn replicas_add_up_their_gradients_once_after_the_loop() {
    for dtype in [DType::F32, DType::BF16] {
        let all = collectives(&plan_of_a_recurrence(64, dtype));
        assert!(!all.is_empty() && all.iter().all(|(_, times)| *times == 1), "{dtype}: {all:?}");
    }
}

#[test]
fn a_trip_gathers_only_its_own_layer() {
    let plan = Launch::new("fsdp=4").plan(|job| {
        let weights =
            job.create(|| Tensor::zeros([12, 512, 512], DType::F32)).shard("value", 1, "fsdp").shapes()?;
        let x = job.create(|| Tensor::zeros([8192, 512], DType::F32)).shard("value", 0, "fsdp").shapes()?;
        let layers =
            |weights: &Tensor, x: Tensor| scan(x, weights, |x, weight| (x.matmul(weight).tanh(), ())).0;
        Ok(job.step(layers).plan(&weights, &x)?)
    });
    assert_eq!(collectives(&plan.unwrap()), [("all-gather".into(), 12)]);
}
