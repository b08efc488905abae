//! What tracing records, refuses and guards.

use std::panic;

use shardstep_sharding::Expr;

use super::{
    dim::Dim,
    function::{Traced, trace},
    handle::Tensor,
    record::scope,
    tensor::{attention::options::AttentionOptions, reduce::Keep},
};
use crate::{
    dtype::DType::{self, BF16, Bool, F16, F32, F64, I32, I64},
    error::Result,
    ir::{
        graph::{Graph, op::Op},
        size::Size,
    },
};

/// Traces a function of `x`, which is `f32[n, 6]`, and of `n` in `0..=10`.
fn traced(f: impl FnOnce(Tensor, Dim) -> Tensor) -> Result<Traced> {
    trace(|inputs| {
        let n = inputs.symbol(Size::new("n", 0..=10).0)?;
        let x = inputs.tensor("x", vec![n.expr()?, 6.into()], F32)?;
        Ok(vec![(f(x, n), None)])
    })
}

fn graph(f: impl FnOnce(Tensor, Dim) -> Tensor) -> std::rc::Rc<Graph> {
    traced(f).unwrap().graph
}

#[track_caller]
fn refused(cause: &str, f: impl FnOnce(Tensor, Dim) -> Tensor) {
    let message = traced(f).unwrap_err().to_string();
    assert!(message.ends_with(cause) && message.contains(file!()), "{message}");
}

/// The type and the shape of the result.
fn result(f: impl FnOnce(Tensor, Dim) -> Tensor) -> String {
    let mut shown = String::new();
    graph(|x, n| {
        let y = f(x, n);
        shown = format!("{y:?}");
        y
    });
    shown
}

fn guards(f: impl FnOnce(Tensor, Dim) -> Tensor) -> Vec<String> {
    graph(f).guards.iter().map(|guard| format!("{} <= {}", guard.value, guard.limit)).collect()
}

fn ones<const N: usize>(shape: [usize; N]) -> Tensor {
    Tensor::ones(shape, F32)
}

#[test]
fn the_first_mistake_names_the_op_the_shapes_the_scope_and_the_line() {
    let line = line!() + 1;
    let mistaken = |x: Tensor| x.matmul(ones([5, 2])).reshape([3]).sum(7);
    let message = traced(|x, _| scope("layer", || scope("mlp", || mistaken(x)))).unwrap_err().to_string();
    let start = format!("`matmul` of f32[n, 6] and f32[5, 2] in layer.mlp at {}:{line}:", file!());
    assert!(message.starts_with(&start) && message.ends_with("the sizes 6 and 5 must be equal"), "{message}");
}

#[test]
fn a_mistake_inside_a_composite_op_is_that_ops() {
    let message = traced(|x, _| x.softmax(2)).unwrap_err().to_string();
    assert!(message.starts_with(&format!("`softmax` of f32[n, 6] at {}", file!())), "{message}");
}

#[test]
fn shapes_that_do_not_fit_are_refused() {
    refused("the sizes n and 10 do not broadcast", |x, _| x + ones([10, 6]));
    refused("there is no dimension -3 among 2", |x, _| x.sum(-3));
    refused("[1, -1] names dimension 1 twice", |x, _| x.sum([1, -1]));
    refused("[0] does not name all 2 dimensions", |x, _| x.permute([0]));
    refused("the shape [n, 5] has another number of elements", |x, n| x.reshape((n, 5)));
    refused("dimension 0 has size n, not 1", |x, _| x.squeeze(0));
    refused("[n, 6] does not broadcast to [6]", |x, _| x.broadcast([6]));
    refused("the shapes may differ only in dimension 1", |x, _| Tensor::cat([x, ones([6])], 1));
    refused("there is nothing to join", |_, _| Tensor::cat([], 0));
    refused("expected 1 dimensions", |x, _| Tensor::zeros(x.dims::<1>(), F32));
    refused("the parameters must have the shape [6]", |x, _| x.rms_norm(ones([1]), 1e-5));
    refused("the targets must have the shape [n]", |x, _| x.cross_entropy(Tensor::arange(3), None));
    refused("the index must have the shape [6]", |x, _| x.index_add(1, Tensor::arange(2), x));
    refused("the sizes 6 and 1 must be equal", |x, _| x.matmul(ones([1, 2])));
    let attend = |q, k| Tensor::attention(q, k, k, AttentionOptions::new());
    refused("a multiple of the keys' heads", |_, _| attend(ones([5, 1, 4]), ones([2, 3, 4])));
    refused("must have the same width", |x, _| attend(x, ones([3, 4])));
}

