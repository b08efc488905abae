//! Optimizers, schedules and dropout, against arithmetic on the host.

use shardstep::{
    Array, DType, Job, Optimizer, OptimizerState, Schedule, Size, Tensor,
    ndarray::{Array1, arr1},
};

use super::{Mlp, assert_near, split_mlp, values};
use crate::support::{Outcome, assert_fails};

behaviours! {
    sgd_has_momentum_decay_and_clipping,
    adamw_spares_what_is_frozen_or_does_not_decay,
    a_gradient_that_is_not_finite_changes_nothing,
    a_passed_bound_changes_nothing,
    the_state_lies_as_its_parameters_do,
    the_rate_follows_the_count_on_the_device,
    dropout_keeps_the_mean_and_follows_its_key,
    bad_settings_are_named,
    an_update_refuses_other_tensors,
}

type Parameters<T = Tensor> = Vec<T>;

/// Two parameters, of which the first is split, and the state of `optimizer` for them.
struct Fixture {
    parameters: Parameters<Array>,
    state: OptimizerState<Parameters<Array>, Array>,
}

impl Fixture {
    fn new(job: &Job, optimizer: Optimizer) -> shardstep::Result<Self> {
        let parameters =
            vec![job.array(&arr1(&[1.0f32, -2.0]), &[(0, "tp")])?, job.array(&arr1(&[4.0f32]), &[])?];
        let state = job.step(move |parameters: &Parameters| optimizer.start(parameters)).run(&parameters)?;
        Ok(Fixture { parameters, state })
    }

    /// Makes an update at the rate 0.1, and gives the gradients' norm and whether it was skipped.
    fn update(&mut self, job: &Job, gradients: [f32; 3]) -> Outcome<(f32, bool)> {
        let mut step = job.step(
            |all: &mut Parameters, state: &mut OptimizerState<Parameters>, gradients: Parameters| {
                state.update(all, &gradients, Tensor::full((), 0.1, DType::F32))
            },
        );
        let [first, second] = [&gradients[..2], &gradients[2..]].map(arr1);
        let update = step.run(&mut self.parameters, &mut self.state, vec![&first, &second])?;
        Ok((update.grad_norm.item()?, update.skipped.item()?))
    }

    fn values(&self) -> Vec<f32> {
        self.parameters.iter().flat_map(values).collect()
    }
}

fn sgd_has_momentum_decay_and_clipping(job: &Job) -> Outcome {
    for momentum in [0.0, 0.5] {
        let mut fixture = Fixture::new(job, Optimizer::sgd(momentum).weight_decay(0.25).clip(3.5))?;
        let (mut expected, mut velocity) = (arr1(&fixture.values()), Array1::<f32>::zeros(3));
        for (gradients, norm) in [([2.0, 3.0, -6.0], 7.0f32), ([1.0, 2.0, 2.0], 3.0)] {
            assert_eq!(fixture.update(job, gradients)?, (norm, false));
            velocity =
                velocity * momentum as f32 + arr1(&gradients) * (3.5 / norm).min(1.0) + &expected * 0.25;
            expected = expected - &velocity * 0.1;
            assert_near(&fixture.values(), &expected.to_vec());
        }
    }
    Ok(())
}

/// With the same gradient each time, Adam moves a parameter by the rate.
fn adamw_spares_what_is_frozen_or_does_not_decay(job: &Job) -> Outcome {
    let adamw = || Optimizer::adamw(0.9, 0.999, 1e-8).weight_decay(0.5);
    let cases = [
        (adamw(), 13.0, [0.85, -1.8, 3.7]),
        (adamw().no_decay("1"), 13.0, [0.85, -1.8, 3.9]),
        (adamw().freeze("0"), 12.0, [1.0, -2.0, 3.7]),
    ];
    for (optimizer, norm, expected) in cases {
        let mut fixture = Fixture::new(job, optimizer)?;
        assert_eq!(fixture.update(job, [3.0, -4.0, 12.0])?, (norm, false));
        assert_near(&fixture.values(), &expected);
    }
    // Copies that are still on their way hold memory too.
    let held = |optimizer| {
        Fixture::new(job, optimizer).and_then(|_fixture| job.wait().map(|()| job.usage().held_bytes))
    };
    assert_eq!(held(adamw())? - held(adamw().freeze("0"))?, 2 * size_of::<f32>());
    Ok(())
}

fn a_gradient_that_is_not_finite_changes_nothing(job: &Job) -> Outcome {
    let [mut disturbed, mut calm] =
        [(); 2].map(|()| Fixture::new(job, Optimizer::adamw(0.9, 0.95, 1e-8)).unwrap());
    // Only the second rank holds the bad element's parameter.
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        assert!(disturbed.update(job, [1.0, bad, 1.0])?.1);
        assert_eq!(disturbed.update(job, [1.0, 2.0, 3.0])?, calm.update(job, [1.0, 2.0, 3.0])?);
        assert_eq!(disturbed.values(), calm.values());
    }
    assert_eq!(disturbed.state.steps.item::<i64>()?, 2);
    Ok(())
}

