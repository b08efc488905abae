//! Chooses a layout for every tensor of the traced graph, and the reshards between them.

mod accumulate;
mod cache;
mod inherit;
mod linearity;
mod rules;

use std::rc::Rc;

use shardstep_sharding::{
    Choice, Cost, Costs, Crossover, Layout, Life, Origin, Pin, Rule, SizeRange, Value, trips,
};

use self::cache::PlanQuery;
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{
            Graph, Node, locality,
            op::{Op, Relabel},
        },
        loops::LoopEdge,
        provenance::LoopId,
        results::Arity,
    },
    passes::{global::ragged, module::Module, options::Solution},
};

/// What a task of a plan makes.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    Node(NodeId),
    /// This output of the graph, from its node.
    Output(usize),
}

/// One tensor to make, and how.
pub(crate) struct Task {
    pub target: Goal,
    /// The positions of earlier tasks. A projection has none, as nothing moves between its producer and it.
    pub operands: Vec<usize>,
    pub life: Life,
    pub choice: Choice,
}

/// A task for each node and each output.
pub(crate) struct ShardingPlan {
    pub module: Rc<Module>,
    pub tasks: Vec<Task>,
    pub inputs: Vec<Layout>,
    pub outputs: Vec<Layout>,
    /// The unbacked sizes at which `cost` holds.
    pub sizes: Vec<usize>,
    pub cost: Cost,
    pub crossover: Option<Crossover>,
}

/// A graph as the solver takes it.
pub(crate) struct Planner {
    module: Rc<Module>,
    /// One for each node, and then one for each output.
    values: Vec<Value>,
}

impl Planner {
    pub fn new(owned: Module) -> Result<Self> {
        let (module, graph) = (&owned, &*owned.graph);
        let is_local = locality::find(graph)?;
        rules::check_extra_rules(module)?;
        let mut values = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            let (origin, life) = match &node.op {
                Op::Input(input) => (input_origin(module, *input, node), Life::Long),
                Op::Relabel { from, to, .. } => {
                    (Origin::Fixed { operand: from.clone(), result: to.clone() }, Life::None)
                }
                &Op::Projection(result) => {
                    (Origin::Projection { producer: node.inputs[0], result }, Life::Short)
                }
                Op::Like => (like(module, node.inputs[1]), Life::None),
                Op::Loop(LoopEdge::Exit { .. }) => (Origin::Like(node.inputs[1]), Life::None),
                Op::Host(_) | Op::SetSize(_) | Op::Loop(LoopEdge::Pause) => {
                    (Origin::at(Layout::default()), Life::Short)
                }
                _ if is_local[id] => (Origin::at(Layout::default()), Life::Short),
                _ => (Origin::Computed(rules::rules(module, node)?), life(&node.op)),
            };
            let operands = match node.op {
                Op::Projection(_) => &[],
                Op::Loop(LoopEdge::Exit { .. }) => &node.inputs[..1],
                _ => node.operands(),
            };
            values.push(value(graph, node, origin, operands.to_vec(), life));
        }
        mark_saved(graph, &mut values);
        let lasting = inherit::pin_lasting_splits(module, &mut values)?;
        let sums = accumulate::defer_reductions(module, &mut values)?;
        inherit::pin_updates(graph, &module.mesh, &sums, &mut values);
        if module.target.costs.links.iter().any(|link| link.latency > 0) {
            inherit::pin_splits(graph, &mut values);
        }
        for (position, output) in graph.outputs.iter().enumerate() {
            let node = &graph.nodes[output.node];
            let is_bound_lookup =
                matches!(node.op, Op::Take { .. }) && lasting[output.node].shards().next().is_some();
            let origin = match (output.updates, given_output(module, position)) {
                (_, Some(layout)) => Origin::at(layout.clone()),
                (Some(input), None) => Origin::Like(graph.inputs[input].0),
                (None, None) if is_bound_lookup => split_as(&lasting[output.node], node, 1),
                (None, None) => Origin::Result { may_be_partial: module.options.keep_pending },
            };
            let life = if output.updates.is_some() { Life::None } else { Life::Long };
            values.push(value(graph, node, origin, vec![output.node], life));
        }
        Ok(Planner { module: Rc::new(owned), values })
    }

    /// The best plan, if each byte that a rank holds is charged `held_byte`.
    pub fn solve(&self, held_byte: Cost) -> ShardingPlan {
        let (Module { graph, mesh, .. }, costs) = (&*self.module, &self.module.target.costs);
        let range = |(id, symbol)| match graph.is_counter(id) {
            true => SizeRange { min: 0, max: Some(0), hint: None, is_divisible: false },
            false => ragged::priced_range(symbol, id, mesh),
        };
        let ranges: Vec<_> = graph.symbols.iter().enumerate().map(range).collect();
        let costs = Costs { held_byte, ..costs.clone() };
        self.adopt(PlanQuery { values: &self.values, mesh, costs: &costs, ranges: &ranges }.solve())
    }

    /// The plan that makes the choices of `solved`.
    pub fn adopt(&self, solved: shardstep_sharding::SolvedPlan) -> ShardingPlan {
        let (module, graph) = (&self.module, &self.module.graph);
        let chosen = |task: usize| solved.choices[task].layout.clone();
        let input = |(input, &(node, _)): (usize, &(NodeId, String))| match module.parameters[input].is_open {
            true => chosen(node),
            false => module.parameters[input].layout.clone(),
        };
        let output = |output| {
            given_output(module, output).map_or_else(|| chosen(graph.nodes.len() + output), Layout::clone)
        };
        let (mut inputs, mut outputs): (Vec<_>, Vec<_>) = (
            graph.inputs.iter().enumerate().map(input).collect(),
            (0..graph.outputs.len()).map(output).collect(),
        );
        if let Some(stages) = &module.stages {
            for (layout, &stage) in
                inputs.iter_mut().zip(&stages.inputs).chain(outputs.iter_mut().zip(&stages.outputs))
            {
                *layout = stages.confine(std::mem::take(layout), stage);
            }
        }
        let targets =
            (0..graph.nodes.len()).map(Goal::Node).chain((0..graph.outputs.len()).map(Goal::Output));
        let tasks = targets.zip(&self.values).zip(solved.choices);
        let tasks = tasks.map(|((target, value), choice)| Task {
            target,
            operands: value.operands.clone(),
            life: value.life,
            choice,
        });
        ShardingPlan {
            module: module.clone(),
            tasks: tasks.collect(),
            inputs,
            outputs,
            sizes: solved.sizes,
            cost: solved.cost,
            crossover: solved.crossover.filter(|_| module.is_divisible()),
        }
    }
}

