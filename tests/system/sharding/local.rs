//! Local tensors: their random numbers, and what `global` accepts.

use shardstep::{
    DType, Device, Dim, Job, Placement, Reduce, Tensor,
    ndarray::{Array2, ArrayD, Axis, arr1},
};

use crate::support::{Outcome, assert_fails, on};

const COLUMNS: usize = 64;
const ROWS: &[(usize, &str); 1] = &[(0, "tp")];

type Body = fn(Tensor) -> Tensor;

/// What `body` makes of each rank's rows of ones.
fn of_ones(job: &Job, rows: usize, body: Body) -> Outcome<ArrayD<f32>> {
    let mut step = job.step(move |x: Tensor| body(x.local(ROWS)).global(x.shape(), ROWS));
    Ok(step.run(&Array2::<f32>::ones((rows, COLUMNS)))?.gather()?)
}

fn distinct_rows(values: &ArrayD<f32>) -> usize {
    let rows: Vec<_> = values.axis_iter(Axis(0)).collect();
    (0..rows.len()).filter(|&at| !rows[..at].contains(&rows[at])).count()
}

fn key() -> Tensor {
    Tensor::full((), 7, DType::I64)
}

fn shards_draw_their_own_numbers(device: Device) {
    let bodies: [Body; 7] = [
        |x| x + Tensor::randn(x.shape()),
        |x| x * Tensor::uniform([x.dim(0), 1.into()]),
        |x| Tensor::uniform([x.dim(0) * COLUMNS]).reshape(x.shape()),
        |x| x.dropout(0.5, key()),
        |x| x + Tensor::uniform_keyed(x.shape(), key()),
        |x| (x.transpose(0, 1) + Tensor::randn([x.dim(0)]).tanh() * 2.0).transpose(0, 1),
        |x| x + Tensor::randn([x.dim(0), 3.into()]).matmul(Tensor::ones([3, COLUMNS], DType::F32)),
    ];
    // `global` takes the results as replicated along `dp`, so the ranks there must draw alike.
    for (mesh, rows) in [("tp=2", 4), ("tp=2", 2), ("dp=2,tp=2", 5)] {
        on(device, mesh, |job| {
            for (number, body) in bodies.into_iter().enumerate() {
                assert_eq!(distinct_rows(&of_ones(job, rows, body)?), rows, "body {number}");
            }
            Ok(())
        });
    }
}

fn numbers_that_are_repeated_along_the_cut_stay_shared(device: Device) {
    let bodies: [Body; 3] = [
        |x| x + Tensor::randn([COLUMNS]),
        |x| x.matmul(Tensor::randn([COLUMNS, COLUMNS])),
        |x| x + Tensor::uniform_keyed(x.shape(), x.sum(shardstep::Keep(1)).cast(DType::I64)),
    ];
    for rows in [2, 4, 5] {
        on(device, "tp=2", |job| {
            for (number, body) in bodies.into_iter().enumerate() {
                assert_eq!(distinct_rows(&of_ones(job, rows, body)?), 1, "body {number}");
            }
            let shared = of_ones(job, 4, |x| x + Tensor::randn([2, COLUMNS]).local(Placement::new()))?;
            assert_eq!(distinct_rows(&shared), 2);
            Ok(())
        });
    }
}

fn gradients_see_each_ranks_own_numbers(device: Device) {
    on(device, "tp=2", |job| {
        let mut step = job.step(|x: Tensor, scale: Tensor| {
            let y = (x.local(ROWS) + scale * Tensor::randn([2])).global([4], ROWS);
            (y, y.sum(..).grad(&scale))
        });
        let (y, gradient) = step.run(&arr1(&[0f32; 4]), 1f32)?;
        let y = y.gather::<f32>()?;
        assert_eq!(distinct_rows(&y), 4);
        assert!((gradient.item::<f32>()? - y.sum()).abs() < 1e-5);
        Ok(())
    });
}

on_each_device!(
    shards_draw_their_own_numbers,
    numbers_that_are_repeated_along_the_cut_stay_shared,
    gradients_see_each_ranks_own_numbers,
);

#[test]
fn global_refuses_values_that_may_differ_between_replicas() {
    const BOTH: &[(usize, &str); 2] = &[(0, "dp"), (1, "tp")];
    let wrong: [(Body, &str); 5] = [
        (|x| x.local(ROWS).sum(..).global((), &[]), "`tp`"),
        (|x| x.local(BOTH).sum(..).all_reduce(Reduce::Sum, "tp").global((), &[]), "`dp`"),
        (|x| x.local(BOTH).global([4, 2], &[(0, "dp")]), "`tp`"),
        (|x| (x + Dim::coordinate("dp")).global([4, 4], &[]), "`dp`"),
        (|x| x.local(&[]).reduce_scatter(Reduce::Sum, 0, "tp").global([2, 4], &[]), "`tp`"),
    ];
    let right: [(Body, f32); 4] = [
        (|x| x.local(ROWS).sum(..).all_reduce(Reduce::Sum, "tp").global((), &[]), 16.0),
        (|x| x.local(ROWS).all_gather(0, "tp").sum(..).global((), &[]), 16.0),
        (|x| x.local(ROWS).sum(..).global((), Placement::new().pending(Reduce::Sum, "tp")), 16.0),
        (|x| x.local(&[(0, "one")]).max(..).global((), &[]), 1.0),
    ];
    on(Device::Cpu, "dp=2,one=1,tp=2", |job| {
        let ones = Array2::<f32>::ones((4, 4));
        for (body, axis) in wrong {
            assert_fails(job.step(move |x: Tensor| body(x)).run(&ones), &["`global` at", file!(), axis]);
        }
        for (body, expected) in right {
            assert_eq!(job.step(move |x: Tensor| body(x)).run(&ones)?.item::<f32>()?, expected);
        }
        Ok(())
    });
}
