//! The debug mode's look at each op's result, as a call on the host.

use shardstep_sharding::{Layout, Role};
use xxhash_rust::xxh3::xxh3_64;

use super::builder::Builder;
use crate::{
    dtype::{DType, with_dtype},
    error::Result,
    ir::{
        callback::{Callback, HostShard},
        dag::NodeId,
        graph::{locality, op::Op},
        local::LocalOp,
    },
    passes::{
        instruments::{Sighting, Sightings},
        module::Module,
    },
};

/// Adds the calls that fill [`Sightings`].
pub(super) struct Probes<'a> {
    module: &'a Module,
    rank: usize,
    sightings: &'a Sightings,
    /// Whether each node is an argument or the result of a public op, and not a step on the way to one.
    is_visible: Vec<bool>,
    is_local: Vec<bool>,
}

impl<'a> Probes<'a> {
    pub fn new(module: &'a Module, rank: usize, sightings: &'a Sightings) -> Result<Self> {
        let graph = &module.graph;
        let mut is_visible = vec![false; graph.nodes.len()];
        graph.outputs.iter().for_each(|output| is_visible[output.node] = true);
        for node in &graph.nodes {
            for &input in &node.inputs {
                is_visible[input] |= graph.nodes[input].source.call != node.source.call;
            }
        }
        Ok(Probes { module, rank, sightings, is_visible, is_local: locality::find(graph)? })
    }

    /// Looks at `local`, which is this rank's part of node `id` in `layout`.
    pub fn add(&self, builder: &mut Builder, id: NodeId, local: NodeId, layout: &Layout) {
        let (graph, mesh, rank) = (&self.module.graph, self.module.whole_mesh(), self.rank);
        let node = &graph.nodes[id];
        // What grows with a size that has no bound cannot be stored, so it is a view of something that is seen.
        let is_unbounded = |id: usize| graph.symbols[id].max.is_none();
        let grows =
            node.shape.iter().any(|size| size.uses(|var| var.role == Role::Size && is_unbounded(var.id)));
        // Nothing may read an exit before the last, and all stages must make the same calls.
        let is_hidden = matches!(node.op, Op::Loop(_))
            || (self.module.stages.is_some() && graph.loop_in_pass(node).is_some());
        if !self.is_visible[id] || grows || is_hidden {
            return;
        }
        let argument =
            if let Op::Input(input) = node.op { Some(graph.inputs[input].1.clone()) } else { None };
        let layout = self
            .module
            .stages
            .iter()
            .fold(layout.clone(), |layout, stages| stages.confine(layout, stages.nodes[id]));
        let replica = if self.is_local[id] { rank } else { layout.first_replica(mesh, rank) };
        let is_held = layout.is_held_at(&mesh.coords(rank));
        let (source, dtype, sightings) = (node.source.clone(), node.dtype, self.sightings.clone());
        let look = move |shard: HostShard| {
            let bytes = if is_held { &*shard.bytes } else { &[] };
            let hash = if bytes.is_empty() { 0 } else { xxh3_64(bytes) };
            let (source, argument, has_nan) = (source.clone(), argument.clone(), has_nan(dtype, bytes));
            let mut sightings = sightings.lock();
            sightings.push(Sighting { source, argument, hash, has_nan, replica });
            Ok(())
        };
        let local = if is_held { local } else { builder.full(0, vec![0.into()], dtype) };
        let shape = builder.nodes[local].shape.clone();
        builder.push(LocalOp::Host(Callback::new(id, look)), &[local], shape, dtype);
    }
}

pub(crate) fn has_nan(dtype: DType, bytes: &[u8]) -> bool {
    fn any<T: bytemuck::Pod + PartialOrd>(bytes: &[u8]) -> bool {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).any(is_nan)
    }
    dtype.is_float() && with_dtype!(dtype, plain T => any::<T>(bytes))
}
