//! Makes the body of each loop a graph of its own, so that it is fused and given its memory once.

use rustc_hash::FxHashMap;
use shardstep_sharding::Expr;

use crate::{
    error::{Error, Result},
    ir::{
        dag::{GraphOutput, NodeId},
        local::{LocalGraph, LocalNode, LocalOp, Window, position},
        loops::LoopEdge,
        provenance::{LoopId, Provenance},
        results::PRODUCER_TYPE,
    },
};

/// Gives `flat` with a [`LocalOp::Outlined`] for each loop, and the body of each loop that runs.
///
/// A body's first inputs are the carried values, which its outputs update. If the loop has a condition, that is the first.
pub(crate) fn outline(mut flat: LocalGraph) -> Result<(LocalGraph, Vec<Option<LocalGraph>>)> {
    if flat.loops.is_empty() {
        return Ok((flat, Vec::new()));
    }
    let ends = flat.loop_ends();
    let (top, moved) = Default::default();
    let mut outliner =
        Outliner { top, moved, bodies: ends.iter().map(|_| OpenGraph::default()).collect(), flat: &flat };
    let mut bodies = vec![None; ends.len()];
    for (id, node) in flat.nodes.iter().enumerate() {
        outliner.visit(id)?;
        for of in flat.loops_around(flat.loop_of(node)).filter(|&of| ends[of] == Some(id)) {
            bodies[of] = Some(outliner.close(of)?);
        }
    }
    let Outliner { top, moved, .. } = outliner;
    let ends = flat.outputs.iter_mut().map(|output| &mut output.node);
    ends.chain(flat.inputs.iter_mut().map(|input| &mut input.0))
        .for_each(|node| *node = moved[&(None, *node)]);
    Ok((LocalGraph { nodes: top.nodes, ..flat }, bodies))
}

/// The nodes of one graph so far.
#[derive(Default)]
struct OpenGraph {
    nodes: Vec<LocalNode>,
    /// Each input, and the flat node that is passed for it.
    arguments: Vec<(NodeId, NodeId)>,
    /// The flat exit of each carried value, its input and its output.
    carried: Vec<(NodeId, NodeId, NodeId)>,
    entered: Vec<NodeId>,
}

struct Outliner<'a> {
    flat: &'a LocalGraph,
    top: OpenGraph,
    bodies: Vec<OpenGraph>,
    /// What stands for a flat node in the body of a loop, or outside all.
    moved: FxHashMap<(Option<LoopId>, NodeId), NodeId>,
}

