//! The ops that are instructions of their own, and never part of a nest.

use std::collections::HashMap;

use shardstep_sharding::Expr;

use super::{
    addends::Addend,
    dot_dims::{DotDims, stride_of},
    fuser::Fuser,
    views::StridedView,
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::op::{Attention, Contraction, Grouping},
        local::{Exchange, LocalNode, LocalOp, Window},
        program::{
            Action, Attend, Collective, Grouped, HostCall, Indices, Matmul, ScanScatter, SetSize, Strided,
        },
    },
};

/// For each attention in use, the earlier one with the same inputs whose pass over the scores gives it too.
pub(super) fn twins(nodes: &[LocalNode], readers: &[usize]) -> HashMap<NodeId, NodeId> {
    let (mut waiting, mut twins) = (HashMap::new(), HashMap::new());
    for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| readers[id] > 0) {
        let LocalOp::Attention(options, ref reach) = node.op else { continue };
        let (part, slot) = options.part.pass();
        let key = |slot: usize| (Attention { part, ..options }, reach, slot, &node.inputs);
        match waiting.remove(&key(1 - slot)) {
            Some(earlier) => twins.insert(id, earlier),
            None => waiting.insert(key(slot), id),
        };
    }
    twins
}

impl<'a> Fuser<'a> {
    /// The instruction for node `id`, unless it is a kind that nests compute.
    pub(super) fn instruction(&mut self, id: NodeId) -> Result<Option<Action>> {
        let node = &self.nodes[id];
        Ok(Some(match &node.op {
            LocalOp::Contract(labels) if self.traits[id].origin.is_none() => self.matmul(id, labels)?,
            LocalOp::Grouped(grouping) => self.grouped(id, *grouping)?,
            &LocalOp::SetSize(symbol) => Action::SetSize(SetSize {
                symbol,
                input: self.strided(node.inputs[0])?,
                output: self.buffer(id),
            }),
            LocalOp::Attention(options, reach) => self.attend(id, *options, reach)?,
            LocalOp::Exchange(exchange) => self.collective(id, exchange)?,
            LocalOp::Host(callback) => {
                let (input, Strided { buffer: output, strides, .. }) =
                    (self.buffer(node.inputs[0]), self.strided(id)?);
                Action::Host(HostCall {
                    callback: callback.clone(),
                    shape: node.shape.clone(),
                    strides,
                    input,
                    output,
                })
            }
            LocalOp::Cumsum { dim } => self.scan(id, *dim, node.inputs[0], None)?,
            LocalOp::ScatterAdd { dim, window } => {
                self.start_from_input(id);
                let (index, fault) = (self.strided(node.inputs[1])?, self.fault(id, window));
                self.scan(id, *dim, node.inputs[2], Some(Indices { index, window: window.clone(), fault }))?
            }
            _ => return Ok(None),
        }))
    }

    fn strided(&mut self, id: NodeId) -> Result<Strided> {
        let StridedView { node, offset, strides } = self.operand(id)?;
        Ok(Strided { buffer: self.buffer(node), offset, strides })
    }

    fn matmul(&mut self, id: NodeId, labels: &Contraction) -> Result<Action> {
        let nodes = self.nodes;
        let (lhs, rhs) = (nodes[id].inputs[0], nodes[id].inputs[1]);
        let mut product = DotDims::new(labels, &nodes[lhs], &nodes[rhs]);
        let left = self.strided(lhs)?;
        product.summed.sort_by_key(|&label| std::cmp::Reverse(stride_of(&labels.lhs, &left.strides, label)));
        let all = [&labels.out[..], &product.summed].concat();
        let spread = |tensor: Strided, own: &[usize]| {
            let strides = all.iter().map(|&label| stride_of(own, &tensor.strides, label)).collect();
            Strided { strides, ..tensor }
        };
        let tensors = [
            spread(left, &labels.lhs),
            spread(self.strided(rhs)?, &labels.rhs),
            spread(self.strided(id)?, &labels.out),
        ];
        let mut matmul = Matmul::new(product.extents(&all), product.summed.len(), tensors);
        for &term in &nodes[id].inputs[2..] {
            let kind = Addend::of(&self.operand(term)?, &nodes[id]);
            let term = Some(spread(self.strided(term)?, &labels.out));
            if kind == Addend::Bias { matmul.bias = term } else { matmul.addend = term }
        }
        Ok(Action::Matmul(matmul))
    }

    /// The lookup that gives the rows of a product in groups, if that can do it while it reads them.
    pub(super) fn looked_up_rows(&self, id: NodeId) -> Option<(NodeId, &'a Window)> {
        let nodes = self.nodes;
        let take =
            *nodes[id].inputs.first().filter(|_| nodes[id].op == LocalOp::Grouped(Grouping::OfRows))?;
        let (LocalOp::Take { dim: 0, window }, &[table, index]) = (&nodes[take].op, &nodes[take].inputs[..])
        else {
            return None;
        };
        let suits = self.readers[take] == 1
            && matches!(StridedView::find(nodes, table)?.strides[..], [_, 1])
            && nodes[index].dtype == DType::I64
            && StridedView::find(nodes, index).is_some();
        suits.then_some((take, window))
    }