impl ShardingPlan {
    /// What a later compilation needs in order to follow this plan, which is for a form of `original`.
    pub fn into_solution(self, original: &Module) -> Solution {
        let choices = self.tasks.into_iter().map(|task| task.choice).collect();
        let solved = shardstep_sharding::SolvedPlan {
            choices,
            sizes: self.sizes,
            cost: self.cost,
            crossover: self.crossover,
        };
        Solution {
            digest: original.digest(),
            form: self.module.digest(),
            recomputation: self.module.recomputation,
            mesh: original.mesh.clone(),
            inputs: self.inputs,
            solved,
        }
    }

    /// How often the body of the loop `within` is priced as running.
    pub fn trips(&self, within: Option<LoopId>) -> Cost {
        trips(&self.module.graph.lengths_around(within), &self.sizes)
    }

    /// The node whose value a task makes.
    pub fn node(&self, task: &Task) -> &Node {
        let graph = &self.module.graph;
        &graph.nodes[match task.target {
            Goal::Node(id) => id,
            Goal::Output(output) => graph.outputs[output].node,
        }]
    }
}

fn value(graph: &Graph, node: &Node, origin: Origin, operands: Vec<usize>, life: Life) -> Value {
    let (shape, element_bytes) = (node.shape.clone(), node.dtype.bytes());
    Value {
        origin,
        operands,
        shape,
        element_bytes,
        life,
        is_backward: node.source.is_backward(),
        loops: graph.lengths_around(node.source.within),
    }
}

fn life(op: &Op) -> Life {
    match op {
        Op::Const(_) | Op::Size(_) | Op::Iota | Op::Arrange(_) | Op::Reshape | Op::Slice { .. } => Life::None,
        Op::Place { .. } | Op::Update { .. } | Op::Shifted(_) | Op::Flip { .. } | Op::Windows(_) => {
            Life::None
        }
        _ if op.is_producer() => Life::None,
        _ => Life::Short,
    }
}

/// Gives a long life to the values that a backward pass reads from before it, as all of them are held at once.
fn mark_saved(graph: &Graph, values: &mut [Value]) {
    let mut is_saved = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        match values[id].life {
            Life::Short if is_saved[id] => values[id].life = Life::Long,
            Life::None if is_saved[id] => {
                values[id].operands.iter().for_each(|&operand| is_saved[operand] = true)
            }
            _ => {}
        }
        for &operand in values[id].operands.iter().filter(|_| node.source.is_backward()) {
            is_saved[operand] |= graph.nodes[operand].source.phase < node.source.phase;
        }
    }
}

/// An open input keeps the splits that it has, and the planner decides its other axes.
fn input_origin(module: &Module, input: usize, node: &Node) -> Origin {
    let layout = &module.parameters[input].layout;
    if !module.parameters[input].is_open {
        return Origin::at(layout.clone());
    }
    split_as(layout, node, 0)
}

/// The origin of a copy of `node`, from so many `operands`, that has at least the splits of `layout`.
fn split_as(layout: &Layout, node: &Node, operands: usize) -> Origin {
    let pins = layout.shards().map(|(dim, axis)| Pin { axis, factor: Some(dim) });
    Origin::Computed(vec![Rule { pins: pins.collect(), ..Rule::elementwise(operands, node.shape.len()) }])
}

/// The origin of a value that lies as the node `argument` does.
fn like(module: &Module, argument: NodeId) -> Origin {
    settled_layout(module, argument).map_or(Origin::Like(argument), |layout| Origin::at(layout.completed()))
}

/// The layout of the node `argument`, unless the planner chooses it.
fn settled_layout(module: &Module, argument: NodeId) -> Option<&Layout> {
    match module.graph.nodes[argument].op {
        Op::Input(input) if !module.parameters[input].is_open => Some(&module.parameters[input].layout),
        _ => None,
    }
}

/// The layout that an output must have: the caller's, that of the input it updates or lies like, or that of a
/// `place`.
fn given_output(module: &Module, position: usize) -> Option<&Layout> {
    let output = module.graph.outputs[position];
    let node = &module.graph.nodes[output.node];
    match (output.updates, &node.op) {
        (Some(input), _) => settled_layout(module, module.graph.inputs[input].0),
        _ if position < module.results.len() => Some(&module.results[position]),
        (None, Op::Relabel { to, kind: Relabel::Place, .. }) => Some(to),
        (None, Op::Like) => {
            settled_layout(module, node.inputs[1]).filter(|layout| layout.partial().is_none())
        }
        _ => None,
    }
}
