//! The layers that the built-in models do not test, and trees that are zipped, visited or taken from files.

use std::collections::BTreeMap;

use shardstep::{
    Array, AttentionOptions, Checkpoint, DType, Data, Device, Dim, Job, Optimizer, OptimizerState, Size,
    Tensor, Tree, WindowOptions,
    ndarray::{Array3, Array4, Axis},
    nn::{
        Activation, Attention, BatchNorm, Conv, DeltaNet, DeltaState, Embedding, GatedMlp, KvCache,
        LayerNorm, Linear, Lora, Rotary,
    },
    scan,
};

use crate::support::{Outcome, assert_fails, on};

behaviours!(
    batch_norm_trains_on_the_whole_batch,
    attention_gives_the_same_with_a_cache,
    adapters_start_as_nothing_and_merge_into_the_weights,
    the_delta_rule_gives_the_same_in_chunks_as_token_by_token,
);

fn paths(data: &impl Data) -> Vec<String> {
    data.named_arrays().into_iter().map(|(path, array)| format!("{path} {:?}", array.shape())).collect()
}

fn distance(a: Tensor, b: Tensor) -> Tensor {
    (a - b).abs().max(..)
}

#[test]
fn layers_have_the_names_and_the_initial_values_of_pytorch() {
    on(Device::Cpu, "tp=1", |job| {
        let new = || {
            (
                Linear::new(400, 300),
                Conv::new(16, 300, [5, 5], WindowOptions::new()),
                Embedding::new(300, 400),
            )
        };
        let layers = job.create(new).init(1)?;
        let expected = [
            "0.weight [300, 400]",
            "0.bias [300]",
            "1.weight [300, 16, 5, 5]",
            "1.bias [300]",
            "2.weight [300, 400]",
        ];
        assert_eq!(paths(&layers), expected);
        for (path, array) in layers.named_arrays() {
            let values = array.gather::<f64>()?;
            let (deviation, most) = (values.std(0.0), values.abs().into_iter().fold(0.0, f64::max));
            match &*path {
                "2.weight" => assert!((deviation - 1.0).abs() < 0.01 && most > 3.0),
                _ => assert!((deviation * 3f64.sqrt() / 0.05 - 1.0).abs() < 0.1 && most <= 0.05, "{path}"),
            }
        }
        Ok(())
    });
}

fn batch_norm_trains_on_the_whole_batch(job: &Job) -> Outcome {
    let x = Array4::from_shape_fn((5, 3, 2, 4), |(n, c, i, j)| {
        ((n * 8 + i * 4 + j) as f32).sin() * (c + 1) as f32 + c as f32
    });
    let adamw = Optimizer::adamw(0.9, 0.999, 1e-8).weight_decay(0.5);
    let mut state =
        job.create(|| adamw.start(&BatchNorm::new(3)).map(|adamw| (BatchNorm::new(3), adamw))).init(0)?;
    let mut step = job.step(|(norm, adamw): &mut (BatchNorm, OptimizerState<BatchNorm>), x: Tensor| {
        let y = norm.train(x.shard(0, "tp"));
        adamw.update(norm, &y.sin().sum(..).grad(norm), Tensor::full((), 0.1, DType::F32))?;
        Ok::<_, shardstep::Error>(y)
    });
    let (y, (norm, _)) = (step.run(&mut state, &x)?.gather::<f32>()?, &state);
    let (means, variances) = (norm.running_mean.gather::<f32>()?, norm.running_var.gather::<f32>()?);
    for channel in 0..3 {
        let (x, y) = (x.index_axis(Axis(1), channel), y.index_axis(Axis(1), channel));
        let (mean, scale) = (x.sum() / 40.0, (x.var(0.0) + 1e-5).sqrt());
        assert!(x.iter().zip(y).all(|(x, y)| ((x - mean) / scale - y).abs() < 1e-5));
        assert!(
            (means[channel] - 0.1 * mean).abs() < 1e-6
                && (variances[channel] - 0.9 - 0.1 * x.var(1.0)).abs() < 1e-5
        );
    }
    assert_eq!(norm.num_batches_tracked.item::<i64>()?, 1);
    assert_ne!(norm.weight.gather::<f32>()?[0], 1.0);
    Ok(())
}

