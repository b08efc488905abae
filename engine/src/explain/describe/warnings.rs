//! Finds the large tensors that every rank holds whole, as far as a placement could mend that.

use std::collections::HashSet;

use shardstep_sharding::{Layout, Life, ReshardStep};

use crate::{
    cost::work::is_matmul,
    explain::memory::bytes_text,
    ir::{
        graph::{Node, locality, op::Op, scalar::MapOp},
        provenance::Phase,
    },
    passes::shard::plan::{Goal, ShardingPlan},
};

const LARGE_BYTES: usize = 64 << 20;

impl ShardingPlan {
    /// A line for all such inputs, and one for each source line that makes or gathers such a tensor.
    ///
    /// What follows from where an input lies gets none: a tensor as large as one that is whole, a weight that is gathered
    /// for a matmul, its gradient, and the activations between tensor-parallel matmuls.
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
        let mut warnings =
            Vec::from_iter(whole.iter().rev().max_by_key(|(node, ..)| bytes(node)).map(|(node, path, _)| {
                let others = if whole.len() > 1 {
                    format!(", as are {} more inputs", whole.len() - 1)
                } else {
                    String::new()
                };
                text(&format!("the input {path}"), node) + &others
            }));

        let sizes = |are_whole: bool| {
            let chosen = inputs.clone().filter(|(node, _, layout)| is_amiss(node, layout) == are_whole);
            HashSet::<usize>::from_iter(chosen.map(|(node, ..)| elements(node)))
        };
        let (mut whole, split, mut seen) = (sizes(true), sizes(false), HashSet::new());
        let matmuls = self.tasks.iter().filter(|task| is_matmul(&self.node(task).op));
        for task in matmuls.filter(|task| !task.choice.layout.is_replicated(mesh)) {
            let operands = task.operands.iter().zip(&task.choice.operands);
            let read_whole = operands.filter(|(_, reshard)| reshard.to().is_replicated(mesh));
            whole.extend(read_whole.map(|(&operand, _)| elements(self.node(&self.tasks[operand]))));
        }
        let mut note = |node: &Node, layout: &Layout, user: &Node, what: &dyn Fn() -> String| {
            let is_for_matmul = is_matmul(&user.op)
                || matches!(user.op, Op::Arrange(_) | Op::Reshape | Op::Like | Op::Map(MapOp::Cast));
            let is_of_weight =
                split.contains(&elements(node)) && (is_for_matmul || user.source.phase > Phase::FIRST);
            if is_amiss(node, layout)
                && !whole.contains(&elements(node))
                && !is_of_weight
                && seen.insert(what())
            {
                warnings.push(text(&what(), node));
            }
        };
        let is_local = locality::find(graph).unwrap_or_default();
        for task in &self.tasks {
            let (node, line) = (self.node(task), self.node(task).source.line);
            for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
                if reshard.steps.iter().any(ReshardStep::travels) {
                    note(self.node(&self.tasks[operand]), reshard.to(), node, &|| {
                        format!("an operand at {line}")
                    });
                }
            }
            if let Goal::Node(id) = task.target
                && task.life != Life::None
                && !is_local[id]
                && !matches!(node.op, Op::Input(_))
            {
                note(node, &task.choice.layout, node, &|| format!("the tensor made at {line}"));
            }
        }
        warnings
    }
}
