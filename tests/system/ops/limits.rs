//! Long sorts, the bytes that split images and sorts move, precision near 0, and what the ops refuse.

use fastrand::Rng;
use shardstep::{
    AttentionOptions, DType, Device, Job, Launch, Size, Tensor, WindowOptions,
    ndarray::{Array1, Array2, arr1, arr2},
};

use crate::support::{Outcome, assert_fails, job, on, report};

on_each_device!(
    long_lines_sort_on_any_mesh,
    an_index_out_of_range_is_named,
    small_values_keep_their_precision
);

fn long_lines_sort_on_any_mesh(device: Device) {
    let mut rng = Rng::with_seed(3);
    let x = Array2::from_shape_simple_fn((2, 10_007), || f64::from(rng.i16(-3000..3000)) / 7.0);
    let check = |job: &Job| -> Outcome {
        let axes = job.axes();
        let splits = Vec::from_iter(axes.iter().rev().map(|(axis, _)| (1, axis.as_str())));
        let mut step = job.step(|x: Tensor| (x.sort(1), x.argsort(1), x.topk(100, 1).1));
        let (sorted, sources, top) = step.run(&job.array(&x, &splits[..])?)?;
        let (sorted, sources, top) =
            (sorted.gather::<f64>()?, sources.gather::<i64>()?, top.gather::<i64>()?);
        for (line, row) in x.rows().into_iter().enumerate() {
            let mut order = Vec::from_iter(0..row.len());
            order.sort_by(|&a, &b| row[a].total_cmp(&row[b]));
            assert!(
                order
                    .iter()
                    .enumerate()
                    .all(|(at, &from)| sources[[line, at]] == from as i64 && sorted[[line, at]] == row[from])
            );
            order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            assert!(order[..100].iter().enumerate().all(|(at, &from)| top[[line, at]] == from as i64));
        }
        Ok(())
    };
    for mesh in ["a=1", "a=5", "a=2,b=3"] {
        on(device, mesh, check);
    }
}

fn an_index_out_of_range_is_named(device: Device) {
    let lookups: [fn(Tensor, Tensor) -> Tensor; 4] = [
        |x, index| x.take(1, index),
        |x, index| x.gather(1, index),
        |x, index| x.scatter_add(1, index, x.sum(..)),
        |_, index| index.one_hot(3),
    ];
    for (lookup, bad) in lookups.into_iter().zip([7, -2, 3, 1 << 40]) {
        let (x, index) = (Array2::<f32>::ones((2, 3)), arr2(&[[0, 1], [bad, 2i64]]));
        let result =
            job(device, "a=1").run(|job| Ok(job.step(lookup).run(&x, &index).and_then(|_| job.wait())?));
        assert_fails(
            result,
            &[&format!("the index {bad} is out of range for a dimension of size 3"), file!()],
        );
    }
}

fn small_values_keep_their_precision(device: Device) {
    let x = Array1::from_iter(
        (-30..1).flat_map(|power| [0.7, -0.3].map(|digits: f32| digits * 10f32.powi(power))),
    );
    let found = on(device, "a=1", |job| {
        let all = |x: Tensor| {
            Tensor::stack([x.log1p(), x.expm1(), (x - 40.0).softplus(), (x + 40.0).log_sigmoid()], 1)
        };
        Ok(job.step(all).run(&x)?.gather::<f64>()?)
    });
    for (at, &x) in x.iter().enumerate() {
        let [x, low, high] = [x, x - 40.0, x + 40.0].map(f64::from);
        for (op, want) in
            [x.ln_1p(), x.exp_m1(), low.exp().ln_1p(), -(-high).exp().ln_1p()].into_iter().enumerate()
        {
            assert!(
                (found[[at, op]] / want - 1.0).abs() < 2e-6,
                "op {op} of {x} is {}, not {want}",
                found[[at, op]]
            );
        }
    }
}

