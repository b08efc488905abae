//! Turns the traced graph into the graph that a rank runs on its shards.

mod builder;
mod custom;
mod keys;
mod moves;
mod ops;
mod packing;
mod probe;
mod reshard;
mod ring;
mod selection;
mod send;
mod sort;
mod transfer;

use std::{collections::HashMap, rc::Rc};

use rustc_hash::FxHashMap;
use shardstep_sharding::{Layout, Transfer};

use self::{builder::Builder, packing::Boxes, probe::Probes};
use super::plan::{Goal, ShardingPlan};
use crate::{
    error::Result,
    ir::{
        dag::{GraphOutput, Guard, NodeId},
        graph::{op::Op, scalar::MapOp},
        local::{LocalGraph, LocalNode, LocalOp},
        loops::LoopEdge,
        provenance::LoopId,
        results::{Arity, ResultGroups},
    },
    passes::instruments::Sightings,
};

/// An argument, such as a split weight, sets out this many matmuls before the one that needs it.
const PREFETCH: usize = 2;

/// The graph of `rank`. Apart from its transfers and rings, it serves every rank of a stage.
/// With `sightings`, it reports each op's result there.
pub(crate) fn partition(
    plan: &ShardingPlan,
    rank: usize,
    sightings: Option<&Sightings>,
) -> Result<LocalGraph> {
    let (module, graph) = (&plan.module, &plan.module.graph);
    let (mut inputs, mut outputs) =
        (graph.inputs.clone(), Vec::from_iter(graph.outputs.iter().copied().map(Some)));
    let probes = sightings.map(|sightings| Probes::new(module, rank, sightings)).transpose()?;
    let (nodes, shards, moved, packed, boxes) = Default::default();
    // The debug mode has all stages make the same calls on the host.
    let stage = module.stages.as_ref().filter(|_| probes.is_none()).map(|stages| stages.seat(rank).0);
    let mut shards =
        Shards { plan, rank, stage, nodes, guards: graph.guards.clone(), shards, moved, packed, boxes };
    for (position, operand) in order(plan, if probes.is_some() { 0 } else { PREFETCH }) {
        if let Some(operand) = operand {
            shards.prepare(position, operand);
            continue;
        }
        if shards.is_foreign(position) && !shards.sends(position) {
            (0..plan.tasks[position].operands.len()).for_each(|operand| shards.prepare(position, operand));
            continue;
        }
        for (position, local) in shards.task(position)? {
            let task = &plan.tasks[position];
            if let (Some(probes), Goal::Node(id)) = (&probes, task.target) {
                probes.add(&mut shards.builder(position), id, local, &task.choice.layout);
            }
            match (task.target, &plan.node(task).op) {
                (Goal::Output(output), _) => outputs[output] = shards.output(position, output, local),
                (_, &Op::Input(input)) => inputs[input].0 = shards.input(position, input, local),
                _ => {}
            }
        }
    }
    let (outputs, symbols) = (outputs.into_iter().flatten().collect(), graph.symbols.clone());
    let mut graph = LocalGraph {
        nodes: shards.nodes,
        inputs,
        outputs,
        symbols,
        guards: shards.guards,
        scopes: Vec::new(),
        loops: graph.loops.clone(),
    };
    // This leaves a stage its own work.
    if module.stages.is_some() {
        graph.prune();
    }
    Ok(graph)
}

