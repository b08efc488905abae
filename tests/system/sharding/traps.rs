//! Small inputs that sharded-tensor libraries have got wrong.

use shardstep::{
    DType, Device, Job, Placement, Reduce, Tensor,
    ndarray::{Array2, ArrayD, arr0, arr1, arr2},
};

use super::values::Values;
use crate::support::{Outcome, assert_fails, job, on};

fn counting(shape: &[usize]) -> ArrayD<f32> {
    ArrayD::from_shape_vec(shape, (0..shape.iter().product()).map(|i: usize| i as f32).collect()).unwrap()
}

/// The elements of `f(x)`, where `dim` of `x` is split over `ranks`.
fn sharded(ranks: usize, x: ArrayD<f32>, dim: usize, f: fn(Tensor) -> Tensor) -> Vec<f64> {
    on(Device::Cpu, &format!("a={ranks}"), |job| {
        let y = job.step(f).run(&job.array(&x, &[(dim, "a")])?)?;
        Ok(Values::gather(&y)?.numbers.into_iter().collect())
    })
}

/// As [`sharded`], with a row for each rank, so that `x.sum(0)` is a pending sum of the rows.
fn rows<const N: usize>(rows: &[[f32; N]], f: fn(Tensor) -> Tensor) -> Vec<f64> {
    sharded(rows.len(), arr2(rows).into_dyn(), 0, f)
}

#[test]
fn a_replicated_operand_counts_once() {
    assert_eq!(sharded(2, counting(&[10]), 0, |x| x.sum(..) + 10), [55.0]);
    assert_eq!(rows(&[[1.0], [2.0]], |x| x.cast(DType::I64).sum(0) + 3), [6.0]);
}

#[test]
fn means_and_maxima_allow_for_short_and_empty_shards() {
    assert_eq!(sharded(2, counting(&[3, 4]), 0, |x| x.mean(..)), [5.5]);
    assert_eq!(sharded(2, counting(&[1, 4]), 0, |x| x.mean(..)), [1.5]);
    assert_eq!(sharded(4, counting(&[3, 4]) - 20.0, 0, |x| x.max(0)), [-12.0, -11.0, -10.0, -9.0]);
}

#[test]
fn a_pending_sum_is_completed_before_anything_nonlinear() {
    assert_eq!(rows(&[[1.0, 5.0], [4.0, -3.0]], |x| x.sum(0).max(..)), [5.0]);
    assert_eq!(rows(&[[1.0], [3.0]], |x| 8.0 / x.sum(0)), [2.0]);
    assert_eq!(rows(&[[1.0], [3.0]], |x| x.cast(DType::I64).sum(0) / 2), [2.0]);
    assert_eq!(rows(&[[0.5], [0.5]], |x| x.sum(0).cast(DType::I64)), [1.0]);
    assert_eq!(rows(&[[1.0], [3.0]], |x| x.sum(0).minimum(2)), [2.0]);
    assert_eq!(rows(&[[0.0], [1.0], [2.0], [3.0]], |x| x.sum(0)), [6.0]);
}

#[test]
fn a_nan_on_any_rank_wins_a_maximum_or_a_minimum() {
    let x = [[f32::NAN, 1.0, -1.0, -2.0], [1.0, -f32::NAN, 2.0, -3.0], [2.0, 3.0, f32::NAN, -1.0]];
    assert_eq!(format!("{:?}", rows(&x, |x| x.max(0))), "[NaN, NaN, NaN, -1.0]");
    assert_eq!(format!("{:?}", rows(&x, |x| x.min(0))), "[NaN, NaN, NaN, -3.0]");
    assert_eq!(rows(&x, |x| x.argmax(0)), [0.0, 1.0, 2.0, 2.0]);
}

#[test]
fn reshapes_keep_the_row_major_order() {
    let in_order = |count: u8| (0..count).map(f64::from).collect::<Vec<_>>();
    assert_eq!(sharded(4, counting(&[6, 2]), 0, |x| x.reshape([12])), in_order(12));
    assert_eq!(sharded(2, counting(&[4, 4, 4]), 1, |x| x.reshape([8, 8])), in_order(64));
}

