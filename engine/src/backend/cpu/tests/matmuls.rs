//! Matmuls and attention.

use ndarray::{Axis, s};

use super::{Machine, Values, assert_close, einsum, input, list, numbers, rounded, run};
use crate::{
    dtype::DType::{self, BF16, F16, F32, F64, I32, I64},
    trace::{handle::Tensor, tensor::attention::options::AttentionOptions},
};

#[track_caller]
fn check(dtype: DType, equation: &str, a: &[usize], b: &[usize]) {
    let (a, b) = (numbers(a), numbers(b));
    let actual = run([input(dtype, &a), input(dtype, &b)], |[a, b]| Tensor::einsum(equation, a, b));
    assert!(actual == rounded(dtype, &einsum(equation, &a, &b)), "{equation} in {dtype}");
}

#[test]
fn matmuls_are_exact_in_every_type_and_orientation() {
    for dtype in [F32, BF16, F16, F64, I32, I64] {
        // A fused matmul, one that reads the matrix as it lies, and one that packs it.
        for m in [1, 3, 7, 21] {
            check(dtype, "mk,nk->mn", &[m, 53], &[37, 53]);
            check(dtype, "mk,kn->mn", &[m, 53], &[53, 37]);
            check(dtype, "km,nk->nm", &[53, m], &[37, 53]);
        }
    }
}

#[test]
fn large_matmuls_are_cut_into_tiles() {
    check(F32, "mk,nk->mn", &[390, 3], &[790, 3]);
    check(F32, "km,kn->nm", &[270, 20], &[270, 101]);
    check(BF16, "mk,kn->mn", &[17, 800], &[800, 140]);
    check(BF16, "k,nk->n", &[70], &[9000, 70]);
    check(F16, "k,kn->n", &[70], &[70, 9000]);
}

#[test]
fn matmuls_take_any_arrangement_of_dimensions() {
    for t in [1, 11] {
        check(F32, "btd,hed->bhte", &[2, t, 19], &[3, 5, 19]);
        check(F32, "bhte,dhe->btd", &[2, 3, t, 5], &[19, 3, 5]);
        check(F32, "tij,jin->tn", &[t, 3, 5], &[5, 3, 12]);
        check(F32, "btk,bkn->btn", &[3, t, 9], &[3, 9, 17]);
        check(F32, "t,n->tn", &[t], &[13]);
        check(F32, "tk,kn->tn", &[t, 0], &[0, 13]);
    }
    check(F32, "k,k->", &[100], &[100]);
}

#[test]
fn padding_never_reaches_a_matmul() {
    for n in [0, 1, 6, 20] {
        let (a, b, w) = (numbers(&[3, n, 9]), numbers(&[3, n, 12]), numbers(&[9, 14]));
        let inputs = [input(F32, &a).unbacked(1), input(F32, &b).unbacked(1)];
        assert_eq!(run(inputs, |[a, b]| Tensor::einsum("bni,bnj->ij", a, b)), einsum("bni,bnj->ij", &a, &b));
        let inputs = [input(F32, &a).unbacked(1), input(F32, &w)];
        assert_eq!(run(inputs, |[a, w]| a.matmul(w)), einsum("bni,ij->bnj", &a, &w));
    }
}

#[test]
fn producers_and_consumers_fuse_with_a_matmul() {
    let (x, gate, up) = (numbers(&[2, 40]), numbers(&[70, 40]), -numbers(&[40, 70]));
    let actual = run([&x, &gate, &up].map(|values| input(F32, values)), |[x, gate, up]| {
        let x = x - x.max(crate::trace::tensor::reduce::Keep(-1));
        x.matmul(gate.transpose(0, 1)).relu() * x.matmul(up)
    });
    let x = &x - x.fold_axis(Axis(1), f64::MIN, |a, b| a.max(*b)).insert_axis(Axis(1));
    assert_eq!(actual, einsum("bk,nk->bn", &x, &gate).mapv(|v| v.max(0.0)) * einsum("bk,kn->bn", &x, &up));
}

