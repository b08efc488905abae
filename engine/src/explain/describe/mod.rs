//! Describes a plan for people: its mesh and sizes, where its tensors lie, and what is amiss.

mod collectives;
mod stages;

use std::collections::HashSet;

use shardstep_sharding::{Cost, Layout, Life, ReshardStep, SECOND};

use super::{
    Report, TensorRow,
    kernels::KernelTable,
    memory::{MemoryReport, bytes_text},
};
use crate::{
    explain,
    ir::{
        graph::{Node, locality, op::Op},
        local::volume,
    },
    passes::shard::plan::{Goal, ShardingPlan},
};

/// A tensor of this size that every rank holds whole is worth a warning.
const LARGE_BYTES: usize = 64 << 20;

pub(super) fn seconds(cost: Cost) -> f64 {
    cost as f64 / SECOND as f64
}

impl ShardingPlan {
    pub(crate) fn report(&self, memories: &[MemoryReport], kernels: KernelTable) -> Report {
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
        let sizes =
            graph.symbols.iter().zip(&self.sizes).enumerate().filter(|(id, _)| !graph.is_counter(*id));
        let sizes = sizes.map(|(_, (symbol, &priced_at))| explain::SizeRow {
            name: symbol.name.clone(),
            min: symbol.min,
            max: symbol.range().end(),
            hint: symbol.hint,
            priced_at,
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
        let pipeline = self.pipeline(memories);
        Report {
            mesh: axes.collect(),
            sizes: sizes.collect(),
            inputs: inputs.collect(),
            collectives: self.tasks.iter().flat_map(|task| self.collectives(task)).collect(),
            outputs: outputs.collect(),
            seconds: pipeline.as_ref().map_or(seconds(self.cost), |pipeline| pipeline.seconds),
            memory: memories.iter().copied().max_by_key(|memory| memory.total).unwrap_or_default(),
            pipeline,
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

    /// A line for each input, and each source line, whose large tensor is whole on every rank.
    fn warnings(&self) -> Vec<String> {
        let mesh = &self.module.mesh;
        let (mut warnings, mut seen) = (Vec::new(), HashSet::new());
        let mut note = |node: &Node, layout: &Layout, what: &dyn Fn() -> String| {
            let elements = node.shape.iter().map(|size| size.on_first_rank(&self.sizes) as usize);
            let bytes = elements.fold(node.dtype.bytes(), usize::saturating_mul);
            if bytes >= LARGE_BYTES && mesh.ranks() > 1 && layout.is_replicated(mesh) && seen.insert(what()) {
                let (what, tensor, bytes) = (what(), self.type_of(node), bytes_text(bytes as u128));
                warnings.push(format!(
                    "{what}, {tensor} of {bytes}, is replicated on all {} ranks",
                    mesh.ranks()
                ));
            }
        };
        let is_local = locality::find(&self.module.graph).unwrap_or_default();
        for task in &self.tasks {
            let (node, line) = (self.node(task), self.node(task).source.line);
            for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
                if reshard.steps.iter().any(ReshardStep::travels) {
                    note(self.node(&self.tasks[operand]), reshard.to(), &|| format!("an operand at {line}"));
                }
            }
            match (task.target, &node.op) {
                (Goal::Node(_), Op::Input(input)) => {
                    note(node, &task.choice.layout, &|| {
                        format!("the input {}", self.module.graph.inputs[*input].1)
                    });
                }
                (Goal::Node(id), _) if task.life != Life::None && !is_local[id] => {
                    note(node, &task.choice.layout, &|| format!("the tensor made at {line}"));
                }
                _ => {}
            }
        }
        warnings
    }
}
