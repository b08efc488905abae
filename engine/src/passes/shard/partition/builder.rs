//! Appends nodes to the rank graph.

use std::{collections::HashMap, rc::Rc, sync::Arc};

use shardstep_sharding::{Expr, Mesh, Transfer};

use super::packing::Boxes;
use crate::{
    dtype::DType,
    ir::{
        dag::{Guard, NodeId},
        foreign::Foreign,
        graph::{
            custom::Definition,
            op::{Attention, Op},
            scalar::{MapOp, Scalar},
        },
        local::{LocalNode, LocalOp, Spot, position},
        provenance::{LoopId, Provenance},
        results::{PRODUCER_TYPE, ResultType},
        size::Symbol,
    },
    passes::{global::pipeline::stages::Stages, target::Target},
};

/// Adds the nodes that stand for one traced node.
pub(super) struct Builder<'a> {
    pub nodes: &'a mut Vec<LocalNode>,
    pub guards: &'a mut Vec<Guard>,
    pub mesh: &'a Mesh,
    pub rank: usize,
    pub target: &'a Target,
    pub symbols: &'a [Symbol],
    /// The sizes at which the plan was priced.
    pub sizes: &'a [usize],
    /// The step's extra rules.
    pub rules: &'a [Arc<dyn Definition<Op>>],
    pub source: Provenance,
    /// In a pipeline, its stages and this rank's. The mesh and the rank are then those within a stage.
    pub stage: Option<(&'a Stages, usize)>,
    /// A rank's own keys or values as they travel round a ring, which the backward op then needs in no other form.
    pub packed: &'a mut HashMap<(NodeId, Option<LoopId>), NodeId>,
    pub boxes: &'a mut HashMap<Transfer, Rc<Boxes>>,
}

impl Builder<'_> {
    pub fn push(&mut self, op: LocalOp, inputs: &[NodeId], shape: Vec<Expr>, dtype: DType) -> NodeId {
        self.nodes.push(LocalNode { op, inputs: inputs.to_vec(), shape, dtype, source: self.source.clone() });
        self.nodes.len() - 1
    }

    /// Adds an op with several results, and gives a projection for each.
    pub fn push_producer(&mut self, op: LocalOp, inputs: &[NodeId], results: Vec<ResultType>) -> Vec<NodeId> {
        let producer = self.push(op, inputs, Vec::new(), PRODUCER_TYPE);
        let project = |(at, (shape, dtype))| self.push(LocalOp::Projection(at), &[producer], shape, dtype);
        results.into_iter().enumerate().map(project).collect()
    }

    pub fn foreign(&mut self, foreign: Foreign, inputs: &[NodeId]) -> Vec<NodeId> {
        let results = foreign.results.iter().map(|result| (result.shape.clone(), result.dtype)).collect();
        self.push_producer(LocalOp::Foreign(Box::new(foreign)), inputs, results)
    }

    /// Flash attention or its backward op, in which query `i` sees the keys up to `i + reach` if it is causal.
    pub fn attention(&mut self, options: &Attention, reach: Expr, inputs: &[NodeId]) -> Vec<NodeId> {
        let shapes = [0, 1, 2].map(|at| &self.nodes[inputs[at]].shape[..]);
        let results = options.results(shapes, self.nodes[inputs[0]].dtype);
        self.push_producer(LocalOp::Attention(options.clone(), reach), inputs, results)
    }

    /// A tensor of `shape`, whose element at a position is that of `input` at `index(position)`.
    pub fn view(
        &mut self,
        input: NodeId,
        shape: Vec<Expr>,
        index: impl FnOnce(Vec<Expr>) -> Vec<Expr>,
    ) -> NodeId {
        self.push(LocalOp::View(index(position(&shape))), &[input], shape, self.nodes[input].dtype)
    }

    pub fn map(&mut self, op: MapOp, inputs: &[NodeId], dtype: DType) -> NodeId {
        self.push(LocalOp::Map(op), inputs, self.nodes[inputs[0]].shape.clone(), dtype)
    }

    pub fn cast(&mut self, input: NodeId, dtype: DType) -> NodeId {
        if self.nodes[input].dtype == dtype { input } else { self.map(MapOp::Cast, &[input], dtype) }
    }

    /// `value` in the shape and the type of `like`.
    pub fn constant(&mut self, value: i64, like: NodeId) -> NodeId {
        self.full(value, self.nodes[like].shape.clone(), self.nodes[like].dtype)
    }

    pub fn full(&mut self, value: i64, shape: Vec<Expr>, dtype: DType) -> NodeId {
        let value = if dtype.is_float() { Scalar::float(value as f64) } else { Scalar::Int(value) };
        self.push(LocalOp::Const(value), &[], shape, dtype)
    }

    /// A part without elements. It keeps `input`, and the collectives behind it, alive on every rank.
    pub fn nothing_of(&mut self, input: NodeId) -> (NodeId, Spot) {
        let origin = vec![Expr::default(); self.nodes[input].shape.len()];
        (self.view(input, vec![0.into()], |_| origin), Spot { offset: 0.into(), strides: vec![1] })
    }

    pub fn assemble(&mut self, parts: Vec<(NodeId, Spot)>, shape: Vec<Expr>) -> NodeId {
        let (inputs, spots): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        self.push(LocalOp::Assemble(spots), &inputs, shape, self.nodes[inputs[0]].dtype)
    }
}
