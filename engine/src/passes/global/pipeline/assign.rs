//! Says on which stage, and at which moment of the schedule, each node is computed.

use std::cmp::Reverse;

use super::{
    cuts::Cuts,
    schedule::{Schedule, Slot},
};
use crate::{
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op, scalar::MapOp},
        local::volume,
        loops::LoopEdge,
        results::Arity,
    },
    passes::{global::forward::Kind, module::Module},
};

/// The moment after the whole schedule.
pub(super) const LAST: usize = usize::MAX;

/// Where and when a node is computed.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    /// `None` if each stage that needs the node computes it.
    pub chunk: Option<usize>,
    /// Without a chunk, the earliest that can be.
    pub moment: usize,
    /// The moment from which other stages may have it.
    pub sent: usize,
}

pub(super) struct Homes<'a> {
    pub nodes: Vec<Home>,
    kinds: &'a [Kind],
    cuts: &'a Cuts,
    stages: usize,
}

impl<'a> Homes<'a> {
    pub fn new(graph: &Graph, kinds: &'a [Kind], cuts: &'a Cuts, schedule: &Schedule) -> Self {
        let mut homes =
            Homes { nodes: Vec::with_capacity(graph.nodes.len()), kinds, cuts, stages: schedule.stages };
        let (ends, mut members) = (graph.loop_ends(), vec![Vec::new(); graph.loops.len()]);
        for (id, (node, kind)) in graph.nodes.iter().zip(kinds).enumerate() {
            let is_repeated = graph.loop_of(node).is_some_and(|of| graph.loops[of].holds_backward);
            let slot = |chunk: Option<usize>| {
                let (is_backward, micro_batch) = (node.source.is_backward(), node.source.phase.micro_batch);
                let moments =
                    chunk.and_then(|chunk| schedule.moments(Slot { is_backward, micro_batch, chunk }));
                let [moment, sent] = moments.unwrap_or([LAST; 2]);
                Home { chunk, moment, sent }
            };
            let of_call = |call: usize| cuts.calls.get(&call).copied();
            let home = match kind {
                _ if matches!(node.op, Op::Host(_)) => slot(None),
                _ if node.op.picks().is_some() => homes.nodes[node.inputs[0]],
                // What is carried from one micro-batch to the next lies where it is updated.
                _ if is_repeated && node.op == Op::Loop(LoopEdge::Enter) => Home::default(),
                _ if is_repeated && matches!(node.op, Op::Loop(_)) => {
                    Home { chunk: homes.nodes[node.inputs[0]].chunk, moment: LAST, sent: LAST }
                }
                Kind::Update if is_repeated => {
                    Home { chunk: homes.largest(graph, node), moment: 0, sent: LAST }
                }
                Kind::Free | Kind::Weight(_) => Home::default(),
                Kind::Forward => slot(of_call(node.source.call)),
                Kind::Backward => {
                    slot(node.source.forward.and_then(of_call).or_else(|| homes.largest(graph, node)))
                }
                Kind::Update => homes.of_update(graph, node),
            };
            homes.nodes.push(homes.after_operands(home, node));
            if let Some(of) = graph.loop_in_pass(node) {
                members[of].push(id);
                if ends[of] == Some(id) {
                    homes.unite(graph, &members[of]);
                }
            }
        }
        homes
    }

    /// Gives all `members` of a loop the home of the first that has a chunk.
    fn unite(&mut self, graph: &Graph, members: &[NodeId]) {
        let housed = members.iter().map(|&id| self.nodes[id]).find(|home| home.chunk.is_some());
        let first = housed.unwrap_or(Home { chunk: Some(0), ..Home::default() });
        members.iter().for_each(|&id| self.nodes[id] = first);
        let home = members.iter().fold(first, |home, &id| self.after_operands(home, &graph.nodes[id]));
        members.iter().for_each(|&id| self.nodes[id] = home);
    }

    pub fn stage(&self, id: NodeId) -> Option<usize> {
        self.nodes[id].chunk.map(|chunk| chunk % self.stages)
    }

    /// The chunk of the largest operand that has one. Of several, it is the earliest, which holds a shared weight.
    fn largest(&self, graph: &Graph, node: &Node) -> Option<usize> {
        let weighed = |&id: &NodeId| Some((Reverse(volume(&graph.nodes[id].shape)), self.nodes[id].chunk?));
        node.operands().iter().filter_map(weighed).min().map(|(_, chunk)| chunk)
    }

    /// What is larger than its operands is made where it is needed. A sum within a stage ends as early as it can.
    fn of_update(&self, graph: &Graph, node: &Node) -> Home {
        let housed = node.operands().iter().filter(|&&id| self.nodes[id].chunk.is_some());
        let given = housed.map(|&id| volume(&graph.nodes[id].shape)).fold(0, usize::saturating_add);
        let chunk = self.largest(graph, node).filter(|_| given >= volume(&node.shape));
        let is_near = |&id: &NodeId| chunk.is_some_and(|chunk| self.stage(id) == Some(chunk % self.stages));
        match node.op == Op::Map(MapOp::Add) && node.operands().iter().all(is_near) {
            true => Home { chunk, moment: 0, sent: LAST },
            false => Home { chunk, moment: LAST, sent: LAST },
        }
    }

    /// `home`, or later if the node would otherwise precede what it reads.
    fn after_operands(&self, home: Home, node: &Node) -> Home {
        let stage = home.chunk.map(|chunk| chunk % self.stages);
        let ready =
            |&id: &NodeId| if self.stage(id) == stage { self.nodes[id].moment } else { self.nodes[id].sent };
        let moment = node.operands().iter().map(ready).fold(home.moment, usize::max);
        Home { moment, sent: home.sent.max(moment), ..home }
    }

    /// The stage of each input, of which some are already `placed`, and of each output.
    ///
    /// An input that a plan may place goes where a forward pass first uses it, or else where its new value is made.
    pub fn of_inputs_and_outputs(
        &self,
        module: &Module,
        placed: &[Option<usize>],
        keeps_results: bool,
    ) -> (Vec<Option<usize>>, Vec<Option<usize>>) {
        let (graph, kinds) = (&module.graph, self.kinds);
        let mut chosen: Vec<_> = self.cuts.inputs.iter().map(|chunk| Some((*chunk)? % self.stages)).collect();
        for output in &graph.outputs {
            output
                .updates
                .into_iter()
                .for_each(|input| chosen[input] = chosen[input].or(self.stage(output.node)));
        }
        let may_place =
            |input: usize| module.parameters[input].is_empty && kinds[graph.inputs[input].0] != Kind::Free;
        let inputs: Vec<_> =
            (0..placed.len()).map(|at| placed[at].or(chosen[at].filter(|_| may_place(at)))).collect();
        let outputs = graph.outputs.iter().map(|output| {
            let node = &graph.nodes[output.node];
            let model = (node.op == Op::Like).then(|| &graph.nodes[node.inputs[1]].op);
            match (output.updates, model) {
                (Some(input), _) | (None, Some(&Op::Input(input))) => inputs[input],
                _ => self.stage(output.node).filter(|_| keeps_results),
            }
        });
        let outputs = outputs.collect();
        (inputs, outputs)
    }
}
