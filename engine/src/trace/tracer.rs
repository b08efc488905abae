//! The state of one trace: its graph so far, and the checks on what joins it.

use std::{
    collections::HashSet,
    marker::PhantomData,
    panic::Location,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rustc_hash::{FxHashMap, FxHashSet};
use shardstep_sharding::{Expr, Mesh, Role, Var};

use super::{
    handle::{Handle, Tensor},
    marks::{Copies, MARK, Marks, OpRule, OwnRule, Pullback},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::{Guard, NodeId},
        graph::{Graph, Node, op::Op},
        provenance::{LoopId, Phase, Provenance},
        results::{Arity, PRODUCER_TYPE, ResultType},
        size::{Symbol, is_from_data},
    },
};

const MAX_DIMS: usize = 8;
/// Far beyond any memory, yet small enough that sums of sizes in bytes do not overflow.
const MAX_ELEMENTS: usize = 1 << 48;

/// A user's function of the positions of queries and keys, or of their scores and those.
#[derive(Clone)]
pub(super) enum ScoreEdit {
    Mask(Rc<dyn Fn(Tensor, Tensor) -> Tensor>),
    Change(Rc<dyn Fn(Tensor, Tensor, Tensor) -> Tensor>),
}

/// The op that the user called.
#[derive(Clone)]
pub(super) struct Call {
    pub operands: Vec<Tensor>,
    pub source: Provenance,
}

/// The state of a trace.
pub(crate) struct Tracer {
    id: u64,
    pub graph: Graph,
    pub(super) marks: Marks,
    /// For each op of the user's, the same in primitives, through which it is differentiated.
    pub op_rules: FxHashMap<NodeId, OpRule>,
    /// The functions that options of attention hold, each with the one before it.
    pub(super) score_edits: Vec<(Option<Handle>, ScoreEdit)>,
    pub mesh: Mesh,
    /// The axis of a pipeline. The function runs at just one of its coordinates.
    pub stage_axis: Option<usize>,
    pub data_sizes: DataSizes,
    pub draws: Draws,
    /// The extents that local tensors have chunks of.
    pub cut_extents: Vec<Expr>,
    /// For each node, the first that has the same values.
    pub originals: Vec<NodeId>,
    /// The floats that the user holds, and the ops with several results. No other op may share them.
    pub(super) variables: FxHashSet<NodeId>,
    /// The latest node for each op on the originals of its inputs.
    nodes_seen: FxHashMap<(Op, Vec<NodeId>, Vec<Expr>, DType), NodeId>,
    guards_seen: HashSet<Expr>,
    sizes: Vec<Expr>,
    pub(super) scope: Arc<str>,
    pub(super) call: Option<Call>,
    /// How many ops are under way, one inside another.
    pub(super) depth: usize,
    pub(super) calls: usize,
    pub(super) phase: Phase,
    /// The loop whose body is being traced.
    pub(super) within: Option<LoopId>,
    /// Those of the [`OwnRule`] that is running.
    pub(super) copies: Vec<Rc<Copies>>,
    pub(super) mistake: Option<Error>,
}

