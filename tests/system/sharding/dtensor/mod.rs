//! Reshards and single ops, against what PyTorch's DTensor sends for them.

mod redistribute;
mod strategies;
mod unbacked;

use std::{collections::BTreeMap, fs, sync::Mutex};

use serde::{Deserialize, de::DeserializeOwned};
use shardstep::{Device, Job, Links, Reduce};

use super::spread::On;
use crate::support::{Outcome, job, oracle};

/// A placement for each mesh axis. A pending average is a pending sum of smaller parts.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Vec<String>")]
struct Along(Vec<On>);

impl From<Vec<String>> for Along {
    fn from(codes: Vec<String>) -> Self {
        let read = |code: &String| match &**code {
            "R" => On::Replicate,
            "Psum" | "Pavg" => On::Pending(Reduce::Sum),
            "Pmax" => On::Pending(Reduce::Max),
            _ => On::Shard(code.strip_prefix('S').unwrap().parse().unwrap()),
        };
        Along(codes.iter().map(read).collect())
    }
}

#[derive(Debug, Deserialize)]
struct Case<T> {
    id: u64,
    mesh: Vec<usize>,
    /// What each of DTensor's ranks sends, if `status` is `ok`.
    sent_bytes: Option<Vec<u64>>,
    status: Option<String>,
    #[serde(flatten)]
    given: T,
}

fn read<T: DeserializeOwned>(file: &str) -> Vec<Case<T>> {
    let lines = fs::read_to_string(oracle().join("dtensor").join(file)).unwrap();
    assert!(!lines.is_empty());
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs `check` on each case, with costs that count only bytes, and gives what it returned on each rank.
fn run<T: Sync, R: Send>(
    device: Device,
    cases: &[Case<T>],
    check: impl Fn(&Job, &Case<T>) -> Outcome<R> + Sync,
) -> Vec<Vec<R>> {
    let mut meshes = BTreeMap::<_, Vec<_>>::new();
    cases.iter().enumerate().for_each(|(at, case)| meshes.entry(&case.mesh).or_default().push(at));
    let results = Mutex::new(Vec::from_iter(cases.iter().map(|_| Vec::new())));
    for (sizes, positions) in meshes {
        let mesh =
            Vec::from_iter(sizes.iter().enumerate().map(|(axis, size)| format!("a{axis}={size}"))).join(",");
        let outcome = job(device, &mesh).links(Links::bytes_only()).run(|job| {
            for &at in &positions {
                let result =
                    check(job, &cases[at]).map_err(|error| format!("case {}: {error}", cases[at].id))?;
                results.lock().unwrap()[at].push(result);
            }
            Ok(())
        });
        outcome.unwrap();
    }
    results.into_inner().unwrap()
}

/// The result of `work`, and the bytes that this rank sent for it.
fn counted<T>(job: &Job, work: impl FnOnce() -> shardstep::Result<T>) -> Outcome<(T, u64)> {
    let before = job.usage().sent_bytes;
    let result = work()?;
    Ok((result, job.usage().sent_bytes - before))
}

/// Where DTensor is right, neither our busiest rank nor all together send more than its ranks do.
fn assert_no_more_bytes<T: std::fmt::Debug>(cases: &[Case<T>], sent: &[Vec<u64>]) {
    let measures = |bytes: &[u64]| [*bytes.iter().max().unwrap(), bytes.iter().sum()];
    let is_worse = |(case, ours): &(&Case<T>, &Vec<u64>)| {
        let theirs = case.sent_bytes.as_ref().filter(|_| case.status.as_deref() == Some("ok"));
        theirs.is_some_and(|theirs| measures(ours).iter().zip(measures(theirs)).any(|(&a, b)| a > b))
    };
    let worse: Vec<_> = cases.iter().zip(sent).filter(is_worse).map(|pair| format!("{pair:?}")).collect();
    assert!(worse.is_empty(), "{}", worse.join("\n"));
}
