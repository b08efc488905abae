//! Tracing the body of a loop, and tying it to its carried values.

use std::ops::Range;

use shardstep_sharding::{Expr, Role};

use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{Node, op::Op},
        loops::LoopEdge,
        provenance::{Loop, LoopId, Provenance},
        size::Symbol,
    },
    trace::{handle::Tensor, tracer::Tracer},
};

/// How a loop counts.
pub(super) struct Counting {
    pub length: Expr,
    pub is_reversed: bool,
    /// The counter of an earlier loop of this length, which this one goes back through.
    pub counter: Option<usize>,
}

impl Counting {
    pub fn up_to(length: Expr) -> Self {
        Counting { length, is_reversed: false, counter: None }
    }
}

/// A body that is being traced, or whose loop has yet to be closed.
pub(super) struct LoopBody {
    pub of: LoopId,
    /// That of the op which makes the loop.
    source: Provenance,
    /// The nodes that the user's function has added lie between these two, which nothing reads.
    fences: [NodeId; 2],
    first: NodeId,
}

/// The fences of a [`LoopBody`] as tensors, by which a gradient rule finds that body or a copy of it.
pub(super) struct Fences([Tensor; 2]);

impl Fences {
    pub fn find(&self, tracer: &Tracer) -> Result<(LoopId, Range<NodeId>)> {
        let [start, end] = [tracer.named(self.0[0])?, tracer.named(self.0[1])?];
        let of =
            tracer.graph.nodes[start].source.within.ok_or_else(|| Error::internal("a body is in no loop"))?;
        Ok((of, start..end))
    }
}

/// A value that passes from trip to trip.
#[derive(Clone, Copy)]
pub(super) struct Carried {
    pub init: NodeId,
    /// `None` if the body does not read it.
    pub enter: Option<NodeId>,
    pub next: NodeId,
}

impl Tracer {
    /// The counters of the loops that are being traced.
    pub(crate) fn counters(&self) -> Vec<Expr> {
        self.graph.loops_around(self.within).map(|of| self.counter(of)).collect()
    }

    fn counter(&self, of: LoopId) -> Expr {
        let symbol = self.graph.loops[of].counter;
        self.graph.symbols[symbol].expr(symbol)
    }

    /// Begins a body. All new nodes are in it until it is [left](LoopBody::leave).
    pub(super) fn open_loop(
        &mut self,
        Counting { length, is_reversed, counter }: Counting,
    ) -> Result<LoopBody> {
        ensure!(!length.uses(|var| var.role == Role::Coord), "the number of trips differs from rank to rank");
        ensure!(
            length.known().is_none_or(|length| length <= Symbol::UNBOUNDED as i64),
            "{length} trips are more than the limit of {}",
            Symbol::UNBOUNDED
        );
        self.require("the least number of trips", 0.into(), length.clone())?;
        let counter = counter.unwrap_or_else(|| {
            let max = Some(length.bound().min(Symbol::UNBOUNDED).saturating_sub(1));
            self.graph.symbols.push(Symbol {
                name: "trip".into(),
                min: 0,
                max,
                hint: None,
                is_from_data: true,
            });
            self.graph.symbols.len() - 1
        });
        let (source, of, first) = (self.call_source()?, self.graph.loops.len(), self.next_node());
        self.graph.loops.push(Loop {
            within: self.within.replace(of),
            counter,
            length,
            is_reversed,
            has_condition: false,
            holds_backward: false,
            call: source.call,
        });
        Ok(LoopBody { of, source, fences: [first; 2], first })
    }
}

impl LoopBody {
    /// Adds a node of the loop's own: in the body, or else beside the loop.
    fn push(
        &self,
        tracer: &mut Tracer,
        is_inside: bool,
        op: Op,
        inputs: &[NodeId],
        (shape, dtype): (Vec<Expr>, DType),
    ) -> NodeId {
        let within = if is_inside { Some(self.of) } else { self.source.within };
        let source = Provenance { within, phase: tracer.phase, ..self.source.clone() };
        tracer.push(Node { op, inputs: inputs.to_vec(), shape, dtype, source })
    }

    /// The value of `init` in the first trip, and after that what the trip before has carried.
    pub fn enter(&self, tracer: &mut Tracer, init: NodeId) -> NodeId {
        let enter = self.push(tracer, true, Op::Loop(LoopEdge::Enter), &[init], type_of(tracer, init));
        tracer.variables.insert(enter);
        enter
    }