/// Attention of `[batch, heads, queries, d]` on `[batch, 1, keys, d]`.
fn attention(q: &Values, k: &Values, v: &Values, causal: bool, first: &[f64]) -> Values {
    let (queries, keys) = (q.shape()[2], k.shape()[2]);
    Values::from_shape_fn(vec![q.shape()[0], q.shape()[1], queries, v.shape()[3]], |at| {
        let (b, query) = (at[0], q.slice(s![at[0], at[1], at[2], ..]));
        let seen = (first[b] as usize..keys).filter(|key| !causal || key + queries <= at[2] + keys);
        let score =
            |key: usize| -> f64 { query.iter().zip(k.slice(s![b, 0, key, ..])).map(|(q, k)| q * k).sum() };
        let weigh = |key: usize| ((score(key) / 64.0).exp(), v[[b, 0, key, at[3]]]);
        let (total, sum) =
            seen.map(weigh).fold((0.0, 0.0), |(t, s), (weight, v)| (t + weight, s + weight * v));
        if total == 0.0 { 0.0 } else { sum / total }
    })
}

#[test]
fn attention_sees_only_its_keys() {
    let first = [0.0, 4.0];
    for (dtype, tolerance) in [(F64, 1e-12), (F32, 1e-5), (F16, 1e-3), (BF16, 8e-3)] {
        for (queries, keys, causal) in
            [(1, 41, true), (35, 35, true), (9, 6, true), (3, 20, false), (2, 0, false)]
        {
            let [q, k, v] =
                [[2, 3, queries, 24], [2, 1, keys, 24], [2, 1, keys, 19]].map(|shape| numbers(&shape));
            let [keys, values] = [&k, &v].map(|values| input(dtype, values).unbacked(2));
            let actual =
                run([input(dtype, &q), keys, values, input(I64, &list(&first))], |[q, k, v, first]| {
                    let options = AttentionOptions::new().scale(1.0 / 64.0).first_key(first);
                    q.attention(k, v, if causal { options.causal() } else { options })
                });
            assert_close(&actual, &attention(&q, &k, &v, causal, &first), tolerance);
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    for rows in [1, 6, 140] {
        let shapes: [&[usize]; 3] = [&[rows, 300], &[300, 700], &[300, 700]];
        let results = [1, 2, 3].map(|cores| {
            let inputs = shapes.map(|shape| input(F32, &(numbers(shape) / 70.0)));
            let result = Machine { ranks: 1, cores }.run(inputs, |[x, up, down]| {
                let y = x.matmul(up).tanh().matmul(down.transpose(0, 1));
                y.attention(y, x, AttentionOptions::new().causal()) + up.sum(1) + down.exp().sum(..)
            });
            result.unwrap().mapv(f64::to_bits)
        });
        assert!(results[0] == results[1] && results[0] == results[2]);
    }
}

#[test]
fn a_load_slot_gives_what_its_nest_would_store() {
    let (x, table) = (numbers(&[9, 128]), numbers(&[40, 128]));
    let rows = Vec::from_iter((0..200).map(|row| row * 7 % 40));
    let product = |rows: &[usize]| {
        let rows = list(&Vec::from_iter(rows.iter().map(|&row| row as f64)));
        let inputs = [input(BF16, &x), input(F32, &table), input(I64, &rows)];
        let machine = Machine { ranks: 1, cores: 2 };
        let function = machine.compile(inputs, |[x, table, rows]| {
            Tensor::einsum("mk,nk->mn", x, table.take(0, rows).cast(BF16))
        });
        assert_eq!(function.programs[0].instructions[0].action.slots().len(), 1);
        machine.call(&function)
    };
    assert_eq!(
        product(&rows).unwrap(),
        rounded(BF16, &einsum("mk,nk->mn", &x, &table.select(Axis(0), &rows)))
    );
    assert!(product(&[40; 200]).unwrap_err().to_string().contains("out of range"));
}
