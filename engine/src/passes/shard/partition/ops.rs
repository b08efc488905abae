//! What each traced op does on one rank's shards.

use shardstep_sharding::{Choice, Expr, Layout};

use super::builder::Builder;
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::NodeId,
        foreign::Foreign,
        graph::{
            Node,
            op::{Grouping, Op, ReduceOp, Share},
            scalar::MapOp,
        },
        local::{Exchange, LocalOp, Pattern, Pieces, Window, live_span, position, volume, widened_from},
    },
};

/// An operand, in the layout that its op needs.
pub(super) struct Shard<'a> {
    pub local: NodeId,
    /// The global shape.
    pub shape: &'a [Expr],
    pub layout: &'a Layout,
}

impl Builder<'_> {
    /// This rank's part of each result of `node`, made as `choice` says.
    pub fn results(&mut self, node: &Node, choice: &Choice, operands: &[Shard]) -> Result<Vec<NodeId>> {
        let inputs = || Vec::from_iter(operands.iter().map(|operand| operand.local));
        Ok(match &node.op {
            Op::Attention(options) => {
                let [queries, keys] = [0, 1].map(|at| &operands[at].shape[operands[at].shape.len() - 2]);
                self.attention(options, keys - queries, &inputs())
            }
            Op::Ring(ring) => self.ring(ring, &inputs()),
            Op::Custom(custom) => {
                let definition = custom.definitions(self.rules).nth(choice.rule);
                self.custom(node, custom, definition.unwrap_or(&*custom.definition), operands)?
            }
            Op::Foreign(foreign) => self.foreign(Foreign::clone(foreign), &inputs()),
            _ => vec![self.only_result(node, choice, operands)?],
        })
    }

    fn only_result(&mut self, node: &Node, choice: &Choice, operands: &[Shard]) -> Result<NodeId> {
        let layout = &choice.layout;
        let shape = layout.local_shape(&node.shape, self.mesh);
        let inputs: Vec<_> = operands.iter().map(|operand| operand.local).collect();
        let op = match node.op.clone() {
            Op::Place { .. } | Op::Like | Op::Relabel { .. } => return Ok(operands[0].local),
            Op::Input(input) => LocalOp::Input(input),
            Op::Const(value) => LocalOp::Const(value),
            Op::Size(size) => LocalOp::Index(size),
            Op::Iota => LocalOp::Index(&layout.offsets(&node.shape, self.mesh)[0] + &position(&shape)[0]),
            Op::Map(MapOp::Cast) if let Some(narrow) = widened_from(self.nodes, inputs[0], node.dtype) => {
                return Ok(narrow);
            }
            Op::Map(op) => LocalOp::Map(op),
            Op::Arrange(sources) => {
                LocalOp::View(arranged(&sources, operands[0].shape.len(), position(&shape)))
            }
            Op::Reshape => return Ok(self.reshape(node, choice, &operands[0])),
            Op::Slice { dim, start, step } => {
                return Ok(self.slice(node, choice, &operands[0], (dim, &start, step)));
            }
            Op::Pad { dim, before } => return Ok(self.pad(node, choice, &operands[0], dim, &before)),
            Op::Shifted(excerpts) => return Ok(self.excerpts(node, choice, &operands[0], excerpts)),
            Op::Flip { dim } => {
                let mut index = position(&shape);
                index[dim] = &shape[dim] - 1 - &index[dim];
                LocalOp::View(index)
            }
            Op::Windows(slides) => return Ok(self.windows(node, choice, &operands[0], slides)),
            Op::Sort => return Ok(self.sort(&operands[0])),
            Op::Concat { dim } => LocalOp::Concat { dim },
            Op::Update { dim, start } => LocalOp::Update { dim, start },
            Op::Reduce { op, dims } => LocalOp::Reduce { op, dims },
            Op::Contract(labels) => LocalOp::Contract(labels),
            Op::Grouped(grouping, usual) => {
                let ranks = self.mesh.group_size(&Vec::from_iter(operands[2].layout.axes(0)));
                let op = LocalOp::Grouped(grouping, Share::new(usual.fraction() / ranks as f64));
                if grouping == Grouping::OfRows && ranks > 1 {
                    return Ok(self.own_groups(op, operands, shape, node.dtype));
                }
                op
            }
            Op::Route { axis, usual } => {
                let pieces = Pieces::Counted {
                    pitch: volume(&shape[1..]),
                    count: live_span(&shape[1..], &shape[1..]),
                    usual,
                };
                LocalOp::Exchange(Exchange { pattern: Pattern::AllToAll, axes: vec![axis], pieces })
            }
            Op::Selection => return Ok(self.selection(node, layout, operands)),
            Op::SetSize(symbol) => LocalOp::SetSize(symbol),
            Op::Take { dim } => LocalOp::Take { dim, window: self.window(&operands[0], dim) },
            Op::Scatter { dim, adds } => {
                LocalOp::Scatter { dim, adds, window: self.window(&operands[0], dim) }
            }
            Op::Cumsum { dim } => LocalOp::Cumsum { dim },
            Op::Attention(_) | Op::Ring(_) | Op::Custom(_) | Op::Foreign(_) | Op::Projection(_) => {
                return Err(Error::internal("one of several results is made alone"));
            }
            Op::SendRecv { from, to } => return Ok(self.send_recv(inputs[0], from, to)),
            Op::Host(callback) => LocalOp::Host(callback),
            Op::Loop(edge) => LocalOp::Loop(edge),
        };
        let is_whole_matmul =
            matches!(op, LocalOp::Contract(_) | LocalOp::Grouped(..)) && layout.partial().is_none();
        let dtype = if is_whole_matmul { self.nodes[inputs[0]].dtype } else { node.dtype };
        let result = self.push(op, &inputs, shape, dtype);
        Ok(if dtype == node.dtype { result } else { self.map(MapOp::Cast, &[result], node.dtype) })
    }

    /// The matmuls of the rows in this rank's groups, and zeros for the others.
    fn own_groups(&mut self, op: LocalOp, operands: &[Shard], shape: Vec<Expr>, dtype: DType) -> NodeId {
        let inputs: Vec<_> = operands.iter().map(|operand| operand.local).collect();
        let [start, end] = [(ReduceOp::Min, inputs[2]), (ReduceOp::Max, inputs[3])].map(|(op, list)| {
            let edge = self.push(LocalOp::Reduce { op, dims: vec![0] }, &[list], Vec::new(), DType::I64);
            self.view(edge, shape.clone(), |_| Vec::new())
        });
        let matmuls = self.push(op, &inputs, shape.clone(), dtype);
        let row = self.push(LocalOp::Index(position(&shape).swap_remove(0)), &[], shape, DType::I64);
        let sides =
            [self.map(MapOp::Le, &[start, row], DType::Bool), self.map(MapOp::Lt, &[row, end], DType::Bool)];
        let (is_own, zeros) = (self.map(MapOp::And, &sides, DType::Bool), self.constant(0, matmuls));
        self.map(MapOp::Select, &[is_own, matmuls, zeros], dtype)
    }

    fn window(&self, table: &Shard, dim: usize) -> Window {
        Window {
            start: table.layout.offsets(table.shape, self.mesh).swap_remove(dim),
            len: self.nodes[table.local].shape[dim].clone(),
            total: table.shape[dim].clone(),
        }
    }
}

fn arranged(sources: &[Option<usize>], input_dims: usize, position: Vec<Expr>) -> Vec<Expr> {
    let mut index = vec![Expr::default(); input_dims];
    for (source, at) in sources.iter().zip(position) {
        if let Some(dim) = *source {
            index[dim] = at;
        }
    }
    index
}
