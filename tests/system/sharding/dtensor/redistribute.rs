use fastrand::Rng;
use serde::Deserialize;
use serde_json::Value;
use shardstep::{DType, Device, Job, Tensor};

use super::{Along, Case, assert_no_more_bytes, counted, read, run};
use crate::{
    sharding::{
        spread::{placement, random},
        values::Values,
    },
    support::Outcome,
};

#[derive(Debug, Deserialize)]
struct Move {
    shape: Vec<usize>,
    elem_bytes: usize,
    src: Along,
    dst: Along,
    min_total_bytes: Option<u64>,
}

/// Gives the bytes that this rank sent.
fn check(job: &Job, Case { id, given, .. }: &Case<Move>) -> Outcome<u64> {
    let mut rng = Rng::with_seed(*id);
    let dtype =
        [DType::BF16, DType::F32, DType::F64].into_iter().find(|dtype| dtype.bytes() == given.elem_bytes);
    let values = random(&given.shape, dtype.unwrap(), &mut rng);
    let (source, target) = (values.spread(job, &given.src.0, &mut rng)?, placement(job, &given.dst.0));
    let mut step = job.step(move |x: &Tensor| x.place(&target));
    let plan: Value = serde_json::from_str(&step.plan(&source)?.to_json())?;
    let (moved, sent) = counted(job, || step.run(&source))?;
    assert_eq!(moved.placement(), values.spread(job, &given.dst.0, &mut rng)?.placement());
    let priced =
        plan["collectives"].as_array().unwrap().iter().map(|step| step["moved_bytes"].as_u64().unwrap());
    assert!(sent <= priced.sum(), "case {id} sends {sent} bytes, more than it was priced at: {plan}");

    // A gather reads one replica of each shard, so the copies on all ranks are compared.
    let everywhere = job.step(|x: &Tensor| x.place(&[])).run(&moved)?;
    Values::gather(&everywhere)?.check(&values, f64::MIN_POSITIVE)?;
    Values::gather(&moved)?.check(&values, f64::MIN_POSITIVE)?;
    Ok(sent)
}

#[test]
fn oracle_reshards_are_right_and_send_next_to_the_least() {
    let cases = read::<Move>("redistribute.jsonl");
    let sent = run(Device::Cpu, &cases, check);
    assert_no_more_bytes(&cases, &sent);
    let bounded = cases
        .iter()
        .zip(&sent)
        .filter_map(|(case, sent)| Some((sent.iter().sum::<u64>(), case.given.min_total_bytes?)));
    let (total, least) = bounded.fold((0, 0), |(total, least), (sent, bound)| (total + sent, least + bound));
    println!("{total} bytes, against a lower bound of {least}");
    assert!((least..=least * 11 / 10).contains(&total));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_reshards_are_right() {
    let mut cases = read::<Move>("redistribute.jsonl");
    cases.retain(|case| case.mesh.len() == 2 && case.mesh.iter().product::<usize>() == 4 && case.id % 5 == 0);
    assert!(!run(Device::Cuda, &cases, check).is_empty());
}
