//! What a loop or a branch refuses, and how it says so.

use std::cell::Cell;

use shardstep::{DType, Device, Placement, Size, Tensor, cond, scan, while_loop};

use super::noise;
use crate::support::{assert_fails, job, on};

/// `function` gets a tensor `f64[3, 4]`.
#[track_caller]
fn refuses(words: &[&str], function: fn(Tensor) -> Tensor) {
    on(Device::Cpu, "tp=2", |job| {
        assert_fails(job.step(function).run(&noise(&[3, 4], 1)), &[words, &["mistakes.rs"]].concat());
        Ok(())
    });
}

fn flag(x: Tensor) -> Tensor {
    x.sum(..).gt(0)
}

#[test]
fn a_carried_tree_keeps_its_form() {
    refuses(&["`scan`", "`1` must stay f64[3, 4], but becomes f64[4]"], |x| {
        scan((x, x), &x, |(a, _), row| ((a, row), ())).0.0
    });
    refuses(&["`while_loop`", "becomes f32[3, 4]"], |x| {
        while_loop(2, x, |&x| flag(x), |x| x.cast(DType::F32))
    });
    refuses(&["traced once", "`1` = 0 becomes `1` = 1"], |x| {
        scan((x, 0usize), &x, |(x, count), _| ((x, count + 1), ())).0.0
    });
    refuses(&["traced once"], |x| scan(vec![x], &x, |all, row| ([all, vec![row]].concat(), ())).0[0]);
}

#[test]
fn a_scan_needs_one_length() {
    refuses(&["no tensor to scan over"], |x| scan(x, &(), |x, ()| (x, ())).0);
    refuses(&["no dimension to scan over"], |x| scan(x, &x.sum(..), |x, _| (x, ())).0);
    refuses(&["f64[3, 4]", "f64[4]", "must be equal"], |x| scan(x, &(x, x.sum(0)), |x, _| (x, ())).0);
    refuses(&["more than the limit"], |x| while_loop(usize::MAX >> 8, x, |&x| flag(x), |x| x));
}

#[test]
fn a_condition_is_one_bool_on_all_ranks() {
    refuses(&["`cond`", "one bool", "bool[3, 4]"], |x| cond(x.gt(0), || x, || -x));
    refuses(&["`while_loop`", "one bool", "f64[]"], |x| while_loop(2, x, |x| x.sum(..), |x| x));
    refuses(&["local tensor", "loop or a branch"], |x| {
        cond(flag(x.local(Placement::new().shard(0, "tp"))), || x, || -x)
    });
}

#[test]
fn branches_agree_in_their_types() {
    refuses(&["f64[3, 4] in one branch, but f64[4] in the other"], |x| cond(flag(x), || x * 2, || x.sum(0)));
    refuses(&["in one branch"], |x| {
        let [a, b] = [x.gt(0), x.lt(0)].map(|mask| x.masked_select(mask, None));
        cond(flag(x), || a, || b).sum(..)
    });
    refuses(&["differ only in their tensors"], |x| cond(flag(x), || Some(x), || None).unwrap());
}

#[test]
fn nothing_leaves_a_body_but_its_results() {
    refuses(&["`exp`", "outside its loop or branch"], |x| {
        let leaked = Cell::new(x);
        scan((), &x, |(), row| ((), leaked.set(row.exp())));
        leaked.get() + 1
    });
    refuses(&["`sin`", "outside its loop or branch"], |x| {
        let leaked = Cell::new(x);
        cond(flag(x), || leaked.set(x.sin()), || ());
        leaked.get()
    });
    refuses(&["`masked_select`", "outside its loop"], |x| {
        scan((), &x, |(), row| ((), row.masked_select(row.gt(0), None))).1
    });
    refuses(&["range that must be checked"], |x| {
        scan((), &x, |(), row| ((), row.masked_select(row.gt(0), Some(&Size::new("few", ..=2))).sum(..))).1
    });
}

#[test]
fn a_gradient_that_would_be_wrong_is_refused() {
    refuses(&["`while_loop` has no gradient"], |x| {
        while_loop(2, x, |&x| flag(x), |x| x * 2).sum(..).grad(&x)
    });
    refuses(&["no gradient", "`on_host`"], |x| {
        let body = |(), row: Tensor| ((), row * row.on_host::<f64>(|_| Ok(())).stop_gradient());
        scan((), &x, body).1.sum(..).grad(&x)
    });
}

#[test]
fn an_index_out_of_range_in_a_body_names_its_line() {
    let ended = job(Device::Cpu, "tp=2").run(|job| {
        let mut step = job.step(|x: Tensor| scan((), &Tensor::arange(4), |(), trip| ((), x.take(0, trip))).1);
        Ok(step.run(&noise(&[3, 4], 1))?.gather::<f64>()?)
    });
    assert_fails(ended, &["out of range", "mistakes.rs"]);
}
