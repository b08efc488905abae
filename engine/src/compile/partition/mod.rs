//! Turns the traced graph into the graph that every rank runs on its shards.

mod builder;
mod ops;
mod reshard;

use std::collections::HashMap;

use builder::Builder;
use shardstep_sharding::{Layout, Mesh};

use super::{
    local::LocalGraph,
    plan::{Plan, Target},
};
use crate::{
    Result,
    graph::{Graph, Op},
};

/// The rank graph, and the choices behind it.
pub(crate) struct Partitioned {
    pub graph: LocalGraph,
    /// The layout of each output.
    pub layouts: Vec<Layout>,
    /// The printed plan.
    pub plan: String,
}

/// Places every tensor of `graph`, given the layouts of its inputs and of some of its outputs.
pub(crate) fn partition(
    graph: &Graph,
    mesh: &Mesh,
    inputs: &[Layout],
    outputs: &[Option<Layout>],
) -> Result<Partitioned> {
    let plan = Plan::new(graph, mesh, inputs, outputs)?;
    Ok(Partitioned { graph: lower(&plan), plan: plan.to_string(), layouts: plan.outputs })
}

fn lower(plan: &Plan) -> LocalGraph {
    let graph = plan.graph;
    let (mut nodes, mut inputs, mut outputs) = (Vec::new(), graph.inputs.clone(), graph.outputs.clone());
    // The local node that holds a task's tensor in a layout.
    let mut shards = HashMap::new();
    for (position, task) in plan.tasks.iter().enumerate() {
        let node = &graph.nodes[task.target.node(graph)];
        let mut builder = Builder { nodes: &mut nodes, mesh: plan.mesh, source: &node.source };
        let mut operands = Vec::new();
        for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
            let shape = &graph.nodes[plan.tasks[operand].target.node(graph)].shape;
            let layout = reshard.steps.last().map_or(&reshard.from, |step| &step.to);
            let start = shards[&(operand, &reshard.from)];
            let travel =
                || reshard.steps.iter().fold(start, |local, step| builder.reshard(local, shape, step));
            let local = *shards.entry((operand, layout)).or_insert_with(travel);
            operands.push(ops::Shard { local, shape, layout });
        }
        let local = match task.target {
            Target::Node(_) => builder.op(node, &task.choice.layout, &operands),
            Target::Output(_) => operands[0].local,
        };
        match (task.target, &node.op) {
            (Target::Output(output), _) => outputs[output].node = local,
            (_, Op::Input(input)) => inputs[*input].0 = local,
            _ => {}
        }
        shards.insert((position, &task.choice.layout), local);
    }
    LocalGraph { nodes, inputs, outputs, symbols: graph.symbols.clone(), guards: graph.guards.clone() }
}
