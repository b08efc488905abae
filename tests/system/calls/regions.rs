//! Ops that run between graphs.

use std::sync::{Arc, Mutex};

use shardstep::{Device, Job, OpInfo, Size, Tensor, ndarray::ArrayViewMutD, scope};

use super::{by_rows, counting, graphs, matrix, spent, total};
use crate::{
    program,
    support::{self, Outcome, assert_fails},
};

behaviours! {
    callbacks_run_between_graphs_in_program_order,
    a_callback_gets_the_live_size_and_local_shards,
    a_predicate_splits_the_graph_and_changes_no_bit,
}

on_each_device!(a_print_shows_each_call_once, capture_can_be_turned_off_with_the_same_bits);

fn callbacks_run_between_graphs_in_program_order(job: &Job) -> Outcome {
    let log = Arc::new(Mutex::new(Vec::new()));
    let seen = log.clone();
    let note = move |name: &'static str, x: Tensor| {
        let seen = seen.clone();
        x.on_host(move |mut values: ArrayViewMutD<f32>| {
            seen.lock().unwrap().push((name, values.sum()));
            values *= 2.0;
            Ok(())
        })
    };
    let mut step = job.step(move |x: &mut Tensor| {
        // This lives in scratch space across both callbacks, and the second reads what is updated before it.
        let (old, early) = (*x, x.cumsum(1));
        let doubled = note("first", total(early));
        *x += total(old * doubled);
        let _unused = note("second", old.max(..));
        total(early + *x)
    });
    let mut values = counting(2, 2, 0.0);
    let mut x = by_rows(job, &values)?;
    let cost = spent(job, || {
        for _ in 0..2 {
            let early = values.sum() + values.column(0).sum();
            let calls = [("first", early), ("second", values[[1, 1]])];
            values += values.sum() * 2.0 * early;
            assert_eq!(step.run(&mut x)?.item::<f32>()?, early + values.sum());
            assert_eq!(std::mem::take(&mut *log.lock().unwrap()), calls);
        }
        Ok(())
    })?;
    assert_eq!((matrix(&x), cost.captures), (values, graphs(job, 3)));
    let mistyped = job.step(|x: Tensor| x.on_host(|_: ArrayViewMutD<i64>| Ok(()))).run(&x);
    assert_fails(mistyped, &["`on_host` of f32[2, 2]", "takes i64", file!()]);
    Ok(())
}

fn a_callback_gets_the_live_size_and_local_shards(job: &Job) -> Outcome {
    let count = |mut values: ArrayViewMutD<f32>| {
        values += values.len() as f32;
        Ok(())
    };
    let step = job.step(move |x: Tensor| {
        let rows = &[(0, "tp")];
        (x.shard(0, "tp").on_host(count), x.local(rows).on_host(count).global(x.shape(), rows))
    });
    let mut step = step.vary("0", 1, &Size::new("columns", 0..=9));
    for columns in [4, 0, 9] {
        let x = counting(3, columns, 0.0);
        let (whole, local) = step.run(&x)?;
        let own = shardstep::ndarray::arr2(&[[2.0], [2.0], [1.0]]) * columns as f32;
        assert_eq!((matrix(&whole), matrix(&local)), (&x + x.len() as f32, &x + &own));
    }
    Ok(())
}

/// Kernels, a collective, a library's product and more kernels.
fn layers(x: Tensor, w: Tensor) -> Tensor {
    let normed = scope("norm", || x.sin() / total(x.square()));
    normed.shard(0, "tp").matmul(w).tanh().cumsum(1)
}

fn bits(job: &Job, predicate: fn(&OpInfo) -> bool) -> Outcome<Vec<u32>> {
    let (x, w) = (by_rows(job, &counting(64, 48, 0.5))?, counting(48, 32, -700.0));
    let mut step = job.step(layers).capture_if(predicate);
    step.run(&x, &w)?;
    Ok(step.run(&x, &w)?.gather::<f32>()?.iter().map(|value| value.to_bits()).collect())
}

fn a_predicate_splits_the_graph_and_changes_no_bit(job: &Job) -> Outcome {
    let expected = bits(job, |_| true)?;
    let check = |regions: usize, predicate: fn(&OpInfo) -> bool| -> Outcome {
        let cost = spent(job, || {
            assert_eq!(bits(job, predicate)?, expected);
            Ok(())
        })?;
        assert_eq!(cost.captures, graphs(job, regions));
        Ok(())
    };
    check(1, |_| true)?;
    check(2, |op| op.name != "matmul")?;
    check(1, |op| !op.scope.starts_with("norm"))?;
    check(0, |op| op.location.file() == "another file")
}

fn capture_can_be_turned_off_with_the_same_bits(device: Device) {
    let run = |job: &Job| Ok((bits(job, |_| true)?, job.usage().captures));
    let [on, off] =
        [true, false].map(|capture| support::job(device, "tp=2").capture(capture).run(run).unwrap());
    assert_eq!(off, (on.0, 0));
}

fn a_print_shows_each_call_once(device: Device) {
    program::main(|_| {
        support::job(device, "tp=2").run(|job| {
            let mut x = by_rows(job, &counting(2, 1, 1.0))?;
            let mut step = job.step(|x: &mut Tensor| {
                x.reshape([2]).print("before");
                *x += total(*x);
                x.max(..).gt(10).print("large");
            });
            Ok((0..2).try_for_each(|_| step.run(&mut x))?)
        })
    });
    let ended = program::start(program::command(None), "").finish();
    ended.assert_success();
    assert!(
        ended.stdout.ends_with("before: [1, 2]\nlarge: false\nbefore: [4, 5]\nlarge: true\n"),
        "{ended:?}"
    );
}
