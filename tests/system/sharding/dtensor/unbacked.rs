use std::collections::HashMap;

use fastrand::Rng;
use serde::Deserialize;
use shardstep::{DType, Device, Job, Size, Tensor, ndarray::Ix2};

use super::{Along, Case, read, run};
use crate::{
    sharding::{
        spread::{On, random},
        values::Values,
    },
    support::{Outcome, collectives},
};

/// Each size's name, and the dimensions of the two operands that have it.
const SIZES: [(&str, &[(&str, usize)]); 3] =
    [("m", &[("a", 0)]), ("k", &[("a", 1), ("b", 0)]), ("n", &[("b", 1)])];

#[derive(Debug, Deserialize)]
struct Product {
    placements: [Along; 2],
    unbacked: Vec<String>,
    hints: HashMap<String, usize>,
    runs: Vec<Sizes>,
}

#[derive(Debug, Deserialize)]
struct Sizes {
    mkn: [usize; 3],
}

/// Whether every axis can be used as it is, or after a slice. Both operands must cut `k` in one order.
fn can_stay([Along(a), Along(b)]: &[Along; 2]) -> bool {
    let fits = |pair| matches!(pair, (On::Replicate, _) | (_, On::Replicate) | (On::Shard(1), On::Shard(0)));
    let cutters =
        |along: &[On], dim| Vec::from_iter((0..along.len()).filter(|&axis| along[axis] == On::Shard(dim)));
    let (of_a, of_b) = (cutters(a, 1), cutters(b, 0));
    a.iter().copied().zip(b.iter().copied()).all(fits) && (of_a.starts_with(&of_b) || of_b.starts_with(&of_a))
}

fn check(job: &Job, Case { id, given, .. }: &Case<Product>) -> Outcome {
    let mut step = job.step(Tensor::matmul).names(["a", "b"]).keep_pending();
    for (at, (name, dims)) in
        SIZES.iter().enumerate().filter(|(_, (name, _))| given.unbacked.iter().any(|n| n == name))
    {
        let hint = given.hints.get(*name).copied();
        let size = Size::new(
            *name,
            0..=given.runs.iter().map(|run| run.mkn[at]).chain(hint).chain([8]).max().unwrap(),
        );
        let size = hint.into_iter().fold(size, Size::hint);
        step = dims.iter().fold(step, |step, (operand, dim)| step.vary(operand, *dim, &size));
    }
    let (mut rng, mut compiles) = (Rng::with_seed(*id), 0);
    for (position, &Sizes { mkn: [m, k, n] }) in given.runs.iter().enumerate() {
        let [a, b] = [[m, k], [k, n]].map(|shape| random(&shape, DType::F32, &mut rng));
        let (left, right) = (
            a.spread(job, &given.placements[0].0, &mut rng)?,
            b.spread(job, &given.placements[1].0, &mut rng)?,
        );
        if position == 0 {
            let plan = step.plan(&left, &right)?.to_string();
            assert_eq!(collectives(&plan).is_empty(), can_stay(&given.placements), "{plan}");
        }
        let before = job.usage().compiles;
        let product = step.run(&left, &right)?;
        compiles += job.usage().compiles - before;
        let [a, b] = [a, b].map(|values| values.numbers.into_dimensionality::<Ix2>().unwrap());
        Values::gather(&product)?
            .check(&Values { dtype: DType::F32, numbers: a.dot(&b).into_dyn() }, f64::MIN_POSITIVE)?;
    }
    assert_eq!(compiles, 1);
    Ok(())
}

#[test]
fn oracle_products_of_unbacked_sizes_compile_once_and_are_right_at_each() {
    run(Device::Cpu, &read("unbacked.jsonl"), check);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_products_of_unbacked_sizes() {
    let cases: Vec<_> = read("unbacked.jsonl").into_iter().step_by(97).collect();
    run(Device::Cuda, &cases, check);
}
