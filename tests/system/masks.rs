//! Attention's masks and score functions, against the same work with stored scores.

use shardstep::{
    AttentionOptions, DType, Device, Dim, Job, Keep, Launch, Size, Tensor, Tree, ndarray::ArrayD,
};

use crate::support::{Outcome, assert_fails, on};

const BATCH: usize = 2;
const HEADS: usize = 4;
const TOKENS: usize = 300;
const WIDTH: usize = 16;

#[derive(Clone, Tree)]
struct Inputs<T = Tensor> {
    q: T,
    k: T,
    v: T,
    /// `[heads, queries, keys]`
    bias: T,
    /// `[heads]`
    of_head: T,
}

/// The options, and what they mean for the scores, given the positions of the queries and of the keys.
type Case = (&'static str, fn(&Inputs) -> AttentionOptions, fn(&Inputs, Tensor, Tensor, Tensor) -> Tensor);

fn plain() -> AttentionOptions {
    AttentionOptions::new()
}

fn only(is_seen: Tensor, scores: Tensor) -> Tensor {
    is_seen.select(scores, f64::NEG_INFINITY)
}

/// For each row of the batch, as `[batch, 1, 1, 1]`.
fn of_row(values: Tensor) -> Tensor {
    values.reshape([BATCH, 1, 1, 1])
}

fn ends() -> Tensor {
    Tensor::arange(BATCH) * 97
}

/// Each row has its own lengths, and a late document has the id of an early one.
fn document(position: Tensor, row: Tensor) -> Tensor {
    (position / (row * 40 + 70)) & 3
}

fn slopes(x: &Inputs) -> Tensor {
    x.of_head.reshape([HEADS, 1, 1])
}

const CASES: &[Case] = &[
    ("a causal window", |_| plain().causal().window(70), |_, s, q, k| only(k.le(q) & (q - k).lt(70), s)),
    ("a window on both sides", |_| plain().window(3), |_, s, q, k| only((q - k).abs().lt(3), s)),
    ("padding on the right", |_| plain().end_key(ends()), |_, s, _, k| only(k.lt(of_row(ends())), s)),
    (
        "padding on both sides",
        |_| plain().first_key(ends()).end_key(ends() + 130),
        |_, s, _, k| only(k.ge(of_row(ends())) & k.lt(of_row(ends()) + 130), s),
    ),
    (
        "documents",
        |x| {
            plain()
                .causal()
                .documents(document(Tensor::arange(x.k.dim(2)), Tensor::arange(BATCH).unsqueeze(1)))
        },
        |_, s, q, k| {
            let rows = of_row(Tensor::arange(BATCH));
            only(k.le(q) & document(q, rows).eq(document(k, rows)), s)
        },
    ),
    (
        "a prefix or a band",
        |_| plain().mask(|q, k| k.lt(20) | !(q - k).abs().gt(90)).mask(|q, k| ((q * k) & 7).ne(3)),
        |_, s, q, k| only((k.lt(20) | (q - k).abs().le(90)) & ((q * k) & 7).ne(3), s),
    ),
    (
        "numbers that wrap",
        |_| plain().mask(|q, k| (q + (i64::MAX - 200) + k).gt(0)),
        |_, s, q, k| only((q + k).le(200), s),
    ),
    (
        "a stored mask for each head",
        |x| {
            let is_seen = x.bias.cast(DType::F64).cumsum(2).gt(1);
            plain().mask(move |_, _| is_seen)
        },
        |x, s, _, _| only(x.bias.cast(DType::F64).cumsum(2).gt(1), s),
    ),
    ("a learnt bias", |x| plain().causal().bias(x.bias), |x, s, q, k| only(k.le(q), s + x.bias)),
    (
        "a soft cap and learnt slopes",
        |x| {
            let slopes = slopes(x);
            plain().window(100).soft_cap(2.0).score(move |s, q, k| s - slopes * (q - k).abs() / 50)
        },
        |x, s, q, k| only((q - k).abs().lt(100), (s / 2).tanh() * 2 - slopes(x) * (q - k).abs() / 50),
    ),
    (
        "a gradient of one's own",
        |_| plain().score(|s, _, _| s.sigmoid() * s.stop_gradient()),
        |_, s, _, _| s.sigmoid() * s.stop_gradient(),
    ),
    ("sinks", |x| plain().causal().sinks(x.of_head).bias(x.bias), |x, s, q, k| only(k.le(q), s + x.bias)),
];

fn with_stored_scores(x: &Inputs, (name, _, meaning): Case) -> Tensor {
    let [k, v] = [x.k, x.v].map(|rows| rows.take(1, Tensor::arange(HEADS) / 2));
    let (queries, keys) = (x.q.dim(2), k.dim(2));
    let (query, key) = ((Tensor::arange(queries) + keys - queries).unsqueeze(1), Tensor::arange(keys));
    let weights = meaning(x, x.q.matmul(k.transpose(2, 3)) / (WIDTH as f64).sqrt(), query, key).exp();
    let total =
        weights.sum(Keep(-1)) + if name == "sinks" { slopes(x).exp() } else { slopes(x).zeros_like() };
    (weights / total.eq(0).select(1, total)).matmul(v)
}

/// The output and all gradients, for the last `queries` of a number of keys that varies.
fn results(
    job: &Job,
    case: Case,
    queries: usize,
    [stored, computed]: [DType; 2],
    is_fused: bool,
) -> Outcome<Vec<ArrayD<f64>>> {
    let random = |shape: &[usize]| ((Tensor::uniform(shape) - 0.5) * 3).cast(stored).cast(computed);
    let rows = |heads| random(&[BATCH, heads, TOKENS, WIDTH]);
    let new = || Inputs {
        q: rows(HEADS),
        k: rows(2),
        v: rows(2),
        bias: random(&[HEADS, TOKENS, TOKENS]),
        of_head: random(&[HEADS]),
    };
    let inputs = job.create(new).init(1)?;
    let step = job.step(move |all: &Inputs, keys: Dim| {
        let queries = keys.min(queries);
        let x = Inputs {
            q: all.q.narrow(2, 0, queries),
            k: all.k.narrow(2, 0, keys),
            v: all.v.narrow(2, 0, keys),
            bias: all.bias.narrow(1, 0, queries).narrow(2, 0, keys),
            of_head: all.of_head,
        };
        let out = if is_fused { x.q.attention(x.k, x.v, case.1(&x)) } else { with_stored_scores(&x, case) };
        let gradients = (out.cast(if computed == DType::F64 { computed } else { DType::F32 }) * 2)
            .sin()
            .sum(..)
            .grad(all);
        vec![out, gradients.q, gradients.k, gradients.v, gradients.bias, gradients.of_head]
    });
    let step = step.names(["inputs", "keys"]).size("keys", &Size::new("keys", 1..=TOKENS));
    let mut step = if job.axis_size("cp").is_some() { step.context_parallel("cp") } else { step };
    let mut results = Vec::new();
    for keys in [TOKENS, 131] {
        results.extend(
            step.run(&inputs, keys)?.iter().map(|array| array.gather()).collect::<Result<Vec<_>, _>>()?,
        );
    }
    Ok(results)
}

fn check(device: Device, mesh: &str, queries: usize, dtype: DType, tolerance: f64) {
    let norm = |values: &ArrayD<f64>| values.iter().map(|value| value * value).sum::<f64>().sqrt();
    for &case in CASES {
        let found = on(device, mesh, |job| results(job, case, queries, [dtype; 2], true));
        let exact = on(Device::Cpu, "tp=1", |job| results(job, case, queries, [dtype, DType::F64], false));
        for (at, (found, exact)) in found.iter().zip(&exact).enumerate() {
            let error = norm(&(found - exact)) / norm(exact).max(1.0);
            assert!(error <= tolerance, "{} in {dtype} on {mesh}: result {at} is off by {error}", case.0);
        }
    }
}

#[test]
fn masks_and_score_functions_match_stored_scores() {
    check(Device::Cpu, "tp=2", TOKENS, DType::F64, 1e-12);
    check(Device::Cpu, "tp=1", 1, DType::F32, 1e-5);
    check(Device::Cpu, "tp=1", 70, DType::BF16, 3e-2);
}

#[test]
fn they_do_so_in_a_ring() {
    check(Device::Cpu, "cp=3", 200, DType::F64, 1e-12);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_masks_in_half_floats_on_one_rank() {
    check(Device::Cuda, "tp=1", TOKENS, DType::BF16, 3e-2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_masks_for_few_queries_on_one_rank() {
    check(Device::Cuda, "tp=1", 3, DType::F32, 2e-5);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_masks_in_a_ring() {
    check(Device::Cuda, "cp=2", 199, DType::F64, 1e-12);
}

#[test]
fn a_gradient_is_differentiated_again_through_a_mask_and_a_cap() {
    let second = |is_fused: bool| {
        on(Device::Cpu, "tp=1", |job| {
            let x = job.create(|| Tensor::randn([9, 4]).cast(DType::F64)).init(0)?;
            let mut step = job.step(move |x: &Tensor| {
                let (at, scores) = (Tensor::arange(9), x.matmul(x.transpose(0, 1)) / 2);
                let stored = only((at.unsqueeze(1) - at).abs().lt(3), scores.tanh()).softmax(1).matmul(*x);
                let out =
                    if is_fused { x.attention(*x, *x, plain().window(3).soft_cap(1.0)) } else { stored };
                out.sin().sum(..).grad(x).square().sum(..).grad(x)
            });
            Ok(step.run(&x)?.gather::<f64>()?)
        })
    };
    assert!((second(true) - second(false)).iter().all(|error| error.abs() < 1e-10));
}

#[test]
fn a_long_window_stores_no_scores() {
    let plan = Launch::new("tp=1").plan(|job| {
        let x = job.create(|| Tensor::zeros([1, 16, 16_384, 64], DType::BF16)).shapes()?;
        let step = job.step(|x: &Tensor| {
            let ids = (Tensor::arange(16_384) / 1000).unsqueeze(0);
            x.attention(*x, *x, plain().causal().window(256).documents(ids).soft_cap(30.0)).sum(..).grad(x)
        });
        Ok(step.plan(&x)?)
    });
    assert!(plan.unwrap().memory() < 16_384 * 16_384);
}

#[test]
fn mistakes_in_options_are_named() {
    let refuses = |words: &[&str], options: fn(Tensor) -> AttentionOptions| {
        on(Device::Cpu, "tp=1", |job| {
            let x = job.create(|| Tensor::randn([2, 5, 4])).init(0)?;
            let mut step =
                job.step(move |x: &Tensor| x.attention(*x, *x, options(*x)).sum(..).grad(x).sum(..).grad(x));
            assert_fails(step.run(&x), words);
            Ok(())
        });
    };
    refuses(&["`attention`", "masks.rs", "must give bools"], |_| plain().mask(|q, k| q - k));
    refuses(&["does not broadcast to the scores [2, 5, 5]"], |_| {
        plain().mask(|_, _| Tensor::arange(3).lt(1))
    });
    refuses(&["only elementwise"], |_| plain().score(|s, _, _| s - s.max(Keep(-1))));
    refuses(&["an id for each key"], |_| plain().documents(Tensor::arange(4)));
    refuses(&["ends of the keys [3]"], |_| plain().end_key(Tensor::arange(3)));
    refuses(&["at least one key"], |_| plain().window(0));
    refuses(&["soft cap"], |_| plain().soft_cap(0.0));
    refuses(&["sinks"], |_| plain().sinks(Tensor::zeros([3, 2], DType::F32)));
    refuses(&["a tensor in a score function has no gradient"], |x| plain().bias(x.sum(Keep(-1))));
}
