//! Finds the large tensors that every rank holds whole, as far as a placement could mend that.

use std::collections::HashSet;

use shardstep_sharding::{Layout, Life, ReshardStep};

use crate::{
    explain::memory::bytes_text,
    ir::graph::{Node, locality, op::Op},
    passes::shard::plan::{Goal, ShardingPlan},
};

const LARGE_BYTES: usize = 64 << 20;

impl ShardingPlan {
    /// A line for all such inputs, and one for each source line that makes or gathers such a tensor.
    ///
    /// One that is as large as an input gets none. It follows from where that lies, as a gradient or a gathered weight does.
    pub(super) fn warnings(&self) -> Vec<String> {
        let (mesh, graph) = (&self.module.mesh, &self.module.graph);
        let elements = |node: &Node| {
            node.shape
                .iter()
                .map(|size| size.on_first_rank(&self.sizes) as usize)
                .fold(1, usize::saturating_mul)
        };
        let bytes = |node: &Node| elements(node).saturating_mul(node.dtype.bytes());
        let is_amiss = |node: &Node, layout: &Layout| {
            bytes(node) >= LARGE_BYTES && mesh.ranks() > 1 && layout.is_replicated(mesh)
        };
        let text = |what: &str, node: &Node| {
            let (tensor, bytes) = (self.type_of(node), bytes_text(bytes(node) as u128));
            format!("{what}, {tensor} of {bytes}, is replicated on all {} ranks", mesh.ranks())
        };
        let inputs = graph
            .inputs
            .iter()
            .zip(&self.inputs)
            .map(|((node, path), layout)| (&graph.nodes[*node], path, layout));
        let whole = Vec::from_iter(inputs.clone().filter(|(node, _, layout)| is_amiss(node, layout)));
        let mut warnings = Vec::from_iter(whole.first().map(|(node, path, _)| {
            let others = if whole.len() > 1 {
                format!(", as are {} more inputs", whole.len() - 1)
            } else {
                String::new()
            };
            text(&format!("the input {path}"), node) + &others
        }));

        let weights = inputs
            .zip(&self.module.parameters)
            .filter(|((node, _, layout), own)| own.is_lent || is_amiss(node, layout));
        let (weights, mut seen): (HashSet<_>, _) =
            (weights.map(|((node, ..), _)| elements(node)).collect(), HashSet::new());
        let mut note = |node: &Node, layout: &Layout, what: &dyn Fn() -> String| {
            if is_amiss(node, layout) && !weights.contains(&elements(node)) && seen.insert(what()) {
                warnings.push(text(&what(), node));
            }
        };
        let is_local = locality::find(graph).unwrap_or_default();
        for task in &self.tasks {
            let (node, line) = (self.node(task), self.node(task).source.line);
            for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
                if reshard.steps.iter().any(ReshardStep::travels) {
                    note(self.node(&self.tasks[operand]), reshard.to(), &|| format!("an operand at {line}"));
                }
            }
            if let Goal::Node(id) = task.target
                && task.life != Life::None
                && !is_local[id]
                && !matches!(node.op, Op::Input(_))
            {
                note(node, &task.choice.layout, &|| format!("the tensor made at {line}"));
            }
        }
        warnings
    }
}
