//! Works out which tiles of scores a mask shows and hides, without a pass over the scores.
//!
//! It takes the least and the greatest value of each operand in each tile, and follows those intervals through the
//! mask's formula. Where it cannot follow an op, any value is possible, so the tile is neither skipped nor trusted.

use shardstep_sharding::Expr;

use super::{rewriter::Rewriter, views::StridedView};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{
            op::ReduceOp,
            scalar::{MapOp, Scalar},
            score::{Formula, HIDES_SOME, MASK_TILE, SHOWS_SOME, Term},
        },
        local::{LocalNode, LocalOp, broadcast_view, position},
        provenance::Provenance,
    },
};

/// The least and the greatest value in each tile. Bools count as 0 and 1.
type Interval = [NodeId; 2];

/// Sums of numbers within this of 0 do not wrap, in any type.
const SMALL: i64 = 1 << 29;

/// Adds `I64` nodes that have an element for each tile.
struct Tiles<'a> {
    rewriter: &'a mut Rewriter,
    shape: Vec<Expr>,
    source: Provenance,
}

impl Rewriter {
    /// The cover of the `mask` of `attention`, whose operands are the inputs from `first` on.
    pub(super) fn cover(&mut self, mask: &Formula, attention: &LocalNode, first: usize) -> NodeId {
        let operand = |(term, _): &(Term, _)| {
            if let Term::Operand(at) = term { Some(attention.inputs[first + at]) } else { None }
        };
        let operands: Vec<_> = mask.iter().filter_map(operand).collect();
        let [queries, keys] = [0, 1].map(|at| &self.nodes[attention.inputs[at]].shape);
        let heads = queries.len() - 2;
        let counts = [&queries[heads], &keys[heads]].map(|count| count.div_ceil(MASK_TILE));
        let shape = [&queries[..heads], &counts].concat();
        let key = (mask.clone(), operands, shape.clone());
        if let Some(&known) = self.covers.get(&key) {
            return known;
        }
        let differs = |dim: usize| {
            let moves = |&operand: &NodeId| {
                StridedView::find(&self.nodes, operand).is_none_or(|view| view.strides[dim] > 0)
            };
            dim >= heads || key.1.iter().any(moves)
        };
        let distinct = shape
            .iter()
            .enumerate()
            .map(|(dim, extent)| if differs(dim) { extent.clone() } else { extent.at_most(1) });
        let mut tiles = Tiles { shape: distinct.collect(), rewriter: self, source: attention.source.clone() };
        let mut intervals: Vec<Interval> = Vec::new();
        for (term, dtype) in mask {
            let interval = match term {
                _ if dtype.is_float() => None,
                Term::Operand(at) => Some(tiles.of_operand(attention.inputs[first + at])),
                Term::Const(Scalar::Int(value)) => Some([tiles.constant(*value); 2]),
                Term::Map(op, of) if !of.iter().any(|&at| mask[at].1.is_float()) => {
                    let types = [mask[of[0]].1, *dtype];
                    tiles.of_map(*op, &Vec::from_iter(of.iter().map(|&at| intervals[at])), types)
                }
                _ => None,
            };
            intervals.push(interval.unwrap_or_else(|| tiles.anything(*dtype)));
        }
        let cover = tiles.bits(intervals[mask.len() - 1]);
        let cover = self.spread(cover, shape);
        self.covers.insert(key, cover);
        cover
    }

    fn spread(&mut self, id: NodeId, shape: Vec<Expr>) -> NodeId {
        self.derive(id, broadcast_view(&self.nodes[id].shape, &shape), shape)
    }
}

