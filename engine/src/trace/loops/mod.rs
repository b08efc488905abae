//! Loops and branches on lists of tensors. The public functions, which take trees, are in `runtime/trees/control.rs`.

mod body;
mod counted;
mod joint;
mod replay;

use shardstep_sharding::Expr;

use self::{
    body::{Carried, Counting, type_of},
    counted::{CountedLoop, LeftLoop},
};
use super::{
    dim::Dim,
    handle::Tensor,
    record::{record, with},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
};

/// The tensors of a tree, each with its path.
pub(crate) type Leaves = Vec<(String, Tensor)>;

fn tensors(leaves: &Leaves) -> Vec<Tensor> {
    leaves.iter().map(|(_, tensor)| *tensor).collect()
}

fn failed(count: usize) -> Vec<Tensor> {
    vec![Tensor::FAILED; count]
}

/// Runs `body` for each position of the first dimension of `xs`. It maps the carried tensors and the slices to the next
/// carried ones, unless their tree has changed, and to its other results. Gives the last of those and all of these.
#[track_caller]
pub(crate) fn scan(
    init: &Leaves,
    xs: &Leaves,
    body: impl FnOnce(Vec<Tensor>, Vec<Tensor>) -> (Result<Vec<Tensor>>, Vec<Tensor>),
) -> (Vec<Tensor>, Vec<Tensor>) {
    let opened = record("scan", &[], || {
        CountedLoop::open(Counting::up_to(common_length(xs)?), None, &tensors(init), &tensors(xs))
    });
    let (counted, carry, slices) = match opened {
        Some((counted, carry, slices)) => (Some(counted), carry, slices),
        None => (None, failed(init.len()), failed(xs.len())),
    };
    let (next, ys) = body(carry, slices);
    let closed = record("scan", &[], || {
        let (counted, next) = (counted.ok_or_else(not_opened)?, next?);
        check_carried(init, &next)?;
        counted.leave(&next, &ys)?.close()
    });
    closed.unwrap_or_else(|| (failed(init.len()), failed(ys.len())))
}