    /// The trip's own position along the first dimension of `stacked`.
    pub fn slice(&self, tracer: &mut Tracer, stacked: NodeId) -> NodeId {
        let trip = self.push(tracer, true, Op::Size(tracer.counter(self.of)), &[], (Vec::new(), DType::I64));
        let (shape, dtype) = type_of(tracer, stacked);
        let slice =
            self.push(tracer, true, Op::Take { dim: 0 }, &[stacked, trip], (shape[1..].to_vec(), dtype));
        tracer.variables.insert(slice);
        slice
    }

    /// Says that the user's function starts here.
    pub fn begin(&mut self, tracer: &mut Tracer) {
        self.fences[0] = self.fence(tracer);
    }

    fn fence(&self, tracer: &mut Tracer) -> NodeId {
        self.push(tracer, true, Op::zeros(DType::Bool), &[], (Vec::new(), DType::Bool))
    }

    pub fn fences(&self, tracer: &Tracer) -> Fences {
        Fences(self.fences.map(|fence| tracer.tensor(fence)))
    }

    /// Ends the body, and gives the nodes of its `results`.
    pub fn leave(&mut self, tracer: &mut Tracer, results: &[Tensor]) -> Result<Vec<NodeId>> {
        let results = tracer.ids(results);
        self.fences[1] = self.fence(tracer);
        tracer.graph.loops[self.of].holds_backward = tracer.phase != self.source.phase;
        tracer.leave_loop(self.first);
        let results = results?;
        let mut extents = results.iter().flat_map(|&result| &tracer.graph.nodes[result].shape);
        extents.try_for_each(|extent| tracer.check_reach(extent)).map(|()| results)
    }

    /// The nodes before the loop that the user's function reads, or that are among its `results`.
    pub fn captured(&self, tracer: &Tracer, results: &[NodeId]) -> Vec<NodeId> {
        let read = tracer.graph.nodes[self.fences[0]..self.fences[1]]
            .iter()
            .flat_map(|node| &node.inputs)
            .chain(results);
        let mut captured: Vec<_> = read.copied().filter(|&node| node < self.first).collect();
        captured.sort_unstable();
        captured.dedup();
        captured
    }

    /// Zeros of this type, made before the loop.
    pub fn zeros(&self, tracer: &mut Tracer, (shape, dtype): (Vec<Expr>, DType)) -> NodeId {
        self.push(tracer, false, Op::zeros(dtype), &[], (shape, dtype))
    }

    /// What gathers `value` from all trips, along a new first dimension.
    pub fn stack(&self, tracer: &mut Tracer, value: NodeId) -> Carried {
        let (shape, dtype) = type_of(tracer, value);
        let of_length = |length: Expr| ([&[length], &shape[..]].concat(), dtype);
        let whole = of_length(tracer.graph.loops[self.of].length.clone());
        let init = self.zeros(tracer, whole.clone());
        let enter = self.enter(tracer, init);
        let sources = [None].into_iter().chain((0..shape.len()).map(Some)).collect();
        let row = self.push(tracer, true, Op::Arrange(sources), &[value], of_length(1.into()));
        let update = Op::Update { dim: 0, start: tracer.counter(self.of) };
        Carried { init, enter: Some(enter), next: self.push(tracer, true, update, &[enter, row], whole) }
    }

    /// Gives the last value of each of `carried`. The loop ends early once its `condition` is false.
    pub fn close(&self, tracer: &mut Tracer, carried: &[Carried], condition: Option<Carried>) -> Vec<NodeId> {
        tracer.graph.loops[self.of].has_condition = condition.is_some();
        let all = || carried.iter().chain(&condition);
        let enters: Vec<_> =
            all().map(|own| own.enter.unwrap_or_else(|| self.enter(tracer, own.init))).collect();
        let exit = |(at, (own, enter)): (usize, (&Carried, NodeId))| {
            let op = Op::Loop(LoopEdge::Exit { is_condition: at == carried.len() });
            self.push(tracer, false, op, &[own.next, enter], type_of(tracer, enter))
        };
        let mut exits: Vec<_> = all().zip(enters).enumerate().map(exit).collect();
        exits.truncate(carried.len());
        exits
    }
}

pub(super) fn type_of(tracer: &Tracer, node: NodeId) -> (Vec<Expr>, DType) {
    (tracer.graph.nodes[node].shape.clone(), tracer.graph.nodes[node].dtype)
}