/// The order of the work, which is the same on all ranks: whole tasks, and reshards of one operand of a task.
/// Views, casts and reshards of arguments come `lead` matmuls early, so that their collectives can overlap those.
fn order(plan: &ShardingPlan, lead: usize) -> Vec<(usize, Option<usize>)> {
    let (mut is_early, mut matmuls, mut work) = (Vec::new(), Vec::new(), Vec::new());
    // Nothing moves ahead of the op that sets a size, as it may have that size, nor into another micro-batch's turn.
    let mut earliest = 0;
    for (position, task) in plan.tasks.iter().enumerate() {
        let op = Some(&plan.node(task).op).filter(|_| matches!(task.target, Goal::Node(_)));
        let is_form = matches!(
            op,
            Some(
                Op::Input(_)
                    | Op::Arrange(_)
                    | Op::Reshape
                    | Op::Slice { .. }
                    | Op::Map(MapOp::Cast)
                    | Op::Like
            )
        );
        is_early.push(is_form && task.operands.iter().all(|&operand| is_early[operand]));
        let early =
            if lead == 0 { position } else { matmuls.len().checked_sub(lead).map_or(0, |at| matmuls[at]) };
        let early = early.max(earliest);
        let moves = (0..task.operands.len())
            .filter(|&at| is_early[task.operands[at]] && !task.choice.operands[at].steps.is_empty());
        work.extend(moves.map(|at| ((early, false), position, Some(at))));
        work.push((if is_early[position] { (early, false) } else { (position, true) }, position, None));
        match op {
            Some(Op::Contract(_) | Op::Grouped(..)) => matmuls.push(position),
            Some(Op::SetSize(_) | Op::Selection | Op::Loop(LoopEdge::Pause)) => earliest = position + 1,
            _ => {}
        }
    }
    work.sort_by_key(|(time, ..)| *time);
    work.into_iter().map(|(_, position, operand)| (position, operand)).collect()
}

/// The rank graph so far.
struct Shards<'a> {
    plan: &'a ShardingPlan,
    rank: usize,
    /// If given, the work of other stages is left out.
    stage: Option<usize>,
    nodes: Vec<LocalNode>,
    guards: Vec<Guard>,
    /// The node that holds a task's tensor in a layout.
    shards: FxHashMap<(usize, &'a Layout), NodeId>,
    /// The operands that have been resharded, by their task and their position in it.
    moved: FxHashMap<(usize, usize), NodeId>,
    packed: HashMap<(NodeId, Option<LoopId>), NodeId>,
    boxes: HashMap<Transfer, Rc<Boxes>>,
}

