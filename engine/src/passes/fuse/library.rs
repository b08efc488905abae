//! The ops that are instructions of their own, and never part of a nest.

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
        foreign::{Foreign, ForeignShard},
        graph::op::{Attention, Contraction, Grouping, Share},
        local::{Exchange, LocalOp, storage, volume},
        program::{
            Action, Attend, Buffer, Collective, FlashPass, ForeignCall, Groups, HostCall, Indices, Matmul,
            Place, ScanScatter, SetSize, Strided,
            control::{Control, LoopCall},
        },
        provenance::LoopId,
        results::ResultGroups,
    },
};

/// A GPU's registers hold no wider rows of dK and dV together.
const MOST_JOINT_WIDTH: usize = 320;

impl Fuser<'_> {
    /// The instructions for node `id`; none if it is a kind that nests compute.
    pub(super) fn instructions(&mut self, id: NodeId) -> Result<Vec<Action>> {
        let node = &self.nodes[id];
        Ok(vec![match &node.op {
            LocalOp::Contract(labels) if self.traits[id].origin.is_none() => self.matmul(id, labels)?,
            &LocalOp::Grouped(grouping, usual) => self.grouped(id, grouping, usual)?,
            &LocalOp::SetSize(symbol) => Action::SetSize(SetSize {
                symbol,
                input: self.strided(node.inputs[0])?,
                output: self.buffer(id),
            }),
            LocalOp::Attention(options, reach) => return self.attention(id, options, reach),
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
            LocalOp::Foreign(foreign) => self.foreign(id, foreign),
            LocalOp::Cumsum { dim } => self.scan(id, *dim, node.inputs[0], None)?,
            &LocalOp::Scatter { dim, adds, ref window } => {
                self.start_from_input(id);
                let (index, fault) = (self.strided(node.inputs[1])?, self.fault(id, window));
                self.scan(
                    id,
                    dim,
                    node.inputs[2],
                    Some(Indices { index, adds, window: window.clone(), fault }),
                )?
            }
            _ => return Ok(Vec::new()),
        }])
    }

    /// Its arenas get their lengths once the body has been given its memory.
    pub(super) fn loop_call(&mut self, id: NodeId, of: LoopId) -> Result<Action> {
        let (nodes, mut carried) = (self.nodes, Vec::new());
        self.note_needs(id);
        for (at, result) in nodes.results(id) {
            self.require_bounds(result)?;
            let (last, first) = (self.buffer(result), self.buffer(nodes[id].inputs[at]));
            self.buffers[last].base = Some(first);
            carried.push(last);
        }
        let captured = nodes[id].inputs[carried.len()..].iter().map(|&input| self.buffer(input)).collect();
        let arenas = [Place::Scratch(0), Place::Host(0)].map(|place| {
            self.buffers.push(Buffer { dtype: DType::Bool, len: 0, place, base: None });
            self.buffers.len() - 1
        });
        Ok(Action::Control(Control::Call(LoopCall { of, carried, captured, arenas })))
    }

    fn strided(&mut self, id: NodeId) -> Result<Strided> {
        let StridedView { node, offset, strides } = self.operand(id)?;
        Ok(Strided { buffer: self.buffer(node), offset, strides })
    }

    fn matmul(&mut self, id: NodeId, labels: &Contraction) -> Result<Action> {
        let nodes = self.nodes;
        let (lhs, rhs) = (nodes[id].inputs[0], nodes[id].inputs[1]);
        let mut dot = DotDims::new(labels, &nodes[lhs], &nodes[rhs]);
        let left = self.strided(lhs)?;
        dot.summed.sort_by_key(|&label| std::cmp::Reverse(stride_of(&labels.lhs, &left.strides, label)));
        let all = [&labels.out[..], &dot.summed].concat();
        let spread = |tensor: Strided, own: &[usize]| {
            let strides = all.iter().map(|&label| stride_of(own, &tensor.strides, label)).collect();
            Strided { strides, ..tensor }
        };
        let tensors = [
            spread(left, &labels.lhs),
            spread(self.strided(rhs)?, &labels.rhs),
            spread(self.strided(id)?, &labels.out),
        ];
        let mut matmul = Matmul::new(dot.extents(&all), dot.summed.len(), tensors);
        for &term in &nodes[id].inputs[2..] {
            let kind = Addend::of(&self.operand(term)?, &nodes[id]);
            let term = Some(spread(self.strided(term)?, &labels.out));
            if kind == Addend::Bias { matmul.bias = term } else { matmul.addend = term }
        }
        Ok(Action::Matmul(matmul))
    }

    fn grouped(&mut self, id: NodeId, grouping: Grouping, usual: Share) -> Result<Action> {
        const GROUP: usize = 3;
        let (nodes, inputs) = (self.nodes, &self.nodes[id].inputs);
        // The labels are rows, columns and depth.
        let (dim, labels): (usize, [&[usize]; 3]) = match grouping {
            Grouping::OfRows => (0, [&[0, 2], &[GROUP, 2, 1], &[0, 1]]),
            Grouping::OfSums => (2, [&[2, 0], &[2, 1], &[GROUP, 0, 1]]),
        };
        let (mut shape, mut steps) = (vec![Expr::default(); GROUP + 1], [0; 3]);
        let mut spread = |at: usize, node: NodeId| -> Result<Strided> {
            let tensor = self.strided(node)?;
            labels[at]
                .iter()
                .zip(&nodes[node].shape)
                .for_each(|(&label, extent)| shape[label] = extent.clone());
            steps[at] = stride_of(labels[at], &tensor.strides, GROUP);
            let strides = (0..GROUP).map(|label| stride_of(labels[at], &tensor.strides, label)).collect();
            Ok(Strided { strides, ..tensor })
        };
        let (lhs, rhs, out) = (spread(0, inputs[0])?, spread(1, inputs[1])?, spread(2, id)?);
        let (count, starts, ends) = (shape.remove(GROUP), self.strided(inputs[2])?, self.strided(inputs[3])?);
        let groups = Some(Box::new(Groups { dim, count, steps, starts, ends, usual, slots: Vec::new() }));
        Ok(Action::Matmul(Matmul { groups, ..Matmul::new(shape, 1, [lhs, rhs, out]) }))
    }

    /// The passes over the scores that give the results which are stored.
    fn attention(&mut self, id: NodeId, options: &Attention, reach: &Expr) -> Result<Vec<Action>> {
        let result = |at: usize| self.nodes.result(id, at).filter(|&result| self.stored[result].is_some());
        let widths = self.nodes[id].inputs[1..3].iter().filter_map(|&input| self.nodes[input].shape.last());
        let passes = match options.is_backward {
            false => vec![(FlashPass::Forward, [result(0), result(1)])],
            true if widths.map(Expr::bound).sum::<usize>() > MOST_JOINT_WIDTH => vec![
                (FlashPass::Dq, [result(0), None]),
                (FlashPass::DkDv, [result(1), None]),
                (FlashPass::DkDv, [None, result(2)]),
            ],
            true => vec![(FlashPass::Dq, [result(0), None]), (FlashPass::DkDv, [result(1), result(2)])],
        };
        let wanted = passes.into_iter().filter(|(_, outs)| *outs != [None; 2]);
        wanted.map(|(pass, outs)| self.attend(id, (options, reach), pass, outs)).collect()
    }

    fn attend(
        &mut self,
        id: NodeId,
        (options, reach): (&Attention, &Expr),
        pass: FlashPass,
        outs: [Option<NodeId>; 2],
    ) -> Result<Action> {
        let nodes = self.nodes;
        let inputs = &nodes[id].inputs;
        let ([batch @ .., queries, key_width], [.., keys, value_width]) =
            (&nodes[inputs[0]].shape[..], &nodes[inputs[2]].shape[..])
        else {
            return Err(Error::internal("attention on fewer than two dimensions"));
        };
        let heads = |out: &NodeId| volume(&nodes[*out].shape[..batch.len()]);
        let summed_heads =
            outs.iter().flatten().next().map_or(1, |out| volume(batch).checked_div(heads(out)).unwrap_or(1));
        let mut operands = inputs[options.first_operand()..]
            .iter()
            .map(|&input| self.strided(input))
            .collect::<Result<Vec<_>>>()?;
        let cover = options.function.mask.as_ref().and_then(|_| operands.pop());
        let [first, second] = outs.map(|out| out.map(|out| self.strided(out)).transpose());
        Ok(Action::Attend(Box::new(Attend {
            pass,
            scale: options.scale,
            batch: batch.to_vec(),
            queries: queries.clone(),
            keys: keys.clone(),
            reach: if options.causal { reach } else { keys }.clone(),
            key_width: key_width.bound(),
            value_width: value_width.bound(),
            q: self.strided(inputs[0])?,
            k: self.strided(inputs[1])?,
            v: self.strided(inputs[2])?,
            given: match inputs[3..options.float_inputs()] {
                [a, b, c] => Some([self.strided(a)?, self.strided(b)?, self.strided(c)?]),
                _ => None,
            },
            first_key: options.first_key().map(|at| self.strided(inputs[at])).transpose()?,
            function: options.function.clone(),
            operands,
            cover,
            summed_heads,
            outs: [first?, second?],
            slots: Vec::new(),
        })))
    }

    /// The kernel writes even the results that nothing reads.
    fn foreign(&mut self, id: NodeId, foreign: &Foreign) -> Action {
        let nodes = self.nodes;
        let whole = |buffer, shard: &ForeignShard| Strided {
            buffer,
            offset: 0.into(),
            strides: storage(&shard.shape).0,
        };
        let operands = nodes[id].inputs.iter().zip(&foreign.operands);
        let operands = operands.map(|(&input, shard)| whole(self.buffer(input), shard)).collect();
        let results = foreign.results.iter().enumerate().map(|(at, shard)| match nodes.result(id, at) {
            Some(result) => whole(self.buffer(result), shard),
            None => whole(self.new_buffer(shard.dtype, volume(&shard.shape)), shard),
        });
        Action::Foreign(Box::new(ForeignCall {
            foreign: foreign.clone(),
            operands,
            results: results.collect(),
        }))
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
        let counts = self.nodes[id]
            .inputs
            .get(1)
            .map(|&counts| self.strided(counts))
            .transpose()?
            .map(|counts| counts.buffer);
        Ok(Action::Collective(Collective { pattern, axes, input, output: self.buffer(id), pieces, counts }))
    }
}
