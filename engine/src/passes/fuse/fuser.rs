//! The walk that decides, node by node, what is stored and what is computed where it is read.

use std::{collections::HashSet, iter::successors};

use shardstep_sharding::{Expr, Var};

use super::{
    draft::{Demand, Draft},
    policy::{self, Origin, Traits},
    storage::Nodes,
    views::{StridedView, beneath_views, is_tangled},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::NodeId,
        intern::intern,
        kernel::BufferId,
        local::{LocalOp, Window, position},
        program::{Action, Buffer, Place, control::Control},
        provenance::Phase,
        results::{Arity, ResultGroups},
        size::{Symbol, show},
    },
};

pub(super) struct Fuser<'a> {
    pub(super) nodes: &'a Nodes,
    pub(super) symbols: &'a [Symbol],
    pub(super) readers: Vec<usize>,
    pub(super) traits: Vec<Traits>,
    pub(super) demands: Vec<Vec<Demand>>,
    pub(super) drafts: Vec<Draft>,
    /// A node that has a buffer by the time it is visited must be stored.
    pub(super) stored: Vec<Option<BufferId>>,
    /// For each node, the first that needs its buffer other than by a demand that is still open.
    pub(super) needed_at: Vec<NodeId>,
    /// The buffers that matmuls read as their vector.
    pub(super) vectors: HashSet<BufferId>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) faults: Vec<String>,
}

impl Fuser<'_> {
    /// Meets the demands on a node. Gives its instructions, if it is not computed by nests.
    pub(super) fn visit(&mut self, id: NodeId) -> Result<Vec<Action>> {
        match self.nodes[id].op {
            LocalOp::Outlined(of) => return Ok(vec![self.loop_call(id, of)?]),
            LocalOp::Loop(_) => return Ok(vec![Action::Control(Control::Pause)]),
            _ => {}
        }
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
            return self.require_bounds(id).and_then(|()| self.store_beside(id, host)).map(|()| Vec::new());
        }
        let op = &self.nodes[id].op;
        // A producer runs if any of its results is stored, and is their only instruction.
        let mut stored = self.nodes.results(id).filter(|result| self.stored[result.1].is_some()).peekable();
        if stored.peek().is_none() || op.picks().is_some() || matches!(op, LocalOp::Input(_)) {
            return Ok(Vec::new());
        }
        stored.try_for_each(|(_, result)| self.require_bounds(result))?;
        self.note_needs(id);
        let actions = self.instructions(id)?;
        if actions.is_empty() {
            self.store(id)?;
        }
        Ok(actions)
    }

    fn can_inline(&self, id: NodeId, demands: &[Demand]) -> bool {
        let (node, traits) = (&self.nodes[id], self.traits[id]);
        let is_of_later_pass = |demand: &Demand| {
            let phase = self.nodes[self.drafts[demand.draft].root].source.phase;
            node.source.phase > Phase::FIRST && phase > node.source.phase.next()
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
        let is_alone = (0..demands.len()).all(|other| other == first || root(&other) > root(&first));
        (is_alone && self.can_store(id, &demands[first])).then_some(first)
    }

    /// A point of a nest that does not read the node, but can store it as it needs the same reductions. It then passes
    /// over each row for both, as for a loss and its gradient.
    pub(super) fn later_host(&self, id: NodeId) -> Option<Demand> {
        let is_of_rows = |&node: &NodeId| {
            self.traits[node].origin == Some(Origin::Reduction)
                && self.nodes[node].shape == self.nodes[id].shape
        };
        let input = |&node: &NodeId| self.nodes[node].inputs.iter().copied().find(is_of_rows);
        let mut demands = successors(Some(id).filter(is_of_rows), input).flat_map(|node| &self.demands[node]);
        let found = demands.find(|demand| self.can_store(id, demand))?;
        Some(Demand { index: found.index.clone(), within: Vec::new(), nested: false, ..*found })
    }

    /// Whether the nest that makes `demand` can fill the node's buffer from that point, before anything else reads it.
    fn can_store(&self, id: NodeId, demand: &Demand) -> bool {
        let (node, draft) = (&self.nodes[id], &self.drafts[demand.draft]);
        // A vector is better made by the kernel that reads it, which then must be all that its nest writes.
        matches!(node.op, LocalOp::Map(_) | LocalOp::Reduce { .. })
            && self.needed_at[id] > draft.root
            && !draft.stores.iter().any(|(access, _)| self.vectors.contains(&access.buffer))
            && policy::stores_beside(self.traits[id], &node.shape, demand, &self.drafts)
    }

    /// Records that the buffers which node `id` reads directly must be whole when it runs.
    pub(super) fn note_needs(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        if !matches!(node.op, LocalOp::Map(_) | LocalOp::Reduce { .. } | LocalOp::Concat { .. }) {
            for &input in &node.inputs {
                let at = position(&self.nodes[input].shape);
                self.needed_at[beneath_views(self.nodes, input, at).0] = id;
            }
        }
    }

    pub(super) fn require_bounds(&self, id: NodeId) -> Result {
        let node = &self.nodes[id];
        let unbounded = self.symbols.iter().enumerate().filter(|(_, symbol)| symbol.max.is_none());
        for (number, symbol) in unbounded {
            let narrowed = |extent: &Expr| {
                let is_it = |var: &Var| var.is_size(number);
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
    pub(super) fn buffer(&mut self, id: NodeId) -> BufferId {
        let known = self.stored[id];
        let buffer = known.unwrap_or_else(|| self.new_buffer(self.nodes[id].dtype, self.nodes.storage(id).1));
        *self.stored[id].insert(buffer)
    }

    pub(super) fn new_buffer(&mut self, dtype: DType, len: usize) -> BufferId {
        self.buffers.push(Buffer { dtype, len, place: Place::Scratch(0), base: None });
        self.buffers.len() - 1
    }

    /// Makes the node's buffer start as that of its first input.
    pub(super) fn start_from_input(&mut self, id: NodeId) {
        let (buffer, base) = (self.buffer(id), self.buffer(self.nodes[id].inputs[0]));
        self.buffers[buffer].base = Some(base);
    }

    pub(super) fn operand(&self, id: NodeId) -> Result<StridedView> {
        StridedView::find(self.nodes, id).ok_or_else(|| Error::internal("an operand has no constant strides"))
    }

    /// Equal messages have one number, so that the layers of a model share their kernels.
    pub(super) fn fault(&mut self, id: NodeId, window: &Window) -> usize {
        let size = show(&window.total, self.symbols);
        let line = self.nodes[id].source.line;
        intern(&mut self.faults, format!("is out of range for a dimension of size {size}, at {line}"))
    }
}
