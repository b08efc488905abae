//! Fusion: from a rank graph to loop nests and library calls.
//!
//! Nodes are visited last to first. By the time a node is reached, every nest that reads it has said which
//! elements it wants, so [`policy`] can count what computing it in those nests would repeat. A node that is
//! not computed there gets a buffer. The first nest that reads it may fill that on the side; otherwise it gets a
//! nest of its own, which in turn makes demands on earlier nodes.

mod addends;
mod draft;
mod library;
mod lower;
mod operand;
mod policy;
mod prepare;
mod product;
mod simplify;
mod storage;

use std::collections::{HashMap, HashSet};

use shardstep_sharding::{Expr, Role, Var};

use self::{
    draft::Draft,
    operand::{LocalNode, Operand, beneath_views, is_tangled},
    policy::Traits,
    storage::Nodes,
};
use super::{
    local::{LocalGraph, LocalOp, Window, position},
    nest::{Axis, ValueId},
    program::{Action, Buffer, BufferId, Instruction, Place, Program},
};
use crate::{
    Error, Result,
    graph::{self, Effect, NodeId, Output, Symbol},
};

/// A nest's need for one element of a node at each point of its loops.
struct Demand {
    draft: usize,
    value: ValueId,
    index: Vec<Expr>,
    /// The loops of the reduction that first asked for it, if one did.
    within: Vec<Axis>,
    /// Whether any reduction asks for it.
    nested: bool,
}

struct Fuser<'a> {
    nodes: &'a Nodes,
    symbols: &'a [Symbol],
    readers: Vec<usize>,
    traits: Vec<Traits>,
    demands: Vec<Vec<Demand>>,
    drafts: Vec<Draft>,
    /// A node that has a buffer by the time it is visited must be stored.
    stored: Vec<Option<BufferId>>,
    /// For each node, the first that needs its buffer other than by a demand.
    needed_at: Vec<NodeId>,
    /// The buffers that products read as their vector.
    vectors: HashSet<BufferId>,
    /// For an attention, the earlier one whose pass over the scores gives it too.
    twins: HashMap<NodeId, NodeId>,
    /// The reverse, for those that are stored.
    joined: HashMap<NodeId, NodeId>,
    buffers: Vec<Buffer>,
    faults: Vec<String>,
}

/// A program with one nest in each kernel, whose buffers have no places yet.
pub(super) fn fuse(mut graph: LocalGraph) -> Result<Program> {
    let nodes = &prepare::prepare(&mut graph);
    let readers = count_readers(nodes, &graph.outputs);
    let mut fuser = Fuser {
        nodes,
        symbols: &graph.symbols,
        traits: policy::traits(nodes, &readers),
        twins: library::twins(nodes, &readers),
        readers,
        demands: nodes.iter().map(|_| Vec::new()).collect(),
        drafts: Vec::new(),
        stored: vec![None; nodes.len()],
        needed_at: vec![NodeId::MAX; nodes.len()],
        vectors: HashSet::new(),
        joined: HashMap::new(),
        buffers: Vec::new(),
        faults: Vec::new(),
    };
    let inputs = graph.inputs.iter().map(|(node, _)| fuser.buffer(*node)).collect();
    let mut results = 0..;
    let outputs = graph.outputs.iter().map(|output| {
        let place = output.updates.map_or_else(|| Place::Result(results.next().unwrap_or(0)), Place::Input);
        (fuser.buffer(output.node), place)
    });
    let outputs = outputs.collect();

    let mut actions = Vec::new();
    for id in (0..nodes.len()).rev() {
        actions
            .extend(fuser.visit(id)?.map(|action| (id, Instruction::new(action, nodes[id].source.clone()))));
    }
    actions.extend(fuser.drafts.into_iter().map(|mut draft| {
        let (root, source) = (draft.root, |id: NodeId| nodes[id].source.clone());
        let fused = draft.inlined.drain(..).map(source).collect();
        let action = Action::from(draft.finish());
        (root, Instruction { fused, ..Instruction::new(action, source(root)) })
    }));
    actions.sort_by_key(|(id, _)| *id);
    Ok(Program {
        name: String::new(),
        instructions: actions.into_iter().map(|(_, instruction)| instruction).collect(),
        buffers: fuser.buffers,
        faults: fuser.faults,
        inputs,
        outputs,
        scratch_bytes: 0,
        host_bytes: 0,
        symbols: graph.symbols,
    })
}

/// How many nodes and outputs read each node, leaving out nodes that neither an output nor an effect needs.
fn count_readers(nodes: &[LocalNode], outputs: &[Output]) -> Vec<usize> {
    let mut readers: Vec<_> = nodes.iter().map(|node| usize::from(node.op.has_effect())).collect();
    outputs.iter().for_each(|output| readers[output.node] += 1);
    for (id, node) in nodes.iter().enumerate().rev() {
        if readers[id] > 0 {
            node.inputs.iter().for_each(|&input| readers[input] += 1);
        }
    }
    readers
}

