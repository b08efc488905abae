//! Elementwise work, views, reductions, lookups, scans and scatters.

use ndarray::{Axis, concatenate, s};

use super::{Machine, Values, assert_close, input, list, numbers, run};
use crate::{
    dtype::DType::{BF16, F32, F64, I32, I64},
    trace::{handle::Tensor, tensor::reduce::Keep},
};

#[test]
fn elementwise_chains_broadcast() {
    for dtype in [F32, F64, I32, I64, BF16] {
        let (x, row, column) = (numbers(&[37, 70]), numbers(&[70]), numbers(&[37, 1]));
        let inputs = [input(dtype, &x).unbacked(0), input(dtype, &row), input(dtype, &column).unbacked(0)];
        let actual = run(inputs, |[x, row, column]| x.lt(0).select(x * row, x.abs() - column));
        let expected = |at: ndarray::IxDyn| match x[&at] {
            x if x < 0.0 => x * row[[at[1]]],
            x => x - column[[at[0], 0]],
        };
        assert_eq!(actual, Values::from_shape_fn(x.shape(), expected));
    }
}

#[test]
fn half_floats_round_after_each_op() {
    assert_eq!(run([input(BF16, &list(&[256.0, 2.0]))], |[x]| x + 1.0 + 1.0), list(&[256.0, 4.0]));
}

#[test]
fn integers_divide_downwards_and_wrap() {
    let (a, b) = (list(&[7.0, -7.0, 7.0, 5.0, f64::from(i32::MIN)]), list(&[2.0, 2.0, -2.0, 0.0, -1.0]));
    let actual = run([input(I32, &a), input(I32, &b)], |[a, b]| a / b);
    assert_eq!(actual, list(&[3.0, -4.0, -4.0, 0.0, f64::from(i32::MIN)]));
}

#[test]
fn views_and_joins_move_elements() {
    let x = numbers(&[6, 35, 10]);
    let actual = run([input(F32, &x)], |[x]| x.permute([2, 0, 1]).reshape([50, 42]).slice(1, 1, 40, 3));
    let turned = x.view().permuted_axes(vec![2, 0, 1]);
    assert_eq!(actual, turned.to_shape([50, 42]).unwrap().slice(s![.., 1..40;3]).into_dyn());

    let y = numbers(&[6, 4, 10]);
    let inputs = || [input(F32, &x), input(F32, &y).unbacked(1)];
    let joined = concatenate(Axis(1), &[y.view(), x.view()]).unwrap();
    assert_eq!(run(inputs(), |[x, y]| Tensor::cat([y, x], 1)), joined);
    let mut updated = x.clone();
    updated.slice_mut(s![.., 3..7, ..]).assign(&y);
    assert_eq!(run(inputs(), |[x, y]| x.update(1, 3, y)), updated);
}

#[test]
fn reductions_cover_long_short_and_empty_rows() {
    for shape in [[3, 20_000], [700, 5], [70, 70], [4, 0], [1, 1]] {
        for (dim, dtype) in [(0, F32), (1, F32), (0, I64), (1, F64)] {
            let x = numbers(&shape);
            let actual = run([input(dtype, &x).unbacked(1)], |[x]| x.sum(dim as isize));
            assert_eq!(actual, x.sum_axis(Axis(dim)), "{shape:?} along {dim}");
        }
        let x = numbers(&shape);
        let most = x.fold_axis(Axis(1), f64::NEG_INFINITY, |a, b| a.max(*b));
        assert_eq!(run([input(F32, &x).unbacked(1)], |[x]| x.max(1)), most);
    }
}

#[test]
fn threads_share_a_long_reduction_and_change_no_bit() {
    let mut x = numbers(&[2, 150_000]);
    x[[1, 149_990]] = 20.0;
    for dtype in [F32, I64] {
        let actual = run([input(dtype, &x).unbacked(1)], |[x]| x.sum(1) + x.max(1));
        assert_eq!(actual, x.sum_axis(Axis(1)) + list(&[8.0, 20.0]));
    }
    let sums = [1, 2, 3].map(|cores| {
        Machine { ranks: 1, cores }.run([input(F64, &(&x / 7.0))], |[x]| x.exp().sum(..)).unwrap()
    });
    assert_close(&sums[0], &ndarray::arr0((x / 7.0).exp().sum()).into_dyn(), 1e-12);
    assert!(sums[0] == sums[1] && sums[0] == sums[2]);
}