fn attention_gives_the_same_with_a_cache(job: &Job) -> Outcome {
    let layer = job.create(|| Attention::new(12, 2, 3, 8)).shard("q_proj.*", 0, "tp").init(0)?;
    let mut cache = job.create(|| KvCache::new(2, 2, 7, 8, DType::F32)).shard("*", 1, "tp").init(0)?;
    let step = job.step(|layer: &Attention, cache: &mut KvCache, all: Tensor, past: Dim, count: Dim| {
        // Only half of each head turns.
        let rotary = |at: Tensor| Rotary::new(Rotary::frequencies(4, 100.0), at.unsqueeze(0), DType::F32);
        let (causal, new) = (AttentionOptions::new().causal(), all.narrow(1, past, count));
        let whole = layer.forward(all, Some(&rotary(Tensor::arange(7))), None, causal);
        let part =
            layer.forward(new, Some(&rotary(Tensor::arange(count) + past)), Some((cache, past)), causal);
        distance(part, whole.narrow(1, past, count))
    });
    let mut step = step.size("3", &Size::new("past", 0..7)).size("4", &Size::new("count", 1..=7));
    let x = Array3::from_shape_fn((2, 7, 12), |(b, t, w)| ((b * 84 + t * 12 + w) as f32).sin());
    for (past, count) in [(0, 4), (4, 1), (5, 2)] {
        assert!(step.run(&layer, &mut cache, &x, past, count)?.item::<f32>()? < 1e-5);
    }
    Ok(())
}

/// Two calls share a state. The rows pass several chunks, documents start within those, and one token repeats for long.
fn the_delta_rule_gives_the_same_in_chunks_as_token_by_token(job: &Job) -> Outcome {
    const TOKENS: usize = 340;
    const CUT: usize = 290;
    let (heads, sizes, width) = ([2, 2], [32, 48], 24);
    let new = || {
        // At their initial speeds, most heads would forget a chunk's first tokens.
        let slowed = |path: &str, x: Tensor| if path == "A_log" { x - 6.0 } else { x };
        let x = Tensor::randn([2, TOKENS, width]);
        let x = x.update(1, 100, x.narrow(1, 0, 1).broadcast([2, 60, width]));
        (DeltaNet::new(width, heads, sizes, 4, 1e-6).map_tensors(slowed), x)
    };
    let given = job.create(new).shard("0.in_proj_*", 0, "tp").init(0)?;
    let mut errors = job.step(move |given: &(DeltaNet, Tensor)| {
        let (layer, at) = (&given.0, Tensor::arange(TOKENS));
        let positions = Tensor::stack([at, at.lt(150).select(at, at - 150)], 0);
        let results = |y: Tensor| {
            let y = y.cast(DType::F32);
            let (of_layer, of_x) = (y * (at.unsqueeze(1) * 0.7).cos()).sin().sum(..).grad(given);
            (y, of_layer, of_x)
        };
        let fresh = |dtype| DeltaState::new(2, heads, sizes, 4, dtype);
        let tokens = (given.1, positions).map_tensors(|_, x| x.transpose(0, 1).unsqueeze(2));
        let (_, each) = scan(fresh(DType::F32), &tokens, |mut state, (x, position)| {
            let y = layer.forward(x, position, Some(&mut state));
            (state, y.squeeze(1))
        });
        let expected = results(each.transpose(0, 1));
        let errors = [DType::F32, DType::BF16].map(|dtype| {
            let mut state = fresh(dtype);
            let parts = [(0, CUT), (CUT, TOKENS - CUT)].map(|(start, count)| {
                let [x, positions] = [given.1.cast(dtype), positions].map(|x| x.narrow(1, start, count));
                layer.forward(x, positions, Some(&mut state))
            });
            let length = |x: Tensor| x.square().sum(..).sqrt();
            results(Tensor::cat(parts, 1)).zip_tensors(&expected, |_, a, b| length(a - b) / length(b))
        });
        errors.to_vec()
    });
    for (errors, most) in errors.run(&given)?.iter().zip([1e-4, 0.05]) {
        for (path, error) in errors.named_arrays() {
            let error = error.item::<f32>()?;
            assert!(error < most, "{path} is off by {error}");
        }
    }
    Ok(())
}

type Adapted<T = Tensor> = (GatedMlp<T>, Linear<T>);

