//! The debug mode names the first op that goes wrong.

use std::{fs, path::Path};

use serde_json::Value;
use shardstep::{Check, Device, Job, Size, Tensor, ndarray::ArrayViewMutD};

use crate::{
    calls::{by_rows, counting, total},
    support::{self, Outcome, assert_fails},
};

on_each_device!(
    the_first_nan_is_named,
    the_first_replicas_that_differ_are_named,
    the_first_difference_between_runs_is_named
);

fn debug<T: Send>(
    device: Device,
    check: Check,
    work: impl Fn(&Job) -> Outcome<T> + Sync,
) -> shardstep::Result<T> {
    support::job(device, "tp=2").debug(check).run(work)
}

fn the_first_nan_is_named(device: Device) {
    const LINE: u32 = line!() + 3;
    fn function(x: Tensor) -> Tensor {
        let shifted = 4.0 - x;
        let roots = shifted.sqrt();
        total(roots.exp())
    }
    let run = |first: f32| {
        debug(device, Check::Values, move |job| {
            let mut step = job.step(function).names(["x"]);
            step.run(&by_rows(job, &counting(2, 2, 0.0))?)?;
            Ok(step.run(&by_rows(job, &counting(2, 2, first))?)?.item::<f32>()?)
        })
    };
    let expected = counting(2, 2, 1.0).mapv(|x| (4.0 - x).sqrt().exp()).sum();
    assert!((run(1.0).unwrap() - expected).abs() < 1e-4);
    assert_fails(
        run(2.0),
        &["step 1", "call 2", &format!("`sqrt` at {}:{LINE}:", file!()), "a NaN on rank 1"],
    );
    assert_fails(run(f32::NAN), &["the argument `x` has a NaN on rank 0"]);
}

fn the_first_replicas_that_differ_are_named(device: Device) {
    let result = debug(device, Check::Values, |job| {
        let rank = job.rank() as f32;
        let drift = move |mut values: ArrayViewMutD<f32>| {
            values += rank;
            Ok(())
        };
        // Local tensors differ by right.
        let mut step = job.step(move |x: Tensor| {
            let rows = &[(0, "tp")];
            total(x.local(rows).on_host(drift).global([2, 2], rows)).on_host(drift).exp()
        });
        Ok(step.run(&counting(2, 2, 0.0)).map(drop)?)
    });
    assert_fails(result, &["`on_host` at", "differs between its replicas on ranks 0 and 1"]);
}

fn the_first_difference_between_runs_is_named(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("hashes");
    let run = |check: fn(&Path) -> Check, limit: f64, calls: &'static [usize]| {
        debug(device, check(&file), move |job| {
            let step = job.step(move |x: Tensor| total(x.shard(0, "tp").sin().minimum(limit).cos()));
            let mut step = step.vary("0", 0, &Size::new("rows", 0..=4));
            Ok(calls.iter().try_for_each(|&rows| step.run(&counting(rows, 1, 0.0)).map(drop))?)
        })
    };
    let (record, compare) =
        (|path: &Path| Check::Record(path.into()), |path: &Path| Check::Compare(path.into()));
    assert_fails(run(compare, 1.0, &[1]), &["cannot use", "hashes", "No such file"]);
    run(record, 1.0, &[1, 4]).unwrap();
    run(compare, 1.0, &[1, 4]).unwrap();
    // Only sin(2) is above this limit.
    assert_fails(
        run(compare, 0.9, &[1, 4]),
        &["call 2", "`minimum` at", file!(), "differs on rank 1 from the run in"],
    );
    assert_fails(run(compare, 1.0, &[1, 4, 4]), &["call 3", "past the end"]);

    let text = fs::read_to_string(&file).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines[0], serde_json::json!({"shardstep_hashes": 1, "mesh": "tp=2"}));
    let hashes = &lines.iter().find(|line| line["op"] == "shard").unwrap()["hashes"];
    assert!(
        hashes[0] != "0000000000000000" && hashes[1] == "0000000000000000",
        "rank 1 has no row: {hashes}"
    );

    for (text, words) in [
        ("", "it is empty"),
        ("{\"shardstep_hashes\": 2}", "its version is 2"),
        (&text.replacen("tp=2", "tp=3", 1), "recorded on the mesh `tp=3`"),
        (&text.replacen("\"sin\"", "\"tanh\"", 1), "has `tanh`, in call 1 of step 1"),
        (&text[..60], "EOF"),
    ] {
        fs::write(&file, text).unwrap();
        assert_fails(run(compare, 1.0, &[1]), &[words]);
    }
}
