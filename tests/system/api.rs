//! The public API, used as a program would use it.

mod files;
mod random;
mod ranks;
mod steps;

use std::process::Command;

use shardstep::{Array, Device, Job, Tensor, Tree, ndarray::Array2};

use crate::support::{Outcome, counting, example, on, output_of};

/// Even, uneven and empty shards, and replication over a second axis.
const MESHES: [&str; 3] = ["tp=1", "tp=3", "dp=2,tp=2"];

/// What must hold in any job whose mesh has a `tp` axis.
const CHECKS: [fn(&Job) -> Outcome; 8] = [
    steps::arrays_round_trip,
    steps::an_mlp_matches_ndarray,
    steps::updates_happen_in_place,
    steps::sizes_vary_without_compiling,
    steps::plain_values_select_variants,
    steps::results_feed_later_calls,
    files::saved_trees_load_on_other_placements,
    ranks::the_first_rank_shares_its_result,
];

#[derive(Tree)]
struct Mlp<T = Tensor> {
    up: T,
    down: T,
}

impl Mlp {
    fn new() -> Self {
        Mlp { up: Tensor::randn([6, 10]), down: Tensor::randn([10, 6]) }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        x.matmul(self.up).relu().matmul(self.down)
    }
}

fn sharded_mlp(job: &Job, seed: u64) -> shardstep::Result<Mlp<Array>> {
    job.create(Mlp::new).shard("up", 1, "tp").shard("down", 0, "tp").init(seed)
}

fn matrix(array: &Array) -> Array2<f32> {
    array.gather().unwrap().into_dimensionality().unwrap()
}

fn run_checks(device: Device, mesh: &str) {
    on(device, mesh, |job| CHECKS.iter().try_for_each(|check| check(job)));
}

#[test]
fn works_on_threads() {
    MESHES.iter().for_each(|mesh| run_checks(Device::Cpu, mesh));
}

#[test]
#[ignore = "needs a GPU"]
fn works_on_gpu_threads() {
    MESHES.iter().for_each(|mesh| run_checks(Device::Cuda, mesh));
}

#[test]
#[cfg(feature = "mpi")]
fn works_under_mpirun() {
    crate::support::under_mpirun(4, || run_checks(Device::Cpu, "dp=2,tp=*"));
}

/// The number that the example prints, after checking its plan.
fn result_of_example(command: &mut Command) -> f32 {
    let printed = output_of(command);
    assert_eq!(printed.matches("all-reduce over tp").count(), 1, "{printed}");
    assert!(!printed.contains("moves input"), "{printed}");
    printed.split_once("sum of squares: ").unwrap().1.trim().parse().unwrap()
}

/// What the example should print, from ndarray's arithmetic on unsharded weights.
fn check_example(command: &mut Command) {
    let new = || Mlp { up: Tensor::randn([64, 256]) * 0.1, down: Tensor::randn([256, 64]) * 0.1 };

    let (up, down) = on(Device::Cpu, "tp=1", |job| {
        let Mlp { up, down } = job.create(new).init(42)?;
        Ok((matrix(&up), matrix(&down)))
    });
    let x = Array2::from_shape_fn((4, 64), |(row, column)| ((row + column) as f32).sin());
    let expected = x.dot(&up).mapv(|value| value.max(0.0)).dot(&down).pow2().sum();
    let printed = result_of_example(command);
    assert!((printed / expected - 1.0).abs() < 1e-4, "{printed} is not {expected}");
}

#[test]
fn the_example_runs_on_threads() {
    check_example(&mut Command::new(example("mlp")));
}

#[test]
#[cfg(feature = "mpi")]
fn the_example_runs_under_mpirun() {
    check_example(&mut crate::support::mpirun(4, example("mlp")));
}
