//! Sizes that the data gives. The CPU fills its scratch space with NaN before each call, and so all padding.

use std::process::Command;

use shardstep::{
    Array, DType, Device, Dim, Job, Operation, Size, Tensor,
    ndarray::{Array1, Array2, Axis, arr0, arr1},
};

use crate::support::{self, Outcome, assert_fails, counting, example, on, output_of};

behaviours! {
    a_passed_bound_is_a_typed_error_and_updates_nothing,
    an_integer_is_a_length,
    keys_are_sorted_stably,
}

on_each_device!(one_capture_serves_every_count);

fn matrix(array: &Array) -> Outcome<Array2<f32>> {
    Ok(array.gather()?.into_dimensionality()?)
}

/// A mask of `rows` that is true in `count` scattered places.
fn scattered(rows: usize, count: usize) -> Array1<bool> {
    let mut mask = Vec::from_iter((0..rows).map(|row| row < count));
    fastrand::Rng::with_seed(count as u64).shuffle(&mut mask);
    mask.into()
}

fn one_capture_serves_every_count(device: Device) {
    // The second is counted in runs.
    for (mesh, rows) in [("tp=3", 20), ("tp=2", 2500)] {
        on(device, mesh, |job| {
            let mut step = job.step(|x: &Tensor, weight: Tensor, mask: Tensor| {
                let product = x.filter(0, mask, None).matmul(weight);
                let joined = Tensor::cat([product, x.filter(0, mask, None).narrow(1, 0, 2)], 1);
                (joined, product.mean(0), product.square().sum(..).grad(&vec![*x, weight]))
            });
            let (x, weight) = (counting(rows, 3) % 7.0, counting(3, 4) % 3.0 - 1.0);
            let held = job.array(&x, &[(0, "tp")])?;
            let before = job.usage();
            for count in [rows, 0, 1, 2, rows / 2 + 1] {
                let mask = scattered(rows, count);
                let (joined, mean, gradients) = step.run(&held, &weight, &mask)?;
                let chosen = x.select(Axis(0), &Vec::from_iter((0..rows).filter(|&row| mask[row])));
                let product = chosen.dot(&weight);
                let parts = [product.view(), chosen.slice_axis(Axis(1), (0..2).into())];
                assert_eq!(matrix(&joined)?, shardstep::ndarray::concatenate(Axis(1), &parts)?);
                let (found, wanted) = (mean.gather::<f32>()?, product.sum_axis(Axis(0)) / count as f32);
                assert!(
                    found.iter().zip(&wanted).all(|(a, b)| a == b || count == 0 && a.is_nan()),
                    "{found}, not {wanted}"
                );
                let kept = mask.mapv(f32::from).insert_axis(Axis(1));
                assert_eq!(matrix(&gradients[0])?, x.dot(&weight).dot(&weight.t()) * 2.0 * kept);
                assert_eq!(matrix(&gradients[1])?, chosen.t().dot(&product) * 2.0);
            }
            let (after, graphs) = (job.usage(), usize::from(device == Device::Cuda));
            assert_eq!((after.compiles - before.compiles, after.captures - before.captures), (1, graphs));
            Ok(())
        });
    }
}

fn a_passed_bound_is_a_typed_error_and_updates_nothing(job: &Job) -> Outcome {
    let mut step = job.step(|totals: &mut Tensor, x: Tensor, mask: Tensor| {
        *totals += x.filter(0, mask, Some(&Size::new("kept", 0..=4))).sum(0) + 1.0;
    });
    let (mut totals, x) = (job.array(&arr1(&[0f32; 3]), &[(0, "tp")])?, Array2::<f32>::ones((9, 3)));
    step.run(&mut totals, &x, &scattered(9, 4))?;
    let error = step.run(&mut totals, &x, &scattered(9, 6)).unwrap_err();
    assert!(error.to_string().ends_with("the data makes the size `kept` 6, above its bound of 4"), "{error}");
    assert_eq!(
        error.out_of_range().map(|cause| (&*cause.name, cause.value, cause.bound)),
        Some(("kept", 6, 4))
    );
    step.run(&mut totals, &x, &scattered(9, 1))?;
    assert_eq!(totals.gather::<f32>()?, arr1(&[7.0; 3]).into_dyn());
    Ok(())
}

fn an_integer_is_a_length(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor, len: Tensor| {
        let len = len.to_size(&Size::new("len", 1..=5));
        let start = x.shard(0, "tp").narrow(0, 0, len);
        start.print("start");
        start.cumsum(0) + Tensor::arange(len)
    });
    let x = arr1(&[10i64, 20, 30, 40, 50]);
    for len in [5, 1, 3] {
        let found = step.run(&x, &arr0(len))?.gather::<i64>()?;
        assert_eq!(Vec::from_iter(found), [10, 31, 62, 103, 154][..len as usize]);
    }
    assert_fails(step.run(&x, &arr0(-2i64)), &["`len` -2, below its minimum of 1"]);
    Ok(())
}

