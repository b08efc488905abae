//! Each family's tiny checkpoint against transformers' tokens, loss and gradient.

use std::{
    fs,
    path::{Path, PathBuf},
};

use shardstep::models::{Cache, Config, Generator, Limits, Model, Pretrained};
use shardstep::{
    Checkpoint, DType, Data, Device, Dim, Job, Launch, Pipeline, Size, Tensor, Tree,
    ndarray::{Array2, ArrayD, s},
};

use super::{assert_close, greedy, greedy_cases, ids, json, load};
use crate::support::{Outcome, on, oracle};

/// `SHARDSTEP_FAMILIES` names another folder of such checkpoints, and `SHARDSTEP_FAMILY` a part of the names to take.
pub fn families() -> Vec<PathBuf> {
    let all = std::env::var_os("SHARDSTEP_FAMILIES").map_or(oracle().join("families"), PathBuf::from);
    let part = std::env::var("SHARDSTEP_FAMILY").unwrap_or_default();
    let mut folders = Vec::from_iter(fs::read_dir(all).unwrap().map(|entry| entry.unwrap().path()));
    folders.retain(|path| path.is_dir() && path.file_name().unwrap().to_string_lossy().contains(&part));
    assert!(!folders.is_empty());
    folders.sort();
    folders
}

pub fn family(name: &str) -> PathBuf {
    oracle().join("families").join(name)
}

/// Runs `check` on each of the `folders`, and reports all that fail.
pub fn for_each(folders: &[PathBuf], check: impl Fn(&Path) + std::panic::RefUnwindSafe) {
    let failed =
        Vec::from_iter(folders.iter().filter(|folder| std::panic::catch_unwind(|| check(folder)).is_err()));
    assert!(failed.is_empty(), "{failed:?}");
}

pub fn check_tokens(job: &Job, folder: &Path) -> Outcome {
    let (prompts, tokens) = greedy_cases(folder);
    let (request, mut generator) = (greedy(&prompts, tokens[0].len()), Generator::new(job));
    let model = generator.load(&Pretrained::open(job, folder)?, DType::F32, &Limits::default())?;
    assert_eq!(generator.run(&model, &request)?, tokens, "{}", folder.display());
    Ok(())
}

fn batch(folder: &Path) -> Option<Array2<i64>> {
    let rows: Vec<Vec<i64>> = ids(json(folder.join("expected.json")).get("train_batch")?);
    Some(Array2::from_shape_vec((rows.len(), rows[0].len()), rows.concat()).unwrap())
}

fn check_gradient(job: &Job, folder: &Path) -> Outcome {
    let Some(rows) = batch(folder) else { return Ok(()) };
    let (model, expected) = (load(job, folder, DType::F32)?, json(folder.join("expected.json")));
    let axes = [(0, "dp"), (0, "fsdp"), (0, "ep"), (1, "cp")].into_iter();
    let axes = Vec::from_iter(axes.filter(|(_, axis)| job.axis_size(axis).is_some()));
    let dispatch = model.config().dispatch(job, &axes);
    let mut step = job.step(move |model: &Model, ids: Tensor| {
        let (split, mut routings) =
            (axes.iter().fold(ids, |ids, &(dim, axis)| ids.keep_sharded(dim as isize, axis)), Vec::new());
        let logits = model.pass(split).dispatch(dispatch.clone()).routings(&mut routings).logits();
        let length = ids.dim(1) - 1;
        let mut loss = logits.narrow(1, 0, length).cross_entropy(ids.narrow(1, 1, length), None).mean(..);
        if let Some(weight) = model.config().balancing_loss() {
            let loads = routings.iter().map(|routing| routing.load(Tensor::ones(ids.shape(), DType::F32)));
            let all = loads.reduce(|a, b| [a[0] + b[0], a[1] + b[1]]).unwrap();
            let [picks, chances] = all.map(|sum| sum / (ids.dim(0) * ids.dim(1) * routings.len()));
            loss += (picks * chances).sum(..) * picks.dim(0) * weight;
        }
        let gradients =
            loss.grad(model).named_tensors().into_iter().filter(|(path, _)| !path.ends_with("layer_scalar"));
        (loss, gradients.map(|(_, gradient)| gradient.square().sum(..)).reduce(|a, b| a + b).unwrap().sqrt())
    });
    if job.axis_size("cp").is_some() {
        step = step.context_parallel("cp");
    }
    if job.axis_size("pp").is_some() {
        step = step.pipeline(Pipeline::new("pp"));
    }
    let (loss, norm) = step.run(&model, &rows)?;
    let [loss, norm] = [loss.item::<f64>()?, norm.item::<f64>()?];
    let [own_loss, own_norm] = ["loss", "grad_norm"].map(|name| expected[name].as_f64().unwrap());
    let is_close = (loss - own_loss).abs() < 2e-5 && (norm / own_norm - 1.0).abs() < 1e-4;
    assert!(is_close, "{}: {loss} and {norm}, not {own_loss} and {own_norm}", folder.display());
    Ok(())
}