    fn grouped(&mut self, id: NodeId, grouping: Grouping) -> Result<Action> {
        const GROUP: usize = 3;
        let (nodes, inputs) = (self.nodes, &self.nodes[id].inputs);
        // The labels are rows, columns and depth.
        let (dim, labels): (usize, [&[usize]; 3]) = match grouping {
            Grouping::OfRows => (0, [&[0, 2], &[GROUP, 2, 1], &[0, 1]]),
            Grouping::OfSums => (2, [&[2, 0], &[2, 1], &[GROUP, 0, 1]]),
        };
        let (mut shape, mut steps) = (vec![Expr::default(); GROUP + 1], [0; 3]);
        let looked_up = self.looked_up_rows(id);
        let mut spread = |at: usize, node: NodeId| -> Result<Strided> {
            let table = looked_up.filter(|&(take, _)| take == node).map(|(take, _)| nodes[take].inputs[0]);
            let tensor = self.strided(table.unwrap_or(node))?;
            labels[at]
                .iter()
                .zip(&nodes[node].shape)
                .for_each(|(&label, extent)| shape[label] = extent.clone());
            steps[at] = stride_of(labels[at], &tensor.strides, GROUP);
            let strides = (0..GROUP).map(|label| stride_of(labels[at], &tensor.strides, label)).collect();
            Ok(Strided { strides, ..tensor })
        };
        let (lhs, rhs, out) = (spread(0, inputs[0])?, spread(1, inputs[1])?, spread(2, id)?);
        let (groups, starts, ends) =
            (shape.remove(GROUP), self.strided(inputs[2])?, self.strided(inputs[3])?);
        let indices = |(take, window): (NodeId, &Window)| -> Result<Indices> {
            Ok(Indices {
                index: self.strided(nodes[take].inputs[1])?,
                window: window.clone(),
                fault: self.fault(take, window),
            })
        };
        let (matmul, lookup) = (Matmul::new(shape, 1, [lhs, rhs, out]), looked_up.map(indices).transpose()?);
        Ok(Action::Grouped(Box::new(Grouped { matmul, dim, groups, steps, starts, ends, lookup })))
    }

    fn attend(&mut self, id: NodeId, options: Attention, reach: &Expr) -> Result<Action> {
        let nodes = self.nodes;
        let inputs = &nodes[id].inputs;
        let ([batch @ .., queries, key_width], [.., keys, value_width]) =
            (&nodes[inputs[0]].shape[..], &nodes[inputs[2]].shape[..])
        else {
            return Err(Error::internal("attention on fewer than two dimensions"));
        };
        let fixed = |width: &Expr| {
            let line = nodes[id].source.line;
            width.known().map(|_| width.bound()).ok_or_else(|| {
                Error::new(format!("attention at {line}: the width of a head must be a fixed size"))
            })
        };
        let ((part, slot), mut outs) = (options.part.pass(), [None, None]);
        outs[slot] = Some(self.strided(id)?);
        outs[1 - slot] = self.joined.remove(&id).map(|later| self.strided(later)).transpose()?;
        Ok(Action::Attend(Box::new(Attend {
            options: Attention { part, ..options },
            batch: batch.to_vec(),
            queries: queries.clone(),
            keys: keys.clone(),
            reach: if options.causal { reach } else { keys }.clone(),
            key_width: fixed(key_width)?,
            value_width: fixed(value_width)?,
            q: self.strided(inputs[0])?,
            k: self.strided(inputs[1])?,
            v: self.strided(inputs[2])?,
            given: match inputs[3..options.part.float_inputs()] {
                [a, b, c] => Some([self.strided(a)?, self.strided(b)?, self.strided(c)?]),
                _ => None,
            },
            first_key: inputs
                .get(options.part.float_inputs())
                .map(|&first| self.strided(first))
                .transpose()?,
            outs,
        })))
    }

    fn scan(&mut self, id: NodeId, dim: usize, input: NodeId, scatter: Option<Indices>) -> Result<Action> {
        let shape = self.nodes[input].shape.clone();
        Ok(Action::ScanScatter(ScanScatter {
            shape,
            dim,
            input: self.strided(input)?,
            out: self.strided(id)?,
            scatter,
        }))
    }

    fn collective(&mut self, id: NodeId, exchange: &Exchange) -> Result<Action> {
        let Exchange { pattern, axes, pieces } = exchange.clone();
        let input = self.strided(self.nodes[id].inputs[0])?.buffer;
        Ok(Action::Collective(Collective { pattern, axes, input, output: self.buffer(id), pieces }))
    }
}