impl Fuser<'_> {
    /// Meets the demands on a node. Gives its instruction, if it is not computed by nests.
    fn visit(&mut self, id: NodeId) -> Result<Option<Action>> {
        let mut demands = std::mem::take(&mut self.demands[id]);
        // Other ranks may need a collective of which this one reads nothing.
        if self.readers[id] > 0
            && matches!(self.nodes[id].op, LocalOp::Exchange(_) | LocalOp::Host(_) | LocalOp::SetSize(_))
        {
            self.buffer(id);
        }
        let is_generated = matches!(self.nodes[id].op, LocalOp::Const(_) | LocalOp::Index(_));
        if is_generated || (self.stored[id].is_none() && self.can_inline(id, &demands)) {
            demands = self.inline(id, demands)?;
        }
        let host = self.host(id, &demands).map(|at| demands.swap_remove(at));
        demands.iter().for_each(|demand| self.load(id, demand));
        if let Some(host) = host {
            return self.require_bounds(id).and_then(|()| self.store_beside(id, host)).map(|()| None);
        }
        if self.stored[id].is_none() || matches!(self.nodes[id].op, LocalOp::Input(_)) {
            return Ok(None);
        }
        self.note_needs(id);
        self.require_bounds(id)?;
        if let Some(&twin) = self.twins.get(&id) {
            self.buffer(twin);
            self.joined.insert(twin, id);
            return Ok(None);
        }
        let action = self.instruction(id)?;
        if action.is_none() {
            self.store(id)?;
        }
        Ok(action)
    }

    fn can_inline(&self, id: NodeId, demands: &[Demand]) -> bool {
        let (node, traits) = (&self.nodes[id], self.traits[id]);
        let is_of_later_pass = |demand: &Demand| {
            let pass = self.nodes[self.drafts[demand.draft].root].source.pass;
            node.source.pass > 0 && pass > node.source.pass + 1
        };
        match node.op {
            _ if demands.iter().any(|demand| is_tangled(&demand.index)) => false,
            // A sum over micro-batches would otherwise keep all its terms to the end.
            LocalOp::Map(_) if traits.joins_streams() && demands.iter().any(is_of_later_pass) => false,
            LocalOp::Map(_) => policy::inlines(traits, &node.shape, demands, &self.drafts),
            LocalOp::Take { .. } => policy::looks_up_once(traits, &node.shape, demands, &self.drafts),
            _ => traits.origin.is_some() && policy::inlines(traits, &node.shape, demands, &self.drafts),
        }
    }

    /// Which of `demands` should compute and store the node, as its nest runs before any other reader.
    fn host(&self, id: NodeId, demands: &[Demand]) -> Option<usize> {
        let root = |at: &usize| self.drafts[demands[*at].draft].root;
        let first = (0..demands.len()).min_by_key(root)?;
        let (node, demand) = (&self.nodes[id], &demands[first]);
        let draft = &self.drafts[demand.draft];
        let is_alone = (0..demands.len()).all(|other| other == first || root(&other) > draft.root);
        // A vector is better made by the kernel that reads it, which then must be all that its nest writes.
        let is_vector = |buffer| self.vectors.contains(&buffer);
        let fits = matches!(node.op, LocalOp::Map(_) | LocalOp::Reduce { .. })
            && is_alone
            && self.needed_at[id] > draft.root
            && !draft.stores.iter().any(|(access, _)| is_vector(access.buffer))
            && policy::stores_beside(self.traits[id], &node.shape, demand, &self.drafts);
        fits.then_some(first)
    }

    /// Records that the buffers which node `id` reads directly must be whole when it runs.
    fn note_needs(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        if !matches!(node.op, LocalOp::Map(_) | LocalOp::Reduce { .. } | LocalOp::Concat { .. }) {
            let looked_up = self.looked_up_rows(id).map(|(take, _)| &self.nodes[take].inputs[..]);
            for &input in node.inputs.iter().chain(looked_up.unwrap_or_default()) {
                let at = position(&self.nodes[input].shape);
                self.needed_at[beneath_views(self.nodes, input, at).0] = id;
            }
        }
    }

    fn require_bounds(&self, id: NodeId) -> Result {
        let node = &self.nodes[id];
        let unbounded = self.symbols.iter().enumerate().filter(|(_, symbol)| symbol.max.is_none());
        for (number, symbol) in unbounded {
            let narrowed = |extent: &Expr| {
                let is_it = |var: &Var| var.role == Role::Size && var.id == number;
                let half = |var: &Var| Var { max: var.min.max(var.max / 2), ..*var };
                extent.substitute(&|var| is_it(var).then(|| half(var).into())).bound()
            };
            if node.shape.iter().any(|extent| narrowed(extent) < extent.bound()) {
                let (name, line) = (&symbol.name, node.source.line);
                return Err(Error::new(format!(
                    "the size `{name}` needs an upper bound, because the tensor made at {line} grows with it"
                )));
            }
        }
        Ok(())
    }

    /// The node's buffer. Asking for it decides that the node is stored.
    fn buffer(&mut self, id: NodeId) -> BufferId {
        *self.stored[id].get_or_insert_with(|| {
            let (dtype, len) = (self.nodes[id].dtype, self.nodes.storage(id).1);
            self.buffers.push(Buffer { dtype, len, place: Place::Scratch(0), base: None });
            self.buffers.len() - 1
        })
    }

    /// Makes the node's buffer start as that of its first input.
    fn start_from_input(&mut self, id: NodeId) {
        let (buffer, base) = (self.buffer(id), self.buffer(self.nodes[id].inputs[0]));
        self.buffers[buffer].base = Some(base);
    }

    fn operand(&self, id: NodeId) -> Result<Operand> {
        Operand::find(self.nodes, id).ok_or_else(|| Error::internal("an operand has no constant strides"))
    }

    fn fault(&mut self, id: NodeId, window: &Window) -> usize {
        let size = graph::show(&window.total, self.symbols);
        let line = self.nodes[id].source.line;
        self.faults.push(format!("an index is out of range for a dimension of size {size}, at {line}"));
        self.faults.len() - 1
    }
}
