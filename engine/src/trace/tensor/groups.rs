//! Sorting rows into groups by key, and products with a matrix for each group.

use super::{elementwise::numeric, operand::common_type, reduce::Keep};
use crate::{
    dtype::DType,
    error::Result,
    ir::graph::op::{Grouping, Op, Share},
    trace::{
        build::{node, op, show_shape},
        dim::Dim,
        handle::Tensor,
        record::{record, scope},
    },
};

/// Counting takes a pass over the keys for each group.
const MOST_GROUPS: usize = 4096;
/// Up to this many keys, each is compared with all the others.
const FEW_KEYS: usize = 1024;
/// More keys are compared within runs of this length.
const RUN: usize = 128;

/// Rows that [`Tensor::group_by`] has sorted by key. Those of one group keep their order.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    order: Tensor,
    places: Tensor,
    starts: Tensor,
    ends: Tensor,
    /// If rows after the last group are left out, the share of all that usually is not.
    usual: Option<Share>,
}

impl Groups {
    /// The row at each place: `rows.take(0, groups.order())` is sorted.
    pub fn order(&self) -> Tensor {
        self.order
    }

    /// The place of each row: `sorted.take(0, groups.places())` is in the old order again.
    pub fn places(&self) -> Tensor {
        self.places
    }

    /// Just the first `count` groups, in the first `rows` places, which must be enough for those. Later rows are not multiplied,
    /// and give zeros. Plans are priced as if the groups filled the `usual` share of those places.
    #[track_caller]
    pub fn first(&self, count: usize, rows: impl Into<Dim>, usual: f64) -> Groups {
        let (order, ends) = (self.order.narrow(0, 0, rows), self.ends.narrow(0, 0, count));
        let [starts, ends] =
            [self.starts.narrow(0, 0, count), ends].map(|edges| edges.checked_count(order.dim(0)));
        Groups { order, places: self.places, starts, ends, usual: Some(Share::new(usual)) }
    }

    /// The group at each place of the [`order`](Groups::order). A place past all groups has their number.
    #[track_caller]
    pub fn keys(&self) -> Tensor {
        self.ends.le(Tensor::arange(self.order.dim(0)).unsqueeze(1)).sum(1)
    }

    /// How many rows each group has.
    #[track_caller]
    pub fn sizes(&self) -> Tensor {
        self.ends - self.starts
    }
}

impl Tensor {
    /// Groups rows by these integer keys `[rows]`. A key that is not from 0 to below `groups` fails the call.
    /// There are at most 4,096 groups, and any may be empty.
    #[track_caller]
    pub fn group_by(self, groups: usize) -> Groups {
        let group = || {
            ensure!(
                (1..=MOST_GROUPS).contains(&groups),
                "there are {groups} groups, not from 1 to {MOST_GROUPS}"
            );
            ensure!(self.extents()?.len() == 1, "the keys must have one dimension");
            // Looking the keys up among the groups is what reports one out of range.
            let keys = Tensor::arange(groups).take(0, self);
            if self.locate(0)?.1.bound() <= FEW_KEYS {
                Ok(by_comparing(keys, groups))
            } else {
                by_counting(keys, groups)
            }
        };
        let failed = Tensor::FAILED;
        record("group_by", &[self], || scope("group_by", group)).unwrap_or(Groups {
            order: failed,
            places: failed,
            starts: failed,
            ends: failed,
            usual: None,
        })
    }

    /// The product of each of these sorted rows `[rows, k]` with its group's matrix in `matrices [groups, k, n]`.
    /// The groups' sizes stay on the device, and the matrix of an empty group is not read.
    #[track_caller]
    pub fn grouped_matmul(self, matrices: Tensor, groups: &Groups) -> Tensor {
        op("grouped_matmul", &[self, matrices], || {
            let (own, theirs) = (self.extents()?, matrices.extents()?);
            let ([rows, depth], [_, _, columns]) = (&own[..], &theirs[..]) else {
                return Err(crate::error::Error::new("the rows need two dimensions, and the matrices three"));
            };
            let keys = groups.order.extents()?;
            ensure!(*rows == keys[0], "there must be a row for each of the keys {}", show_shape(&keys));
            let needed = [groups.ends.locate(0)?.1, depth.clone(), columns.clone()];
            ensure!(theirs == needed, "the matrices must have the shape {}", show_shape(&needed));
            let dtype = numeric(common_type(&[self, matrices])?)?;
            let product = |rows: Tensor, usual| {
                grouped(
                    Grouping::OfRows,
                    [rows.cast(dtype), matrices.cast(dtype), groups.starts, groups.ends],
                    usual,
                )
            };
            let Some(usual) = groups.usual else { return product(self, Share::ALL) };
            let is_in_a_group = Tensor::arange(self.dim(0)).unsqueeze(1).lt(groups.ends.max(..));
            let rows = self.derived(self, move |gradient| is_in_a_group.select(gradient, 0))?;
            Ok(is_in_a_group.select(product(rows, usual)?, 0))
        })
    }

    /// These integers. One that is not from 0 to `most` fails the call, as an index out of range.
    pub(super) fn checked_count(self, most: Dim) -> Tensor {
        Tensor::arange(most + 1).take(0, self)
    }
}

/// The primitive.
pub(crate) fn grouped(
    grouping: Grouping,
    inputs @ [a, b, starts, _]: [Tensor; 4],
    usual: Share,
) -> Result<Tensor> {
    let shape = match grouping {
        Grouping::OfRows => vec![a.locate(0)?.1, b.locate(2)?.1],
        Grouping::OfSums => vec![starts.locate(0)?.1, a.locate(1)?.1, b.locate(1)?.1],
    };
    node(Op::Grouped(grouping, usual), &inputs, shape, a.element()?)
}

/// Two launches, however many groups there are.
fn by_comparing(keys: Tensor, groups: usize) -> Groups {
    let (rows, all) = (Tensor::arange(keys.dim(0)), Tensor::arange(groups).unsqueeze(1));
    let ranks = keys * FEW_KEYS + rows;
    let places = ranks.lt(ranks.unsqueeze(1)).sum(1);
    let order = places.eq(rows.unsqueeze(1)).select(rows, 0).sum(1);
    Groups { order, places, starts: keys.lt(all).sum(1), ends: keys.le(all).sum(1), usual: None }
}

/// A row follows the earlier groups, its group's rows in earlier runs, and those before it in its own run.
fn by_counting(keys: Tensor, groups: usize) -> Result<Groups> {
    let count = |is_counted: Tensor| is_counted.cast(DType::I32).sum(-1).cast(DType::I64);
    // The padding is no key.
    let runs = (keys + 1).cast(DType::I32).in_runs(RUN)?;
    let counts = count(runs.eq((Tensor::arange(groups) + 1).cast(DType::I32).reshape([groups, 1, 1])));
    let sizes = counts.sum(Keep(1));
    let ends = sizes.cumsum(0);
    let before = counts.cumsum(1) - counts + (ends - sizes);
    let (rows, offsets) = (Tensor::arange(keys.dim(0)), Tensor::arange(RUN).cast(DType::I32));
    let within = count(runs.unsqueeze(1).eq(runs.unsqueeze(2)) & offsets.lt(offsets.unsqueeze(1)));
    let table = before.reshape([runs.dim(0) * groups]);
    let places = table.take(0, keys * runs.dim(0) + rows / RUN) + within.first(keys.locate(0)?.1)?;
    let order = Tensor::zeros([keys.dim(0)], DType::I64).index_add(0, places, rows);
    Ok(Groups { order, places, starts: (ends - sizes).squeeze(1), ends: ends.squeeze(1), usual: None })
}