impl Tracer {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Tracer {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            graph: Graph::default(),
            marks: Marks::default(),
            op_rules: FxHashMap::default(),
            score_edits: Vec::new(),
            mesh: Mesh::default(),
            stage_axis: None,
            data_sizes: DataSizes::default(),
            draws: Draws::default(),
            cut_extents: Vec::new(),
            originals: Vec::new(),
            variables: FxHashSet::default(),
            nodes_seen: FxHashMap::default(),
            guards_seen: HashSet::new(),
            sizes: Vec::new(),
            scope: "".into(),
            call: None,
            depth: 0,
            calls: 0,
            phase: Phase::FIRST,
            within: None,
            copies: Vec::new(),
            mistake: None,
        }
    }

    pub fn node(&self, tensor: Tensor) -> Result<&Node> {
        Ok(&self.graph.nodes[self.id(tensor)?])
    }

    /// The op that made `tensor` and its first operand, if it has any.
    pub fn origin(&self, tensor: Tensor) -> Result<(Op, Option<Tensor>)> {
        let node = self.node(tensor)?;
        Ok((node.op.clone(), node.inputs.first().map(|&input| self.tensor(input))))
    }

    /// Adds a node, unless an equal one is there that no gradient could tell from it.
    pub fn add(&mut self, op: Op, inputs: &[Tensor], shape: Vec<Expr>, dtype: DType) -> Result<Tensor> {
        let inputs = self.ids(inputs)?;
        let key = (op, inputs.iter().map(|&input| self.originals[input]).collect(), shape, dtype);
        let twin = self.nodes_seen.get(&key).copied();
        let is_shared = |twin: &NodeId| {
            !dtype.is_float() && key.0.picks().is_none()
                || self.graph.nodes[*twin].inputs == inputs && !self.variables.contains(twin)
        };
        if let Some(twin) = twin.filter(is_shared) {
            return Ok(self.tensor(twin));
        }
        let (op, shape) = (key.0.clone(), key.2.clone());
        self.check_shape(&shape)?;
        let node = self.push(Node { op, inputs, shape, dtype, source: self.call_source()? });
        self.originals[node] = twin.map_or(node, |twin| self.originals[twin]);
        self.nodes_seen.insert(key, node);
        Ok(self.tensor(node))
    }

    /// Adds an op with several results, and a projection for each.
    pub fn add_producer(
        &mut self,
        op: Op,
        inputs: &[Tensor],
        results: Vec<ResultType>,
    ) -> Result<Vec<Tensor>> {
        let producer = self.add(op, inputs, Vec::new(), PRODUCER_TYPE)?;
        // A projection that a later op added would not follow its producer directly.
        self.variables.insert(producer.0.index);
        let project = |(at, (shape, dtype))| self.add(Op::Projection(at), &[producer], shape, dtype);
        results.into_iter().enumerate().map(project).collect()
    }

    /// Adds a node that equals no other, with the shape and the type of `like`.
    pub fn add_unique(&mut self, op: Op, inputs: &[Tensor], like: Tensor) -> Result<Tensor> {
        let (Node { shape, dtype, .. }, inputs) = (self.node(like)?.clone(), self.ids(inputs)?);
        let node = self.push(Node { op, inputs, shape, dtype, source: self.call_source()? });
        Ok(self.tensor(node))
    }

    /// Adds a mark, which has the value of its first input. Without a `pullback`, it hands its gradient to that.
    pub fn mark(&mut self, inputs: &[Tensor], pullback: Option<Pullback>) -> Result<Tensor> {
        let mark = self.add_unique(MARK, inputs, inputs[0])?;
        self.originals[mark.0.index] = self.originals[self.id(inputs[0])?];
        self.marks.extend(
            pullback.map(|pullback| (mark.0.index, OwnRule { pullback, copies: self.copies.clone() })),
        );
        Ok(mark)
    }

    /// `result` as a variable of its own, if the user is about to get it. Nodes before `first_new` may have other uses.
    /// Constants and views stay shared, as `grad` refuses them.
    pub fn hand_out(&mut self, result: Tensor, first_new: NodeId) -> Result<Tensor> {
        let (id, node) = (self.id(result)?, self.node(result)?);
        if self.depth > 1 || !node.dtype.is_float() || matches!(node.op, Op::Const(_) | Op::Arrange(_)) {
            return Ok(result);
        }
        if id < first_new {
            return self.mark(&[result], None);
        }
        self.variables.insert(id);
        Ok(result)
    }

    pub fn ids(&self, tensors: &[Tensor]) -> Result<Vec<NodeId>> {
        tensors.iter().map(|&tensor| self.id(tensor)).collect()
    }

    pub fn id(&self, tensor: Tensor) -> Result<NodeId> {
        let id = self.named(tensor)?;
        let source = &self.graph.nodes[id].source;
        ensure!(
            self.is_open(source.within),
            "the result of {source} is used outside its loop or branch: return it from there instead"
        );
        Ok(id)
    }

    /// The node of `tensor`, even if that is in a body that has ended.
    pub(super) fn named(&self, tensor: Tensor) -> Result<NodeId> {
        let id = self.index(tensor.0, "tensor")?;
        Ok(self.copies.iter().fold(id, |id, copies| copies.get(&id).copied().unwrap_or(id)))
    }

    /// Whether the body that is being traced is that of `within`, or lies in that.
    pub(super) fn is_open(&self, within: Option<LoopId>) -> bool {
        within.is_none_or(|within| self.graph.loops_around(self.within).any(|open| open == within))
    }

    /// Ends the body that began at node `first`. Later ops share none of its nodes.
    pub(super) fn leave_loop(&mut self, first: NodeId) {
        self.within = self.within.and_then(|inner| self.graph.loops[inner].within);
        self.nodes_seen.retain(|key, &mut node| node < first || matches!(key.0, Op::Input(_)));
    }

    pub fn tensor(&self, node: NodeId) -> Tensor {
        Tensor(self.handle(node))
    }

    /// Begins or ends a backward pass. What the next pass computes again is not merged with earlier nodes, which
    /// would then have to be saved.
    pub fn next_phase(&mut self) {
        self.phase = self.phase.next();
        self.nodes_seen.retain(|key, _| matches!(key.0, Op::Input(_)));
    }

    /// Attributes the next nodes of the op under way to the backward pass of `forward`.
    pub fn work_back(&mut self, forward: &Provenance) {
        let dot = if forward.scope.is_empty() { "" } else { "." };
        self.scope = format!("backward{dot}{}", forward.scope).into();
        let source = Provenance { forward: Some(forward.call), ..self.source(forward.op, forward.line) };
        self.call = Some(Call { operands: Vec::new(), source });
    }

    pub fn size(&self, handle: Handle) -> Result<Expr> {
        let size = &self.sizes[self.index(handle, "size")?];
        self.check_reach(size).map(|()| size.clone())
    }

    /// Fails if `size` was taken from the data in a body that has ended.
    pub(super) fn check_reach(&self, size: &Expr) -> Result {
        let (all, source) = (&self.data_sizes.all, |of: &DataSize| &self.graph.nodes[of.setter].source);
        for used in all.iter().filter(|of| size.uses(|var| var.is_size(of.symbol))) {
            // A backward loop sets the sizes of its forward body again.
            ensure!(
                all.iter().any(|of| of.symbol == used.symbol && self.is_open(source(of).within)),
                "the size that {} takes from the data is used outside its loop or branch",
                source(used)
            );
        }
        Ok(())
    }

    pub fn add_size(&mut self, size: Expr) -> Handle {
        self.sizes.push(size);
        self.handle(self.sizes.len() - 1)
    }

    /// Requires `value <= limit`: at once if the ranges decide it, and otherwise at each call.
    pub fn require(&mut self, what: &'static str, value: Expr, limit: Expr) -> Result {
        let slack = &limit - &value;
        let (least, most) = slack.range();
        if most < 0 {
            let (value, limit) = (self.show_size(&value), self.show_size(&limit));
            return Err(Error::new(format!("{what}, {value}, exceeds {limit}")));
        }
        if least < 0 && is_from_data(&slack, self.symbols()) {
            let (value, limit) = (self.show_size(&value), self.show_size(&limit));
            return Err(Error::new(format!(
                "{what}, {value}, may exceed {limit}, and only the data would tell"
            )));
        }
        if least < 0 && self.guards_seen.insert(slack) {
            self.graph.guards.push(Guard { value, limit, what, source: self.call_source()? });
        }
        Ok(())
    }

    /// The position that the next node will have.
    pub fn next_node(&self) -> usize {
        self.graph.nodes.len()
    }

    pub fn symbols(&self) -> &[Symbol] {
        &self.graph.symbols
    }

    pub fn show_size(&self, size: &Expr) -> String {
        self.graph.show(size)
    }

    pub fn show_shape(&self, shape: &[Expr]) -> String {
        format!("[{}]", shape.iter().map(|size| self.show_size(size)).collect::<Vec<_>>().join(", "))
    }

    pub fn show(&self, tensor: Tensor) -> String {
        let show = |node: &Node| format!("{}{}", node.dtype, self.show_shape(&node.shape));
        self.node(tensor).map_or_else(|_| "an invalid tensor".into(), show)
    }

    pub(super) fn handle(&self, index: usize) -> Handle {
        Handle { trace: self.id, index, on_this_thread: PhantomData }
    }

    pub(super) fn index(&self, handle: Handle, kind: &str) -> Result<usize> {
        if handle.trace != self.id {
            return Err(Error::new(format!("a {kind} was made outside this run of the traced function")));
        }
        Ok(handle.index)
    }

    /// Adds a node as it is.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.originals.push(self.graph.nodes.len());
        self.graph.nodes.push(node);
        self.graph.nodes.len() - 1
    }

    pub(super) fn source(&mut self, op: &'static str, line: &'static Location<'static>) -> Provenance {
        self.calls += 1;
        let (scope, call, phase, within) = (self.scope.clone(), self.calls, self.phase, self.within);
        Provenance { line, scope, op, call, phase, forward: None, within }
    }

    pub(super) fn call_source(&self) -> Result<Provenance> {
        let call = self.call.as_ref().ok_or_else(|| Error::internal("a node was made outside any op"))?;
        Ok(Provenance { scope: self.scope.clone(), within: self.within, ..call.source })
    }

    pub(super) fn check_shape(&mut self, shape: &[Expr]) -> Result {
        if shape.len() > MAX_DIMS {
            return Err(Error::new(format!(
                "{} dimensions are more than the limit of {MAX_DIMS}",
                shape.len()
            )));
        }
        let mut elements = 1usize;
        for extent in shape {
            self.require("the least size of a dimension", 0.into(), extent.clone())?;
            // No buffer depends on a size without a bound, so such a size counts at its least.
            let unbounded = |var: &Var| {
                self.graph.symbols.get(var.id).filter(|symbol| var.role == Role::Size && symbol.max.is_none())
            };
            let bounded = extent.substitute(&|var| unbounded(var).map(|symbol| symbol.min.into()));
            elements = elements.saturating_mul(bounded.bound().max(1));
        }
        if elements > MAX_ELEMENTS {
            let (shape, limit) = (self.show_shape(shape), MAX_ELEMENTS.ilog2());
            return Err(Error::new(format!(
                "the shape {shape} is too large: the limit is 2^{limit} elements"
            )));
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, cause: &Error) {
        let (None, Some(Call { operands, source })) = (&self.mistake, &self.call) else { return };
        let operands: Vec<_> = operands.iter().map(|&operand| self.show(operand)).collect();
        let of = if operands.is_empty() { String::new() } else { format!(" of {}", operands.join(" and ")) };
        let scope = source.in_scope();
        self.mistake = Some(Error::new(format!("`{}`{of}{scope} at {}: {cause}", source.op, source.line)));
    }
}

#[derive(Default)]
pub(crate) struct Draws {
    /// The input that holds the seed.
    pub seed: Option<NodeId>,
    pub(super) count: i64,
    /// Those whose uses have yet to show whether they are local.
    pub unsettled: Vec<Draw>,
}

/// Random `bits`, with the nodes that can make them differ from rank to rank.
pub(crate) struct Draw {
    /// A mark of the key that they follow from.
    pub key: Tensor,
    /// That key, changed by `salt`.
    pub salted_key: Tensor,
    /// A size that stands for the rank's position.
    pub salt: Tensor,
    pub bits: Tensor,
}

#[derive(Default)]
pub(crate) struct DataSizes {
    pub(super) all: Vec<DataSize>,
    /// Whether all lie in their ranges, if that is not certain.
    pub are_valid: Option<Tensor>,
}

pub(super) struct DataSize {
    /// The node that holds the value, and the one that sets the size.
    pub(super) value: NodeId,
    pub(super) setter: NodeId,
    pub(super) symbol: usize,
    pub(super) may_leave_range: bool,
}