fn a_passed_bound_changes_nothing(job: &Job) -> Outcome {
    let mut step = job.step(|all: &mut Parameters, state: &mut OptimizerState<Parameters>, x: Tensor| {
        let kept = x.filter(0, x.gt(0), Some(&Size::new("kept", 0..=2)));
        let gradients = (kept.unsqueeze(1) * all[0] + all[1]).square().sum(..).grad(all);
        state.update(all, &gradients, Tensor::full((), 0.1, DType::F32))
    });
    let mut train = |batches: &[[f32; 3]]| -> Outcome<_> {
        let (mut fixture, mut refused) = (Fixture::new(job, Optimizer::adamw(0.9, 0.95, 1e-8))?, 0);
        for x in batches {
            if let Err(error) = step.run(&mut fixture.parameters, &mut fixture.state, &arr1(x)) {
                assert!(error.out_of_range().is_some(), "{error}");
                refused += 1;
            }
        }
        Ok((fixture.values(), refused))
    };
    let (first, second) = ([1.0, 0.0, 2.0], [0.0, 3.0, 0.0]);
    let (unbroken, _) = train(&[first, second])?;
    assert_ne!(unbroken, train(&[first])?.0);
    assert_eq!(train(&[first, [1.0; 3], second])?, (unbroken, 1));
    Ok(())
}

fn the_state_lies_as_its_parameters_do(job: &Job) -> Outcome {
    let mlp = split_mlp(job, 0)?;
    let (zeros, gradients) = job
        .step(|mlp: &Mlp, x: Tensor| {
            (mlp.up.zeros_like(), mlp.forward(x.keep_sharded(0, "tp")).sum(..).grad(mlp))
        })
        .run(&mlp, &shardstep::ndarray::Array2::<f32>::ones((4, 5)))?;
    let placements = [&zeros, &gradients.up, &gradients.down].map(Array::placement);
    assert_eq!(placements, [&mlp.up, &mlp.up, &mlp.down].map(Array::placement));
    // The planner would rather split a result this large.
    let large = job.create(|| Tensor::ones([1 << 20], DType::F32)).init(0)?;
    assert_eq!(job.step(|large: &Tensor| large.zeros_like()).run(&large)?.placement(), "replicated");
    Ok(())
}

fn the_rate_follows_the_count_on_the_device(job: &Job) -> Outcome {
    let cases = [
        (Schedule::new(2.0), [2.0; 8]),
        (Schedule::new(2.0).warm_up(4), [0.5, 1.0, 1.5, 2.0, 2.0, 2.0, 2.0, 2.0]),
        (Schedule::new(5.0).warm_up(2).cosine(5, 1.0), [2.5, 5.0, 5.0, 4.0, 2.0, 1.0, 1.0, 1.0]),
    ];
    for (schedule, expected) in cases {
        let mut count = job.create(|| Tensor::zeros((), DType::I64)).init(0)?;
        let mut step =
            job.step(move |count: &mut Tensor| schedule.rate(std::mem::replace(count, *count + 1)));
        assert_near(
            &expected.map(|_| step.run(&mut count).unwrap().item::<f64>().unwrap() as f32),
            &expected,
        );
    }
    Ok(())
}

fn dropout_keeps_the_mean_and_follows_its_key(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor, key: Tensor| {
        let kept = x.shard(0, "tp").dropout(0.75, key);
        (kept, kept.sum(..).grad(&x))
    });
    let mut run =
        |key: i64| step.run(&Array1::<f32>::ones(10_000), key).map(|(a, b)| [values(&a), values(&b)]);
    let [kept, gradient] = run(1)?;
    assert!(
        kept.iter().all(|value| [0.0, 4.0].contains(value)) && (kept.iter().sum::<f32>() - 1e4).abs() < 700.0
    );
    assert!(gradient == kept && run(1)?[0] == kept && run(2)?[0] != kept);
    Ok(())
}

fn bad_settings_are_named(job: &Job) -> Outcome {
    let cases = [
        (Optimizer::adamw(1.0, 0.9, 1e-8), "the first beta is 1"),
        (Optimizer::adamw(0.9, 0.9, 0.0), "epsilon is 0"),
        (Optimizer::sgd(0.0).clip(f64::NAN), "clip at is NaN"),
        (Optimizer::sgd(0.0).weight_decay(-1.0), "the weight decay is -1"),
        (Optimizer::sgd(0.0).no_decay("bias"), "`bias` matches nothing"),
        (Optimizer::sgd(0.0).freeze("*"), "every parameter is frozen"),
    ];
    cases.into_iter().for_each(|(optimizer, cause)| assert_fails(Fixture::new(job, optimizer), &[cause]));
    let half = job.create(|| Optimizer::sgd(0.0).start(&Tensor::ones([2], DType::BF16)));
    assert_fails(half.shapes(), &["is bf16: train it in f32"]);
    assert_fails(job.step(|x: Tensor| x.dropout(1.0, x)).run(1), &["the rate, 1,"]);
    Ok(())
}

fn an_update_refuses_other_tensors(job: &Job) -> Outcome {
    let cases: [([&[usize]; 3], _); 3] = [
        ([&[4], &[4], &[4, 4]], "an optimizer of 1 tensors got 1 and 2 gradients"),
        ([&[4], &[4], &[1]], "`0` has the shape [4], but its gradient has [1]"),
        ([&[1], &[4], &[4]], "`0` has the shape [4], but its state has [1]"),
    ];
    for (lengths, cause) in cases {
        let update = || {
            let [first, mut parameters, gradients]: [Parameters; 3] =
                lengths.map(|tree| tree.iter().map(|&len| Tensor::ones([len], DType::F32)).collect());
            let rate = Tensor::ones((), DType::F32);
            Optimizer::sgd(0.9).start(&first)?.update(&mut parameters, &gradients, rate)
        };
        assert_fails(job.create(update).shapes(), &[cause]);
    }
    Ok(())
}
