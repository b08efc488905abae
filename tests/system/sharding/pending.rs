//! A pending sum gives what one rank gives, also at the ends of a float's range.

use shardstep::{
    DType, Device, Size, Tensor, f16,
    ndarray::{Array1, Array2, Array3, arr1, arr2},
};

use crate::support::{collectives, on};

const INFINITY: f32 = f32::INFINITY;

type Scaling = fn(Tensor, Tensor) -> Tensor;

fn scaling_waits_for_the_sum(device: Device) {
    let cases: [(Scaling, [f32; 2], f32, f32); 7] = [
        (|sum, by| sum / by, [3.0, -1.0], 0.0, INFINITY),
        (|sum, by| sum * by, [3.0, 0.0], INFINITY, INFINITY),
        (|sum, by| by * sum, [1e30, -1e30], 1e30, 2.0),
        (|sum, _| sum * INFINITY, [3.0, -1.0], 0.0, INFINITY),
        (|sum, _| sum * 1e30, [1e30, -1e30], 0.0, 2.0),
        (|sum, _| sum / 0.0, [-3.0, 1.0], 0.0, -INFINITY),
        (|sum, by| sum.unsqueeze(0).matmul(by.unsqueeze(0)), [3.0, -1.0], INFINITY, INFINITY),
    ];
    for mesh in ["tp=1", "tp=2"] {
        on(device, mesh, |job| {
            let split = |values: [f32; 2]| job.array(&arr1(&values), &[(0, "tp")]);
            for (number, (scale, parts, by, expected)) in cases.into_iter().enumerate() {
                let mut step =
                    job.step(move |a: Tensor, by: Tensor, b: Tensor| scale(a.sum(..), by) + b.sum(..));
                let found = step.run(&split(parts)?, by, &split([1.0, 1.0])?)?.item::<f32>()?;
                assert_eq!(found, expected, "case {number}");
            }
            Ok(())
        });
    }
}

/// The first half of the inner dimension gives far more than the greatest `f16`, and the second takes nearly all back.
fn factors(rows: usize, depth: usize, columns: usize) -> (Array2<f16>, Array2<f16>, Array2<f32>) {
    let left = Array2::from_shape_fn((rows, depth), |(row, _)| 256.0 + (row % 3) as f32);
    let right = Array2::from_shape_fn((depth, columns), |(at, column)| match at {
        0 => 300.0 + (column % 2) as f32,
        _ if at < depth / 2 => 300.0,
        _ => -300.0,
    });
    let product =
        Array2::from_shape_fn((rows, columns), |(row, column)| left[[row, 0]] * (column % 2) as f32);
    (left.mapv(f16::from_f32), right.mapv(f16::from_f32), product)
}

fn parts_of_f16_products_do_not_overflow(device: Device) {
    on(device, "tp=2", |job| {
        for (rows, depth, columns) in [(1, 2, 2), (3, 64, 40), (70, 64, 48), (130, 32, 1031), (9, 6, 5)] {
            let (left, right, product) = factors(rows, depth, columns);
            let (left, right) = (job.array(&left, &[(1, "tp")])?, job.array(&right, &[(0, "tp")])?);
            let multiply = |a: Tensor, b: Tensor| a.keep_sharded(1, "tp").matmul(b);
            assert_eq!(job.step(multiply).run(&left, &right)?.gather::<f32>()?, product.clone().into_dyn());
            let mut varying = job.step(multiply).vary("0", 0, &Size::new("rows", 0..=200));
            assert_eq!(varying.run(&left, &right)?.gather::<f32>()?, product.clone().into_dyn());
            let mut chosen = job
                .step(move |a: Tensor, b: Tensor| multiply(a.filter(0, Tensor::arange(rows).ge(0), None), b));
            assert_eq!(chosen.run(&left, &right)?.gather::<f32>()?, product.into_dyn());
        }
        Ok(())
    });
}

fn parts_of_grouped_f16_products_do_not_overflow(device: Device) {
    on(device, "tp=2", |job| {
        for (groups, rows, depth, columns) in
            [(2, 3, 6, 5), (8, 2, 64, 24), (2, 40, 64, 72), (2, 300, 160, 264)]
        {
            let (left, right, product) = factors(rows, depth, columns);
            let stack =
                Array3::from_shape_fn((groups, columns, depth), |(_, column, at)| right[[at, column]]);
            let (left, stack) = (job.array(&left, &[(1, "tp")])?, job.array(&stack, &[(2, "tp")])?);
            let mut step = job.step(move |rows: Tensor, stack: Tensor, ids: Tensor| {
                rows.keep_sharded(1, "tp").grouped_matmul(stack.transpose(1, 2), &ids.group_by(groups))
            });
            let ids = Array1::from_shape_fn(rows, |row| (row * groups / rows) as i64);
            assert_eq!(step.run(&left, &stack, &ids)?.gather::<f32>()?, product.into_dyn());
        }
        Ok(())
    });
}

fn f16_sums_are_added_in_the_order_written(device: Device) {
    on(device, "tp=2", |job| {
        let table = job.array(&arr2(&[[60_000.0], [-60_000.0]]).mapv(f16::from_f32), &[(0, "tp")])?;
        let mut step = job.step(|table: Tensor, ids: Tensor| {
            let row = |at: usize| table.take(0, ids.narrow(0, at, 1));
            (row(0) + row(1) + row(2)).cast(DType::F32)
        });
        assert_eq!(step.run(&table, &arr1(&[0i64, 1, 0]))?.gather::<f32>()?.sum(), 60_000.0);
        Ok(())
    });
}

on_each_device!(
    scaling_waits_for_the_sum,
    parts_of_f16_products_do_not_overflow,
    parts_of_grouped_f16_products_do_not_overflow,
    f16_sums_are_added_in_the_order_written,
);

#[test]
fn a_sum_stays_pending_where_scaling_cannot_overflow() {
    on(Device::Cpu, "tp=2", |job| {
        let x = job.array(&arr1(&[1f32, 2.0]), &[(0, "tp")])?;
        let plan = job.step(|a: Tensor, b: Tensor| a.sum(..) * -0.5 + b.mean(..)).plan(&x, &x)?.to_string();
        assert_eq!(collectives(&plan).len(), 1, "{plan}");
        Ok(())
    });
}
