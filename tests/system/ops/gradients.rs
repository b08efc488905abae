//! Gradients that the oracle lacks, against finite differences.

use shardstep::{
    AttentionOptions, DType, Device, Dim, Job, Operation, Placement, Reduce, Size, Tensor, WindowOptions,
    ndarray::{Array2, ArrayViewMutD, arr1},
};

use crate::support::{Outcome, assert_fails, on};

type Function = fn(Tensor) -> Tensor;

const ROWS: &[(usize, &str)] = &[(0, "a")];

/// Distinct numbers from 0.2 to 1.8.
fn values(rows: usize) -> Array2<f64> {
    Array2::from_shape_fn((rows, 4), |(row, column)| {
        1.0 + 0.8 * ((row * 4 + column) as f64 * 1.7 + 0.3).sin()
    })
}

fn check(job: &Job, functions: &[Function], counts: &[usize]) -> Outcome {
    const NUDGE: f64 = 1e-6;
    for (number, &function) in functions.iter().enumerate() {
        let mut step = job.step(move |x: Tensor| {
            let loss = (function(x.shard(0, "a")) + 0.3).sin().sum(..);
            (loss, loss.grad(&x))
        });
        if counts.len() > 1 {
            step = step.vary("0", 0, &Size::new("rows", 3..=8));
        }
        for x in counts.iter().map(|&rows| values(rows)) {
            let gradient = step.run(&x)?.1.gather::<f64>()?;
            for ((row, column), _) in x.indexed_iter() {
                let mut loss = |nudge: f64| {
                    let mut x = x.clone();
                    x[[row, column]] += nudge;
                    step.run(&x)?.0.item::<f64>()
                };
                let (found, expected) =
                    (gradient[[row, column]], (loss(NUDGE)? - loss(-NUDGE)?) / (2.0 * NUDGE));
                assert!(
                    (found - expected).abs() < 1e-6,
                    "function {number} at {row}, {column}: {found}, not {expected}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn ops_have_their_slopes_at_any_live_size() {
    let functions: [Function; 18] = [
        |x| x.sort(0).square().cumsum(0).sin().sum(..).grad(&x),
        |x| x.roll(0, 2).flip(0).tril(1).var(0, 1) + x.logsumexp(0),
        |x| {
            let (image, weight) = (x.unsqueeze(0).unsqueeze(0), x.narrow(0, 0, 3).reshape([2, 1, 3, 2]));
            let y = image.conv2d(weight, &WindowOptions::new().stride([2, 1]).padding([2]));
            y.sin().sum(..).grad(&x)
        },
        |x| {
            let (image, options) =
                (x.transpose(0, 1).unsqueeze(0), WindowOptions::new().stride([2]).padding([1]));
            image.max_pool([3], &options) * image.avg_pool([3], &options)
        },
        |x| (x - 1.0).abs() + x.sqrt() + x.cos() + x.erf() + (x * 3.0).floor(),
        |x| (x - 1.0).gelu() + (1.0 - x).gelu_tanh() + x.pow(x.cos()) + x.pow(2) + x.clamp(0.5, 1.5),
        |x| x.pad(0, 2, 1).shift(0, -1) * x.shift(1, 1).pad(0, 1, 2),
        |x| x.update(0, 1, x.narrow(0, x.dim(0) - 2, 2).square()),
        |x| x.slice(0, 1, x.dim(0), 2).cumsum(0).mean(1),
        |x| Tensor::cat([x, x.square()], 0).reshape([x.dim(0), 8.into()]),
        |x| x.take(1, Tensor::full((), 2, DType::I64)).unsqueeze(0).broadcast([2.into(), x.dim(0)]),
        |x| Tensor::einsum("ij,kl->ik", x, x.cos()),
        |x| {
            let (stack, first) = (x.unsqueeze(0), Tensor::full([1], 2, DType::I64));
            stack.attention(stack.cos(), stack.square(), AttentionOptions::new().causal().first_key(first))
        },
        |x| {
            let (stack, first) = (x.unsqueeze(0), Tensor::full([1], 1, DType::I64));
            let options = AttentionOptions::new().causal().first_key(first);
            stack.attention(stack.cos(), stack.square(), options).square().sum(..).grad(&x)
        },
        |x| x.sigmoid().silu().sum(..).grad(&x),
        |x| {
            Operation::new("blend", "ij,ij->j", |shards, _| (shards[0] * shards[1].cos()).sum(0))
                .apply([x, x])
        },
        |x| {
            let attend = |x: Tensor| x.attention(x.cos(), x.square(), AttentionOptions::new());
            let operation = Operation::new("attend", "bij->bij", move |shards, _| attend(shards[0]));
            operation.whole("ij").apply([x.reshape([x.dim(0), 2.into(), 2.into()])])
        },
        |x| x.place(Placement::new().shard(1, "b")).replicate("a").square(),
    ];
    on(Device::Cpu, "a=2,b=1", |job| check(job, &functions, &[5, 3]));
}

#[test]
fn local_tensors_and_collectives_have_theirs() {
    let functions: [Function; 7] = [
        |x| x.local(ROWS).attention(x.cos(), x.square(), AttentionOptions::new()).global(x.shape(), ROWS),
        |x| (x.local(ROWS).square() * x.sum(..) + Dim::coordinate("a")).global(x.shape(), ROWS),
        |x| x.local(ROWS).sum(0).cos().global([4], Placement::new().pending(Reduce::Sum, "a")),
        |x| (x.local(ROWS) / x.local(ROWS).sum(0).all_reduce(Reduce::Sum, "a")).global(x.shape(), ROWS),
        |x| (x.local(ROWS) * x.local(ROWS).max(0).all_reduce(Reduce::Max, "a")).global(x.shape(), ROWS),
        |x| {
            x.local(ROWS).all_gather(0, "a").cos().reduce_scatter(Reduce::Sum, 0, "a").global(x.shape(), ROWS)
        },
        |x| x.local(ROWS).all_to_all(0, 1, "a").cumsum(0).global(x.shape(), &[(1, "a")]),
    ];
    for mesh in ["a=1", "a=3", "a=2,b=2"] {
        on(Device::Cpu, mesh, |job| check(job, &functions, &[5]));
    }
}

#[test]
fn rules_replace_and_stop_gradients() {
    on(Device::Cpu, "a=2", |job| {
        let mut step = job.step(|x: Tensor, unused: Tensor, count: Tensor| {
            let rounded = x.floor().with_gradient([x], |g| vec![g]);
            (rounded * x.stop_gradient() * count).sum(..).grad(&(x, unused, count))
        });
        let (of_x, of_unused, of_count) = step.run(&job.array(&arr1(&[1.5f32, -2.5]), ROWS)?, 7.0f32, 2)?;
        assert_eq!(of_x.gather::<f32>()?, arr1(&[3.0, -5.0]).into_dyn());
        assert_eq!((of_unused.item::<f32>()?, of_count.item::<i32>()?), (0.0, 0));

        let far = job
            .step(|x: Tensor| (x.sigmoid() + x.silu()).sum(..).grad(&x))
            .run(&arr1(&[-200.0f32, 200.0]))?;
        assert_eq!(far.gather::<f32>()?, arr1(&[0.0, 1.0]).into_dyn());
        Ok(())
    });
}

#[test]
fn what_has_no_gradient_is_named() {
    let cases: [(Function, &str); 6] = [
        (|x| x.grad(&x), "it needs one float"),
        (|x| x.sum(..).grad(&x.transpose(0, 1)), "a constant or a view"),
        (|x| x.local(ROWS).sum(..).grad(&x), "a local tensor"),
        (|x| x.on_host(|_: ArrayViewMutD<f64>| Ok(())).sum(..).grad(&x), "`on_host` in backward at tests/"),
        (|x| x.with_gradient([x], |g| vec![g, g]).sum(..).grad(&x), "2 gradients for 1 inputs"),
        (|x| x.with_gradient([x], |g| vec![g.sum(0)]).sum(..).grad(&x), "f64[4] for an input of f64[2, 4]"),
    ];
    on(Device::Cpu, "a=2", |job| {
        cases
            .iter()
            .for_each(|&(function, cause)| assert_fails(job.step(function).run(&values(2)), &[cause]));
        Ok(())
    });
}
