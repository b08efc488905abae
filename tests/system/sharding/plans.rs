//! What the planner chooses, read from the printed plan.

use std::sync::Mutex;

use serde_json::Value;
use shardstep::{AttentionOptions, DType, Device, Dim, Size, Tensor, Tree, ndarray::Array2, scope};

use crate::support::{assert_fails, job, on};

const VOCABULARY: usize = 128_256;
const WIDTH: usize = 2048;
const HIDDEN: usize = 8192;
const GROUPS: usize = 8;
const MEMBERS: usize = 4;
const HEAD: usize = 64;
const CONTEXT: usize = 8192;

/// A transformer layer of Llama 3.2 1B's shape, with its cache.
#[derive(Tree)]
struct Layer<T = Tensor> {
    norm: T,
    query: T,
    key: T,
    value: T,
    merge: T,
    gate: T,
    up: T,
    down: T,
    cache: Vec<T>,
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(shape, DType::BF16)
}

impl Layer {
    fn new(batch: usize) -> Self {
        let [query, merge] = [zeros(&[GROUPS, MEMBERS, HEAD, WIDTH]); 2];
        let [key, value] = [zeros(&[GROUPS, 1, HEAD, WIDTH]); 2];
        let [gate, up, down] = [zeros(&[HIDDEN, WIDTH]); 3];
        let cache = vec![zeros(&[batch, GROUPS, 1, CONTEXT, HEAD]); 2];
        Layer { norm: zeros(&[WIDTH]), query, key, value, merge, gate, up, down, cache }
    }

    fn attend(&mut self, x: Tensor, past: Dim) -> Tensor {
        let project = |weight| Tensor::einsum("btw,gmdw->bgmtd", x, weight);
        let [keys, values] = [(0, self.key), (1, self.value)].map(|(at, weight)| {
            self.cache[at] = self.cache[at].update(3, past, project(weight));
            self.cache[at].narrow(3, 0, past + x.dim(1))
        });
        let heads = project(self.query).attention(keys, values, AttentionOptions::new().causal());
        Tensor::einsum("bgmtd,gmdw->btw", heads, self.merge)
    }

    fn mlp(&self, x: Tensor) -> Tensor {
        let project = |weight| Tensor::einsum("btw,hw->bth", x, weight);
        (project(self.gate).silu() * project(self.up)).matmul(self.down)
    }
}

fn next_tokens(embedding: &Tensor, layers: &mut Vec<Layer>, ids: Tensor, past: Dim) -> Tensor {
    let mut x = scope("embedding", || embedding.take(0, ids));
    for layer in layers {
        x += scope("attention", || layer.attend(x.rms_norm(layer.norm, 1e-5), past));
        x += scope("mlp", || layer.mlp(x.rms_norm(layer.norm, 1e-5)));
    }
    let last = x.rms_norm(Tensor::ones([WIDTH], DType::BF16), 1e-5).narrow(1, x.dim(1) - 1, 1).squeeze(1);
    scope("choice", || Tensor::einsum("bw,vw->bv", last, *embedding).argmax(-1))
}

/// The plan of a tensor-parallel transformer for one token a row, or for a prompt of unbacked length.
/// The batch is split over `dp`.
fn transformer(mesh: &str, layers: usize, batch: usize, prompt: Option<&Size>) -> String {
    let plans = Mutex::new(Vec::new());
    on(Device::Cpu, mesh, |job| {
        let embedding = job.create(|| zeros(&[VOCABULARY, WIDTH])).shard("*", 0, "tp").shapes()?;
        let mut model = job.create(|| (0..layers).map(|_| Layer::new(batch)).collect::<Vec<_>>());
        for weight in ["query", "key", "value", "merge", "gate", "up", "down"] {
            model = model.shard(&format!("*.{weight}"), 0, "tp");
        }
        let mut model = model.shard("*.cache.*", 1, "tp").shard("*.cache.*", 0, "dp").shapes()?;
        let ids = job.array(&Array2::<i64>::zeros((batch, 1)), &[(0, "dp")])?;
        let step = job.step(next_tokens).names(["embedding", "layers", "ids", "past"]);
        let step = prompt.into_iter().fold(step, |step, size| step.vary("ids", 1, size));
        let plan = step.size("past", &Size::new("past", 0..CONTEXT)).plan(&embedding, &mut model, &ids, 0)?;
        plans.lock().unwrap().push(plan.to_json());
        Ok(())
    });
    let mut plans = plans.into_inner().unwrap();
    plans.dedup();
    assert_eq!(plans.len(), 1, "the ranks made different plans");
    plans.remove(0)
}