impl Shards<'_> {
    fn builder(&mut self, position: usize) -> Builder<'_> {
        let (plan, module) = (self.plan, &self.plan.module);
        let seat = module.stages.as_deref().map(|stages| (stages, stages.seat(self.rank)));
        Builder {
            nodes: &mut self.nodes,
            guards: &mut self.guards,
            mesh: &module.mesh,
            rank: seat.map_or(self.rank, |(_, (_, rank))| rank),
            stage: seat.map(|(stages, (stage, _))| (stages, stage)),
            packed: &mut self.packed,
            boxes: &mut self.boxes,
            target: &module.target,
            symbols: &module.graph.symbols,
            sizes: &plan.sizes,
            rules: &module.options.rules,
            source: plan.node(&plan.tasks[position]).source.clone(),
        }
    }

    /// Whether a task makes its tensor on another stage. Zeros stand for such a tensor, and reach no result.
    fn is_foreign(&self, position: usize) -> bool {
        let home = self.plan.module.stages.as_ref().and_then(|stages| *stages.nodes.get(position)?);
        let is_input = || matches!(self.plan.module.graph.nodes[position].op, Op::Input(_));
        self.stage.zip(home).is_some_and(|(own, home)| own != home) && !is_input()
    }

    fn sends(&self, position: usize) -> bool {
        matches!(self.plan.node(&self.plan.tasks[position]).op, Op::SendRecv { from, .. } if Some(from) == self.stage)
    }

    /// Reshards operand `at` of a task. Even if the task is foreign, a later one may start from that layout.
    fn prepare(&mut self, position: usize, at: usize) {
        if !self.is_foreign(self.plan.tasks[position].operands[at]) {
            self.operand(position, at);
        }
    }

    /// The node of an input. Where that has no memory, `local` becomes zeros, which reach no result.
    fn input(&mut self, position: usize, input: usize, local: NodeId) -> NodeId {
        let LocalNode { shape, dtype, .. } = self.nodes[local].clone();
        if !self.plan.inputs[input].is_absent(shape.len(), self.plan.module.whole_mesh(), self.rank) {
            return local;
        }
        let mut builder = self.builder(position);
        builder.full(0, shape, dtype);
        builder.nodes.swap_remove(local);
        builder.push(LocalOp::Input(input), &[], vec![0.into()], dtype)
    }

    /// The output whose value is `local`. Of one that lies elsewhere, this rank makes only what other ranks need.
    fn output(&mut self, position: usize, output: usize, local: NodeId) -> Option<GraphOutput> {
        let (module, layout) = (&self.plan.module, &self.plan.outputs[output]);
        let (updates, dims, dtype) =
            (module.graph.outputs[output].updates, self.nodes[local].shape.len(), self.nodes[local].dtype);
        let node = if module.stages.as_ref().is_some_and(|stages| stages.is_elsewhere(layout, self.rank)) {
            updates.is_none().then(|| self.builder(position).full(0, vec![0.into()], dtype))?
        } else if layout.is_absent(dims, module.whole_mesh(), self.rank) {
            self.builder(position).nothing_of(local).0
        } else {
            local
        };
        Some(GraphOutput { node, updates })
    }

    /// Operand `at` of a task, in the layout that the task needs.
    fn operand(&mut self, position: usize, at: usize) -> NodeId {
        if let Some(&local) = self.moved.get(&(position, at)) {
            return local;
        }
        let (plan, task) = (self.plan, &self.plan.tasks[position]);
        let (operand, reshard) = (task.operands[at], &task.choice.operands[at]);
        let made = plan.node(&plan.tasks[operand]);
        if self.is_foreign(operand) {
            return self.builder(position).full(
                0,
                reshard.to().local_shape(&made.shape, &plan.module.mesh),
                made.dtype,
            );
        }
        let mut local = self.shards[&(operand, &reshard.from)];
        for step in &reshard.steps {
            // A value is moved as often as it is made, so one from before a loop is moved only once.
            let mut builder = self.builder(position);
            builder.source.within = made.source.within;
            local = builder.reshard(local, &made.shape, step);
            self.shards.entry((operand, &step.to)).or_insert(local);
            self.moved.insert((position, at), local);
        }
        local
    }

    /// Runs a task. Gives the tasks whose tensors that makes, each with its node. A producer makes those of its
    /// projections.
    fn task(&mut self, position: usize) -> Result<Vec<(usize, NodeId)>> {
        let (plan, task) = (self.plan, &self.plan.tasks[position]);
        let shard = |(at, &operand): (usize, &usize)| ops::Shard {
            local: self.operand(position, at),
            shape: &plan.node(&plan.tasks[operand]).shape,
            layout: task.choice.operands[at].to(),
        };
        let mut operands: Vec<_> = task.operands.iter().enumerate().map(shard).collect();
        if let (Goal::Node(_), Op::Loop(LoopEdge::Exit { .. })) = (task.target, &plan.node(task).op) {
            let enter = plan.node(task).inputs[1];
            operands.push(ops::Shard { local: self.shards[&(enter, &task.choice.layout)], ..operands[0] });
        }
        let made = match task.target {
            Goal::Node(_) if plan.node(task).op.picks().is_some() => Vec::new(),
            Goal::Node(id) => {
                let locals = self.builder(position).results(plan.node(task), &task.choice, &operands)?;
                plan.module.graph.nodes.results(id).map(|(at, result)| (result, locals[at])).collect()
            }
            Goal::Output(_) => vec![(position, operands[0].local)],
        };
        self.shards.extend(made.iter().map(|&(at, local)| ((at, &plan.tasks[at].choice.layout), local)));
        Ok(made)
    }
}
