//! Spans for Perfetto, and ranges for NVIDIA's profilers.

use std::fs;

use serde_json::Value;
use shardstep::{Device, Job, Tensor};

use crate::{
    calls::{by_rows, counting, total},
    program,
    support::{self, Outcome, assert_fails, compile_library},
};

on_each_device!(a_timeline_has_every_ranks_spans, nvtx_ranges_name_the_ops);

fn three_calls(job: &Job) -> Outcome {
    let x = by_rows(job, &counting(2, 2, 0.0))?;
    let mut step = job.step(|x: &Tensor| total(x.sin().exp()));
    Ok((0..3).try_for_each(|_| step.run(&x).map(drop))?)
}

fn a_timeline_has_every_ranks_spans(device: Device) {
    program::main(|file| support::job(device, "tp=2").trace(file).run(three_calls));
    let folder = tempfile::tempdir().unwrap();
    for processes in [None, cfg!(feature = "mpi").then_some(2)] {
        let file = folder.path().join(format!("{processes:?}.json"));
        program::start(program::command(processes), file.to_str().unwrap()).finish().assert_success();
        let timeline: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        for rank in 0..2 {
            let events =
                timeline["traceEvents"].as_array().unwrap().iter().filter(|event| event["pid"] == rank);
            let named = |name: &str| events.clone().filter(|event| event["name"] == name).collect::<Vec<_>>();
            // On a GPU, a collective is enqueued once, into its graph.
            let (captures, collectives) = if device == Device::Cuda { (1, 1) } else { (0, 3) };
            let counts = [
                ("plan", 1),
                ("compile", 1),
                ("capture", captures),
                ("replay", 3),
                ("collective", collectives),
            ];
            for (name, count) in counts {
                let spans = named(name);
                assert_eq!(spans.len(), count, "{name}");
                let is_whole = |span: &&Value| {
                    span["args"]["rank"] == ["0", "1"][rank] && span["dur"].as_f64() > Some(0.0)
                };
                assert!(spans.iter().all(is_whole), "{spans:?}");
            }
            assert!(
                named("collective")[0]["args"]["op"]
                    .as_str()
                    .unwrap()
                    .starts_with("the all-reduce of `sum` at")
            );
            assert_eq!(named("process_name")[0]["args"]["name"], format!("rank {rank}"));
        }
    }
}

#[test]
fn a_failed_job_leaves_a_timeline_and_a_bad_path_stops_it_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("timeline.json");
    let fail = |job: &Job| -> Outcome { three_calls(job).and(Err("the disk is full".into())) };
    assert_fails(support::job(Device::Cpu, "tp=2").trace(&file).run(fail), &["the disk is full"]);
    let timeline: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert!(timeline["traceEvents"].as_array().unwrap().iter().any(|event| event["name"] == "process_name"));
    assert_fails(
        support::job(Device::Cpu, "tp=2").trace(folder.path()).run(fail),
        &["cannot write the timeline"],
    );
}

/// A profiler, as NVTX loads one, that prints each range. The numbers are those of `nvtxTypes.h`.
const PROFILER: &str = r#"
#include <stdio.h>
struct Callbacks { size_t size; int (*functions)(int module, void ****table, unsigned *count); };
static int push(const char *name) { printf("push %s\n", name); return 0; }
static int pop(void) { printf("pop\n"); return 0; }
int InitializeInjectionNvtx2(const struct Callbacks *(*exports)(unsigned)) {
    void ***table;
    unsigned count;
    exports(1)->functions(1, &table, &count);
    *table[9] = push;
    *table[11] = pop;
    return 1;
}
"#;

fn nvtx_ranges_name_the_ops(device: Device) {
    program::main(|_| support::job(device, "tp=2").run(three_calls));
    let folder = tempfile::tempdir().unwrap();
    let profiler = folder.path().join("profiler.so");
    compile_library(PROFILER, &profiler);
    let mut command = program::command(None);
    command.env("NVTX_INJECTION64_PATH", &profiler);
    let ended = program::start(command, "").finish();
    ended.assert_success();
    for name in ["push step 1 (", "push sin, exp, sum at tests/", "push the all-reduce of `sum` at tests/"] {
        assert!(ended.stdout.contains(name), "no {name:?} in {}", ended.stdout);
    }
    assert_eq!(ended.stdout.matches("push ").count(), ended.stdout.matches("pop\n").count());
}