#[test]
fn a_tensor_parallel_layer_costs_two_all_reduces() {
    let prompt = Size::new("prompt", 1..=CONTEXT).hint(32);
    for (mesh, layers, batch, prompt) in [
        ("dp=1,tp=2", 16, 1, None),
        ("dp=1,tp=3", 2, 5, None),
        ("dp=1,tp=4", 16, 1, Some(&prompt)),
        ("dp=1,tp=8", 2, 4, Some(&prompt)),
        ("dp=2,tp=2", 2, 6, None),
        ("tp=2,dp=2", 2, 6, Some(&prompt)),
    ] {
        let rows = if mesh.contains("dp=2") { batch / 2 } else { batch };
        let bytes = format!("{}{}", rows * WIDTH * 2, prompt.map_or("", |_| "*prompt"));
        let line = |scope| format!("all-reduce over tp: {bytes} bytes, in {scope}");
        let mut want = vec![line("embedding")];
        want.extend((0..layers).flat_map(|_| [line("attention"), line("mlp")]));
        // The logits stay where they are: each rank passes on its best key and position.
        want.push(format!("all-reduce over tp: {} bytes, in choice.argmax", rows * 8));
        let plan = transformer(mesh, layers, batch, prompt);
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let line = |own: &Value| {
            let [kind, axis, bytes, scope] = [&own["kind"], &own["axes"][0], &own["bytes"], &own["scope"]]
                .map(|text| text.as_str().unwrap());
            format!("{kind} over {axis}: {bytes} bytes, in {scope}")
        };
        assert_eq!(
            Vec::from_iter(plan["collectives"].as_array().unwrap().iter().map(line)),
            want,
            "on {mesh}"
        );
    }
}

#[test]
fn the_plan_lists_inputs_collectives_and_outputs() {
    let line = line!() + 1;
    let product = |x: Tensor, weight: &Tensor| x.matmul(*weight);
    let plan = on(Device::Cpu, "fsdp=2", |job| {
        let weight = job.create(|| Tensor::randn([7, 4])).shard("*", 0, "fsdp").shapes()?;
        let x = job.array(&Array2::<f32>::zeros((3, 7)), &[(0, "fsdp")])?;
        let step = job.step(product).names(["x", "weight"]).vary("x", 0, &Size::new("rows", 0..=4096));
        Ok(step.plan(&x, &weight)?.to_string())
    });
    let rival = "(dim 1 over fsdp) (dim 0 over fsdp) -> (pending sum over fsdp)";
    let want = [
        "fits: a rank needs 88.3 KiB of the 79.2 GiB of the GPU h100",
        "time 5.3 µs: 25% matmuls, 75% communication",
        "memory 88.3 KiB a rank: 56.1 KiB of arguments, 32.0 KiB of results, 256 B of scratch",
        "mesh fsdp=2",
        "size rows: 0 to 4096, priced at 4096",
        "input x: f32[rows, 7], dim 0 over fsdp",
        "input weight: f32[7, 4], dim 0 over fsdp",
        &format!("all-gather over fsdp: 64 bytes, at {}:{line}:50, moves input weight", file!()),
        &format!("  runner-up: {}:{line}:50 as {rival}, 5.3 µs more", file!()),
        "output 0: f32[rows, 4], dim 0 over fsdp",
        &format!("kernel 1 x CPU kernel: matmul at {}:{line}:50; the CPU interprets fused loops", file!()),
    ];
    assert_eq!(plan.lines().collect::<Vec<_>>(), want);
}

#[test]
fn a_chain_of_shards_gives_the_layout_that_it_spells() {
    let placement = |f: fn(Tensor) -> Tensor| {
        on(Device::Cpu, "a=2,b=2", |job| Ok(job.step(f).run(&Array2::<f32>::zeros((5, 5)))?.placement()))
    };
    assert_eq!(placement(|x| x.shard(1, "a").shard(0, "b")), "dim 0 over b, dim 1 over a");
    assert_eq!(placement(|x| x.shard(0, "a").shard(0, "b")), "dim 0 over a,b");
    assert_eq!(placement(|x| x.shard(0, "b").shard(0, "a")), "dim 0 over b,a");
    assert_eq!(placement(|x| x.shard(0, "a").shard(1, "b").replicate("a")), "dim 1 over b");
}

#[test]
fn an_unknown_axis_is_named_with_its_line() {
    let shard = |x: Tensor| x.shard(0, "tp");
    let result =
        job(Device::Cpu, "dp=2").run(|job| Ok(job.step(shard).plan(&Array2::<f32>::zeros((2, 2)))?));
    assert_fails(result, &["the mesh `dp=2` has no axis `tp`", file!()]);
}