fn check_all(device: Device, mesh: &str) {
    for_each(&families(), |folder| {
        on(device, mesh, |job| {
            if job.axis_size("cp").is_none() {
                check_tokens(job, folder)?;
            }
            check_gradient(job, folder)
        });
    });
}

#[test]
fn on_one_rank() {
    check_all(Device::Cpu, "tp=1");
}

#[test]
fn with_split_weights() {
    ["tp=3", "fsdp=2,tp=2"].into_iter().for_each(|mesh| check_all(Device::Cpu, mesh));
}

#[test]
fn with_split_rows_and_tokens() {
    ["dp=2", "cp=2"].into_iter().for_each(|mesh| check_all(Device::Cpu, mesh));
}

#[test]
fn in_stages() {
    check_all(Device::Cpu, "pp=2");
}

#[test]
fn with_split_experts() {
    let mut folders = families();
    folders.retain(|folder| Config::read(folder).unwrap().experts().is_some());
    for mesh in ["ep=3", "ep=5", "ep=2,tp=2"] {
        for_each(&folders, |folder| {
            on(Device::Cpu, mesh, |job| check_tokens(job, folder).and_then(|()| check_gradient(job, folder)))
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_one_rank() {
    check_all(Device::Cuda, "tp=1");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_threads() {
    let folders = ["gemma4", "qwen3_5_moe", "deepseek_v3", "gpt_oss", "qwen3_fp8"].map(family);
    for_each(&folders, |folder| on(Device::Cuda, "tp=2", |job| check_tokens(job, folder)));
}

/// Three texts that pass several windows and chunks of the delta rule, and repeat a token for long.
fn long_rows(vocab: usize) -> Array2<i64> {
    let mut random = fastrand::Rng::with_seed(7);
    Array2::from_shape_fn(
        (3, 100),
        |(row, at)| if row == 1 && at > 9 { 17 } else { random.i64(12..vocab as i64) },
    )
}

#[test]
fn a_text_gives_the_same_logits_in_pieces_and_among_other_documents() {
    for_each(&families(), |folder| {
        on(Device::Cpu, "tp=1", |job| {
            let model = load(job, folder, DType::F32)?;
            let (config, rows) = (model.config().clone(), long_rows(model.config().vocab));
            let whole = job.step(Model::logits).run(&model, &rows)?.gather::<f32>()?;
            let lengths = || Tensor::full([1, 1], 100, DType::I64);
            let read = move |model: &Model, cache: &mut Cache, ids: Tensor, past: Dim| {
                model.pass(ids).cache(cache, past).lengths(lengths()).logits()
            };
            let step = || {
                job.step(read)
                    .names(["model", "cache", "ids", "past"])
                    .size("past", &Size::new("past", 0..100))
            };
            let (mut one, mut several) = (step(), step().vary("ids", 1, &Size::new("tokens", 1..=70)));
            let (mut cache, mut past) = (job.create(|| Cache::new(&config, 3, 100, DType::F32)).init(0)?, 0);
            for count in [3, 1, 1, 1, 70, 1, 2, 20, 1] {
                let step = if count == 1 { &mut one } else { &mut several };
                let logits =
                    step.run(&model, &mut cache, &rows.slice(s![.., past..past + count]).to_owned(), past)?;
                assert_close(
                    &logits.gather()?,
                    &whole.slice(s![.., past..past + count, ..]).to_owned().into_dyn(),
                    2e-4,
                    folder,
                );
                past += count;
            }
            let mut joined = job.step(move |model: &Model, ids: Tensor| {
                let positions = Tensor::arange(100).broadcast([3, 100]).reshape([1, 300]);
                model.pass(ids.reshape([1, 300])).documents(positions).logits()
            });
            let joined: ArrayD<f32> = joined.run(&model, &rows)?.gather()?;
            assert_close(&joined.into_shape_with_order(whole.shape())?, &whole, 2e-4, folder);
            Ok(())
        });
    });
}

#[test]
fn a_text_that_passes_the_original_context_is_read_again_with_long_frequencies() {
    let folder = family("phi3");
    on(Device::Cpu, "tp=1", |job| {
        let (model, prompts) = (load(job, &folder, DType::F32)?, vec![Vec::from_iter(20..39), vec![50; 3]]);
        let answers = Generator::new(job).run(&model, &greedy(&prompts, 8))?;
        for (mut text, answer) in prompts.into_iter().zip(answers) {
            for token in answer {
                let logits = super::next_logits(job, &model, &[text.clone()])?;
                assert!(logits.iter().all(|&other| other <= logits[[0, token as usize]]));
                text.push(token);
            }
        }
        Ok(())
    });
}

#[test]
fn a_cache_holds_only_windows_latents_and_states() {
    let elements = |name: &str| {
        let config = Config::read(&family(name)).unwrap();
        let count = |job: &Job| {
            let cache = job.create(|| Cache::new(&config, 1, 100, DType::F32)).shapes()?;
            Ok(cache
                .named_arrays()
                .iter()
                .map(|(_, array)| array.shape().iter().product::<usize>())
                .sum::<usize>())
        };
        Launch::new("tp=1").plan(count).unwrap()
    };
    assert_eq!(elements("mistral"), 2 * 2 * 2 * 5 * 8);
    assert_eq!(elements("deepseek_v3"), 3 * 100 * (11 + 8));
    assert_eq!(elements("qwen3_5"), 2 * (44 * 3 + 4 * 6 * 5) + 2 * 2 * 100 * 12);
    assert_eq!(elements("gemma4"), 2 * 2 * (2 * 5 * 6 + 100 * 16));
}

#[test]
fn an_export_has_every_tensor_of_its_original() {
    let mut folders = families();
    folders.retain(|folder| !Config::read(folder).unwrap().is_quantized());
    for_each(&folders, |folder| {
        let out = tempfile::tempdir().unwrap();
        on(Device::Cpu, "tp=2", |job| {
            let source = Pretrained::open(job, folder)?;
            source.save(job, &source.load(job, DType::F32)?, DType::F32, out.path(), 30_000)
        });
        let [old, new] = [folder, out.path()].map(|folder| Checkpoint::open(folder).unwrap());
        assert!(out.path().join("model.safetensors.index.json").exists() && old.names().eq(new.names()));
        for name in old.names() {
            assert!((old.shape(name), old.bytes(name)) == (new.shape(name), new.bytes(name)), "{name}");
        }
    });
}

#[test]
fn real_configs_have_their_published_sizes_and_plan() {
    let billions = [
        ("deepseek-v3", 671.0),
        ("gemma2-9b", 9.24),
        ("gemma3-1b", 1.0),
        ("gemma3-4b", 3.88),
        ("gemma4-e2b", 4.63),
        ("gpt-oss-20b", 20.9),
        ("granite-8b", 8.17),
        ("mistral-7b", 7.24),
        ("olmo3-7b", 7.3),
        ("phi4-mini", 3.84),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3.5-35b-a3b", 34.7),
        ("qwen3.5-4b", 4.2),
        ("smollm3-3b", 3.08),
    ];
    for (name, published) in billions {
        let mut config =
            Config::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("bench/configs").join(name)).unwrap();
        let count = Launch::new("tp=1").plan(|job| {
            let model = job.create(|| Model::blank(&config.clone().dequantized(), DType::BF16)).shapes()?;
            Ok(model
                .named_arrays()
                .iter()
                .map(|(_, array)| array.shape().iter().product::<usize>())
                .sum::<usize>())
        });
        let found = count.unwrap() as f64 / 1e9;
        assert!((found / published - 1.0).abs() < 0.01, "{name} has {found} billion");
        config.layers = 6;
        let plans =
            Launch::new("tp=2").plan(|job| Generator::new(job).plans(&config, DType::BF16, 1, 8192)).unwrap();
        assert!(plans.iter().all(|plan| !plan.cost().is_zero()), "{name}");
    }
}