fn adapters_start_as_nothing_and_merge_into_the_weights(job: &Job) -> Outcome {
    let new = || (GatedMlp::new(6, 10, Activation::Gelu), Linear::with_shapes(&[6], &[2, 3]).transposed());
    let model = job.create(new).shard("0.up_proj.*", 0, "tp").init(0)?;
    let lora = job.step(|model: &Adapted| Lora::new(model, &["*.up_proj", "1"], 2, 4.0)).run(&model)?;
    let expected = [
        "0.up_proj.lora_A.weight [2, 6]",
        "0.up_proj.lora_B.weight [10, 2]",
        "1.lora_A.weight [2, 6]",
        "1.lora_B.weight [2, 3, 2]",
    ];
    assert_eq!(paths(&lora), expected);
    let mut step = job.step(|model: &Adapted, lora: &Lora| {
        let x = Tensor::randn([5, 6]);
        let run = |(mlp, joint): &Adapted| joint.part(1).forward(mlp.forward(x));
        let trained = lora.map_tensors(|_, weight| weight + 0.3);
        let (fresh, beside, merged) = (lora.apply(model)?, trained.apply(model)?, trained.merge(model)?);
        assert_eq!(merged.named_tensors().len(), model.named_tensors().len());
        let pairs = [(&fresh, model), (&beside, &merged), (&beside, model)];
        Ok::<_, shardstep::Error>(Tensor::stack(pairs.map(|(a, b)| distance(run(a), run(b))), 0))
    });
    let found = step.run(&model, &lora)?.gather::<f32>()?;
    assert!(found[0] < 1e-6 && found[1] < 1e-5 && found[2] > 0.01, "{found}");
    assert_fails(
        job.step(|model: &Adapted| Lora::new(model, &["*.q_proj"], 2, 4.0)).run(&model),
        &["linear layers", "q_proj"],
    );
    assert_fails(
        job.step(|model: &Adapted, lora: &Lora| lora.apply(&model.0)).run(&model, &lora),
        &["`0.up_proj`"],
    );
    Ok(())
}

#[derive(Tree)]
struct Net<T = Tensor> {
    #[tree(name = "encoder.layer")]
    layers: Vec<(Linear<T>, LayerNorm<T>)>,
    #[tree(name = "")]
    head: Option<Linear<T>>,
    extra: Option<T>,
    #[tree(default = 7)]
    heads: usize,
}

#[test]
fn a_tree_takes_its_structure_and_its_shapes_from_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.safetensors");
    on(Device::Cpu, "tp=2", |job| {
        let layer = |inputs| (Linear::new(inputs, 5), LayerNorm::new(5, 1e-5));
        let head = || Linear::new(5, 2).without_bias().map_tensors(|_, weight| weight.cast(DType::BF16));
        let new = || Net { layers: (1..=11).map(layer).collect(), head: Some(head()), extra: None, heads: 7 };
        let saved = job.create(new).init(0)?;
        job.save(&path, &saved)?;

        let file = Checkpoint::open(&path)?;
        let loaded: Net<Array> =
            job.create(|| file.tree::<Net>()).shard("*.0.weight", 0, "tp").load(&path)?;
        assert_eq!(paths(&loaded), paths(&saved));
        assert_eq!(
            paths(&loaded)[40..],
            [
                "encoder.layer.10.0.weight [5, 11]",
                "encoder.layer.10.0.bias [5]",
                "encoder.layer.10.1.weight [5]",
                "encoder.layer.10.1.bias [5]",
                "weight [2, 5]"
            ]
        );
        for ((_, a), (_, b)) in loaded.named_arrays().into_iter().zip(saved.named_arrays()) {
            assert_eq!((a.dtype(), a.gather::<f32>()?), (b.dtype(), b.gather::<f32>()?));
        }
        assert_eq!((loaded.heads, loaded.layers[0].1.eps), (7, 1e-5));
        assert_fails(job.create(|| file.tree::<Vec<Linear>>()).shapes(), &["net.safetensors", "no list `0`"]);
        assert_fails(job.create(|| file.tree::<LayerNorm>()).shapes(), &["no tensor `bias`"]);
        assert_fails(job.create(|| file.tree::<(usize, Tensor)>()).shapes(), &["`0`", "#[tree(default"]);
        Ok(())
    });
}

#[test]
fn trees_zip_only_with_equal_paths() {
    type Map = BTreeMap<String, Tensor>;
    on(Device::Cpu, "tp=1", |job| {
        let mut step = job.step(|a: Map, b: Map| a.zip_tensors(&b, |path, a, b| a - b * path.len()));
        let map = |keys: [&str; 2]| BTreeMap::from_iter(keys.map(String::from).into_iter().zip([1i64, 10]));
        let found = step.run(map(["a", "bb"]), map(["a", "bb"]))?;
        assert_eq!((found["a"].item::<i64>()?, found["bb"].item::<i64>()?), (0, -10));
        assert_fails(step.run(map(["a", "bb"]), map(["a", "c"])), &["`bb` where the other has `c`", file!()]);
        Ok(())
    });
}

#[test]
#[cfg(feature = "mpi")]
fn these_hold_under_mpirun() {
    crate::support::under_mpirun(2, || BEHAVIOURS.iter().for_each(|check| on(Device::Cpu, "tp=2", check)));
}