#[test]
fn extremes_keep_nan() {
    let mut x = numbers(&[2, 50]);
    x[[1, 20]] = f64::NAN;
    assert_close(&run([input(F32, &x)], |[x]| x.min(1)), &list(&[-8.0, f64::NAN]), 0.0);
}

#[test]
fn softmax_uses_its_own_reductions() {
    for (shape, dim) in [([5, 3000], 1), ([300, 7], 1), ([9, 100], 0)] {
        let x = numbers(&shape);
        let expected = x.exp() / x.exp().sum_axis(Axis(dim)).insert_axis(Axis(dim));
        assert_close(&run([input(F32, &x).unbacked(dim)], |[x]| x.softmax(dim as isize)), &expected, 1e-6);
    }
}

#[test]
fn lookups_and_scatters_follow_their_index() {
    let (table, index, rows) = (numbers(&[9, 70]), [8, 0, 3, 3], numbers(&[4, 70]));
    let ids = || input(I64, &list(&index.map(|id| id as f64))).unbacked(0);
    for dim in [0, 1] {
        let actual = run([input(BF16, &table), ids()], |[table, ids]| table.take(dim as isize, ids));
        assert_eq!(actual, table.select(Axis(dim), &index));
    }
    let mut expected = table.clone();
    for (row, id) in rows.outer_iter().zip(index) {
        expected.index_axis_mut(Axis(0), id).scaled_add(1.0, &row);
    }
    let inputs = [input(F32, &table), ids(), input(F32, &rows).unbacked(0)];
    assert_eq!(run(inputs, |[table, ids, rows]| table.index_add(0, ids, rows)), expected);
}

#[test]
fn running_sums_go_along_any_dimension() {
    for (dim, dtype) in [(0, F32), (1, I64), (2, F64)] {
        let x = numbers(&[3, 90, 70]);
        let mut expected = x.clone();
        expected.accumulate_axis_inplace(Axis(dim), |before, sum| *sum += before);
        assert_eq!(run([input(dtype, &x).unbacked(1)], |[x]| x.cumsum(dim as isize)), expected);
    }
}

/// A nest that reads every second element runs a step at a time.
#[test]
fn chains_give_the_bits_of_single_steps() {
    let work = |x: Tensor, [row, column, flag]: [Tensor; 3]| {
        let mut y = x * column + row;
        // More steps than one chain takes, and between them some that no chain takes.
        for _ in 0..5 {
            let z = (y.abs().sqrt() - (-y).exp().minimum(3.0)).tanh() / (x.maximum(row) + 9.0);
            y = flag.lt(0).select(y, z) + flag.lt(9).select(x, z);
        }
        (y.lt(0).select(y.floor(), y) * x - row) * y.max(Keep(1))
    };
    for [rows, columns] in [[3, 128], [37, 300], [2, 5000]] {
        let shapes: [&[usize]; 4] = [&[rows, columns], &[columns], &[rows, 1], &[]];
        let [x, row, column, flag] = shapes.map(|shape| numbers(shape) / 7.0 + 1.2);
        let inputs = |x: &Values| [x, &row, &column, &flag].map(|values| input(F32, values));
        let chained = run(inputs(&x), |[x, rest @ ..]| work(x, rest));
        let spaced = ndarray::stack(Axis(2), &[x.view(), x.view()]).unwrap();
        let single =
            run(inputs(&spaced), |[x, rest @ ..]| work(x.slice(2, 0, 1, 1).reshape([rows, columns]), rest));
        assert!(chained.mapv(f64::to_bits) == single.mapv(f64::to_bits), "{rows} x {columns}");
    }
}

#[test]
fn chains_broadcast_and_stop_at_the_end_of_a_row() {
    for shape in [[1, 128], [5, 129], [37, 300], [2, 5000]] {
        let (x, row, column) = (numbers(&shape), numbers(&shape[1..]), numbers(&[shape[0], 1]));
        let inputs = [input(F32, &x).unbacked(1), input(F32, &row).unbacked(0), input(F32, &column)];
        let actual =
            run(inputs, |[x, row, column]| (x * row - column) * (x * x).sum(Keep(1)).minimum(9000.0));
        let squares = (&x * &x).sum_axis(Axis(1)).insert_axis(Axis(1)).mapv(|sum| sum.min(9000.0));
        assert_eq!(actual, (&x * &row - &column) * squares);
    }
}
