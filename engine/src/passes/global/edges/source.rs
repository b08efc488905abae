//! Where the elements at the end of a chain come from, and the nodes that fetch them.

use shardstep_sharding::{Excerpt, Expr, Run};

use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op, rewrite::Rewrite, scalar::MapOp},
    },
};

/// How far a dimension moves, and which of its new positions matter.
#[derive(Clone, PartialEq)]
pub(super) struct Shift {
    pub by: Expr,
    start: Expr,
    end: Expr,
}

/// Where a node's elements are wanted: in a tensor of `shape`.
#[derive(Clone, PartialEq)]
pub(super) struct Frame {
    pub shape: Vec<Expr>,
    pub shifts: Vec<Shift>,
}

impl Frame {
    pub fn of(shape: &[Expr]) -> Frame {
        let whole = |extent: &Expr| Shift { by: 0.into(), start: 0.into(), end: extent.clone() };
        Frame { shape: shape.into(), shifts: shape.iter().map(whole).collect() }
    }

    /// That of a part whose first element lies `at` this position of `dim`, and which counts from `start` to below `end`.
    pub fn part(&self, dim: usize, at: &Expr, [start, end]: [&Expr; 2]) -> Frame {
        let (mut part, own) = (self.clone(), &self.shifts[dim]);
        let (start, end) = (own.start.at_least(start + &own.by), own.end.at_most(end + &own.by));
        part.shifts[dim] = Shift { by: &own.by + at, start, end };
        part
    }

    pub fn is_empty(&self) -> bool {
        self.shifts.iter().any(|shift| (&shift.end - &shift.start).range().1 <= 0)
    }

    /// Whether all that it leaves out is known while planning.
    pub fn is_fixed(&self) -> bool {
        let is_known = |shift: &Shift| shift.start.known().is_some() && shift.end.known().is_some();
        self.shifts
            .iter()
            .zip(Frame::of(&self.shape).shifts)
            .all(|(own, whole)| *own == whole || is_known(own))
    }

    pub fn excerpt(&self) -> Excerpt {
        let run =
            |Shift { by, start, end }: &Shift| Run { start: start - by, len: (end - start).at_least(0) };
        Excerpt {
            runs: self.shifts.iter().map(run).collect(),
            by: self.shifts.iter().map(|shift| shift.by.clone()).collect(),
        }
    }

    /// Whether both can be parts of one tensor.
    fn lies_beside(&self, other: &Frame) -> bool {
        let precedes = |a: &Shift, b: &Shift| (&a.end - &b.start).range().1 <= 0;
        self.shape == other.shape
            && self.shifts.iter().zip(&other.shifts).any(|(a, b)| precedes(a, b) || precedes(b, a))
    }

    pub fn leaves_in_place(&self, node: &Node) -> bool {
        self.shape == node.shape && self.shifts.iter().all(|shift| shift.by.known() == Some(0))
    }
}

/// A way to get a node's elements into a frame.
pub(super) enum Source {
    /// The node is made where it lies, and then shifted.
    Node(NodeId, Frame),
    Zeros,
    /// The op of this node, an elementwise one or a broadcast, on operands that are in place.
    Op(NodeId, Vec<Expr>, Vec<Source>),
    /// Along this dimension, each part with the position at which it ends.
    Parts(usize, Vec<(Source, Expr)>),
}

/// The boxes of an old node that one new node shifts together, in one exchange.
struct Shifted<'a> {
    old: NodeId,
    frames: Vec<&'a Frame>,
    new: Option<NodeId>,
}

struct Emitter<'a> {
    graph: &'a Graph,
    new: &'a mut Rewrite,
    /// The end of the chain, whose line all new nodes get.
    root: &'a Node,
    shifted: Vec<Shifted<'a>>,
}

impl Source {
    /// Adds the nodes that give `root` in this `shape`.
    pub fn emit(&self, graph: &Graph, new: &mut Rewrite, root: &Node, shape: &[Expr]) -> NodeId {
        let mut emitter = Emitter { graph, new, root, shifted: Vec::new() };
        emitter.gather(self);
        emitter.emit(self, shape, root.dtype)
    }
}

impl<'a> Emitter<'a> {
    fn gather(&mut self, source: &'a Source) {
        match source {
            Source::Node(old, frame) if !frame.leaves_in_place(&self.graph.nodes[*old]) => {
                let has_room = |own: &&mut Shifted| {
                    own.old == *old && own.frames.iter().all(|other| other.lies_beside(frame))
                };
                match self.shifted.iter_mut().find(has_room) {
                    Some(shifted) => shifted.frames.push(frame),
                    None => self.shifted.push(Shifted { old: *old, frames: vec![frame], new: None }),
                }
            }
            Source::Node(..) | Source::Zeros => {}
            Source::Op(_, _, operands) => operands.iter().for_each(|operand| self.gather(operand)),
            Source::Parts(_, parts) => parts.iter().for_each(|(part, _)| self.gather(part)),
        }
    }

    fn push(&mut self, op: Op, inputs: &[NodeId], shape: &[Expr], dtype: DType) -> NodeId {
        self.new.push(Node {
            op,
            inputs: inputs.into(),
            shape: shape.into(),
            dtype,
            source: self.root.source.clone(),
        })
    }

    fn emit(&mut self, source: &Source, shape: &[Expr], dtype: DType) -> NodeId {
        match source {
            Source::Zeros => self.push(Op::zeros(dtype), &[], shape, dtype),
            Source::Node(old, frame) => {
                let input = self.new.moved[*old];
                let Some(at) =
                    self.shifted.iter().position(|own| own.old == *old && own.frames.contains(&frame))
                else {
                    return input;
                };
                let op = Op::Shifted(self.shifted[at].frames.iter().map(|frame| frame.excerpt()).collect());
                let new = self.shifted[at].new.unwrap_or_else(|| self.push(op, &[input], shape, dtype));
                *self.shifted[at].new.insert(new)
            }
            Source::Op(id, of_operands, operands) => {
                let (graph, old) = (self.graph, &self.graph.nodes[*id]);
                let operand = |(source, &input): (&Source, &NodeId)| {
                    self.emit(source, of_operands, graph.nodes[input].dtype)
                };
                let inputs = Vec::from_iter(operands.iter().zip(&old.inputs).map(operand));
                self.push(old.op.clone(), &inputs, shape, dtype)
            }
            Source::Parts(dim, parts) => {
                let parts =
                    Vec::from_iter(parts.iter().map(|(part, end)| (self.emit(part, shape, dtype), end)));
                let all = self.push(Op::Iota, &[], &shape[*dim..=*dim], DType::I64);
                let along = (0..shape.len()).map(|other| (other == *dim).then_some(0)).collect();
                let positions = self.push(Op::Arrange(along), &[all], shape, DType::I64);
                parts.iter().rev().fold(parts[parts.len() - 1].0, |later, &(own, end)| {
                    if own == later {
                        return own;
                    }
                    let end = self.push(Op::Size(end.clone()), &[], &[], DType::I64);
                    let ends = self.push(Op::Arrange(vec![None; shape.len()]), &[end], shape, DType::I64);
                    let is_own = self.push(Op::Map(MapOp::Lt), &[positions, ends], shape, DType::Bool);
                    self.push(Op::Map(MapOp::Select), &[is_own, own, later], shape, dtype)
                })
            }
        }
    }
}
