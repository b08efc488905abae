//! A built-in model in a user's own steps: with a cache, wrapped, adapted, trained between generations, and exported.

use shardstep::{
    DType, Device, Dim, Job, Optimizer, OptimizerState, Size, Tensor, Tree,
    models::{Cache, Generator, Model, Pretrained},
    ndarray::s,
    nn::{Linear, Lora},
};

use super::{assert_close, expected, greedy, greedy_cases, load, tiny};
use crate::support::{Outcome, assert_fails, on};

behaviours!(a_cache_gives_the_logits_of_one_pass, generating_and_training_share_the_arrays);

fn a_cache_gives_the_logits_of_one_pass(job: &Job) -> Outcome {
    for folder in ["gpt2", "qwen3"].map(tiny) {
        let (model, ids) =
            (load(job, &folder, DType::F32)?, expected(&folder, "input_ids").mapv(|id| id as i64));
        let (rows, length) = (ids.shape()[0], ids.shape()[1]);
        let mut cache = job.create(|| Cache::new(model.config(), rows, length, DType::F32)).init(0)?;
        let step = job.step(|model: &Model, cache: &mut Cache, ids: Tensor, past: Dim| {
            model.pass(ids).cache(cache, past).logits()
        });
        let mut step =
            step.vary("2", 1, &Size::new("new", 1..=length)).size("3", &Size::new("past", 0..length));
        for new in [0..3, 3..4, 4..length] {
            let logits =
                step.run(&model, &mut cache, &ids.slice(s![.., new.clone()]), new.start)?.gather()?;
            assert_close(
                &logits,
                &expected(&folder, "logits").slice(s![.., new, ..]).to_owned().into_dyn(),
                2e-4,
                &folder,
            );
        }
    }
    Ok(())
}

fn generating_and_training_share_the_arrays(job: &Job) -> Outcome {
    let folder = tiny("llama");
    let ((prompts, answers), ids) =
        (greedy_cases(&folder), expected(&folder, "input_ids").mapv(|id| id as i64));
    let mut model = load(job, &folder, DType::F32)?;
    let mut sgd = job.step(|model: &Model| Optimizer::sgd(0.0).start(model)).run(&model)?;
    let mut train = job.step(|model: &mut Model, sgd: &mut OptimizerState<Model>, ids: Tensor| {
        let gradients = model.logits(ids).cross_entropy(ids.zeros_like() + 5, None).mean(..).grad(model);
        sgd.update(model, &gradients, Tensor::full((), 0.5, DType::F32))
    });
    let (mut generator, mut request) = (Generator::new(job), greedy(&prompts, answers[0].len()));
    assert_eq!(generator.run(&model, &request)?, answers);
    train.run(&mut model, &mut sgd, &ids)?;
    let before = job.usage();
    for seed in 0..8 {
        train.run(&mut model, &mut sgd, &ids)?;
        request.sampling.seed = seed;
        generator.run(&model, &request)?;
    }
    let (trained, after) = (generator.run(&model, &greedy(&prompts[..1], 4))?, job.usage());
    assert_eq!(trained, Generator::new(job).run(&model, &greedy(&prompts[..1], 4))?);
    assert_ne!(trained[0], answers[0][..4]);
    assert_eq!(after.compiles, before.compiles);
    assert!(after.peak_bytes - before.peak_bytes < super::bytes(&model) / 4);
    assert_eq!(
        generator.run(&model, &greedy(&prompts, answers[0].len() + 3))?[0].len(),
        answers[0].len() + 3
    );
    Ok(())
}

#[test]
fn layers_can_be_wrapped_and_changed() {
    let folder = tiny("llama");
    let ids = expected(&folder, "input_ids").mapv(|id| id as i64);
    on(Device::Cpu, "tp=2", |job| {
        let mut step = job.step(|model: &Model, ids: Tensor| {
            let mut inputs = Vec::new();
            let skipping = model.pass(ids).wrap_layers(|index, x, layer| {
                inputs.push(x);
                if index == 1 { x } else { layer(x) }
            });
            let (skipped, mut silenced) = (skipping.logits(), model.map_tensors(|_, weight| weight));
            silenced.visit(|path, linear: &mut Linear| {
                if ["model.layers.1.self_attn.o_proj", "model.layers.1.mlp.down_proj"].contains(&path) {
                    *linear = linear.map_tensors(|_, weight| weight * 0.0);
                }
            });
            assert_eq!(inputs.len(), model.config().layers);
            (skipped, model.head(silenced.pass(ids).hidden()))
        });
        let (skipped, silenced) = step.run(&load(job, &folder, DType::F32)?, &ids)?;
        assert_close(&skipped.gather()?, &silenced.gather()?, 1e-5, &folder);
        assert!(
            (skipped.gather::<f32>()? - expected(&folder, "logits")).iter().any(|change| change.abs() > 0.01)
        );
        Ok(())
    });
}

#[test]
fn an_export_with_merged_adapters_loads_again_and_overwrites_nothing() {
    for folder in ["gpt2", "mixtral"].map(tiny) {
        let (out, ids) = (tempfile::tempdir().unwrap(), expected(&folder, "input_ids").mapv(|id| id as i64));
        on(Device::Cpu, "tp=2", |job| {
            let source = Pretrained::open(job, &folder)?;
            let mut adapt = job.step(|model: &Model| {
                let lora = Lora::new(model, &["*attn.*"], 2, 2.0)?.map_tensors(|_, weight| weight + 0.05);
                Ok::<_, shardstep::Error>((lora.apply(model)?, lora.merge(model)?))
            });
            let (adapted, merged) = adapt.run(&source.load(job, DType::F32)?)?;
            let refusal =
                |model, folder| source.export(job, model, DType::F32, folder).unwrap_err().to_string();
            assert!(refusal(&adapted, out.path()).contains("Lora::merge"));
            source.export(job, &merged, DType::F32, out.path())?;
            assert!(refusal(&merged, out.path()).contains("not empty"));

            let mut logits = job.step(Model::logits);
            let found = logits.run(&load(job, out.path(), DType::F32)?, &ids)?.gather()?;
            assert_close(&found, &logits.run(&adapted, &ids)?.gather()?, 2e-4, &folder);
            Ok(())
        });
    }
}

#[test]
fn bad_requests_and_caches_are_refused() {
    on(Device::Cpu, "tp=1", |job| {
        let model = load(job, &tiny("llama"), DType::F32)?;
        for (temperature, top_p, cause) in
            [(-1.0, 1.0, "temperature"), (f32::NAN, 1.0, "temperature"), (1.0, 0.0, "top_p")]
        {
            let mut request = greedy(&[vec![1]], 1);
            (request.sampling.temperature, request.sampling.top_p) = (temperature, top_p);
            assert!(Generator::new(job).run(&model, &request).unwrap_err().to_string().contains(cause));
        }
        let mut step = job.step(|model: &Model| {
            let mut config = model.config().clone();
            config.layers = 1;
            let mut cache = Cache::new(&config, 1, 4, DType::F32);
            model.pass(Tensor::zeros([1, 1], DType::I64)).cache(&mut cache, 0.into()).logits()
        });
        assert_fails(step.run(&model), &["the cache has 1 layers"]);
        Ok(())
    });
}

#[test]
#[cfg(feature = "mpi")]
fn these_hold_under_mpirun() {
    crate::support::under_mpirun(2, || BEHAVIOURS.iter().for_each(|check| on(Device::Cpu, "tp=2", check)));
}
