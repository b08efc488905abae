//! What a call updates and returns.

use shardstep::{Job, Tensor, Tree};

use super::{by_rows, counting, matrix, spent, total};
use crate::support::Outcome;

behaviours! {
    each_call_updates_exactly_once_though_it_returns_nothing,
    an_argument_that_is_not_updated_is_not_written,
    a_result_that_is_returned_twice_is_computed_once,
    inputs_may_be_returned_repeated_and_swapped,
    results_outlive_later_calls_and_a_view_is_not_copied,
}

fn each_call_updates_exactly_once_though_it_returns_nothing(job: &Job) -> Outcome {
    let (mut expected, ones) = (counting(4, 3, 0.0), by_rows(job, &counting(2, 1, 1.0))?);
    let mut x = by_rows(job, &expected)?;
    let mut add = job.step(|x: &mut Tensor, terms: &Tensor| *x += total(*terms));
    for _ in 0..3 {
        add.run(&mut x, &ones)?;
        expected += 3.0;
        assert_eq!(matrix(&x), expected);
    }

    // A library's product and a collective, which both need a warm-up, each straight into an argument.
    let (a, b) = (counting(64, 64, 0.0) % 3.0, counting(64, 64, 1.0) % 5.0);
    let (mut product, mut sums) = (by_rows(job, &a)?, job.array(&b.row(0), shardstep::Placement::new())?);
    let mut replace = job.step(|product: &mut Tensor, sums: &mut Tensor, b: Tensor| {
        let scaled = *product + *sums;
        *product = scaled.matmul(b);
        *sums = scaled.sum(0);
    });
    replace.run(&mut product, &mut sums, &b)?;
    let scaled = &a + &b.row(0);
    assert_eq!(matrix(&product), scaled.dot(&b));
    assert_eq!(sums.gather::<f32>()?, scaled.sum_axis(shardstep::ndarray::Axis(0)).into_dyn());
    Ok(())
}

#[derive(Tree)]
struct Pair<T = Tensor> {
    changed: T,
    kept: T,
}

fn an_argument_that_is_not_updated_is_not_written(job: &Job) -> Outcome {
    let values = counting(4, 4, 0.0);
    let mut pair = Pair { changed: by_rows(job, &values)?, kept: by_rows(job, &values)? };
    job.step(|pair: &mut Pair| pair.changed += total(pair.kept)).run(&mut pair)?;
    assert_eq!((matrix(&pair.changed), matrix(&pair.kept)), (&values + 120.0, values.clone()));

    // A slice is copied in, and would be copied out again if it were written.
    let mut read = job.step(|x: &mut Tensor| total(*x));
    let cost = spent(job, || Ok(read.view(pair.kept.slice_mut(1, 0..2, 1)?).map(drop)?))?;
    assert_eq!(cost.copied_bytes, 2 * 2 * 4);
    Ok(())
}

fn a_result_that_is_returned_twice_is_computed_once(job: &Job) -> Outcome {
    let x = by_rows(job, &counting(4, 8, 0.0))?;
    let once = spent(job, || Ok(job.step(|x: &Tensor| x.sum(0).replicate("tp")).run(&x).map(drop)?))?;
    let twice = spent(job, || {
        let both = |x: &Tensor| {
            let sums = x.sum(0).replicate("tp");
            (sums, sums)
        };
        let (mut first, second) = job.step(both).run(&x)?;
        job.step(|x: &mut Tensor| *x += 1).run(&mut first)?;
        assert_eq!(
            first.gather::<f32>()?,
            second.gather::<f32>()? + 1.0,
            "the two must be arrays of their own"
        );
        Ok(())
    })?;
    assert!(once.sent_bytes > 0 && twice.sent_bytes == once.sent_bytes, "{once:?} and {twice:?}");
    Ok(())
}

fn inputs_may_be_returned_repeated_and_swapped(job: &Job) -> Outcome {
    let (low, high) = (counting(4, 3, 0.0), counting(4, 3, 100.0));
    let (mut a, mut b) = (by_rows(job, &low)?, by_rows(job, &high)?);
    let mut weigh = job.step(|x: &Tensor, y: &Tensor| (*x, total(*x * 2.0 - *y)));
    let (same, sum) = weigh.run(&a, &a)?;
    assert_eq!(sum.item::<f32>()?, low.sum());
    assert_eq!(weigh.run(&a, &b)?.1.item::<f32>()?, 2.0 * low.sum() - high.sum());
    assert_eq!(weigh.run(&b, &a)?.1.item::<f32>()?, 2.0 * high.sum() - low.sum());

    let mut swap = job.step(|x: &mut Tensor, y: &mut Tensor| {
        std::mem::swap(x, y);
        (*y, total(*x))
    });
    for (old, new) in [(&low, &high), (&high, &low), (&low, &high)] {
        let (former, sum) = swap.run(&mut a, &mut b)?;
        assert_eq!([&a, &b, &former].map(matrix), [new, old, old].map(Clone::clone));
        assert_eq!(sum.item::<f32>()?, new.sum());
    }
    assert_eq!(matrix(&same), low, "an input that was returned must not follow its array");
    Ok(())
}

fn results_outlive_later_calls_and_a_view_is_not_copied(job: &Job) -> Outcome {
    let values = counting(4, 3, 0.0);
    let mut x = by_rows(job, &values)?;
    let mut step = job.step(|x: &mut Tensor| {
        *x += 1;
        *x * total(*x)
    });
    let expected = |calls: usize| (&values + calls as f32) * (&values + calls as f32).sum();
    let results = (0..12).map(|_| step.run(&mut x)).collect::<Result<Vec<_>, _>>()?;
    let cost = spent(job, || {
        assert_eq!(matrix(step.view(&mut x)?), expected(13));
        Ok(())
    })?;
    assert_eq!(cost.copied_bytes, 0);
    drop(step);
    results.iter().enumerate().for_each(|(call, result)| assert_eq!(matrix(result), expected(call + 1)));
    Ok(())
}
