//! Blocks that are traced once, against the same blocks traced for every call.

use std::cell::Cell;

use shardstep::{Device, Tensor, Tree, ndarray::Array2, scan, scope, traced_once};

use crate::support::on;

type Block<'a> = &'a mut dyn FnMut((Tensor, Tensor, f64)) -> Tensor;

/// It has a rule of its own for a gradient, which holds one of its tensors.
fn layer((x, weight, slope): (Tensor, Tensor, f64), shared: Tensor) -> Tensor {
    let hidden = scope("inner", || (x.matmul(weight) + shared.exp()).tanh());
    (hidden * slope).with_gradient([hidden], move |gradient| vec![gradient * slope + 0.1 * hidden])
}

fn stack(weights: &[Tensor], x: Tensor, block: Block) -> Tensor {
    let slopes = [1.0, 1.0, 0.5, 1.0];
    let through = |x, at: usize| scope(format!("layers.{at}"), || block((x, weights[at], slopes[at])));
    // The last call has its input twice.
    let y = (0..4).fold(x, through);
    block((y, y, 1.0)).square().sum(..)
}

#[test]
fn a_block_runs_once_for_each_signature_and_gives_the_same_gradients() {
    on(Device::Cpu, "tp=2", |job| {
        let weights =
            job.create(|| vec![Tensor::randn([6, 6]); 5].map_tensors(|_, w| w + Tensor::randn([6, 6])));
        let (weights, x) = (
            weights.shard("*", 1, "tp").init(3)?,
            Array2::from_shape_fn((6, 6), |(i, j)| (i + 2 * j) as f32 / 9.0),
        );
        let mut results = Vec::new();
        for is_marked in [false, true] {
            let step = job.step(move |weights: &Vec<Tensor>, x: Tensor| {
                let runs = Cell::new(0);
                let mut body = |argument| {
                    runs.update(|runs| runs + 1);
                    layer(argument, weights[4])
                };
                let loss = if is_marked {
                    stack(weights, x, &mut traced_once(body))
                } else {
                    stack(weights, x, &mut body)
                };
                assert_eq!(runs.get(), if is_marked { 2 } else { 5 });
                Tensor::stack(loss.grad(weights), 0)
            });
            results.push(step.recompute("layers.3.inner").run(&weights, &x)?.gather::<f32>()?);
        }
        assert!(
            (&results[0] - &results[1]).iter().all(|error| error.abs() < 1e-5)
                && results[0].iter().any(|x| x.abs() > 0.1)
        );
        Ok(())
    });
}

#[test]
fn calls_that_draw_numbers_or_lie_in_another_loop_are_not_repeated() {
    on(Device::Cpu, "tp=1", |job| {
        let mut step = job.step(|x: Tensor| {
            let (mut noisy, mut double) = (
                traced_once(|x: Tensor| x + Tensor::uniform([4])),
                traced_once(|x: Tensor| x * (x.zeros_like() + 2.0)),
            );
            let inside = scan(x, &Tensor::arange(3), |x, _| (double(x + x), ())).0;
            (noisy(x) - noisy(x), double(inside))
        });
        let (difference, grown) = step.run(&Array2::<f32>::ones((1, 4)))?;
        assert!(difference.gather::<f32>()?.iter().all(|&x| x != 0.0));
        assert_eq!(grown.gather::<f32>()?.sum(), 4.0 * 128.0);
        Ok(())
    });
}
