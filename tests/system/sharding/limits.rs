//! Plans under a memory limit, parameters that the planner places, and the links that price plans.

use std::{fs, time::Duration};

use serde_json::Value;
use shardstep::{DType, Device, Job, Launch, Links, Plan, Size, Tensor, Tree, ndarray::Array2};

use crate::support::{Outcome, assert_fails, collectives, on, report};

const WIDTH: usize = 256;

#[derive(Tree)]
struct Mlp<T = Tensor> {
    up: T,
    down: T,
}

impl Mlp {
    fn new() -> Self {
        Mlp { up: Tensor::randn([WIDTH, 4 * WIDTH]) * 0.05, down: Tensor::randn([4 * WIDTH, WIDTH]) * 0.05 }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        x.matmul(self.up).relu().matmul(self.down)
    }
}

fn input() -> Array2<f32> {
    Array2::from_shape_fn((2, WIDTH), |(row, column)| ((row + column) as f32).sin())
}

fn plan_within(job: &Job, limit: usize) -> shardstep::Result<Plan> {
    job.step(Mlp::forward)
        .names(["mlp", "x"])
        .memory_limit(limit)
        .plan(&job.create(Mlp::new).unplaced()?, &input())
}

#[test]
fn the_planner_splits_parameters_as_far_as_the_limit_needs_and_the_plan_runs() {
    let whole = 8 * WIDTH * WIDTH * size_of::<f32>();
    let run = |job: &Job, limit: usize| -> Outcome<_> {
        let plan = plan_within(job, limit)?;
        let mlp = job.create(Mlp::new).follow(&plan, "mlp").init(3)?;
        let before = job.usage().peak_bytes;
        let y = job.step(Mlp::forward).memory_limit(limit).view(&mlp, &input())?.gather::<f32>()?;
        assert!(plan.memory() <= limit && job.usage().peak_bytes <= plan.memory().max(before) + 1024);
        Ok((y, mlp.up.placement(), collectives(&plan.to_string()).len()))
    };
    let (expected, placement, count) = on(Device::Cpu, "tp=4", |job| run(job, 2 * whole));
    assert_eq!((&*placement, count), ("replicated", 0));
    let (found, placement, count) = on(Device::Cpu, "tp=4", |job| run(job, whole / 3));
    assert_eq!((&*placement, count), ("dim 1 over tp", 1));
    assert!((found - expected).iter().all(|error| error.abs() < 1e-3));
}

