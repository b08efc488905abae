//! Every op gives PyTorch's results, however its inputs are sharded.

mod cases;
mod gradients;
mod limits;
mod scatters;

use std::sync::LazyLock;

use cases::Case;
use fastrand::Rng;
use shardstep::{Array, Device, Job, Size, Tensor, scope};

#[cfg(feature = "mpi")]
use crate::support::under_mpirun;
use crate::{
    sharding::values::{Splits, Values, all_splits},
    support::{Outcome, on, oracle},
};

static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| cases::load(&oracle().join("ops")));
/// Those of convolutions, sorting and the other ops that the oracle lacks.
static FURTHER: LazyLock<Vec<Case>> = LazyLock::new(|| cases::load("tests/torch/ops".as_ref()));

/// Trials share steps, since the kernels of one step are compiled in parallel.
const TRIALS_PER_STEP: usize = 48;

/// How much of the oracle a job runs.
#[derive(Clone, Copy)]
struct Coverage {
    cases: &'static [Case],
    /// The most ways in which a case is sharded. If it has more, they are drawn at random.
    shardings: usize,
    /// One case in this many is run.
    stride: usize,
    /// Whether the inputs' sizes are unknown when the step is compiled.
    unbacked: bool,
    /// Whether the gradients are checked, instead of the results.
    backward: bool,
}

impl Coverage {
    fn shardings(shardings: usize) -> Self {
        Coverage { cases: &CASES, shardings, stride: 1, unbacked: false, backward: false }
    }

    fn further(shardings: usize) -> Self {
        Coverage { cases: &FURTHER, ..Self::shardings(shardings) }
    }

    fn backward(self) -> Self {
        Coverage { backward: true, ..self }
    }

    fn unbacked(self) -> Self {
        Coverage { unbacked: true, ..self }
    }
}

/// A case, with the splits of each input.
struct Trial {
    case: &'static Case,
    splits: Vec<Splits>,
}

impl Trial {
    /// Up to `most` trials of `case`, of which the one that splits nothing is the last to be chosen.
    fn draw(case: &'static Case, job: &Job, most: usize, rng: &mut Rng) -> Vec<Trial> {
        let choices: Vec<_> = case.inputs.iter().map(|input| all_splits(input.numbers.ndim(), job)).collect();
        let mut numbers: Vec<_> = (0..choices.iter().map(Vec::len).product()).collect();
        rng.shuffle(&mut numbers[1..]);
        let trial = |mut number: usize| {
            let digit = |choices: &Vec<Splits>| {
                let chosen = choices[number % choices.len()].clone();
                number /= choices.len();
                chosen
            };
            Trial { case, splits: choices.iter().map(digit).collect() }
        };
        numbers.into_iter().rev().take(most).map(trial).collect()
    }

    fn inputs(&self, job: &Job, backward: bool) -> Outcome<Vec<Array>> {
        let inputs =
            self.case.inputs.iter().zip(&self.splits).map(|(input, splits)| input.place(job, splits));
        let upstream = self.case.grad_output.iter().filter(|_| backward);
        inputs.chain(upstream.map(|values| values.place(job, &Splits::new()))).collect()
    }

    /// The input, the dimension and the size of each extent that can be unbacked. Equal ones share a size.
    fn varied(&self) -> impl Iterator<Item = (usize, usize, Size)> {
        self.case.inputs.iter().enumerate().flat_map(move |(input, values)| {
            let extents = values.numbers.shape().iter().copied().enumerate();
            let varied = extents.filter(move |&(dim, extent)| extent != 1 && self.case.may_vary(input, dim));
            varied.map(move |(dim, extent)| (input, dim, Size::new(format!("n{extent}"), 0..=extent + 3)))
        })
    }
}

fn run(job: &Job, trials: &[Trial], Coverage { unbacked, backward, .. }: Coverage) -> Outcome {
    let cases: Vec<_> = trials.iter().map(|trial| trial.case).collect();
    let apply = move |inputs: &Vec<Vec<Tensor>>| -> Vec<_> {
        let one = |case: &Case, inputs: &[Tensor]| match inputs.split_last() {
            Some((upstream, inputs)) if backward => case.gradients(inputs, *upstream),
            _ => case.apply(inputs),
        };
        cases.iter().zip(inputs).map(|(case, inputs)| scope(&case.name, || one(case, inputs))).collect()
    };
    let mut step = job.step(apply).names(["trials"]);
    for (position, trial) in trials.iter().enumerate().filter(|_| unbacked) {
        for (input, dim, size) in trial.varied() {
            step = step.vary(&format!("trials.{position}.{input}"), dim, &size);
        }
    }
    let inputs = trials.iter().map(|trial| trial.inputs(job, backward)).collect::<Outcome<Vec<_>>>()?;
    for (Trial { case, splits }, outputs) in trials.iter().zip(step.run(&inputs)?) {
        let wanted: Vec<_> = if backward {
            case.grad_inputs.iter().flatten().collect()
        } else {
            case.outputs.iter().collect()
        };
        for (output, want) in outputs.iter().zip(wanted) {
            let checked = Values::gather(output)?.check(want, case.tol);
            checked.map_err(|problem| format!("{}, split {splits:?}: {problem}", case.name))?;
        }
    }
    Ok(())
}

