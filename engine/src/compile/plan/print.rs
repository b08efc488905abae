//! The printed plan: a line for the mesh, for each input, for each collective and for each output.
//!
//! ```text
//! mesh tp=2
//! input x: f32[rows, 8], replicated
//! input down: f32[32, 8], dim 0 over tp
//! all-reduce over tp: 32*rows bytes, in mlp at src/main.rs:7:9
//! output 0: f32[rows, 8], replicated
//! ```
//!
//! The bytes are those that the rank with the largest shard passes in. A collective that moves an input
//! ends with `, moves input` and the path.

use std::fmt;

use shardstep_sharding::{Expr, Layout, Move, Step};

use super::{Plan, Task};
use crate::graph::{MapOp, Node, Op};

impl Plan<'_> {
    fn node(&self, task: &Task) -> &Node {
        &self.graph.nodes[task.target.node(self.graph)]
    }

    fn size(&self, size: &Expr) -> String {
        size.render(&|var| self.graph.symbols[var.id].name.clone())
    }

    fn tensor(&self, node: &Node, layout: &Layout) -> String {
        let shape: Vec<_> = node.shape.iter().map(|size| self.size(size)).collect();
        format!("{}[{}], {}", node.dtype, shape.join(", "), layout.describe(self.mesh))
    }

    /// The line for `step`, which moves `operand` for the sake of `user`.
    fn collective(&self, step: &Step, operand: &Task, user: &Task) -> Option<String> {
        let (kind, node) = (step.action.collective()?, self.node(operand));
        let bytes = self.size(&(step.elements(&node.shape, self.mesh) * node.dtype.bytes()));
        let reduces = matches!(step.action, Move::AllReduce(_) | Move::ReduceScatter(..));
        let source = &self.node(if reduces { self.start_of_reduction(operand) } else { user }).source;
        let scope = if source.scope.is_empty() { String::new() } else { format!("in {} ", source.scope) };
        let moves = self.input_behind(node).map(|path| format!(", moves input {path}")).unwrap_or_default();
        Some(format!(
            "{kind} over {}: {bytes} bytes, {scope}at {}{moves}",
            self.mesh.describe(&step.axes),
            source.line
        ))
    }

    /// The latest op that left a reduction pending in `task`, other than by passing one on.
    fn start_of_reduction<'t>(&'t self, mut task: &'t Task) -> &'t Task {
        loop {
            let mut operands = task.operands.iter().zip(&task.choice.operands);
            let passed_on =
                operands.rfind(|(_, reshard)| reshard.steps.is_empty() && reshard.from.pending().is_some());
            match passed_on {
                Some((&operand, _)) => task = &self.tasks[operand],
                None => return task,
            }
        }
    }

    /// The path of the input that `node` is, or is a view, a cast or an update of.
    fn input_behind<'t>(&'t self, mut node: &'t Node) -> Option<&'t str> {
        loop {
            match node.op {
                Op::Input(input) => return Some(&self.graph.inputs[input].1),
                Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => {}
                Op::Update { .. } | Op::Map(MapOp::Cast) => {}
                _ => return None,
            }
            node = &self.graph.nodes[node.inputs[0]];
        }
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "mesh {}", self.mesh)?;
        for ((node, path), layout) in self.graph.inputs.iter().zip(self.inputs) {
            writeln!(f, "input {path}: {}", self.tensor(&self.graph.nodes[*node], layout))?;
        }
        for task in &self.tasks {
            for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
                let mut lines =
                    reshard.steps.iter().filter_map(|step| self.collective(step, &self.tasks[operand], task));
                lines.try_for_each(|line| writeln!(f, "{line}"))?;
            }
        }
        for (position, (output, layout)) in self.graph.outputs.iter().zip(&self.outputs).enumerate() {
            let updates = output.updates.map(|input| format!(", updates {}", self.graph.inputs[input].1));
            let tensor = self.tensor(&self.graph.nodes[output.node], layout);
            writeln!(f, "output {position}: {tensor}{}", updates.unwrap_or_default())?;
        }
        Ok(())
    }
}
