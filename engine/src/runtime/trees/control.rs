//! Calls, loops and branches on trees. The tracer knows only lists of tensors.

use std::{cell::OnceCell, collections::HashMap};

use super::{
    tree::{Inputs, Tree, leaves},
    walker::Walker,
};
use crate::{
    error::{Error, Result},
    trace::{
        calls::{Block, OpenBlock, Signature},
        dim::Dim,
        handle::Tensor,
        loops,
    },
};

/// Marks a block that repeats, such as a layer. The function that this gives does what `body` does, but runs it only for the
/// first call with each signature: the structure, the plain values, the shapes and the types of the argument. Later calls repeat
/// the ops of that one, each within its own [`scope`](crate::scope).
///
/// So pass all that differs between calls as the argument, and capture only what they share. A body that draws random
/// numbers, takes a size from the data or a gradient, has a loop or calls the host is run for every call.
pub fn traced_once<A: Tree, R: Tree>(body: impl Fn(A) -> R) -> impl FnMut(A) -> R {
    let mut known = HashMap::<_, (Block, R)>::new();
    move |argument| {
        let mut walker = Walker::new();
        argument.tensors(&mut walker);
        // The body's own ops report a tensor that is not valid.
        let Ok(signature) = Signature::of(&walker.leaves) else { return body(argument) };
        let key = (walker.structure, signature);
        if let Some((block, results)) = known.get(&key) {
            return refilled(results, block.repeat(&walker.leaves));
        }
        let Some(open) = OpenBlock::new(&walker.leaves) else { return body(argument) };
        let results = body(refilled(&argument, open.parameters.clone()));
        let tensors = leaves(&results);
        known.extend(open.close(&tensors).map(|block| (key, (block, refilled(&results, tensors)))));
        results
    }
}

/// Runs `body` once for each position of the first dimension of `xs`, as `jax.lax.scan` does.
///
/// `body` gets what the trip before has carried, or `init` in the first, and the trip's slice of each tensor of `xs`.
/// It gives what to carry on, and a tree of results. `scan` gives the last carried tree, and the results of all trips
/// stacked along a new first dimension. Each carried tensor must keep its shape and its type.
///
/// The body is traced, planned and compiled once, however many trips there are, and their number may be a size that
/// varies. It may read any tensor that was made before it. Its own tensors are valid only within it.
///
/// A gradient flows through a scan, which then saves what each trip starts from and computes the rest again. A
/// gradient that is taken within the body stops at the carried tensors, and makes each trip a micro-batch.
#[track_caller]
pub fn scan<C: Tree, X: Tree, Y: Tree>(init: C, xs: &X, body: impl FnOnce(C, X) -> (C, Y)) -> (C, Y) {
    let mut results = None;
    let (lasts, stacks) = loops::scan(&init.named_tensors(), &xs.named_tensors(), |carry, slices| {
        let (next, ys) = body(refilled(&init, carry), refilled(xs, slices));
        (tensors_like(&next, &init, CARRIED), leaves(results.insert(ys)))
    });
    (refilled(&init, lasts), refilled(&results.expect("the body is traced once"), stacks))
}

/// Runs `body` for as long as `condition` is true, but no more than `most` times, and gives the last carried tree.
///
/// Both get what the trip before has carried, or `init` at first. The condition is a bool without dimensions. It
/// stays on the device, and is the same on all ranks. The body is like that of a [`scan`], but no gradient flows
/// through this loop.
#[track_caller]
pub fn while_loop<C: Tree>(
    most: impl Into<Dim>,
    init: C,
    mut condition: impl FnMut(&C) -> Tensor,
    body: impl FnOnce(C) -> C,
) -> C {
    let lasts = loops::while_loop(
        most.into(),
        &init.named_tensors(),
        |carry| condition(&refilled(&init, carry)),
        |carry| tensors_like(&body(refilled(&init, carry)), &init, CARRIED),
    );
    refilled(&init, lasts)
}

/// What `if_true` gives if `condition`, a bool without dimensions, is true, and else what `if_false` gives.
///
/// Both are traced, and must give tensors of the same shapes and types. Each call runs only one, and all ranks run
/// the same. A gradient flows through that one.
#[track_caller]
pub fn cond<R: Tree>(condition: Tensor, if_true: impl FnOnce() -> R, if_false: impl FnOnce() -> R) -> R {
    let first = OnceCell::new();
    let traced = || first.get().expect("the first branch is traced first");
    let results = loops::cond(
        condition,
        || first.get_or_init(if_true).named_tensors(),
        || tensors_like(&if_false(), traced(), "the branches may differ only in their tensors"),
    );
    refilled(traced(), results)
}

const CARRIED: &str = "only the tensors of the carried tree may change, as the body is traced once";

fn refilled<T: Tree>(tree: &T, tensors: Vec<Tensor>) -> T {
    tree.rebuild(&mut Inputs::new(tensors, Vec::new()))
}

/// The tensors of `tree`. It is an error, by this `rule`, if its structure is not that of `model`.
fn tensors_like<T: Tree>(tree: &T, model: &T, rule: &str) -> Result<Vec<Tensor>> {
    let [new, old] = [tree, model].map(|tree| {
        let mut walker = Walker::with_paths();
        tree.tensors(&mut walker);
        walker
    });
    if new.structure == old.structure {
        return Ok(new.leaves);
    }
    let change = old.plain.iter().zip(&new.plain).find(|(old, new)| old != new);
    let change = change.map(|(old, new)| format!(", but {old} becomes {new}"));
    Err(Error::new(format!("{rule}{}", change.unwrap_or_default())))
}