/// Runs `body` on the carried tensors for as long as `condition` holds of them, but no more than `most` times.
#[track_caller]
pub(crate) fn while_loop(
    most: Dim,
    init: &Leaves,
    mut condition: impl FnMut(Vec<Tensor>) -> Tensor,
    body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Vec<Tensor> {
    let first = condition(tensors(init));
    let opened = record("while_loop", &[], || {
        check_condition(first)?;
        let (length, firsts) = (most.expr()?, [tensors(init), vec![first]].concat());
        with(|tracer| {
            let (inits, mut body) = (tracer.ids(&firsts)?, tracer.open_loop(Counting::up_to(length))?);
            let enters: Vec<_> = inits.iter().map(|&init| body.enter(tracer, init)).collect();
            body.begin(tracer);
            let carry: Vec<_> = enters[..init.len()].iter().map(|&enter| tracer.tensor(enter)).collect();
            Ok(((body, inits, enters), carry))
        })
    });
    let (opened, carry) = opened.unzip();
    let next = body(carry.unwrap_or_else(|| failed(init.len())));
    let goes_on = next.as_ref().map_or(Tensor::FAILED, |next| condition(next.clone()));
    let closed = record("while_loop", &[], || {
        let ((mut body, inits, enters), next) = (opened.ok_or_else(not_opened)?, next?);
        check_carried(init, &next).and_then(|()| check_condition(goes_on))?;
        with(|tracer| {
            let next = body.leave(tracer, &[next, vec![goes_on]].concat())?;
            let carried = |at: usize| Carried { init: inits[at], enter: Some(enters[at]), next: next[at] };
            let all: Vec<_> = (0..init.len()).map(carried).collect();
            let exits = body.close(tracer, &all, Some(carried(init.len())));
            let sources = [&inits[..], &body.captured(tracer, &next)].concat();
            let refuse = |_: &[Option<Tensor>], _: &[bool]| {
                Err(Error::new(
                    "a `while_loop` has no gradient: use `scan`, or call `stop_gradient` on its results",
                ))
            };
            tracer.mark_together(&exits, &sources, refuse)
        })
    });
    closed.unwrap_or_else(|| failed(init.len()))
}

/// The tensors of `if_true` or of `if_false`. The second fails if its tree is another than that of the first.
#[track_caller]
pub(crate) fn cond(
    condition: Tensor,
    if_true: impl FnOnce() -> Leaves,
    if_false: impl FnOnce() -> Result<Vec<Tensor>>,
) -> Vec<Tensor> {
    let opposite = record("cond", &[condition], || check_condition(condition).map(|()| !condition));
    let open =
        |condition| CountedLoop::open(Counting::up_to(1.into()), Some(condition), &[], &[]).map(|all| all.0);
    let first = record("cond", &[], || open(condition));
    let leaves = if_true();
    let kind = |tensor: &Tensor| Ok::<_, Error>((tensor.extents()?, tensor.element()?));
    let types: Vec<_> = leaves.iter().map(|(_, tensor)| (kind(tensor), format!("{tensor:?}"))).collect();
    let first = record("cond", &[], || first.ok_or_else(not_opened)?.leave(&tensors(&leaves), &[]));
    let second = record("cond", &[], || open(opposite.ok_or_else(not_opened)?));
    let others = if_false();
    let closed = record("cond", &[], || {
        let (first, second, others) =
            (first.ok_or_else(not_opened)?, second.ok_or_else(not_opened)?, others?);
        for (((path, _), (own, shown)), other) in leaves.iter().zip(types).zip(&others) {
            ensure!(own? == kind(other)?, "`{path}` is {shown} in one branch, but {other:?} in the other");
        }
        either([first, second.leave(&others, &[])?])
    });
    closed.unwrap_or_else(|| failed(leaves.len()))
}

/// Closes two branches, of which just one runs, so that each overwrites the results.
/// What a branch only passes on is the value to start from, and so takes it no work.
fn either(branches: [LeftLoop; 2]) -> Result<Vec<Tensor>> {
    let (mut results, mut writers) = (Vec::new(), Vec::new());
    with(|tracer| {
        for at in 0..branches[0].next.len() {
            let passed = (0..2)
                .rfind(|&side| tracer.is_open(tracer.graph.nodes[branches[side].next[at]].source.within));
            let start = match passed {
                Some(side) => branches[side].next[at],
                None => branches[0].counted.body.zeros(tracer, type_of(tracer, branches[0].next[at])),
            };
            results.push(tracer.tensor(start));
            writers.push([0, 1].map(|side| passed != Some(side)));
        }
        Ok(())
    })?;
    for (side, branch) in branches.iter().enumerate() {
        let written: Vec<_> = (0..results.len()).filter(|&at| writers[at][side]).collect();
        let inits = Vec::from_iter(written.iter().map(|&at| results[at]));
        let lasts = branch.close_over(&written, &inits)?;
        written.into_iter().zip(lasts).for_each(|(at, last)| results[at] = last);
    }
    Ok(results)
}

fn not_opened() -> Error {
    Error::internal("a loop failed without a cause")
}

fn common_length(xs: &Leaves) -> Result<Expr> {
    let (first_path, first) = xs.first().ok_or_else(|| Error::new("there is no tensor to scan over"))?;
    let length = |(path, tensor): (&String, &Tensor)| {
        let missing = || Error::new(format!("`{path}` has no dimension to scan over"));
        tensor.extents()?.into_iter().next().ok_or_else(missing)
    };
    let common = length((first_path, first))?;
    for (path, tensor) in xs {
        ensure!(
            length((path, tensor))? == common,
            "`{first_path}` is {first:?} and `{path}` is {tensor:?}, but their first dimensions must be equal"
        );
    }
    Ok(common)
}

fn check_carried(init: &Leaves, next: &[Tensor]) -> Result {
    for ((path, before), after) in init.iter().zip(next) {
        let is_kept = (before.extents()?, before.element()?) == (after.extents()?, after.element()?);
        ensure!(is_kept, "the carried `{path}` must stay {before:?}, but becomes {after:?}");
    }
    Ok(())
}

fn check_condition(condition: Tensor) -> Result {
    let is_flag = condition.extents()?.is_empty() && condition.element()? == DType::Bool;
    ensure!(is_flag, "the condition must be one bool, without dimensions, and not {condition:?}");
    Ok(())
}