#[test]
fn random_values_depend_on_the_draw_but_not_on_the_layout() {
    let draw = |job: &Job, [first, second]: [usize; 2]| -> Outcome<_> {
        let two = job.create(|| (Tensor::randn([8, 8]), Tensor::randn([8, 8])));
        let (a, b) = two.shard("*", first, "a").shard("*", second, "b").init(7)?;
        Ok([a.gather::<f32>()?, b.gather()?])
    };
    let whole = on(Device::Cpu, "a=1,b=1", |job| draw(job, [0, 0]));
    for dims in [[0, 0], [1, 0], [1, 1]] {
        assert_eq!(on(Device::Cpu, "a=2,b=3", |job| draw(job, dims)), whole);
    }
    assert!(whole[0].iter().all(|first| whole[1].iter().all(|second| first != second)));
}

#[test]
fn an_index_out_of_range_fails_although_each_rank_lacks_most_rows() {
    for split in [&[][..], &[(0, "a")]] {
        let result = job(Device::Cpu, "a=3").run(|job| {
            let (table, ids) =
                (job.array(&counting(&[4, 2]), &[(0, "a")])?, job.array(&arr1(&[3, 4]), split)?);
            Ok(job
                .step(|table: Tensor, ids: Tensor| table.take(0, ids))
                .run(&table, &ids)?
                .gather::<f32>()?)
        });
        assert_fails(result, &["index"]);
    }
}

#[test]
fn a_long_chain_of_shuffles_compiles_and_is_right() {
    const SHUFFLES: usize = 45;
    let start = Array2::from_shape_fn((5, 6), |(row, column)| (row * 6 + column) as f32);
    let shuffle = |x: Array2<f32>, _| x.to_shape((6, 5)).unwrap().t().to_owned();
    let shuffled = (0..SHUFFLES).fold(start.clone(), shuffle).into_dyn();
    on(Device::Cpu, "a=2", |job| {
        let mut step = job.step(|x: Tensor| {
            let shuffle = |x: Tensor| x.reshape([6, 5]).transpose(0, 1);
            (0..SHUFFLES).fold((x, x), |(views, sums), _| (shuffle(views), shuffle(sums) + 1.0))
        });
        let (views, sums) = step.run(&job.array(&start, &[(0, "a")])?)?;
        assert_eq!(views.gather::<f32>()?, shuffled);
        assert_eq!(sums.gather::<f32>()?, &shuffled + SHUFFLES as f32);
        Ok(())
    });
}

#[test]
fn an_array_with_a_pending_sum_is_read_and_updated_as_its_value() {
    let pending = |job: &Job, part: f32| {
        job.array_from_shard(&arr0(part), &[], Placement::new().pending(Reduce::Sum, "a"))
    };
    on(Device::Cpu, "a=4", |job| {
        assert_eq!(pending(job, job.rank() as f32)?.item::<f32>()?, 6.0);
        Ok(())
    });
    on(Device::Cpu, "a=2", |job| {
        let mut x = pending(job, [1.0, 3.0][job.rank()])?;
        job.step(|x: &mut Tensor| *x = x.minimum(2)).run(&mut x)?;
        assert_eq!((x.item::<f32>()?, &*x.placement()), (2.0, "pending sum over a"));
        Ok(())
    });
}

#[test]
fn a_changed_constant_is_never_served_from_an_old_plan() {
    on(Device::Cpu, "a=2", |job| {
        let (y, mut scale) =
            (job.array(&arr1(&[2f32]), &[(0, "a")])?, job.step(|y: &Tensor, by: f64| *y * by));
        for by in [1.0, 2.0, 3.0] {
            assert_eq!(scale.run(&y, by)?.item::<f64>()?, 2.0 * by);
        }
        Ok(())
    });
}

#[test]
fn a_global_shape_is_stated_and_checked_not_guessed() {
    on(Device::Cpu, "a=4", |job| {
        let rows = Array2::<f32>::ones(([3, 3, 3, 1][job.rank()], 2));
        let array = job.array_from_shard(&rows, &[10, 2], &[(0, "a")])?;
        assert_eq!((array.shape(), array.gather::<f32>()?.sum()), (&[10, 2][..], 20.0));
        assert_fails(job.array_from_shard(&rows, &[8, 2], &[(0, "a")]), &["has shape [2, 2]"]);
        Ok(())
    });
}
