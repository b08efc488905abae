//! Which graph a call's arguments reach.

use shardstep::{Device, Job, Tensor, Tree};

use super::{by_rows, counting, graphs, spent, total};
use crate::{
    program,
    support::{self, Outcome, assert_fails},
};

behaviours! {
    a_changed_plain_value_or_shape_selects_another_graph,
    the_cache_is_bounded_and_all_ranks_evict_together,
    a_number_that_is_a_tensor_changes_without_a_capture,
    fields_in_any_order_reach_the_graph_of_their_positions,
    a_batch_is_global_unless_a_rank_says_that_it_is_its_own,
}

on_each_device!(a_value_that_keeps_changing_is_named_once);

#[derive(Clone, Tree)]
struct Settings {
    shift: Option<i64>,
    negate: bool,
    scale: f64,
    terms: Vec<i64>,
}

fn a_changed_plain_value_or_shape_selects_another_graph(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor, s: Settings| {
        let sum = s.terms.iter().chain(&s.shift).fold(total(x) * s.scale, |sum, &term| sum + term);
        if s.negate { -sum } else { sum }
    });
    let usual = Settings { shift: None, negate: false, scale: 1.0, terms: vec![] };
    let cases = [
        (2, usual.clone(), 6.0),
        (3, usual.clone(), 15.0),
        (2, Settings { shift: Some(10), ..usual.clone() }, 16.0),
        (2, Settings { negate: true, ..usual.clone() }, -6.0),
        (2, Settings { scale: 0.5, ..usual.clone() }, 3.0),
        (2, Settings { terms: vec![10], ..usual.clone() }, 16.0),
        (2, Settings { terms: vec![20], ..usual.clone() }, 26.0),
    ];
    let cost = spent(job, || {
        for (rows, settings, expected) in cases.iter().chain(cases.iter().rev()) {
            assert_eq!(step.run(&counting(*rows, 2, 0.0), settings.clone())?.item::<f32>()?, *expected);
        }
        Ok(())
    })?;
    assert_eq!((cost.compiles, cost.captures), (cases.len(), graphs(job, cases.len())));
    Ok(())
}

fn the_cache_is_bounded_and_all_ranks_evict_together(job: &Job) -> Outcome {
    let x = by_rows(job, &counting(2, 2, 0.0))?;
    let scaled = |x: &Tensor, factor: i64| total(*x) * factor;
    let (mut step, mut held) = (job.step(scaled).most_variants(2), Vec::new());
    // The one that was called longest ago goes: 2 for 3, and then 3 for 2.
    for (factor, compiles) in [(1, 1), (2, 1), (1, 0), (3, 1), (1, 0), (2, 1), (1, 0)] {
        let cost = spent(job, || {
            assert_eq!(step.run(&x, factor)?.item::<f32>()?, 6.0 * factor as f32);
            Ok(())
        })?;
        assert_eq!(cost.compiles, compiles, "for {factor}");
        job.pool().audit(&[&x, &step])?;
        held.push(job.usage().held_bytes);
    }
    assert!(held[1..].iter().all(|&bytes| bytes == held[1]), "{held:?}");
    assert_fails(job.step(scaled).most_variants(0).run(&x, 1), &["at least one variant"]);
    Ok(())
}

fn a_value_that_keeps_changing_is_named_once(device: Device) {
    program::main(|_| {
        support::job(device, "tp=2").run(|job| {
            let mut step = job.step(|x: Tensor, rate: f64| total(x) * rate).names(["x", "rate"]);
            (1..=10).try_for_each(|rate| step.run(&counting(2, 2, 0.0), f64::from(rate)).map(drop))?;
            Ok(())
        })
    });
    let ended = program::start(program::command(None), "").finish();
    ended.assert_success();
    let warnings: Vec<_> =
        ended.stderr.lines().filter(|line| line.starts_with("warning: step 1 (")).collect();
    assert!(
        matches!(warnings[..], [line] if line.contains("had `rate` = 7.0, and now has `rate` = 8.0")),
        "{ended:?}"
    );
}

fn a_number_that_is_a_tensor_changes_without_a_capture(job: &Job) -> Outcome {
    let x = by_rows(job, &counting(2, 2, 0.0))?;
    let mut step = job.step(|x: &Tensor, rate: Tensor| total(*x * rate));
    let cost = spent(job, || {
        for rate in (0..40).map(|i| i as f32 / 8.0) {
            assert_eq!(step.run(&x, rate)?.item::<f32>()?, 6.0 * rate);
        }
        Ok(())
    })?;
    assert_eq!((cost.compiles, cost.captures), (1, graphs(job, 1)));
    Ok(())
}

#[derive(Tree)]
struct Named<T = Tensor> {
    x: T,
    y: T,
}

fn fields_in_any_order_reach_the_graph_of_their_positions(job: &Job) -> Outcome {
    let (a, b) = (counting(2, 2, 10.0), counting(2, 2, 0.0));
    let mut by_name = job.step(|Named { x, y }: Named| total(x - y));
    let cost = spent(job, || {
        assert_eq!(by_name.run(Named { x: &a, y: &b })?.item::<f32>()?, 40.0);
        assert_eq!(by_name.run(Named { y: &b, x: &a })?.item::<f32>()?, 40.0);
        assert_eq!(by_name.run(Named { y: &a, x: &b })?.item::<f32>()?, -40.0);
        Ok(())
    })?;
    assert_eq!((cost.compiles, cost.captures), (1, graphs(job, 1)));
    assert_eq!(job.step(|x: Tensor, y: Tensor| total(x - y)).run(&a, &b)?.item::<f32>()?, 40.0);
    Ok(())
}

fn a_batch_is_global_unless_a_rank_says_that_it_is_its_own(job: &Job) -> Outcome {
    // The ranks' parts differ only in their last element.
    let mut own = counting(64, 64, 0.0) * 0.0;
    own[[63, 63]] = 1.0 + job.rank() as f32;
    let mut step = job.step(total).names(["batch"]);
    assert_eq!(step.run(&job.array_from_shard(&own, &[128, 64], &[(0, "tp")])?)?.item::<f32>()?, 3.0);

    let words = ["ranks 0 and 1", "different values for `batch`", "`array_from_shard`"];
    assert_fails(step.run(&own), &words);
    let mistaken = by_rows(job, &own)?;
    assert_fails(step.run(&mistaken), &words);
    assert_fails(step.run(&mistaken.copy()?), &words);
    assert_fails(mistaken.gather::<f32>(), &["different values"]);
    assert_fails(job.save("never written", &mistaken), &["different values"]);
    let replicas = job.array_from_shard(&own, &[64, 64], shardstep::Placement::new())?;
    assert_fails(step.run(&replicas), &["`batch`", "the same shard on both"]);
    Ok(())
}
