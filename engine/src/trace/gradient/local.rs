//! Gradients between global and local tensors.
//!
//! Each rank's local tensor is a variable of its own. So a value that several ranks read gets the sum of their
//! gradients, and one that several ranks gave alike shares its gradient out among them.

use shardstep_sharding::{Layout, Placement, Reduction};

use crate::{
    error::{Error, Result},
    ir::graph::op::{Op, Relabel},
    trace::{handle::Tensor, record::with},
};

/// Whether the gradients that a node gives its inputs are each rank's own.
pub(super) fn differs_by_rank(op: &Op, is_local: bool) -> bool {
    match op {
        Op::Relabel { kind, .. } => matches!(kind, Relabel::ToGlobal | Relabel::Collective),
        _ => is_local,
    }
}

/// The sum of all ranks' local `gradient`, as a global tensor.
pub(super) fn summed_over_ranks(gradient: Tensor) -> Result<Tensor> {
    let op = Op::Relabel {
        from: Layout::default(),
        to: summing(&Layout::default(), &sizes()?, |_| true),
        kind: Relabel::ToGlobal,
    };
    gradient.derive(op, gradient.extents()?)
}

/// The gradient of the input `x` of an [`Op::Relabel`], given that of its result `y`.
pub(super) fn pull_back(
    (from, to, kind): (&Layout, &Layout, Relabel),
    x: Tensor,
    y: Tensor,
    g: Tensor,
) -> Result<Tensor> {
    let relabel =
        |g: Tensor, from: Layout, to: Layout, kind| g.derive(Op::Relabel { from, to, kind }, x.extents()?);
    let (whole, sizes) = (Layout::default(), sizes()?);

    match kind {
        Relabel::Place => relabel(g, from.completed(), from.completed(), kind),
        Relabel::ToLocal => {
            ensure!(from.partial().is_none(), "a rank's part of a pending reduction has no gradient");
            relabel(g, whole, summing(from, &sizes, |_| true), Relabel::ToGlobal)
        }
        Relabel::ToGlobal => {
            ensure!(
                !to.is_confined() && to.partial().is_none_or(|op| op == Reduction::Sum),
                "only shards and sums have a gradient"
            );
            let replicas = (0..sizes.len()).filter(|&axis| to.placement(axis) == Placement::Replicate);
            relabel(
                g / replicas.map(|axis| sizes[axis]).product::<usize>(),
                to.completed(),
                whole,
                Relabel::ToLocal,
            )
        }
        // A collective is two nodes. This is the first, which joins the local tensors along one axis.
        Relabel::Collective if *to != whole => match to.partial() {
            None | Some(Reduction::Sum) => relabel(g, to.completed(), whole, kind),
            Some(_) => {
                let [best, g] = [y, g].map(|joined| relabel(joined, whole.clone(), whole.clone(), kind));
                let is_best = x.eq(best?);
                let axis = to.placements()[0].1;
                let ties = relabel(
                    is_best.cast(x.element()?),
                    whole.clone(),
                    summing(&whole, &sizes, |other| other == axis),
                    kind,
                )?;
                Ok(is_best.select(g? / relabel(ties, whole.clone(), whole, kind)?, 0))
            }
        },
        Relabel::Collective => {
            let Op::Relabel { to: joined, .. } = with(|tracer| tracer.origin(x))?.0 else {
                return Err(Error::internal("a collective lacks its first half"));
            };
            relabel(
                g,
                whole,
                summing(from, &sizes, |axis| joined.placement(axis) != Placement::Replicate),
                kind,
            )
        }
    }
}

/// `layout`, with a sum pending on each of the `chosen` axes that it replicates on.
fn summing(layout: &Layout, sizes: &[usize], chosen: impl Fn(usize) -> bool) -> Layout {
    let axes = (0..sizes.len())
        .filter(|&axis| sizes[axis] > 1 && chosen(axis) && layout.placement(axis) == Placement::Replicate);
    axes.fold(layout.clone(), |layout, axis| layout.with(axis, Placement::Partial(Reduction::Sum)))
}

/// Those of the ranks that run an op together, which in a pipeline are those of one stage.
fn sizes() -> Result<Vec<usize>> {
    with(|tracer| {
        Ok(tracer
            .stage_axis
            .iter()
            .fold(tracer.mesh.clone(), |mesh, &axis| mesh.without(axis))
            .sizes()
            .to_vec())
    })
}
