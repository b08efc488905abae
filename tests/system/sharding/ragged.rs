//! Selections whose rows stay on the ranks that had them.

use shardstep::{
    Array, DType, Device, Job, Keep, Size, Tensor,
    ndarray::{Array1, ArrayD},
};

use crate::support::{Outcome, collectives, counting, on};

/// Long enough that moving rows costs more than any number of small collectives.
const WIDTH: usize = 100_000;
const ROWS: usize = 23;

fn is_ragged(plan: &str) -> bool {
    plan.contains(" at 1 of ")
}

/// Every way in which the selected rows can be needed elsewhere.
fn uses(x: &Tensor, weight: &Tensor, mask: Tensor) -> Vec<Tensor> {
    let rows = x.filter(0, mask, None).shard(0, "a");
    let few = rows.narrow(1, 0, 6);
    let again = rows.filter(0, few.narrow(1, 0, 1).squeeze(1).gt(2), None);
    let loss = rows.matmul(*weight).shard(0, "a").square().sum(..) + again.sum(..);
    let mut all = vec![
        few * 2.0,
        again.narrow(1, 0, 5),
        few.replicate("a").cumsum(0),
        few.shard(1, "a") - few.max(Keep(0)),
        few.shard(1, "a").matmul(weight.narrow(0, 0, 6)).shard(0, "a"),
        (few + Tensor::arange(few.dim(0)).unsqueeze(1)).shift(0, 1),
        Tensor::cat([few, few], 0),
        few.reshape([few.dim(0) * 6]),
        few.matmul(few.transpose(0, 1)),
    ];
    all.extend(loss.grad(&vec![*x, *weight]));
    all
}

fn results(job: &Job) -> Outcome<Vec<ArrayD<f32>>> {
    let x = job
        .array(&(counting(ROWS, WIDTH) % 7.0 * counting(ROWS, 1).mapv(|row| row % 3.0) % 5.0), &[(0, "a")])?;
    let weight = job.array(&counting(WIDTH, 2).mapv(|at| f32::from(at < 9.0)), &[])?;
    let masks: [fn(usize) -> bool; 6] =
        [|_| true, |_| false, |row| row == 9, |row| row < 8, |row| row > 20, |row| row % 3 != 1];
    let (mut step, mut all) = (job.step(uses), Vec::new());
    let masks = masks.map(|is_kept| Array1::from_iter((0..ROWS).map(is_kept)));
    let plan = step.plan(&x, &weight, &masks[0])?.to_string();
    assert!(is_ragged(&plan) || job.axis_size("a") == Some(1), "{plan}");
    for mask in &masks {
        all.extend(step.run(&x, &weight, mask)?.iter().map(Array::gather).collect::<Result<Vec<_>, _>>()?);
    }
    Ok(all)
}

fn check(device: Device, meshes: &[&str]) {
    let unsplit = on(Device::Cpu, "a=1", results);
    for mesh in meshes {
        for (at, (found, alone)) in on(device, mesh, results).iter().zip(&unsplit).enumerate() {
            assert!(found == alone, "result {at} on {mesh} is {found}, not {alone}");
        }
    }
}

#[test]
fn ragged_rows_give_the_results_of_one_rank() {
    check(Device::Cpu, &["a=2", "a=3", "a=5", "a=2,b=2"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ragged_rows_on_threads() {
    check(Device::Cuda, &["a=3"]);
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::{job, under_mpirun};

    fn check_processes(device: Device, peer_memory: &[bool]) {
        under_mpirun(2, || {
            let unsplit = on(Device::Cpu, "a=1,b=2", results);
            for &peer_memory in peer_memory {
                assert!(job(device, "a=2").peer_memory(peer_memory).run(results).unwrap() == unsplit);
            }
        });
    }

    #[test]
    fn ragged_rows() {
        check_processes(Device::Cpu, &[false]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_ragged_rows_with_nccl_and_with_peer_memory() {
        check_processes(Device::Cuda, &[false, true]);
    }
}

#[test]
fn rows_stay_ragged_unless_evening_them_out_saves_more_work_than_it_costs() {
    let plan = |outputs: usize, bound: Option<Size>| {
        on(Device::Cpu, "a=4", |job| {
            let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32);
            let new = || (zeros(&[1 << 16, 1024]), zeros(&[1024, outputs]), zeros(&[1 << 16]).gt(0));
            let (x, weight, mask) = job.create(new).shard("0", 0, "a").shapes()?;
            let bound = bound.clone();
            let step = job.step(move |x: &Tensor, weight: &Tensor, mask: &Tensor| {
                x.filter(0, *mask, bound.as_ref()).matmul(*weight).shard(0, "a").tanh().sum(..)
            });
            Ok(step.plan(&x, &weight, &mask)?.to_string())
        })
    };
    let few = || Some(Size::new("few", 0..=4096));
    for plan in [plan(8192, None), plan(8, few())] {
        assert!(is_ragged(&plan) && collectives(&plan).len() == 1, "{plan}");
    }
    // All of the few rows may lie on one rank.
    let plan = plan(8192, few());
    assert!(!is_ragged(&plan), "{plan}");
}

#[test]
fn only_live_rows_travel_on_the_cpu() {
    on(Device::Cpu, "a=2", |job| {
        let x = job.array(&counting(ROWS, WIDTH), &[(0, "a")])?;
        let mut step =
            job.step(|x: &Tensor, mask: Tensor| x.filter(0, mask, None).shard(0, "a").replicate("a"));
        for count in [0, 3] {
            let before = job.usage().sent_bytes;
            step.run(&x, &Array1::from_iter((0..ROWS).map(|row| row < count)))?;
            let rows = if job.rank() == 0 { count } else { 0 };
            assert_eq!(job.usage().sent_bytes - before, (rows * WIDTH * size_of::<f32>()) as u64);
        }
        Ok(())
    });
}