#[test]
fn bad_types_and_arguments_are_refused() {
    refused("the condition must be bool", |x, _| x.select(1, 0));
    refused("the operands must be bools or integers", |x, _| x & x);
    refused("bools must be cast to a number type first", |x, _| x.gt(0) + x.gt(1));
    refused("indices must be integers, not f32", |x, _| x.take(0, x));
    refused("the values must be f32 too", |x, _| x.update(0, 0, x.cast(BF16)));
    refused("4294967296 does not fit in i32", |x, _| x.cast(I32) + (1i64 << 32));
    refused("0.5 does not fit in i64", |_, _| Tensor::full((), 0.5, I64));
    refused("the step, 0, is not from 1 to 2147483647", |x, _| x.slice(1, 0, 6, 0));
    refused("the number of elements to pick, 100, exceeds 99", |_, _| ones([99]).topk(100, 0).0);
    refused("takes 1 operands, not 2", |x, _| Tensor::einsum("ij->i", x, x));
    refused("the result \"ii\" repeats 'i'", |x, _| Tensor::einsum("ij,ij->ii", x, x));
    refused("the sizes n and 6 of a diagonal must be equal", |x, _| Tensor::einsum("ii,ij->j", x, x));
    refused("has a letter that no operand has", |x, _| Tensor::einsum("ij,ij->k", x, x));
}

#[test]
fn sizes_past_the_limits_are_refused() {
    refused("9 dimensions are more than the limit of 8", |_, _| ones([1; 9]));
    refused("the limit is 2^48 elements", |_, _| ones([usize::MAX, 0, usize::MAX]));
    refused("the limit is 2^48 elements", |_, n| Tensor::zeros((n, 1 << 46), F32));
    refused("a size overflows", |x, _| x.narrow(1, usize::MAX, 2));
    refused("a size overflows", |x, n| x + n * (1 << 40) * (1 << 40));
    let problem = |size: Size| trace(|inputs| inputs.symbol(size.0).map(|_| vec![])).unwrap_err().to_string();
    assert_eq!(problem(Size::new("n", 0..0)), "the range of the size `n` is empty");
    assert!(problem(Size::new("n", ..=usize::MAX)).ends_with("goes beyond the limit of 2147483647"));
    assert!(problem(Size::new("n", 2..).hint(1)).ends_with("does not hold its hint, 1"));
}

#[test]
fn conditions_are_proved_refuted_or_guarded() {
    assert!(guards(|x, n| ones([16, 6]).update(0, 6, x).narrow(0, 0, n + 6)).is_empty());
    assert_eq!(guards(|x, n| ones([16, 6]).update(0, 7, x).narrow(0, 0, n + 7)), ["u0 + 7 <= 16"]);
    assert_eq!(guards(|x, n| x.narrow(0, n - 1, 1)), ["0 <= u0 - 1"]);
    assert_eq!(guards(|_, n| Tensor::arange(n - 2)), ["0 <= u0 - 2"]);
    assert_eq!(guards(|x, n| x + 12 / n), ["1 <= u0"]);
    assert_eq!(guards(|x, _| x.argmax(0)), ["1 <= u0"]);
    refused("the end of a slice, n + 1, exceeds n", |x, n| x.narrow(0, 1, n));
    refused("the end of an update, n + 17, exceeds 16", |x, _| ones([16, 6]).update(0, 17, x));
    refused("the least divisor of a size, 1, exceeds 0", |x, n| x + n % 0);
    refused("the number of elements to pick, 7, exceeds 6", |x, _| x.topk(7, 1).1);
}

#[test]
fn values_of_another_trace_are_refused() {
    let cache = ones([16, 6]);
    refused("a tensor was made outside this run of the traced function", |x, _| x + cache);
    let mut kept = None;
    graph(|x, n| kept.insert((x, n)).0);
    let (old, old_size) = kept.unwrap();
    refused("a tensor was made outside this run of the traced function", |_, _| old.exp());
    refused("a size was made outside this run of the traced function", |x, _| x * old_size);
    assert!(traced(|_, _| old).unwrap_err().to_string().starts_with("a returned tensor was made outside"));
}

#[test]
fn a_panic_passes_through_and_ends_the_trace() {
    assert!(panic::catch_unwind(|| traced(|_, _| scope("inner", || panic!("the user's")))).is_err());
    assert_eq!(format!("{:?}", ones([2])), "an invalid tensor");
    refused("there is no dimension 5 among 2", |x, _| x * x.sum(5).shape()[0]);
}

#[test]
fn an_update_keeps_its_shape_and_type() {
    let update = trace(|inputs| Ok(vec![(inputs.tensor("w", vec![2.into()], F32)?.cast(F16), Some(0))]));
    assert!(update.unwrap_err().to_string().contains("it must stay f32[2], but becomes f16[2]"));
}

#[test]
fn equal_idle_and_unused_ops_leave_no_nodes() {
    let count = |f: fn(Tensor, Dim) -> Tensor| graph(f).nodes.len();
    assert_eq!(count(|x, _| x.exp() + x.exp()), 3);
    assert_eq!(count(|x, n| x.cast(F32).reshape((n, 1, 6)).squeeze(1).narrow(0, 0, n).permute([0, 1])), 1);
    assert_eq!(count(|x, _| x.transpose(0, 1).transpose(1, 0)), 1);
    assert_eq!(count(|x, _| x.matmul(ones([6, 6])) + Tensor::einsum("zy,yx->zx", x, ones([6, 6]))), 4);
    let unused = graph(|x, _| [x.exp(), ones([2])][1]);
    assert_eq!((unused.nodes.len(), unused.inputs[0].0, unused.outputs[0].node), (2, 0, 1));
}

