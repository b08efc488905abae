//! Describes a plan for people: its mesh and sizes, where its tensors lie, and what is amiss.

mod collectives;
mod stages;
mod warnings;

use shardstep_sharding::Layout;

use super::{GpuRow, Report, TensorRow, kernels::KernelTable, memory::MemoryReport};
use crate::{
    cost::{machine::seconds, timeline::TimeSpent},
    explain,
    ir::{graph::Node, local::volume},
    passes::shard::plan::ShardingPlan,
};

impl ShardingPlan {
    pub(crate) fn size_rows(&self) -> Vec<explain::SizeRow> {
        let graph = &self.module.graph;
        let sizes =
            graph.symbols.iter().zip(&self.sizes).enumerate().filter(|(id, _)| !graph.is_counter(*id));
        let sizes = sizes.map(|(_, (symbol, &priced_at))| explain::SizeRow {
            name: symbol.name.clone(),
            min: symbol.min,
            max: symbol.range().end(),
            hint: symbol.hint,
            priced_at,
        });
        sizes.collect()
    }

    pub(crate) fn report(&self, time: TimeSpent, memories: &[MemoryReport], kernels: KernelTable) -> Report {
        let (graph, module) = (&self.module.graph, &self.module);
        let axes = module
            .whole_mesh()
            .names()
            .iter()
            .zip(module.whole_mesh().sizes())
            .zip(&module.target.costs.links);
        let axes = axes.map(|((name, &size), link)| explain::AxisRow {
            name: name.clone(),
            size,
            latency_seconds: seconds(link.latency),
            bytes_per_second: 1.0 / seconds(link.byte),
        });
        let inputs =
            graph.inputs.iter().zip(&self.inputs).enumerate().map(|(input, ((node, path), layout))| {
                TensorRow {
                    planned: module.parameters[input].is_open,
                    ..self.tensor(path.clone(), &graph.nodes[*node], layout)
                }
            });
        let outputs =
            graph.outputs.iter().zip(&self.outputs).enumerate().map(|(position, (output, layout))| {
                TensorRow {
                    updates: output.updates.map(|input| graph.inputs[input].1.clone()),
                    planned: output.updates.is_none(),
                    ..self.tensor(position.to_string(), &graph.nodes[output.node], layout)
                }
            });
        let (machine, memory) = (
            module.target.machine,
            memories.iter().copied().max_by_key(|memory| memory.total).unwrap_or_default(),
        );
        Report {
            gpu: GpuRow { name: machine.name, memory: machine.memory },
            fits: memory.total <= memory.limit.unwrap_or(machine.memory),
            seconds: time.total(),
            tokens_per_second: None,
            time,
            other_steps: Vec::new(),
            candidates: Vec::new(),
            intervals: Vec::new(),
            mesh: axes.collect(),
            sizes: self.size_rows(),
            inputs: inputs.collect(),
            collectives: self.tasks.iter().flat_map(|task| self.collectives(task)).collect(),
            outputs: outputs.collect(),
            memory,
            pipeline: self.pipeline(time.total(), memories),
            warnings: [self.warnings(), kernels.warnings()].concat(),
            kernels: kernels.rows,
        }
    }

    pub(super) fn type_of(&self, node: &Node) -> String {
        let shape: Vec<_> = node.shape.iter().map(|size| self.module.graph.show(size)).collect();
        format!("{}[{}]", node.dtype, shape.join(", "))
    }

    fn tensor(&self, name: String, node: &Node, layout: &Layout) -> TensorRow {
        let mesh = self.module.whole_mesh();
        let names = |dim| layout.axes(dim).map(|axis| mesh.names()[axis].clone()).collect();
        TensorRow {
            name,
            dtype: node.dtype.to_string(),
            shape: node.shape.iter().map(|size| self.module.graph.show(size)).collect(),
            placement: layout.describe(mesh),
            splits: (0..node.shape.len()).map(names).collect(),
            shard_bytes: volume(&layout.largest_shape(&node.shape, mesh)).saturating_mul(node.dtype.bytes()),
            planned: false,
            updates: None,
        }
    }
}
