//! An op that a user defined, as its function of this rank's shards.

use shardstep_sharding::{Choice, Layout, Run};

use super::{Builder, ops::Shard};
use crate::{
    Error, Result,
    graph::{Node, NodeId, Op, Operation},
};

impl Builder<'_> {
    pub(super) fn custom(
        &mut self,
        node: &Node,
        operation: &Operation,
        operands: &[Shard],
    ) -> Result<NodeId> {
        let shapes: Vec<_> = operands.iter().map(|operand| operand.shape).collect();
        let equation = operation.fit(&shapes)?;
        let mut runs = vec![Run { start: 0.into(), len: 0.into() }; equation.letters.len()];
        for (word, Shard { shape, layout, .. }) in equation.operands.iter().zip(operands) {
            let spans =
                layout.offsets(shape, self.mesh).into_iter().zip(layout.local_shape(shape, self.mesh));
            word.iter().zip(spans).for_each(|(&letter, (start, len))| runs[letter] = Run { start, len });
        }
        let dtypes: Vec<_> = operands.iter().map(|operand| self.nodes[operand.local].dtype).collect();
        let blame = |cause| Error::new(format!("on shards, at {}, {cause}", node.source.line));
        let body = operation.trace(&equation, &runs, &dtypes, self.symbols).map_err(blame)?;
        let result = &body.nodes[body.outputs[0].node];
        let shape = equation.result.iter().map(|&letter| &equation.letters[letter].1);
        if result.dtype != node.dtype || !shape.eq(&node.shape) {
            let (name, line) = (operation.name(), node.source.line);
            return Err(Error::new(format!(
                "at {line}, the rules of the op `{name}` give different types or shapes"
            )));
        }

        let (whole, choice, mut locals) = (Layout::default(), Choice::default(), Vec::new());
        for inner in &body.nodes {
            let shard =
                |&id: &NodeId| Shard { local: locals[id], shape: &body.nodes[id].shape, layout: &whole };
            let local = match inner.op {
                Op::Input(input) => operands[input].local,
                _ => self.op(inner, &choice, &inner.inputs.iter().map(shard).collect::<Vec<_>>())?,
            };
            locals.push(local);
        }
        self.guards.extend(body.guards);
        Ok(locals[body.outputs[0].node])
    }
}
