//! The kernels that a plan lists, and its warnings of slow ones.

#[path = "../../../bench/sweep/cases.rs"]
mod sweep;

use serde_json::{Value, json};
use shardstep::{AttentionOptions, DType, Device, Job, Launch, Plan, Size, Tensor, WindowOptions};

use crate::support::{on, report};

fn layers(job: &Job) -> shardstep::Result<Plan> {
    let new = || (Tensor::zeros([512, 256], DType::BF16), Tensor::zeros([256, 256], DType::BF16));
    let forward = |(x, weight): &(Tensor, Tensor)| (0..3).fold(*x, |x, _| x.matmul(*weight).exp().sin());
    job.step(forward).plan(&job.create(new).shapes()?)
}

#[test]
fn a_plan_lists_each_kernel_once_with_its_fused_ops() {
    let plan = Launch::new("tp=1").plan(|job| Ok(layers(job)?)).unwrap();
    let report = report(&plan);
    let rows = report["kernels"].as_array().unwrap();
    assert_eq!(
        Value::from_iter(rows.iter().map(|row| json!([
            row["kind"],
            row["ops"],
            row["count"],
            row["multiply_adds"]
        ]))),
        json!([["library GEMM", ["matmul"], 3, 33_554_432.0], ["fused loops", ["exp", "sin"], 3, 0.0]])
    );
    assert!(
        plan.to_string().contains(&format!("\nkernel 3 x fused loops: exp, sin at {}:", file!())),
        "{plan}"
    );
    assert!(plan.to_html().contains("<td>library GEMM</td>"));
}

#[test]
fn a_real_job_lists_the_kernels_of_its_own_device() {
    let plan = on(Device::Cpu, "tp=1", |job| Ok(layers(job)?));
    assert_eq!(report(&plan)["kernels"][0]["kind"], "CPU kernel");
}

#[test]
fn heavy_attention_on_a_slow_kernel_gets_a_warning_with_its_line_and_cause() {
    let place = format!("`attention` at {}:{}:", file!(), line!() + 1);
    let attend = |x: &Tensor| x.attention(*x, *x, AttentionOptions::new());
    let warnings = |dtype, tokens: usize, width: usize| {
        let plan = Launch::new("tp=1").plan(|job| {
            Ok(job.step(attend).plan(&job.create(|| Tensor::zeros([8, tokens, width], dtype)).shapes()?)?)
        });
        serde_json::from_value::<Vec<String>>(report(&plan.unwrap())["warnings"].clone()).unwrap()
    };
    for (dtype, width, cause) in [(DType::BF16, 264, "a head of 264"), (DType::F64, 64, "`f64`")] {
        let found = warnings(dtype, 4096, width);
        assert!(
            matches!(&found[..], [line] if line.starts_with(&place) && line.contains(cause)),
            "{found:?}"
        );
        assert_eq!(warnings(dtype, 64, width), [""; 0]);
    }
    assert_eq!(warnings(DType::BF16, 4096, 72), [""; 0]);
}

#[test]
fn a_summed_dimension_that_varies_in_f64_gets_a_warning_if_its_hint_is_large() {
    let warns = |hint| {
        let plan = Launch::new("tp=1").plan(|job| {
            let x = job.create(|| Tensor::zeros([4096, 1024], DType::F64)).shapes()?;
            let step = job.step(|x: Tensor| x.transpose(0, 1).matmul(x)).names(["x"]);
            Ok(step.vary("x", 0, &Size::new("rows", 1..=4096).hint(hint)).plan(&x)?.to_string())
        });
        plan.unwrap().contains("falls to a slow kernel (GEMV): a summed dimension varies")
    };
    assert_eq!([8, 4096].map(warns), [false, true]);
}

#[test]
fn no_heavy_op_of_the_sweep_falls_to_a_slow_kernel() {
    for case in (0..300).map(sweep::Case::draw) {
        let plan = Launch::new("tp=1").plan(|job| {
            Ok(case.step(job).plan(&job.create(|| case.inputs()).shapes()?, case.work.live())?)
        });
        assert_eq!(report(&plan.unwrap())["warnings"], json!([]), "{case:?}");
    }
}

#[test]
fn convolutions_of_any_channels_and_their_gradients_get_quick_kernels() {
    let layers =
        [(3, 64, 7, 2), (1, 32, 3, 1), (20, 50, 5, 1), (64, 3, 3, 1), (128, 256, 1, 2), (96, 96, 3, 2)];
    for ((inputs, outputs, size, stride), dtype) in
        layers.into_iter().flat_map(|layer| [DType::BF16, DType::F32].map(|dtype| (layer, dtype)))
    {
        let shapes = [[64, inputs, 112, 112], [outputs, inputs, size, size]];
        let train = move |all: &Vec<Tensor>| {
            let options = WindowOptions::new().stride([stride]).padding([size / 2]);
            all[0].conv2d(all[1], &options).square().sum(..).grad(all)
        };
        let new = || Vec::from(shapes.map(|shape| Tensor::zeros(shape, dtype)));
        let plan = Launch::new("tp=1").plan(|job| Ok(job.step(train).plan(&job.create(new).shapes()?)?));
        let report = report(&plan.unwrap());
        let is_quick = |row: &Value| row["slow"] == false;
        assert!(
            report["kernels"].as_array().unwrap().iter().all(is_quick),
            "{shapes:?} {}",
            report["kernels"]
        );
    }
}
