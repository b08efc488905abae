//! A step keeps a plan for each interval of a size's range, where no one plan serves all of it.

use std::time::Duration;

use shardstep::{Device, Job, Launch, Links, Size, Step, Tensor, ndarray::Array2};

use crate::support::{Outcome, assert_fails, job, report};

const WIDTH: usize = 256;
const MOST_ROWS: usize = 4096;

/// Few rows should go to the weight, and the weight to many rows.
fn product(job: &Job, least_rows: usize) -> Step<(&'static Tensor, Tensor), Tensor> {
    let product = move |weight: &Tensor, x: Tensor| {
        (x.matmul(*weight) + x.narrow(0, 0, least_rows).sum(..) * 0.0).shard(0, "fsdp")
    };
    job.step(product).names(["weight", "x"]).vary("x", 0, &Size::new("rows", 1..=MOST_ROWS))
}

fn slow_links(launch: Launch) -> Launch {
    launch.links(Links::new().axis("fsdp", Duration::from_micros(5), 1e9))
}

fn arguments(job: &Job, rows: usize) -> Outcome<([shardstep::Array; 2], Array2<f32>)> {
    let weight = Array2::from_shape_fn((WIDTH, WIDTH), |(row, column)| ((row + 2 * column) % 5) as f32);
    let x = Array2::from_shape_fn((rows, WIDTH), |(row, column)| ((row + column) % 3) as f32);
    Ok(([job.array(&weight, &[(0, "fsdp")])?, job.array(&x, &[(0, "fsdp")])?], x.dot(&weight)))
}

fn each_call_takes_the_plan_of_its_interval(device: Device) {
    let work = |job: &Job| {
        let (mut step, compiles) = (product(job, 0), job.usage().compiles);
        let ([weight, x], _) = arguments(job, 1)?;
        let plan = report(&step.plan(&weight, &x)?);
        let ranges = Vec::from_iter(plan["intervals"].as_array().unwrap().iter().map(|own| &own["sizes"][0]));
        assert!(
            ranges.len() > 1 && ranges[0]["min"] == 1 && ranges[ranges.len() - 1]["max"] == MOST_ROWS,
            "{ranges:?}"
        );
        let edge = ranges[1]["min"].as_u64().unwrap() as usize;
        for rows in [2, 1000, edge - 1, edge, 1] {
            let (([weight, x], wanted), before) = (arguments(job, rows)?, job.usage().sent_bytes);
            let found = step.run(&weight, &x)?;
            // NCCL's sizes are rounded up to a power of two.
            let least = (rows * WIDTH / 2).min(WIDTH * WIDTH / 2) * size_of::<f32>();
            assert!(job.usage().sent_bytes - before <= 4 * least as u64 + 64, "{rows} rows");
            assert_eq!(
                (found.gather::<f32>()?, weight.placement()),
                (wanted.into_dyn(), "dim 0 over fsdp".into())
            );
        }
        assert_eq!(job.usage().compiles, compiles + 1);
        let ([weight, x], _) = arguments(job, MOST_ROWS + 1)?;
        assert_fails(step.run(&weight, &x), &["above its bound of 4096"]);
        Ok(())
    };
    slow_links(job(device, "fsdp=2")).run(work).unwrap();
}

#[test]
fn a_function_may_refuse_a_whole_interval() {
    let work = |job: &Job| {
        let (mut step, ([weight, x], wanted)) = (product(job, 2000), arguments(job, 2000)?);
        assert_eq!(step.run(&weight, &x)?.gather::<f32>()?, wanted.into_dyn());
        let ([weight, x], _) = arguments(job, 3)?;
        assert_fails(step.run(&weight, &x), &["2000", "rows = 3"]);
        Ok(())
    };
    slow_links(job(Device::Cpu, "fsdp=2")).run(work).unwrap();
}

on_each_device!(each_call_takes_the_plan_of_its_interval);