/// The kind and the bytes of each collective, and the memory.
fn moves(
    mesh: &str,
    shape: &[usize],
    dims: &[usize],
    work: fn(&Tensor) -> Tensor,
) -> (Vec<(String, u64)>, usize) {
    let plan = Launch::new(mesh).plan(|job| {
        let (x, axes) = (job.create(|| Tensor::zeros(shape, DType::F32)), job.axes());
        let x = dims.iter().zip(&axes).fold(x, |x, (&dim, (axis, _))| x.shard("*", dim, axis));
        Ok(job.step(work).plan(&x.shapes()?)?)
    });
    let (memory, report) = plan.map(|plan| (plan.memory(), report(&plan))).unwrap();
    let row = |row: &serde_json::Value| {
        (row["kind"].as_str().unwrap().to_owned(), row["moved_bytes"].as_u64().unwrap())
    };
    (report["collectives"].as_array().unwrap().iter().map(row).collect(), memory)
}

#[test]
fn a_split_image_exchanges_only_halos() {
    fn layer(x: &Tensor) -> Tensor {
        x.conv2d(Tensor::ones([16, 16, 3, 3], DType::F32), &WindowOptions::new().padding([1]))
    }
    let (image, row) = ([1, 16, 256, 256], 16 * 256 * 4);
    assert_eq!(moves("a=4", &image, &[2], layer).0, [("exchange".into(), 2 * row)]);
    assert_eq!(moves("a=2,b=2", &image, &[2, 3], layer).0, [("exchange".into(), row + 16 * 4)]);
    assert_eq!(moves("a=4", &image, &[2], |x| x.max_pool([2, 2], &WindowOptions::new())).0, []);
    let (backward, _) = moves("a=4", &image, &[2], |x| layer(x).square().sum(..).grad(x));
    assert_eq!(backward, vec![("exchange".into(), 2 * row); 2]);
}

#[test]
fn sorting_a_split_dimension_does_not_gather_it() {
    let [few, many] = ["a=2", "a=32"].map(|mesh| moves(mesh, &[1 << 24], &[0], |x| x.sort(0)));
    assert!(few.0.iter().chain(&many.0).all(|(kind, _)| kind == "exchange"), "{few:?}, {many:?}");
    assert!(many.1 * 10 < few.1, "{few:?}, {many:?}");
}

#[test]
fn mistakes_are_explained() {
    fn ones<const N: usize>(shape: [usize; N]) -> Tensor {
        Tensor::ones(shape, DType::F32)
    }
    fn conv(weight: [usize; 4], options: WindowOptions) -> Tensor {
        ones([1, 6, 4, 4]).conv2d(ones(weight), &options)
    }
    type Mistake = (fn(Tensor) -> Tensor, &'static str);
    let mistakes: [Mistake; 11] = [
        (|_| conv([4, 4, 3, 3], WindowOptions::new()), "the 6 channels are no groups of 4"),
        (|_| conv([4, 2, 3, 3], WindowOptions::new()), "the 4 outputs are no 3 equal groups"),
        (|_| conv([4, 6, 5, 3], WindowOptions::new()), "the size of a window, 5, exceeds 4"),
        (|_| conv([4, 6, 3, 3], WindowOptions::new().stride([0])), "the stride, 0, is not from 1"),
        (|_| conv([4, 6, 3, 3], WindowOptions::new().padding([1, 1, 1])), "3 numbers for 2 dimensions"),
        (|x| x.conv1d(x, &WindowOptions::new()), "need 3 dimensions"),
        (|x| x.max_pool([2], &WindowOptions::new()), "one or two dimensions after the channels"),
        (|_| ones([2, 3]).split(1, [1, 1])[0], "the sizes add up to 2, not 3"),
        (|_| ones([2, 3]).gather(1, Tensor::zeros([3, 3], DType::I64)), "do not broadcast"),
        (
            |x| x.unsqueeze(0).attention(x.unsqueeze(0), x.unsqueeze(0), AttentionOptions::new()),
            "must be a fixed size",
        ),
        (
            |x| x.unsqueeze(0).attention(x.unsqueeze(0), x.unsqueeze(0), AttentionOptions::new().scale(1.0)),
            "must be a fixed size",
        ),
    ];
    on(Device::Cpu, "a=1", |job| {
        for (mistake, cause) in mistakes {
            let mut step = job.step(mistake).vary("0", 0, &Size::new("n", 1..=4));
            assert_fails(step.run(&arr1(&[1.0f32, 2.0])), &[cause, file!()]);
        }
        Ok(())
    });
}
