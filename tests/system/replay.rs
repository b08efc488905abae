//! Capture and replay: the same bits as direct launches, from as few captures as possible.

use shardstep::{
    Array, AttentionOptions, DType, Device, Dim, Job, Size, Tensor, Tree,
    ndarray::{Array1, Array2},
};

use crate::support::{Outcome, assert_fails, job, on};

const VOCABULARY: usize = 301;
const HEADS: usize = 4;
const HEAD_WIDTH: usize = 64;
const WIDTH: usize = HEADS * HEAD_WIDTH;
const CONTEXT: usize = 300;

/// One layer of attention over a cache.
#[derive(Tree)]
struct Decoder<T = Tensor> {
    table: T,
    heads: T,
    out: T,
}

impl Decoder {
    fn new() -> Self {
        Decoder {
            table: Tensor::randn([VOCABULARY, WIDTH]),
            heads: Tensor::randn([HEADS, HEAD_WIDTH, WIDTH]) * 0.05,
            out: Tensor::randn([HEADS, HEAD_WIDTH, WIDTH]) * 0.05,
        }
    }

    /// Appends `ids` to the `seen` positions in `cache`.
    fn forward(&self, cache: &mut Tensor, ids: Tensor, seen: Dim) -> Tensor {
        let x = self.table.take(0, ids);
        let heads = Tensor::einsum("tw,hdw->htd", x, self.heads);
        *cache = cache.update(1, seen, heads);
        let keys = cache.narrow(1, 0, seen + ids.dim(0));
        let mixed = heads.attention(keys, keys, AttentionOptions::new().causal());
        (x + Tensor::einsum("htd,hdw->tw", mixed, self.out)).gelu()
    }
}

fn decoder(job: &Job) -> shardstep::Result<(Decoder<Array>, Array)> {
    let model = job.create(Decoder::new).shard("heads", 0, "tp").shard("out", 0, "tp").init(7)?;
    let cache = job.create(|| Tensor::zeros([HEADS, CONTEXT, HEAD_WIDTH], DType::F32)).shard("*", 0, "tp");
    Ok((model, cache.init(0)?))
}

fn ids(len: usize, seed: usize) -> Array1<i64> {
    (0..len).map(|i| ((i * 37 + seed * 11) % VOCABULARY) as i64).collect()
}

/// The results of prompts of several lengths and then of `tokens` single tokens, followed by the cache.
/// Nothing is read until all has been launched. Also counts the captures for the prompts and for the tokens.
fn generate(job: &Job, tokens: usize) -> Outcome<(Vec<f32>, [usize; 2])> {
    let (model, mut cache) = decoder(job)?;
    let step = || job.step(Decoder::forward).names(["model", "cache", "ids", "seen"]);
    let (mut prefill, mut decode) = (step().vary("ids", 0, &Size::new("prompt", 1..=CONTEXT)), step());
    let (mut results, mut seen, start) = (Vec::new(), 0, job.usage().captures);
    for len in [20, 5, 32, 7] {
        results.push(prefill.run(&model, &mut cache, &ids(len, seen), seen)?);
        seen += len;
    }
    let middle = job.usage().captures;
    for seen in seen..seen + tokens {
        results.push(decode.run(&model, &mut cache, &ids(1, seen), seen)?);
    }
    let mut values = Vec::new();
    for array in results.iter().chain([&cache]) {
        values.extend(array.gather::<f32>()?);
    }
    Ok((values, [middle - start, job.usage().captures - middle]))
}

/// The prompts' lengths fall in `buckets` buckets.
fn check_replay(mesh: &str, tokens: usize, buckets: usize) {
    let run = |device, capture| job(device, mesh).capture(capture).run(|job| generate(job, tokens)).unwrap();
    let ((replayed, captures), (direct, none)) = (run(Device::Cuda, true), run(Device::Cuda, false));
    assert_eq!(
        captures,
        [buckets, 1],
        "one for each bucket of prompt lengths, and one for all cache lengths"
    );
    assert_eq!(none, [0, 0]);
    assert!(replayed.iter().map(|x| x.to_bits()).eq(direct.iter().map(|x| x.to_bits())), "on {mesh}");
    assert_close(&replayed, &run(Device::Cpu, true).0);
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() < 1e-3, "value {i} is {found}, not {expected}");
    }
}

#[test]
fn the_cpu_gives_the_same_on_any_mesh_without_a_capture() {
    let [(alone, _), (split, captures)] =
        ["tp=1", "tp=3"].map(|mesh| on(Device::Cpu, mesh, |job| generate(job, 3)));
    assert_close(&split, &alone);
    assert_eq!(captures, [0, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_equals_direct_launch_on_one_rank() {
    // Whole, the matmuls are large enough for our own GEMM, which needs no buckets.
    check_replay("tp=1", CONTEXT - 64, 1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_equals_direct_launch_on_threads() {
    ["tp=2", "tp=3", "tp=4"].iter().for_each(|mesh| check_replay(mesh, 70, 2));
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "mpi")]
fn gpu_replay_equals_direct_launch_under_mpirun() {
    crate::support::under_mpirun(2, || check_replay("tp=2", 4, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_one_capture_serves_all_sizes_without_a_library_on_one_rank() {
    on(Device::Cuda, "tp=1", |job| {
        let mut sum = job.step(|x: Tensor| (x * 2.0).sum(..)).vary("0", 0, &Size::new("rows", 0..=5000));
        for rows in [3, 0, 5000, 1, 700] {
            assert_eq!(sum.run(&Array2::<f32>::ones((rows, 9)))?.item::<f32>()?, (rows * 18) as f32);
        }
        assert_eq!((job.usage().compiles, job.usage().captures), (1, 1));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_moved_array_needs_a_new_capture() {
    on(Device::Cuda, "tp=2", |job| {
        let counter = || job.array(&Array2::<f32>::zeros((1024, 1024)), &[(0, "tp")]);
        let (mut first, mut second) = (counter()?, counter()?);
        let mut add = job.step(|x: &mut Tensor, term: Tensor| {
            *x += term;
            x.max(..)
        });
        // Neither a warm-up nor a capture may add anything.
        for (term, total) in [(1.0, 1.0), (2.0, 3.0), (4.0, 7.0)] {
            assert_eq!(add.run(&mut first, term)?.item::<f32>()?, total);
        }
        assert_eq!(job.usage().captures, 1);
        assert_eq!(add.run(&mut second, 5.0)?.item::<f32>()?, 5.0);
        assert_eq!(job.usage().captures, 2);
        assert!(first.gather::<f32>()?.iter().all(|&x| x == 7.0));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_fault_in_a_replay_is_the_error_of_the_cpu() {
    let run = |device| {
        job(device, "tp=2").run(|job| {
            let (model, mut cache) = decoder(job)?;
            let mut decode = job.step(Decoder::forward);
            decode.run(&model, &mut cache, &ids(1, 0), 0)?.gather::<f32>()?;
            Ok(decode
                .run(&model, &mut cache, &Array1::from_elem(1, VOCABULARY as i64), 1)?
                .gather::<f32>()?)
        })
    };
    assert_fails(run(Device::Cuda), &["index", &run(Device::Cpu).unwrap_err().to_string()]);
}