impl Outliner<'_> {
    fn part(&mut self, within: Option<LoopId>) -> &mut OpenGraph {
        within.map_or(&mut self.top, |of| &mut self.bodies[of])
    }

    /// Adds a node like `model`.
    fn push(
        &mut self,
        within: Option<LoopId>,
        op: LocalOp,
        inputs: Vec<NodeId>,
        model: &LocalNode,
    ) -> NodeId {
        let (nodes, source) =
            (&mut self.part(within).nodes, Provenance { within: None, ..model.source.clone() });
        nodes.push(LocalNode { op, inputs, shape: model.shape.clone(), dtype: model.dtype, source });
        nodes.len() - 1
    }

    fn copy(&mut self, within: Option<LoopId>, node: &LocalNode) -> Result<NodeId> {
        let inputs = node.inputs.iter().map(|&input| self.find(within, input)).collect::<Result<_>>()?;
        Ok(self.push(within, node.op.clone(), inputs, node))
    }

    /// A new input of a body, for which the flat node `id` is passed. It is numbered when the body is closed.
    fn argument(&mut self, of: LoopId, id: NodeId) -> NodeId {
        let input = self.push(Some(of), LocalOp::Input(0), Vec::new(), &self.flat.nodes[id]);
        self.bodies[of].arguments.push((input, id));
        input
    }

    /// The flat node `id`, as the body of `within` sees it. Views and constants are made again, so none is stored.
    fn find(&mut self, within: Option<LoopId>, id: NodeId) -> Result<NodeId> {
        if let Some(&found) = self.moved.get(&(within, id)) {
            return Ok(found);
        }
        let node = &self.flat.nodes[id];
        let found = match (within, &node.op) {
            (None, _) => {
                return Err(Error::internal(format!("{} is read before its loop has ended", node.source)));
            }
            (_, LocalOp::Const(_) | LocalOp::Index(_) | LocalOp::View(_)) => self.copy(within, node)?,
            (Some(of), _) => self.argument(of, id),
        };
        self.moved.insert((within, id), found);
        Ok(found)
    }

    fn visit(&mut self, id: NodeId) -> Result {
        let node = &self.flat.nodes[id];
        let new = match (&node.op, self.flat.loop_of(node)) {
            (LocalOp::Loop(LoopEdge::Enter), Some(of)) => self.enter(of, node.inputs[0]),
            (&LocalOp::Loop(LoopEdge::Exit { is_condition }), Some(of)) => {
                let carried =
                    (id, self.find(Some(of), node.inputs[1])?, self.find(Some(of), node.inputs[0])?);
                let all = &mut self.bodies[of].carried;
                all.insert(if is_condition { 0 } else { all.len() }, carried);
                return Ok(());
            }
            (LocalOp::Take { dim: 0, window }, within) if let Some(trip) = self.own_trip(node, window) => {
                let (stack, index) =
                    (self.find(within, node.inputs[0])?, [vec![trip], position(&node.shape)].concat());
                self.push(within, LocalOp::View(index), vec![stack], node)
            }
            (_, within) => self.copy(within, node)?,
        };
        self.moved.insert((node.source.within, id), new);
        Ok(())
    }

    /// The counter, if the lookup `node` is a trip's slice of a stack that this rank has all slices of. As a view, that
    /// needs no copy. But a pipeline writes its micro-batches out, and all readers of a view would differ in each.
    fn own_trip(&self, node: &LocalNode, window: &Window) -> Option<Expr> {
        let of = &self.flat.loops[node.source.within?];
        let (trip, index) =
            (self.flat.symbols[of.counter].expr(of.counter), &self.flat.nodes[node.inputs[1]]);
        let is_slice =
            trip.known().is_none() && index.shape.is_empty() && index.op == LocalOp::Index(trip.clone());
        (is_slice && window.len == window.total && !of.holds_backward).then_some(trip)
    }

    /// A branch that reads the value which it replaces reads the carried input, and so can update that in place.
    fn enter(&mut self, of: LoopId, init: NodeId) -> NodeId {
        let (body, runs_once) = (&self.bodies[of], self.flat.loops[of].length.bound() <= 1);
        let read = body
            .arguments
            .iter()
            .find(|&&(input, id)| runs_once && id == init && !body.entered.contains(&input));
        let input = read.map(|read| read.0).unwrap_or_else(|| self.argument(of, init));
        self.bodies[of].entered.push(input);
        input
    }

    /// Adds the loop to the graph around it, and gives its body.
    fn close(&mut self, of: LoopId) -> Result<LocalGraph> {
        let (flat, OpenGraph { mut nodes, mut arguments, carried, .. }) =
            (self.flat, std::mem::take(&mut self.bodies[of]));
        let positions: FxHashMap<_, _> = carried.iter().enumerate().map(|(at, own)| (own.1, at)).collect();
        arguments.sort_by_key(|(input, _)| positions.get(input).copied().unwrap_or(usize::MAX));
        arguments.iter().enumerate().for_each(|(at, &(input, _))| nodes[input].op = LocalOp::Input(at));

        let within = flat.loops[of].within;
        let inputs = arguments.iter().map(|&(_, id)| self.find(within, id)).collect::<Result<_>>()?;
        let source =
            carried.first().map_or(&nodes[nodes.len() - 1].source, |own| &flat.nodes[own.0].source).clone();
        let model = LocalNode {
            op: LocalOp::Outlined(of),
            inputs: Vec::new(),
            shape: Vec::new(),
            dtype: PRODUCER_TYPE,
            source,
        };
        let producer = self.push(within, LocalOp::Outlined(of), inputs, &model);
        for (at, &(exit, ..)) in carried.iter().enumerate() {
            let result = self.push(within, LocalOp::Projection(at), vec![producer], &flat.nodes[exit]);
            self.moved.insert((within, exit), result);
        }
        Ok(LocalGraph {
            nodes,
            inputs: arguments.iter().enumerate().map(|(at, &(input, _))| (input, at.to_string())).collect(),
            outputs: carried
                .iter()
                .enumerate()
                .map(|(at, own)| GraphOutput { node: own.2, updates: Some(at) })
                .collect(),
            symbols: flat.symbols.clone(),
            ..LocalGraph::default()
        })
    }
}
