//! How the rows of a batch become tensors, and the loss of those.

use std::{cmp::Reverse, collections::BinaryHeap};

use shardstep::{DType, Tensor, Tree, ndarray::Array2};
use shardstep_models::{
    models::Model,
    nn::{Dispatch, Dropout},
};

use crate::data::{Row, Summary, id_of, is_target, sequences};

/// The target of a position that does not count.
pub(super) const IGNORED: i64 = -100;
/// Where this share of padded rows would be targets, the little that they waste costs less than masks and sizes that vary.
const LEAST_FILL: f64 = 0.97;

/// How rows lie in the lines of a batch's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each is a line, which is padded to a fixed length. It holds one document.
    Padded,
    /// They lie end to end, in one line for each rank and micro-batch. The lines' length varies from step to step, and
    /// logits are computed only where there is a target.
    EndToEnd,
}

impl Layout {
    /// The quicker one for some data, whose rows would be padded to `length`, and hold several documents if it `is_packed`.
    pub fn of(data: &Summary, length: usize, is_packed: bool) -> Layout {
        let fill = data.targets as f64 / (data.rows as f64 * length as f64);
        if fill < LEAST_FILL || is_packed { Layout::EndToEnd } else { Layout::Padded }
    }
}

/// Every tensor begins with the lines.
#[derive(Tree)]
pub(super) struct Batch<T = Tensor> {
    /// `[lines, tokens]`.
    pub ids: T,
    /// The id that follows each of those, or each that is picked.
    pub targets: T,
    /// How many ids each token's document has, which is 0 for padding. A padded line has one number.
    pub lengths: T,
    /// Tells each token, or each padded line, from the others of its step, wherever it lies.
    pub serials: T,
    pub places: Option<Places<T>>,
}

/// Where the tokens of rows that lie end to end are.
#[derive(Tree)]
pub(super) struct Places<T = Tensor> {
    /// Of each token in its document.
    positions: T,
    /// `[lines, targets]`: the tokens that a target follows.
    picks: T,
    /// Each token's place among those, or -1.
    slots: T,
}