impl Tiles<'_> {
    fn push(&mut self, op: LocalOp, inputs: &[NodeId], shape: &[Expr], dtype: DType) -> NodeId {
        let (inputs, shape, source) = (inputs.to_vec(), shape.to_vec(), self.source.clone());
        self.rewriter.push(LocalNode { op, inputs, shape, dtype, source })
    }

    fn typed(&mut self, op: MapOp, inputs: &[NodeId], dtype: DType) -> NodeId {
        self.push(LocalOp::Map(op), inputs, &self.shape.clone(), dtype)
    }

    fn map(&mut self, op: MapOp, [a, b]: [NodeId; 2]) -> NodeId {
        match op {
            MapOp::Lt | MapOp::Le => {
                let holds = self.typed(op, &[a, b], DType::Bool);
                self.typed(MapOp::Cast, &[holds], DType::I64)
            }
            _ => self.typed(op, &[a, b], DType::I64),
        }
    }

    fn select(&mut self, condition: NodeId, [a, b]: [NodeId; 2]) -> NodeId {
        let condition = self.typed(MapOp::Cast, &[condition], DType::Bool);
        self.typed(MapOp::Select, &[condition, a, b], DType::I64)
    }

    fn constant(&mut self, value: i64) -> NodeId {
        self.push(LocalOp::Const(Scalar::Int(value)), &[], &self.shape.clone(), DType::I64)
    }

    fn anything(&mut self, dtype: DType) -> Interval {
        if dtype == DType::Bool { [0, 1] } else { [i64::MIN, i64::MAX] }.map(|end| self.constant(end))
    }

    fn of_operand(&mut self, operand: NodeId) -> Interval {
        let (own, dims) = (self.rewriter.nodes[operand].shape.clone(), self.shape.len());
        let is_cut = |dim: usize| own[dim].known() != Some(1);
        let rows_and_columns = |extent: &dyn Fn(usize) -> Expr| {
            [dims - 2, dims - 1].map(|dim| if is_cut(dim) { extent(dim) } else { 1.into() })
        };
        let tiles = [&self.shape[..dims - 2], &rows_and_columns(&|dim| self.shape[dim].clone())].concat();
        let within = [&tiles[..], &rows_and_columns(&|_| MASK_TILE.into())].concat();
        let mut index = position(&within);
        for dim in [dims - 1, dims - 2] {
            let inner = index.remove(dim + 2);
            index[dim] = (&index[dim] * MASK_TILE + inner).at_most((&own[dim] - 1).at_least(0));
        }
        let elements = self.rewriter.derive(operand, LocalOp::View(index), within.clone());
        let elements = self.push(LocalOp::Map(MapOp::Cast), &[elements], &within, DType::I64);
        [ReduceOp::Min, ReduceOp::Max].map(|op| {
            let end = self.push(
                LocalOp::Reduce { op, dims: vec![dims, dims + 1] },
                &[elements],
                &tiles,
                DType::I64,
            );
            self.rewriter.spread(end, self.shape.clone())
        })
    }

    /// For an op on integers or bools, from the type of its first operand to that of its result.
    fn of_map(&mut self, op: MapOp, operands: &[Interval], types: [DType; 2]) -> Option<Interval> {
        let ([a, b], is_bool) = ([operands[0], operands[operands.len() - 1]], types[0] == DType::Bool);
        let (alike, opposite) = ([[a[0], b[0]], [a[1], b[1]]], [[a[0], b[1]], [a[1], b[0]]]);
        Some(match op {
            MapOp::Cast if is_bool || types[1] == DType::I64 => a,
            MapOp::Min | MapOp::Max => alike.map(|ends| self.map(op, ends)),
            MapOp::And | MapOp::Or if is_bool => alike.map(|ends| self.map(op, ends)),
            MapOp::Lt | MapOp::Le => [opposite[1], opposite[0]].map(|ends| self.map(op, ends)),
            MapOp::Eq => {
                let [below, above] = [[a, b], [b, a]].map(|pair| self.of_map(MapOp::Le, &pair, types));
                self.of_map(MapOp::And, &[below?, above?], [DType::Bool; 2])?
            }
            MapOp::Xor if is_bool => {
                let ([must, may], one) = (self.of_map(MapOp::Eq, operands, types)?, self.constant(1));
                [may, must].map(|end| self.map(MapOp::Sub, [one, end]))
            }
            MapOp::Select => std::array::from_fn(|end| {
                let chosen = a.map(|condition| self.select(condition, [operands[1][end], b[end]]));
                self.map([MapOp::Min, MapOp::Max][end], chosen)
            }),
            MapOp::Add | MapOp::Sub => {
                let exact = if op == MapOp::Add { alike } else { opposite }.map(|ends| self.map(op, ends));
                self.unless_wrapped(exact, [a, b])
            }
            MapOp::Neg => {
                let zero = [self.constant(0); 2];
                self.of_map(MapOp::Sub, &[zero, a], types)?
            }
            MapOp::Abs => {
                let negated = self.of_map(MapOp::Neg, operands, types)?;
                self.of_map(MapOp::Max, &[a, negated], types)?
            }
            _ => return None,
        })
    }

    fn unless_wrapped(&mut self, exact: Interval, [a, b]: [Interval; 2]) -> Interval {
        let (least, most) = (self.map(MapOp::Min, [a[0], b[0]]), self.map(MapOp::Max, [a[1], b[1]]));
        let limits = [-SMALL, SMALL].map(|limit| self.constant(limit));
        let within = [[limits[0], least], [most, limits[1]]].map(|pair| self.map(MapOp::Le, pair));
        let (is_safe, any) = (self.map(MapOp::And, within), self.anything(DType::I64));
        [0, 1].map(|end| self.select(is_safe, [exact[end], any[end]]))
    }

    fn bits(&mut self, [must, may]: Interval) -> NodeId {
        let [shows, hides, none] = [SHOWS_SOME, HIDES_SOME, 0].map(|bit| self.constant(bit));
        let bits = [self.select(may, [shows, none]), self.select(must, [none, hides])];
        let bits = self.map(MapOp::Or, bits);
        self.typed(MapOp::Cast, &[bits], DType::I32)
    }
}