#[test]
fn a_limit_that_nothing_fits_is_answered_with_the_smallest_that_would() {
    let checked = Launch::new("dp=2,tp=4").plan(|job| {
        let message = plan_within(job, 1000).unwrap_err().to_string();
        let least: usize =
            message.split("would fit is ").nth(1).unwrap().split(' ').next().unwrap().parse()?;
        assert!(least < WIDTH * WIDTH * 4 * 11 / 10, "{message}");
        assert_eq!(plan_within(job, least)?.memory(), least);
        assert_fails(plan_within(job, least - 1), &[&least.to_string()]);
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn a_plan_is_followed_only_by_its_own_function_and_placements() {
    on(Device::Cpu, "tp=4", |job| {
        let plan = plan_within(job, 600_000)?;
        let (placed, whole) =
            (job.create(Mlp::new).follow(&plan, "mlp").init(0)?, job.create(Mlp::new).init(0)?);
        let mut step = job.step(Mlp::forward).names(["mlp", "x"]).follow(&plan);
        assert_eq!(step.plan(&placed, &input())?.cost(), plan.cost());
        assert_fails(step.run(&whole, &input()), &["`mlp.up` is replicated", "dim 1 over tp"]);
        let mut other = job.step(|mlp: &Mlp, x: Tensor| mlp.forward(x).relu()).follow(&plan);
        assert_fails(other.run(&placed, &input()), &["another function"]);
        Ok(())
    });
}

#[test]
fn the_users_splits_and_constraints_stand() {
    let plan = Launch::new("dp=2,tp=2").plan(|job| {
        let mlp = job.create(Mlp::new).shard("up", 0, "dp").unplaced()?;
        let step = job.step(|mlp: &Mlp, x: Tensor| mlp.forward(x).shard(0, "tp")).memory_limit(600_000);
        Ok(step.plan(&mlp, &input())?)
    });
    let plan = report(&plan.unwrap());
    assert_eq!(
        (&plan["inputs"][0]["splits"][0][0], &plan["outputs"][0]["splits"][0][0]),
        (&"dp".into(), &"tp".into())
    );
}

#[test]
fn a_job_that_only_plans_takes_any_mesh_and_sizes_without_a_bound() {
    let checked = Launch::new("dp=4096,tp=8").plan(|job| {
        let mlp = job.create(Mlp::new).shard("up", 1, "tp").shard("down", 0, "tp").shapes()?;
        let mut step = job.step(Mlp::forward).vary("1", 0, &Size::new("rows", ..).hint(8));
        let plan = step.plan(&mlp, &input())?;
        assert!(plan.to_string().contains("size rows: 0 to 65536, priced at 8"), "{plan}");
        let rates = [0, 1].map(|axis| report(&plan)["mesh"][axis]["bytes_per_second"].as_f64().unwrap());
        assert_eq!(rates.map(|rate| (rate / 1e9).round()), [45.0, 400.0]);
        assert_fails(job.create(Mlp::new).init(0), &["only plans"]);
        assert_fails(step.run(&mlp, &input()), &["holds no data"]);
        assert_fails(job.create(Mlp::new).follow(&plan, "model").shapes(), &["no input `model.up`"]);
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn the_slow_axis_is_avoided() {
    let used = |slow: &str| {
        let links = Links::new().axis(slow, Duration::from_millis(1), 1e8);
        let plan = Launch::new("a=2,b=2").links(links).plan(|job| Ok(plan_within(job, 1_200_000)?));
        report(&plan.unwrap())["collectives"][0]["axes"].to_string()
    };
    assert_eq!([used("a"), used("b")], [r#"["b"]"#, r#"["a"]"#]);
}

fn check_measured_links(device: Device) {
    let links = on(device, "a=2,one=1,b=2", |job| Ok(job.measure_links()?));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("links.json");
    links.save(&path).unwrap();
    assert_eq!(Links::load(&path).unwrap(), links);
    let stored: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(stored["axes"].as_object().unwrap().keys()), ["a", "b"]);

    let plan =
        report(&Launch::new("a=64").links(links).plan(|job| Ok(plan_within(job, usize::MAX)?)).unwrap());
    let [planned, measured] =
        [&plan["mesh"][0], &stored["axes"]["a"]].map(|axis| axis["latency_seconds"].as_f64().unwrap());
    assert!(measured > 0.0 && (planned / measured - 1.0).abs() < 1e-6);
}

#[test]
fn links_are_measured_saved_and_used_for_another_mesh() {
    check_measured_links(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_links_are_measured() {
    check_measured_links(Device::Cuda);
}

#[test]
fn links_of_version_1_load_and_bad_ones_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let load = |text: &str| {
        fs::write(folder.path().join("links.json"), text).unwrap();
        Links::load(folder.path().join("links.json"))
    };
    let first = r#"{"shardstep_links":1,"axes":{"tp":{"latency_seconds":5e-6,"bytes_per_second":2e11}}}"#;
    let links = load(&format!("\u{feff}{first}")).unwrap();
    assert_eq!(links, Links::new().axis("tp", Duration::from_micros(5), 2e11));
    assert_fails(Launch::new("dp=2").links(links).plan(|_| Ok(())), &["`tp`", "no such axis"]);
    assert_fails(load(&first.replace(":1,", ":2,")), &["links.json", "version 2"]);
    assert_fails(load(&first.replace("2e11", "0")), &["the link `tp`"]);
    assert_fails(load(&first.replace("latency_seconds", "latency")), &["unknown field `latency`"]);
    assert_fails(load("{}"), &["shardstep_links"]);
}

#[test]
fn a_plan_warns_of_large_replicas_and_keeps_names_as_text() {
    const NAME: &str = "<script>\"&\nwarning: x";
    let plan = Launch::new("tp=2").plan(|job| {
        let x = job.create(|| Tensor::zeros([8192, 4096], DType::F32)).shard("*", 0, "tp").shapes()?;
        Ok(job.step(|x: &Tensor| shardstep::scope(NAME, || x.replicate("tp"))).names([NAME]).plan(&x)?)
    });
    let (plan, text) = (plan.clone().unwrap(), plan.unwrap().to_string());
    let warnings: Vec<_> = text.lines().filter(|line| line.starts_with("warning")).collect();
    assert!(matches!(warnings[..], [line] if line.contains(file!()) && line.contains("128.0 MiB")), "{text}");
    assert_eq!(report(&plan)["collectives"][0]["scope"], NAME);
    assert!(!plan.to_html().contains("<script") && plan.to_html().contains("&lt;script&gt;&quot;&amp;"));
}
