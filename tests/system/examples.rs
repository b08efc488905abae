//! The examples print what their twins in PyTorch print, on several meshes, in about as few lines.

use std::{fs, process::Command};

use crate::support::{example, output_of};

fn numbers(text: &str) -> Vec<f64> {
    text.split(|c: char| c.is_whitespace() || "[],".contains(c))
        .filter_map(|word| word.parse().ok())
        .collect()
}

#[track_caller]
fn check(name: &str, command: &mut Command) {
    let printed = output_of(command);
    let expected = fs::read_to_string(format!("tests/torch/examples/{name}.txt")).unwrap();
    let (found, wanted) = (numbers(&printed), numbers(&expected));
    let is_close = |(found, wanted): (&f64, &f64)| (found - wanted).abs() < 3e-4;
    let agrees = !wanted.is_empty() && found.len() == wanted.len() && found.iter().zip(&wanted).all(is_close);
    assert!(agrees, "{command:?} printed\n{printed}and not\n{expected}");
}

fn on_meshes(name: &str, meshes: &[&str]) {
    for mesh in meshes {
        check(name, Command::new(example(name)).arg(mesh).env("CUDA_VISIBLE_DEVICES", ""));
    }
}

#[test]
#[cfg(feature = "hub")]
fn encoder() {
    on_meshes("encoder", &["dp=1,tp=1", "dp=2,tp=2", "dp=1,tp=5"]);
}

#[test]
#[cfg(feature = "hub")]
fn resnet() {
    on_meshes("resnet", &["dp=1,rows=1", "dp=2,rows=2", "dp=1,rows=3"]);
}

#[test]
#[cfg(feature = "hub")]
fn dpo() {
    on_meshes("dpo", &["tp=1", "tp=3", "fsdp=2"]);
}

#[test]
fn cg() {
    on_meshes("cg", &["rows=1,cols=1", "rows=2,cols=2", "rows=5,cols=1"]);
}

#[test]
fn recommender() {
    on_meshes("recommender", &["dp=1,mp=1", "dp=2,mp=2", "dp=1,mp=7"]);
}

#[test]
fn custom_kernel() {
    on_meshes("custom_kernel", &["dp=2", "dp=3,other=2"]);
}

#[test]
#[cfg(feature = "mpi")]
fn examples_run_under_mpirun() {
    for name in ["cg", "recommender", "custom_kernel"] {
        check(name, crate::support::mpirun(4, example(name)).env("CUDA_VISIBLE_DEVICES", ""));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn examples_run_on_gpu_threads() {
    for (name, mesh) in [("cg", "rows=2,cols=1"), ("recommender", "dp=1,mp=2"), ("custom_kernel", "dp=2")] {
        check(name, Command::new(example(name)).arg(mesh));
    }
}

/// Empty lines and comments do not count.
#[test]
fn no_example_is_much_longer_than_its_twin() {
    let lines = |path: String| {
        let text = fs::read_to_string(path).unwrap();
        let is_comment = |line: &str| ["//", "# ", "\"\"\""].iter().any(|start| line.starts_with(start));
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !is_comment(line)).count()
    };
    let counts = ["encoder", "resnet", "cg", "recommender", "dpo", "custom_kernel"]
        .map(|name| (name, lines(format!("examples/{name}.rs")), lines(format!("examples/twins/{name}.py"))));
    assert!(counts.iter().all(|(_, own, twin)| own * 5 <= twin * 6), "{counts:?}");
}
