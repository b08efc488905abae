//! Along a sharded dimension, ops exchange statistics or edges, and never their whole input.

use fastrand::Rng;
use serde_json::Value;
use shardstep::{
    DType, Device, Dim, Job, Keep, Launch, Size, Tensor,
    ndarray::{Array2, s},
};

use super::{spread::random, values::Values};
use crate::support::{Outcome, example, on, output_of};

const ROWS: usize = 64;
const WIDTH: usize = 256;

/// The bytes that the busiest rank moves for `f` of a matrix whose columns are cut among four ranks.
fn moved(f: fn(Tensor) -> Tensor) -> u64 {
    let plan = Launch::new("tp=4").plan(|job| {
        let x = job.create(|| Tensor::zeros([ROWS, WIDTH], DType::F32)).shard("*", 1, "tp").shapes()?;
        Ok(job.step(f).plan(&x)?.to_json())
    });
    let plan: Value = serde_json::from_str(&plan.unwrap()).unwrap();
    plan["collectives"].as_array().unwrap().iter().map(|step| step["moved_bytes"].as_u64().unwrap()).sum()
}

#[test]
fn reductions_exchange_a_few_numbers_a_row() {
    fn ones() -> Tensor {
        Tensor::ones([WIDTH], DType::F32)
    }
    let functions: [fn(Tensor) -> Tensor; 8] = [
        |x| x.softmax(1),
        |x| x.log_softmax(1),
        |x| x.rms_norm(ones(), 1e-5),
        |x| x.layer_norm(ones(), ones(), 1e-5),
        |x| x - x.mean(Keep(1)),
        |x| x.argmax(1),
        |x| x.cross_entropy(Tensor::arange(ROWS), None),
        |x| x.take(1, Tensor::arange(2)),
    ];
    for (number, function) in functions.into_iter().enumerate() {
        assert!(
            (1..=24 * ROWS as u64).contains(&moved(function)),
            "function {number} moves {}",
            moved(function)
        );
    }
}

#[test]
fn shifts_pads_and_slices_exchange_only_edges() {
    let column = (ROWS * size_of::<f32>()) as u64;
    assert_eq!(moved(|x| x.shift(1, 1)), column);
    assert_eq!(moved(|x| x.shift(1, -3)), 3 * column);
    assert_eq!(moved(|x| x.pad(1, 2, 2)), column);
    assert_eq!(moved(|x| x.narrow(1, 4, WIDTH - 4)), 3 * column);
    assert_eq!(moved(|x| x.shift(0, 1).pad(0, 1, 1).narrow(0, 3, 9)), 0);
}

/// One program serves all lengths and offsets, with uneven and empty shards.
fn check_windows(job: &Job) -> Outcome {
    let windows = |x: Tensor, by: Dim| {
        let rows = x.dim(0);
        vec![x.pad(0, by, 1), x.slice(0, by, rows, 2), x.shift(0, 2), x.shift(1, -1), x.reshape([rows * 40])]
    };
    let step = job.step(windows).names(["x", "by"]).vary("x", 0, &Size::new("rows", 0..=5000));
    let (mut step, compiles) = (step.size("by", &Size::new("by", 0..=3)), job.usage().compiles);
    for (rows, by) in [(23, 3), (4, 0), (0, 0), (1, 1), (700, 2)] {
        let values = random(&[rows, 40], DType::F64, &mut Rng::with_seed(rows as u64));
        let x = values.numbers.view().into_dimensionality::<shardstep::ndarray::Ix2>()?;
        let at =
            |row: Option<usize>, column| row.and_then(|row| x.get((row, column))).copied().unwrap_or(0.0);
        let wanted = [
            Array2::from_shape_fn((rows + by + 1, 40), |(row, column)| at(row.checked_sub(by), column))
                .into_dyn(),
            x.slice(s![by..;2, ..]).to_owned().into_dyn(),
            Array2::from_shape_fn((rows, 40), |(row, column)| at(row.checked_sub(2), column)).into_dyn(),
            Array2::from_shape_fn((rows, 40), |(row, column)| at(Some(row), column + 1)).into_dyn(),
            x.flatten().to_owned().into_dyn(),
        ];
        let array = values.place(job, &Vec::from_iter(job.axes().into_iter().map(|(axis, _)| (0, axis))))?;
        assert!(step.plan(&array, by)?.to_string().contains("exchange over"));
        for (found, numbers) in step.run(&array, by)?.iter().zip(wanted) {
            Values::gather(found)?.check(&Values { dtype: DType::F64, numbers }, 0.0)?;
        }
    }
    assert_eq!(job.usage().compiles, compiles + 1);
    Ok(())
}

#[test]
fn windows_of_unbacked_sizes_are_right() {
    ["a=3", "a=2,b=2"].into_iter().for_each(|mesh| on(Device::Cpu, mesh, check_windows));
    #[cfg(feature = "mpi")]
    assert!(output_of(&mut crate::support::mpirun(4, example("stencil"))).ends_with(&stencil_result()));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_windows_of_unbacked_sizes_are_right() {
    on(Device::Cuda, "a=3", check_windows);
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "mpi")]
fn gpu_windows_under_mpirun() {
    crate::support::under_mpirun(2, || on(Device::Cuda, "a=2", check_windows));
}

/// The example's last line, from plain loops.
fn stencil_result() -> String {
    let field =
        on(Device::Cpu, "a=1", |job| Ok(job.create(|| Tensor::randn([48, 48])).init(0)?.gather::<f64>()?));
    let (mut u, mut sweeps) = (field.into_dimensionality::<shardstep::ndarray::Ix2>().unwrap(), 0);
    let sweep = |u: Array2<f64>, _| {
        let at = |row: usize, column: usize| u.get((row, column)).unwrap_or(&0.0);
        let mean = |(r, c): (usize, usize)| {
            0.25 * (at(r.wrapping_sub(1), c) + at(r + 1, c) + at(r, c.wrapping_sub(1)) + at(r, c + 1))
        };
        Array2::from_shape_fn(u.dim(), mean)
    };
    loop {
        let next = (0..8).fold(u.clone(), sweep);
        let change = (&next - &u).abs().fold(0f64, |most, &x| most.max(x));
        (u, sweeps) = (next, sweeps + 8);
        if change <= 1e-3 {
            return format!("after {sweeps} sweeps, the field sums to {:.6}\n", u.sum());
        }
    }
}

#[test]
fn the_stencil_example_equals_plain_loops() {
    let printed = output_of(std::process::Command::new(example("stencil")).env("CUDA_VISIBLE_DEVICES", ""));
    assert!(printed.ends_with(&stencil_result()), "{printed}");
    let moves = crate::support::collectives(&printed);
    let edges =
        moves.iter().filter(|line| line.starts_with("exchange over") && line.ends_with(": 192 bytes,"));
    assert_eq!((edges.count(), moves.len()), (4, 5), "{printed}");
}