/// How a batch lies on the mesh.
#[derive(Clone)]
pub(super) struct Splits {
    /// Each dimension that is split, with its mesh axis.
    pub axes: Vec<(usize, &'static str)>,
    pub dispatch: Dispatch,
}

/// What a pass over a batch gives.
pub(super) struct Sums {
    pub losses: Tensor,
    /// With a balancing loss: how often each expert is chosen, and the sum of its probabilities, both as means over the layers.
    pub loads: Option<[Tensor; 2]>,
}

impl<T> Batch<T> {
    /// The paths of the tensors that have a place for each token of rows that lie end to end, and of those with one for each target.
    pub const BY_TOKEN: [&'static str; 5] = ["ids", "lengths", "serials", "places.positions", "places.slots"];
    pub const BY_TARGET: [&'static str; 2] = ["targets", "places.picks"];

    pub fn map<'a, U>(&'a self, change: impl Fn(&'a T) -> U) -> Batch<U> {
        let places = self.places.as_ref().map(|own| Places {
            positions: change(&own.positions),
            picks: change(&own.picks),
            slots: change(&own.slots),
        });
        let [ids, targets, lengths, serials] =
            [&self.ids, &self.targets, &self.lengths, &self.serials].map(&change);
        Batch { ids, targets, lengths, serials, places }
    }
}

impl Batch<Array2<i64>> {
    /// `rows` in so many `lines` of `length`. Padding follows a row's tokens, so it changes nothing about them.
    pub fn padded(rows: &[Row], lines: usize, length: usize) -> Self {
        let token = |line: usize, at: usize| rows.get(line).and_then(|row| row.get(at)).copied();
        let target =
            |(line, at)| token(line, at + 1).filter(|&own| is_target(own)).map_or(IGNORED, i64::from);
        Batch {
            ids: Array2::from_shape_fn((lines, length), |(line, at)| {
                token(line, at).map_or(0, |own| id_of(own).into())
            }),
            targets: Array2::from_shape_fn((lines, length), target),
            lengths: Array2::from_shape_fn((lines, 1), |(line, _)| {
                rows.get(line).map_or(0, |row| row.len() as i64)
            }),
            serials: Array2::from_shape_fn((lines, 1), |(line, _)| line as i64),
            places: None,
        }
    }

    /// `rows` end to end in so many `lines`. The longest comes first, and goes to the shortest line, so no line is longer than if
    /// all had equally many of the longest. A document's last token predicts nothing, and is there only if it `keeps_last`.
    pub fn end_to_end(rows: &[Row], lines: usize, keeps_last: bool) -> Self {
        let inputs = |document: &[u32]| document.len() - usize::from(!keeps_last);
        let (mut order, mut serial) = (Vec::new(), 0);
        for row in rows {
            order.push((row, serial, sequences(row).map(inputs).sum::<usize>()));
            serial += row.len();
        }
        order.sort_by_key(|&(.., size)| Reverse(size));
        let mut shortest = BinaryHeap::from_iter((0..lines).map(|line| Reverse((0, line))));
        // Of each token: its id, length, serial, position and slot. Of each target: its id and its pick.
        let (mut tokens, mut targets) =
            (vec![Vec::<[i64; 5]>::new(); lines], vec![Vec::<[i64; 2]>::new(); lines]);
        for (row, mut serial, size) in order {
            let Reverse((filled, line)) = shortest.pop().unwrap_or_default();
            shortest.push(Reverse((filled + size, line)));
            let (tokens, targets) = (&mut tokens[line], &mut targets[line]);
            for (document, at) in sequences(row).flat_map(|own| (0..inputs(own)).map(move |at| (own, at))) {
                let target = document.get(at + 1).filter(|&&next| is_target(next));
                let slot = target.map_or(-1, |_| targets.len() as i64);
                targets.extend(target.map(|&next| [next.into(), tokens.len() as i64]));
                tokens.push([
                    id_of(document[at]).into(),
                    document.len() as i64,
                    serial as i64,
                    at as i64,
                    slot,
                ]);
                serial += 1;
            }
        }
        let [ids, lengths, serials, positions, slots] = columns(&tokens, [0, 0, 0, 0, -1]);
        let [targets, picks] = columns(&targets, [IGNORED, 0]);
        Batch { ids, targets, lengths, serials, places: Some(Places { positions, picks, slots }) }
    }
}

/// An array for each of the numbers that the items of `lines` have, as long as the longest line.
fn columns<const N: usize>(lines: &[Vec<[i64; N]>], padding: [i64; N]) -> [Array2<i64>; N] {
    let length = lines.iter().map(Vec::len).max().unwrap_or(0).max(1);
    let column = |which: usize| {
        Array2::from_shape_fn((lines.len(), length), |(line, at)| {
            lines[line].get(at).unwrap_or(&padding)[which]
        })
    };
    std::array::from_fn(column)
}

impl Batch {
    /// 1 for each token that is no padding.
    pub fn weights(&self) -> Tensor {
        let positions =
            self.places.as_ref().map_or_else(|| Tensor::arange(self.ids.dim(1)), |own| own.positions);
        positions.lt(self.lengths).cast(DType::F32)
    }

    pub fn pass(&self, model: &Model, splits: &Splits, dropout: Dropout) -> Sums {
        let split =
            |x: Tensor| splits.axes.iter().fold(x, |x, &(dim, axis)| x.keep_sharded(dim as isize, axis));
        let mut routings = Vec::new();
        let pass = model.pass(split(self.ids)).dropout(dropout).dispatch(splits.dispatch.clone());
        let pass = pass.lengths(self.lengths).routings(&mut routings);
        let hidden = match &self.places {
            Some(places) => split(places.picked(pass.documents(split(places.positions)).hidden())),
            None => pass.hidden(),
        };
        let losses = model.head(hidden).cross_entropy(split(self.targets), Some(IGNORED)).sum(..);
        let loads = model.config().balancing_loss().and_then(|_| {
            let each = routings.iter().map(|routing| routing.load(self.weights()));
            Some(each.reduce(|a, b| [a[0] + b[0], a[1] + b[1]])?.map(|sum| sum / routings.len() as f64))
        });
        Sums { losses, loads }
    }
}

impl Places {
    /// The `hidden` states that a target follows. No token is picked twice, so the gradient is a lookup too.
    fn picked(&self, hidden: Tensor) -> Tensor {
        let lookup = |from: Tensor, places: Tensor| {
            from.gather(1, places.unsqueeze(2).broadcast([places.dim(0), places.dim(1), from.dim(2)]))
        };
        let slots = self.slots;
        let back =
            move |gradient| vec![slots.ge(0).unsqueeze(2).select(lookup(gradient, slots.maximum(0)), 0)];
        lookup(hidden, self.picks).with_gradient([hidden], back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_rows_fill_their_lines_evenly_and_only_targets_are_picked() {
        let mut rows = Vec::from_iter([101, 11, 41, 31, 61, 21, 41].map(|length| vec![5; length]));
        rows[0][1..100].fill(5 | 1 << 31);
        let batch = Batch::end_to_end(&rows, 3, false);
        assert!(batch.ids.dim() == (3, 100) && batch.lengths.iter().all(|&length| length > 0));
        assert_eq!(batch.targets.iter().filter(|&&id| id != IGNORED).count(), 201);
        assert_eq!(
            Batch::end_to_end(&rows[..1], 1, false).places.unwrap().picks,
            Array2::from_elem((1, 1), 99)
        );
    }
}