fn check(device: Device, mesh: &str, coverage: Coverage) {
    on(device, mesh, |job| {
        let mut rng = Rng::with_seed(mesh.bytes().map(u64::from).sum());
        let cases = coverage
            .cases
            .iter()
            .filter(|case| !coverage.backward || case.grad_output.is_some())
            .step_by(coverage.stride);
        let trials: Vec<_> =
            cases.flat_map(|case| Trial::draw(case, job, coverage.shardings, &mut rng)).collect();
        trials.chunks(TRIALS_PER_STEP).try_for_each(|trials| run(job, trials, coverage))
    });
}

#[test]
fn oracle_cases_pass_unsharded() {
    check(Device::Cpu, "a=1", Coverage::shardings(1));
    check(Device::Cpu, "a=1", Coverage::shardings(1).unbacked());
}

#[test]
fn oracle_cases_pass_in_every_sharding_over_one_axis() {
    check(Device::Cpu, "a=2", Coverage::shardings(usize::MAX));
    check(Device::Cpu, "a=3", Coverage::shardings(4));
    check(Device::Cpu, "a=4", Coverage::shardings(4));
}

#[test]
fn oracle_cases_pass_over_several_axes() {
    check(Device::Cpu, "a=2,b=2", Coverage::shardings(6));
    check(Device::Cpu, "a=2,b=1,c=3", Coverage::shardings(2));
}

#[test]
fn oracle_cases_pass_sharded_along_unbacked_sizes() {
    check(Device::Cpu, "a=3", Coverage::shardings(4).unbacked());
    check(Device::Cpu, "a=2,b=2", Coverage::shardings(2).unbacked());
}

#[test]
fn oracle_gradients_pass_unsharded_and_sharded() {
    for (mesh, shardings) in [("a=1", 1), ("a=2", 8), ("a=3", 2), ("a=2,b=2", 3)] {
        check(Device::Cpu, mesh, Coverage::shardings(shardings).backward());
    }
}

#[test]
fn further_cases_pass_unsharded_and_sharded() {
    for (mesh, shardings) in [("a=1", 1), ("a=2", 25), ("a=3", 4), ("a=2,b=2", 6), ("a=3,b=2", 2)] {
        check(Device::Cpu, mesh, Coverage::further(shardings));
    }
}

#[test]
fn further_gradients_pass_unsharded_and_sharded() {
    for (mesh, shardings) in [("a=1", 1), ("a=2", 8), ("a=3", 3), ("a=2,b=2", 3)] {
        check(Device::Cpu, mesh, Coverage::further(shardings).backward());
    }
}

#[test]
fn further_cases_pass_along_unbacked_sizes() {
    for (mesh, shardings) in [("a=1", 1), ("a=3", 4), ("a=2,b=2", 2)] {
        check(Device::Cpu, mesh, Coverage::further(shardings).unbacked());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn further_cases_pass_on_two_gpu_threads() {
    check(Device::Cuda, "a=2", Coverage::further(1).unbacked());
}

#[test]
#[ignore = "needs a GPU"]
fn further_gradients_pass_on_a_gpu() {
    check(Device::Cuda, "a=1", Coverage::further(1).backward());
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gradients_pass_on_two_gpu_threads() {
    check(Device::Cuda, "a=2", Coverage::shardings(1).backward());
}

#[test]
#[cfg(feature = "mpi")]
fn oracle_cases_pass_under_mpirun() {
    under_mpirun(4, || {
        check(Device::Cpu, "a=4", Coverage::shardings(2));
        check(Device::Cpu, "a=2,b=2", Coverage::shardings(1).unbacked());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_cases_pass_on_one_gpu() {
    check(Device::Cuda, "a=1", Coverage::shardings(1));
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_cases_pass_on_two_gpu_threads() {
    check(Device::Cuda, "a=2", Coverage::shardings(1).unbacked());
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_cases_pass_on_four_gpu_threads() {
    check(Device::Cuda, "a=2,b=2", Coverage::shardings(1));
}

/// NCCL is slow where ranks share a GPU, so it gets a sample of the cases.
#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "mpi")]
fn oracle_cases_pass_on_gpus_under_mpirun() {
    under_mpirun(2, || {
        check(Device::Cuda, "a=2", Coverage { stride: 4, ..Coverage::shardings(1) }.unbacked())
    });
    under_mpirun(4, || check(Device::Cuda, "a=4", Coverage { stride: 7, ..Coverage::shardings(1) }));
}