#[test]
fn nodes_carry_the_users_line_and_scope() {
    let line = line!() + 1;
    let graph = graph(|x, _| scope("head", || (2.0 * -x).softmax(-1)));
    let sources = || graph.nodes[1..].iter().map(|node| &node.source);
    assert!(sources().all(|source| (source.line.file(), source.line.line()) == (file!(), line)));
    let mut scopes: Vec<_> = sources().map(|source| &*source.scope).collect();
    scopes.dedup();
    assert_eq!(scopes, ["head", "head.softmax"]);
}

#[test]
fn the_seed_is_a_last_input_that_only_draws_add() {
    assert_eq!(traced(|x, _| [Tensor::randn([2]), x][1]).unwrap().seed, None);
    assert_eq!(traced(|x, _| Tensor::uniform_keyed(x.shape(), Tensor::arange(6))).unwrap().seed, None);
    let Traced { graph, seed, .. } = traced(|_, _| Tensor::uniform([2]) - Tensor::uniform([2])).unwrap();
    assert_eq!((seed, &graph.nodes[graph.inputs[1].0].op), (Some(1), &Op::Input(1)));
    let difference = &graph.nodes[graph.outputs[0].node];
    assert_ne!(difference.inputs[0], difference.inputs[1]);
}

#[test]
fn types_are_promoted_as_documented() {
    let sum = |a: DType, b: DType| result(|_, _| Tensor::ones([1], a) + Tensor::ones([1], b));
    assert_eq!([sum(Bool, I32), sum(I32, I64), sum(I64, F16)], ["i32[1]", "i64[1]", "f16[1]"]);
    assert_eq!([sum(F16, BF16), sum(F32, BF16), sum(F32, F64)], ["f32[1]", "f32[1]", "f64[1]"]);
    assert_eq!(result(|x, n| 0.5 * x.cast(BF16) / n + x.cast(F64).sum(..)), "bf16[n, 6]");
    assert_eq!(result(|x, _| x.cast(I32) * 2), "i32[n, 6]");
    assert_eq!(result(|x, _| x.cast(I32) * 0.5), "f32[n, 6]");
    assert_eq!(result(|x, _| x.gt(0).sum(0)), "i64[6]");
    assert_eq!(result(|x, _| x.gt(0).select(1.0, 0)), "f32[n, 6]");
}

#[test]
fn half_floats_are_widened_once_in_a_composite_op() {
    let graph = graph(|x, _| x.cast(BF16).rms_norm(Tensor::ones([6], BF16), 1e-5));
    let rows = graph.nodes.iter().filter(|node| node.dtype == BF16 && node.shape.len() == 2);
    assert_eq!(rows.count(), 2);
}

#[test]
fn results_have_the_expected_shapes() {
    assert_eq!(result(|x, _| x.sum(Keep(..))), "f32[1, 1]");
    assert_eq!(result(|x, _| x.unsqueeze(-1).max(Keep([0, 2]))), "f32[1, 6, 1]");
    assert_eq!(result(|x, n| x.slice(0, 0, n, 2)), "f32[((n + 1)/2), 6]");
    assert_eq!(result(|x, _| Tensor::cat([x, ones([2, 6]), x], 0)), "f32[2*n + 2, 6]");
    assert_eq!(result(|x, _| x.matmul(ones([6]))), "f32[n]");
    assert_eq!(result(|_, _| ones([6]).matmul(ones([4, 6, 2]))), "f32[4, 2]");
    assert_eq!(
        result(|x, _| ones([3, 1, 2, 6]).matmul(x.transpose(0, 1).broadcast((4, 6, x.dim(0))))),
        "f32[3, 4, 2, n]"
    );
    assert_eq!(result(|x, _| Tensor::einsum("ab,cd->da", x, ones([2, 3]))), "f32[3, n]");
    let options = |n| AttentionOptions::new().first_key(Tensor::arange(n));
    let attend = |n: Dim| {
        ones([6, 1, 4]).broadcast((n, 6, 1, 4)).attention(ones([2, 5, 4]), ones([2, 5, 3]), options(n))
    };
    assert_eq!(result(|_, n| attend(n)), "f32[n, 6, 1, 3]");
    assert_eq!(
        graph(|_, n| Tensor::arange(n.min(20).max(0) * 2 / 2)).nodes[1].shape,
        graph(|x, _| x).nodes[0].shape[..1]
    );
    assert_eq!(((Dim::from(7) + 2) / 2 % 3).expr(), Ok(Expr::from(1)));
}

#[test]
fn argmax_of_narrow_types_is_one_reduction() {
    let reductions = |dtype| {
        let graph = graph(|x, _| x.cast(dtype).argmax(1));
        graph.nodes.iter().filter(|node| matches!(node.op, Op::Reduce { .. })).count()
    };
    assert_eq!([Bool, I32, BF16, F32, I64, F64].map(reductions), [1, 1, 1, 1, 2, 2]);
}
