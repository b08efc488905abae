//! Quantised checkpoints against their makers' libraries, and the kernels that widen weights as they load them.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use shardstep::models::{Config, Model, Pretrained};
use shardstep::nn::{Activation, Dropout, Experts, GatedMlp, Linear, Lora, Scheme};
use shardstep::{Code, DType, Data, Device, Job, Launch, Tensor, Tree};

use super::{assert_close, bytes, expected, json, load, tiny};
use crate::support::{Outcome, on, oracle};

fn checkpoints() -> Vec<PathBuf> {
    let entries = fs::read_dir(oracle().join("quantized")).unwrap().map(|entry| entry.unwrap().path());
    let mut folders = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert_eq!(folders.len(), 8);
    folders.sort();
    folders
}

fn check_all(device: Device, mesh: &str, dtype: DType, tolerance: f32) {
    on(device, mesh, |job| {
        for folder in checkpoints() {
            let (ids, model) =
                (expected(&folder, "input_ids").mapv(|id| id as i64), load(job, &folder, dtype)?);
            let logits = job.step(Model::logits).run(&model, &ids)?.gather()?;
            assert_close(&logits, &expected(&folder, "logits"), tolerance, &folder);
        }
        Ok(())
    });
}

#[test]
fn published_forms_give_their_makers_logits() {
    for mesh in ["tp=1", "tp=2", "fsdp=3", "ep=2,tp=2"] {
        check_all(Device::Cpu, mesh, DType::F32, 1e-4);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_published_forms_on_one_rank() {
    check_all(Device::Cuda, "tp=1", DType::F32, 1e-4);
    check_all(Device::Cuda, "tp=1", DType::F16, 2e-2);
}

#[test]
fn weights_stay_small_and_split_unless_they_are_dequantised() {
    for folder in checkpoints() {
        let [whole, split] = ["tp=1", "tp=2"]
            .map(|mesh| on(Device::Cpu, mesh, |job| Ok(bytes(&load(job, &folder, DType::BF16)?))));
        let wide = on(Device::Cpu, "tp=1", |job| {
            let source = Pretrained::new(&folder, Config::read(&folder)?.dequantized());
            let (ids, model) =
                (expected(&folder, "input_ids").mapv(|id| id as i64), source.load(job, DType::F32)?);
            assert_close(
                &job.step(Model::logits).run(&model, &ids)?.gather()?,
                &expected(&folder, "logits"),
                1e-4,
                &folder,
            );
            Ok(bytes(&model) / 2)
        });
        assert!(
            3 * whole < 2 * wide && 5 * split < 3 * whole,
            "{}: {split}, {whole} and {wide}",
            folder.display()
        );
    }
}

#[test]
fn a_plain_checkpoint_is_quantised_to_the_same_fp8_on_any_mesh() {
    for folder in ["qwen3", "mixtral"].map(tiny) {
        let (ids, exact) = (expected(&folder, "input_ids").mapv(|id| id as i64), expected(&folder, "logits"));
        let [one, several] = ["tp=1", "fsdp=2,tp=2"].map(|mesh| {
            on(Device::Cpu, mesh, |job| {
                let model =
                    Pretrained::new(&folder, Config::read(&folder)?.with_fp8()?).load(job, DType::F32)?;
                Ok(job.step(Model::logits).run(&model, &ids)?.gather::<f32>()?)
            })
        });
        assert_close(&one, &several, 1e-4, &folder);
        let error = ((&one - &exact).pow2().sum() / exact.pow2().sum()).sqrt();
        assert!((1e-3..0.25).contains(&error), "{error}");
    }
}

#[test]
fn tensors_that_do_not_fit_the_config_are_refused_by_name() {
    let cases: [(&str, Value, &str); 4] = [
        ("gptq", json!({"group_size": 16}), "scales` has shape [2, 64], but [4, 64]"),
        ("gptq", json!({"quant_method": "awq"}), "qweight` has shape"),
        ("gptq_reordered", json!({"desc_act": false}), "g_idx"),
        ("gptq_reordered", json!({"sym": true}), "symmetric"),
    ];
    for (name, changes, cause) in cases {
        let (original, folder) = (oracle().join("quantized").join(name), tempfile::tempdir().unwrap());
        let mut config = json(original.join("config.json"));
        config["quantization_config"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        fs::copy(original.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
        let message = on(Device::Cpu, "tp=1", |job| {
            Ok(load(job, folder.path(), DType::F32).err().unwrap().to_string())
        });
        assert!(message.contains(cause), "{message}");
    }
}

/// Layers whose matrices are random and quantised by `scheme`.
fn layers(scheme: Scheme, [width, hidden]: [usize; 2], dtype: DType) -> (GatedMlp, Experts) {
    let mut layers =
        (GatedMlp::new(width, hidden, Activation::Silu), Experts::new(width, hidden, 8, 2, Activation::Silu));
    layers.visit(|path, layer: &mut Linear| {
        *layer = if path.ends_with("gate") { layer.clone() } else { layer.clone().quantized(scheme) }
    });
    let size = if scheme.code == Code::E4M3 { 3e-4 } else { 1e-2 };
    layers.map_tensors(|path, old| {
        let below = |count: f64| (Tensor::uniform(old.shape()) * count).floor();
        match path.rsplit('.').next().unwrap() {
            "weight_scale" => ((Tensor::uniform(old.shape()) + 0.5) * size).cast(dtype),
            "weight_zero_point" => below(16.0).cast(dtype),
            _ if old.dtype() == DType::I32 => {
                below(65536.0).cast(DType::I32) * 65536 + below(65536.0).cast(DType::I32)
            }
            _ => old.cast(dtype),
        }
    })
}

fn schemes() -> [Scheme; 4] {
    let mut with_zeros = Scheme::new(Code::U4, Some(64));
    with_zeros.has_zeros = true;
    [
        with_zeros,
        Scheme::new(Code::U4, None),
        Scheme::new(Code::E2M1, Some(32)),
        Scheme::new(Code::E4M3, Some(128)),
    ]
}

fn through((mlp, experts): &(GatedMlp, Experts), x: Tensor) -> Tensor {
    Tensor::stack([mlp.forward(x), experts.forward(x, &mut Dropout::default())], 0)
}

#[test]
fn few_rows_never_store_the_widened_weights() {
    for (scheme, rows) in schemes().into_iter().flat_map(|scheme| [1, 3, 32, 128].map(|rows| (scheme, rows)))
    {
        let check = |job: &Job| -> Outcome {
            let layers = job.create(|| layers(scheme, [4096, 4096], DType::BF16)).shapes()?;
            let x = job.create(|| Tensor::zeros([1, rows, 4096], DType::BF16)).shapes()?;
            let plan: Value = serde_json::from_str(&job.step(through).plan(&layers, &x)?.to_json())?;
            assert!(
                plan["memory"]["scratch"].as_u64().unwrap() < 16 << 20,
                "{scheme:?}, {rows} rows: {}",
                plan["kernels"]
            );
            Ok(())
        };
        Launch::new("tp=1").plan(check).unwrap();
    }
}

#[test]
fn training_adapters_saves_no_widened_weights() {
    let scratch = |count: usize| {
        let plan = Launch::new("tp=1").plan(|job| {
            let new = || vec![layers(schemes()[0], [2048, 2048], DType::BF16).0; count];
            let (mlps, x) =
                (job.create(new).shapes()?, job.create(|| Tensor::zeros([256, 2048], DType::BF16)).shapes()?);
            let lora = job.create(|| Lora::new(&new(), &["*"], 8, 8.0)).shapes()?;
            let learn = |mlps: &Vec<GatedMlp>, lora: &Lora, x: Tensor| -> shardstep::Result<Lora> {
                Ok(lora
                    .apply(mlps)?
                    .iter()
                    .fold(x, |x, mlp| mlp.forward(x))
                    .cast(DType::F32)
                    .square()
                    .sum(..)
                    .grad(lora))
            };
            Ok(job.step(learn).plan(&mlps, &lora, &x)?.to_json())
        });
        serde_json::from_str::<Value>(&plan.unwrap()).unwrap()["memory"]["scratch"].as_u64().unwrap()
    };
    let (each, matrix) = ((scratch(8) - scratch(4)) / 4, 2048 * 2048 * 2);
    assert!(each < matrix, "a layer saves {each} bytes");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_widening_kernels_match_the_cpu_on_one_rank() {
    for (scheme, dtype) in
        schemes().into_iter().flat_map(|scheme| [DType::BF16, DType::F16].map(|dtype| (scheme, dtype)))
    {
        let [found, exact] = [Device::Cuda, Device::Cpu].map(|device| {
            on(device, "tp=1", |job| {
                let layers = job.create(|| layers(scheme, [384, 1152], dtype)).init(1)?;
                assert!(layers.named_arrays().iter().any(|(_, array)| array.dtype() == DType::I32));
                let run = |rows: usize| -> Outcome<_> {
                    let x = job.create(|| (Tensor::uniform([1, rows, 384]) - 0.5).cast(dtype)).init(2)?;
                    Ok(job.step(through).run(&layers, &x)?.gather::<f32>()?)
                };
                [1, 3, 37].into_iter().map(run).collect::<Outcome<Vec<_>>>()
            })
        });
        for (found, exact) in found.iter().zip(&exact) {
            let error = ((found - exact).pow2().sum() / exact.pow2().sum()).sqrt();
            assert!(error < 0.02, "{scheme:?} in {dtype}, {:?}: {error}", exact.shape());
        }
    }
}
