//! Training a user's own struct through the public API.

mod checkpoints;
mod context;
mod intermediates;
mod memory;
mod optimizers;
mod passes;
mod pipelines;
mod plans;

use std::process::Command;

use shardstep::{Array, Job, Tensor, Tree};

use crate::support::{example, output_of};

#[derive(Tree)]
struct Mlp<T = Tensor> {
    up: T,
    down: T,
}

impl Mlp {
    fn new() -> Self {
        Mlp { up: Tensor::randn([5, 7]), down: Tensor::randn([7, 3]) }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        x.matmul(self.up).tanh().matmul(self.down)
    }
}

fn split_mlp(job: &Job, seed: u64) -> shardstep::Result<Mlp<Array>> {
    job.create(Mlp::new).shard("up", 1, "tp").shard("down", 0, "tp").init(seed)
}

fn values(array: &Array) -> Vec<f32> {
    array.gather().unwrap().into_iter().collect()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32]) {
    let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * b.abs().max(1.0);
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_near),
        "{found:?}, not {expected:?}"
    );
}

#[test]
fn the_example_learns_and_resumes_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let run = |name: &str, steps: &str| {
        output_of(Command::new(example("train")).arg(folder.path().join(name)).arg(steps))
    };
    let unbroken = run("unbroken", "200");
    assert_eq!(run("broken", "120") + &run("broken", "200"), unbroken);
    let losses: Vec<f32> =
        unbroken.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(losses.len() == 4 && losses[3] < losses[0] / 2.0, "{unbroken}");
}

#[cfg(feature = "mpi")]
#[test]
fn optimizers_and_passes_work_under_mpirun() {
    use crate::support::{on, under_mpirun};
    let all = [optimizers::BEHAVIOURS, passes::BEHAVIOURS].concat();
    under_mpirun(2, || on(shardstep::Device::Cpu, "tp=2", |job| all.iter().try_for_each(|check| check(job))));
}
