//! Turns the traced graph into the graph that a rank runs on its shards.

mod builder;
mod custom;
mod moves;
mod ops;
mod probe;
mod reshard;
mod transfer;

use builder::Builder;
use probe::Probes;
pub(crate) use probe::{Sighting, Sightings};
use rustc_hash::FxHashMap;

use super::{
    local::LocalGraph,
    plan::{Plan, Target},
};
use crate::{Result, graph::Op};

/// The graph of `rank`. Apart from its transfers, it serves every rank.
/// With `sightings`, it reports each op's result there.
pub(super) fn partition(plan: &Plan, rank: usize, sightings: Option<&Sightings>) -> Result<LocalGraph> {
    let (graph, request) = (plan.request.graph, plan.request);
    let (mut nodes, mut inputs, mut outputs) = (Vec::new(), graph.inputs.clone(), graph.outputs.clone());
    let mut guards = graph.guards.clone();
    let probes = sightings.map(|sightings| Probes::new(graph, sightings)).transpose()?;
    // The local node that holds a task's tensor in a layout.
    let mut shards = FxHashMap::default();
    for (position, task) in plan.tasks.iter().enumerate() {
        let node = plan.node(task);
        let mut builder = Builder {
            nodes: &mut nodes,
            guards: &mut guards,
            mesh: request.mesh,
            rank,
            loses_nan: request.loses_nan,
            symbols: &graph.symbols,
            sizes: &plan.sizes,
            rules: &request.options.rules,
            source: &node.source,
        };
        let mut operands = Vec::new();
        for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
            let shape = &plan.node(&plan.tasks[operand]).shape;
            let mut local = shards[&(operand, &reshard.from)];
            for step in &reshard.steps {
                local = builder.reshard(local, shape, step);
                shards.entry((operand, &step.to)).or_insert(local);
            }
            operands.push(ops::Shard { local, shape, layout: reshard.to() });
        }
        let local = match task.target {
            Target::Node(_) => builder.op(node, &task.choice, &operands)?,
            Target::Output(_) => operands[0].local,
        };
        if let (Some(probes), Target::Node(id)) = (&probes, task.target) {
            probes.add(&mut builder, id, local, &task.choice.layout);
        }
        match (task.target, &node.op) {
            (Target::Output(output), _) => outputs[output].node = local,
            (_, Op::Input(input)) => inputs[*input].0 = local,
            _ => {}
        }
        shards.insert((position, &task.choice.layout), local);
    }
    Ok(LocalGraph { nodes, inputs, outputs, symbols: graph.symbols.clone(), guards })
}
