//! Chooses a layout for every tensor of the traced graph, and the reshards between them.

mod print;
pub(super) mod reshape;
mod rules;

use shardstep_sharding::{Choice, Costs, DEFAULT_SIZE, Layout, Mesh, Origin, Rule, Value, solve};

use crate::{
    Error, Result,
    graph::{Graph, NodeId, Op, Symbol},
};

/// What a task of a plan makes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Node(NodeId),
    /// This output of the graph, from its node.
    Output(usize),
}

/// One tensor to make, and how.
pub(super) struct Task {
    pub target: Target,
    /// The positions of earlier tasks.
    pub operands: Vec<usize>,
    pub choice: Choice,
}

/// A task for each node and each output.
pub(super) struct Plan<'a> {
    pub graph: &'a Graph,
    pub mesh: &'a Mesh,
    pub tasks: Vec<Task>,
    pub inputs: &'a [Layout],
    pub outputs: Vec<Layout>,
}

impl<'a> Plan<'a> {
    /// An output without a layout gets its input's if it updates one, and else any without a pending reduction.
    pub fn new(
        graph: &'a Graph,
        mesh: &'a Mesh,
        inputs: &'a [Layout],
        outputs: &[Option<Layout>],
    ) -> Result<Self> {
        if (inputs.len(), outputs.len()) != (graph.inputs.len(), graph.outputs.len()) {
            return Err(Error::internal("the layouts do not match the graph's inputs and outputs"));
        }
        let fixed =
            |output: usize| graph.outputs[output].updates.map(|i| &inputs[i]).or(outputs[output].as_ref());
        let targets = targets(graph);
        let mut positions = vec![0; graph.nodes.len()];
        let mut values = Vec::new();
        for &target in &targets {
            let id = target.node(graph);
            let node = &graph.nodes[id];
            let (origin, operands) = match (target, &node.op) {
                (Target::Node(_), Op::Input(input)) => (Origin::Fixed(inputs[*input].clone()), &[][..]),
                (Target::Node(_), _) => (Origin::Computed(rules::rule(graph, node, mesh)?), &node.inputs[..]),
                (Target::Output(output), _) => match fixed(output) {
                    Some(layout) => (Origin::Fixed(layout.clone()), &[id][..]),
                    None => (Origin::Computed(Rule::elementwise(1, node.shape.len())), &[id][..]),
                },
            };
            let operands = operands.iter().map(|&operand| positions[operand]).collect();
            if let Target::Node(_) = target {
                positions[id] = values.len();
            }
            values.push(Value {
                origin,
                operands,
                shape: node.shape.clone(),
                element_bytes: node.dtype.bytes(),
            });
        }
        let costs = Costs::new(mesh, graph.symbols.iter().map(priced_size).collect());
        let choices = solve(&values, mesh, &costs).choices;
        let mut plan =
            Plan { graph, mesh, tasks: Vec::new(), inputs, outputs: vec![Layout::default(); outputs.len()] };
        for ((target, value), choice) in targets.into_iter().zip(values).zip(choices) {
            if let Target::Output(output) = target {
                plan.outputs[output] = fixed(output).unwrap_or(&choice.layout).clone();
            }
            plan.tasks.push(Task { target, operands: value.operands, choice });
        }
        Ok(plan)
    }
}

impl Target {
    /// The node whose value this is.
    pub fn node(self, graph: &Graph) -> NodeId {
        match self {
            Target::Node(id) => id,
            Target::Output(output) => graph.outputs[output].node,
        }
    }
}

/// The nodes, each followed at once by the outputs that it is. If outputs came last, the search
/// would carry the unpaid reshards of every layer's cache to the end.
fn targets(graph: &Graph) -> Vec<Target> {
    let mut targets: Vec<_> = (0..graph.nodes.len()).map(Target::Node).collect();
    targets.extend((0..graph.outputs.len()).map(Target::Output));
    targets.sort_by_key(|target| target.node(graph));
    targets
}

fn priced_size(symbol: &Symbol) -> usize {
    symbol.hint.unwrap_or(DEFAULT_SIZE).min(symbol.max.unwrap_or(Symbol::UNBOUNDED)).max(symbol.min)
}