fn keys_are_sorted_stably(job: &Job) -> Outcome {
    let group = |keys: Tensor| {
        let groups = keys.shard(0, "tp").group_by(5);
        [groups.order(), groups.places(), groups.sizes()].to_vec()
    };
    for (bound, lens) in [(40, [40, 0, 7]), (3000, [3000, 0, 1301])] {
        let mut step = job.step(group).names(["keys"]).vary("keys", 0, &Size::new("rows", 0..=bound));
        for len in lens {
            let keys = Array1::from_iter((0..len as i64).map(|row| row * row % 5));
            let mut order = Vec::from_iter(0..len as i64);
            order.sort_by_key(|&row| keys[row as usize]);
            let found = step
                .run(&keys)?
                .iter()
                .map(|array| Ok(Vec::from_iter(array.gather::<i64>()?)))
                .collect::<Outcome<Vec<_>>>()?;
            assert_eq!(found[0], order);
            assert!(order.iter().zip(0..).all(|(&row, place)| found[1][row as usize] == place));
            assert_eq!(
                found[2],
                [0, 1, 2, 3, 4].map(|group| keys.iter().filter(|&&key| key == group).count() as i64)
            );
        }
    }
    Ok(())
}

#[cfg(feature = "mpi")]
#[test]
fn sizes_come_from_the_data_under_mpirun() {
    support::under_mpirun(2, || {
        on(Device::Cpu, "tp=2", |job| BEHAVIOURS.iter().try_for_each(|check| check(job)))
    });
}

#[test]
fn a_tighter_bound_saves_memory() {
    let memory = |bound: Option<Size>| {
        on(Device::Cpu, "tp=1", |job| {
            let (x, mask) = job
                .create(|| (Tensor::zeros([4096, 512], DType::F32), Tensor::zeros([4096], DType::Bool)))
                .shapes()?;
            let bound = bound.clone();
            let step = job.step(move |x: &Tensor, mask: &Tensor| x.filter(0, *mask, bound.as_ref()));
            Ok(step.plan(&x, &mask)?.memory() - 4096 * 512 * size_of::<f32>())
        })
    };
    assert!(memory(Some(Size::new("few", 0..=256))) < memory(None) / 10);
}

#[test]
fn misuse_is_refused() {
    fn count(x: Tensor) -> Dim {
        x.nonzero(None).dim(0)
    }
    type Misuse = fn(Tensor) -> Tensor;
    let cases: [(Misuse, &str); 8] = [
        (|x| x.narrow(0, 2, count(x)), "may exceed 6, and only the data would tell"),
        (|x| x.filter(0, x, None), "the mask must be bools, not f32"),
        (|x| x.filter(0, x.narrow(0, 0, 2).gt(0), None), "the mask must have the shape [6]"),
        (|x| Tensor::arange(x.gt(0).sum(..).to_size(&Size::new("n", ..))), "the range of `n` needs an end"),
        (|x| Tensor::arange(count(x.local(&[(0, "tp")]))), "gives a size: call `global`"),
        (|x| x.cast(DType::I64).group_by(0).order(), "there are 0 groups"),
        (
            |x| x.unsqueeze(1).grouped_matmul(x.reshape([2, 1, 3]), &x.cast(DType::I64).group_by(3)),
            "the shape [3, 1, 3]",
        ),
        (
            |x| Operation::new("own", "i->i", |shards, _| shards[0] + count(shards[0])).apply([x]),
            "cannot take a size from the data",
        ),
    ];
    on(Device::Cpu, "tp=2", |job| {
        cases
            .iter()
            .for_each(|(function, words)| assert_fails(job.step(*function).run(&arr1(&[1f32; 6])), &[words]));
        assert_fails(job.create(|| Tensor::randn([3]).nonzero(None)).init(0), &["a constructor cannot"]);
        Ok(())
    });
    let sorted = support::job(Device::Cpu, "tp=2").run(|job| {
        Ok(job.step(|keys: Tensor| keys.group_by(3).order()).run(&arr1(&[0i64, 3]))?.gather::<i64>()?)
    });
    assert_fails(sorted, &["out of range for a dimension of size 3"]);
}

#[test]
fn the_example_filters_in_one_graph() {
    let output = output_of(&mut Command::new(example("filter")));
    let counts: Vec<usize> =
        output.lines().filter_map(|line| line.split_once(" rows")?.0.parse().ok()).collect();
    assert!(counts[0] == 0 && counts.is_sorted() && counts.last() == Some(&4096), "{output}");
    assert!(output.ends_with("compiled 1 time\n"), "{output}");
}
