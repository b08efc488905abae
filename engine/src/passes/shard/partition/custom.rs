//! An op that a user defined, as its function of this rank's shards.

use shardstep_sharding::{Choice, Layout, Run};

use super::{builder::Builder, ops::Shard};
use crate::{
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{
            Node,
            custom::{Custom, Definition, ShardType},
            op::Op,
        },
        results::{Arity, ResultGroups},
    },
};

impl Builder<'_> {
    pub(super) fn custom(
        &mut self,
        node: &Node,
        custom: &Custom<Op>,
        definition: &dyn Definition<Op>,
        operands: &[Shard],
    ) -> Result<Vec<NodeId>> {
        let shard_type = |&Shard { local, shape, layout }| {
            let runs = layout.offsets(shape, self.mesh).into_iter().zip(layout.local_shape(shape, self.mesh));
            ShardType {
                shape,
                runs: runs.map(|(start, len)| Run { start, len }).collect(),
                dtype: self.nodes[local].dtype,
            }
        };
        let types: Vec<_> = operands.iter().map(shard_type).collect();
        let blame = |cause| Error::new(format!("on shards, at {}, {cause}", node.source.line));
        let (body, shapes) = definition.on_shards(&types, self.symbols).map_err(blame)?;
        let dtypes = body.outputs.iter().map(|output| body.nodes[output.node].dtype);
        if !shapes.into_iter().zip(dtypes).eq(custom.results.iter().cloned()) {
            let (name, line) = (definition.name(), node.source.line);
            return Err(Error::new(format!(
                "at {line}, the rules of the op `{name}` give different types or shapes"
            )));
        }

        let (whole, choice, mut locals) = (Layout::default(), Choice::default(), vec![0; body.nodes.len()]);
        for (id, inner) in body.nodes.iter().enumerate().filter(|(_, inner)| inner.op.picks().is_none()) {
            let shard =
                |&id: &NodeId| Shard { local: locals[id], shape: &body.nodes[id].shape, layout: &whole };
            let results = match inner.op {
                Op::Input(input) => vec![operands[input].local],
                _ => self.results(inner, &choice, &inner.inputs.iter().map(shard).collect::<Vec<_>>())?,
            };
            body.nodes.results(id).for_each(|(at, result)| locals[result] = results[at]);
        }
        self.guards.extend(body.guards);
        Ok(body.outputs.iter().map(|output| locals[output.node]).collect())
    }
}
