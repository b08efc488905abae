//! Another form of a graph, in which slices, pads, concatenations and updates of split dimensions move only what ranks lack.
//!
//! Op by op, each of those cuts its result into equal chunks again, or needs the dimension whole. Here a chain of them becomes a choice,
//! by position, among the tensors that it begins with, each of which is [shifted](Op::Shifted) straight to its place.

mod prefix;
mod source;

use shardstep_sharding::{Expr, Layout, Mesh, Side, Span, Transfer};

use self::source::{Frame, Source};
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op, rewrite::Rewrite},
        local::volume,
        size::{Symbol, is_from_data},
    },
    passes::{inherited::likely_layouts, module::Module},
};

/// Every element is chosen among all parts, so a concatenation of more stays as it is.
const MOST_PARTS: usize = 16;
/// How many ops of a chain are looked through.
const MOST_DEPTH: usize = 12;

/// `None` if no such op, and no running sum, works along a dimension that is likely to be split.
pub(super) fn move_only_edges(module: &Module) -> Result<Option<Graph>> {
    let graph = &*module.graph;
    if module.mesh.ranks() == 1 || !graph.nodes.iter().any(|node| along(node).is_some()) {
        return Ok(None);
    }
    let usual = |symbol: &Symbol| symbol.hint.unwrap_or(symbol.range().end());
    let sizes = graph.symbols.iter().map(usual).collect();
    let chains = Chains {
        graph,
        mesh: &module.mesh,
        layouts: likely_layouts(module)?,
        is_reread: reread(graph),
        sizes,
    };
    if !(0..graph.nodes.len()).any(|id| chains.ranks_along(id) > 1) {
        return Ok(None);
    }
    let mut is_changed = false;
    let new = graph.rewritten(|new, id| {
        let rewritten = chains.rewrite(new, id);
        is_changed |= rewritten.is_some();
        rewritten.unwrap_or_else(|| new.copy(&graph.nodes[id]))
    });
    Ok(is_changed.then_some(new))
}

/// For each node, whether several ops read it, other than slices that share it out among them.
fn reread(graph: &Graph) -> Vec<bool> {
    let (mut readers, mut read) = (vec![0; graph.nodes.len()], vec![0usize; graph.nodes.len()]);
    let of_nodes = graph.nodes.iter().flat_map(|node| {
        node.inputs.iter().map(move |&input| {
            (input, if matches!(node.op, Op::Slice { .. }) { node } else { &graph.nodes[input] })
        })
    });
    for (id, part) in
        of_nodes.chain(graph.outputs.iter().map(|output| (output.node, &graph.nodes[output.node])))
    {
        (readers[id], read[id]) = (readers[id] + 1, read[id].saturating_add(volume(&part.shape)));
    }
    graph
        .nodes
        .iter()
        .enumerate()
        .map(|(id, node)| readers[id] > 1 && read[id] > volume(&node.shape))
        .collect()
}

/// The dimension that an op of a chain, a flip or a running sum works along.
fn along(node: &Node) -> Option<usize> {
    match node.op {
        Op::Slice { dim, .. } | Op::Pad { dim, .. } | Op::Concat { dim } | Op::Update { dim, .. } => {
            Some(dim)
        }
        Op::Cumsum { dim } | Op::Flip { dim } => Some(dim),
        _ => None,
    }
}

struct Chains<'a> {
    graph: &'a Graph,
    mesh: &'a Mesh,
    layouts: Vec<Layout>,
    is_reread: Vec<bool>,
    /// The usual value of each size.
    sizes: Vec<usize>,
}

/// How far a search has come from the end of a chain.
#[derive(Clone, Copy)]
struct Reach {
    root: NodeId,
    depth: usize,
    /// Whether it has passed a node that is read again elsewhere. Only views may then be repeated.
    is_shared: bool,
}

impl Chains<'_> {
    /// How many ranks are likely to split the dimension that a node works along.
    fn ranks_along(&self, id: NodeId) -> usize {
        let axes = along(&self.graph.nodes[id]).into_iter().flat_map(|dim| self.layouts[id].axes(dim));
        axes.map(|axis| self.mesh.sizes()[axis]).product()
    }

    fn has_given_sizes(&self, node: &Node) -> bool {
        let inputs = node.inputs.iter().flat_map(|&input| &self.graph.nodes[input].shape);
        !node.sizes().chain(inputs).any(|size| is_from_data(size, &self.graph.symbols))
    }

    fn rewrite(&self, new: &mut Rewrite, id: NodeId) -> Option<NodeId> {
        let (node, ranks) = (&self.graph.nodes[id], self.ranks_along(id));
        if ranks == 1 || !self.has_given_sizes(node) {
            return None;
        }
        let reach = Reach { root: id, depth: 0, is_shared: false };
        let is_link = |source: &Source| !matches!(source, Source::Node(leaf, _) if *leaf == node.inputs[0]);
        match &node.op {
            Op::Cumsum { .. } | Op::Flip { .. } => prefix::in_blocks(self.graph, new, node, ranks),
            &Op::Slice { dim, ref start, step } if step > 1 => {
                (step <= self.graph.nodes[node.inputs[0]].shape[dim].bound()).then_some(())?;
                let mut covered = node.shape.clone();
                covered[dim] = &node.shape[dim] * step;
                let last = &covered[dim] - (step - 1);
                let frame = Frame::of(&covered).part(dim, &(Expr::default() - start), [&0.into(), &last]);
                let source = Some(self.best(node.inputs[0], frame, reach).0).filter(is_link)?;
                let inputs = vec![source.emit(self.graph, new, node, &covered)];
                Some(new.push(Node { op: Op::Slice { dim, start: 0.into(), step }, inputs, ..node.clone() }))
            }
            op => {
                let (source, _) = self.through(id, &Frame::of(&node.shape), reach)?;
                let is_plain = match (op, &source) {
                    (Op::Pad { .. }, Source::Parts(_, parts)) => {
                        !parts.iter().any(|part| !matches!(part.0, Source::Zeros) && is_link(&part.0))
                    }
                    (Op::Slice { .. } | Op::Pad { .. }, source) => !is_link(source),
                    _ => false,
                };
                (!is_plain).then(|| source.emit(self.graph, new, node, &node.shape))
            }
        }
    }

    /// The source of a node for `frame` that moves least, and how many elements that is.
    fn best(&self, id: NodeId, frame: Frame, reach: Reach) -> (Source, u128) {
        let (node, root) = (&self.graph.nodes[id], &self.graph.nodes[reach.root]);
        // What the chain overwrites need not be fetched, so a node is looked through even where it stays.
        if frame.leaves_in_place(node) && !frame.is_fixed() {
            return (Source::Node(id, frame), 0);
        }
        let is_view = matches!(node.op, Op::Slice { .. } | Op::Pad { .. } | Op::Const(_) | Op::Arrange(_));
        let reach =
            Reach { depth: reach.depth + 1, is_shared: reach.is_shared || self.is_reread[id], ..reach };
        let is_near =
            (node.source.within, node.source.phase) == (root.source.within, root.source.phase) || is_view;
        let is_open = reach.depth <= MOST_DEPTH
            && is_near
            && (is_view || !reach.is_shared)
            && self.has_given_sizes(node);
        let through = is_open.then(|| self.through(id, &frame, reach)).flatten();
        let moved = self.lacking(id, &frame);
        match through {
            // An elementwise op may have several operands to move in the place of its one result.
            Some(through)
                if !matches!(node.op, Op::Map(_)) || through.1 < moved + self.made_in_place(id, reach) =>
            {
                through
            }
            _ => (Source::Node(id, frame), moved),
        }
    }

    /// How many elements move so that the operands of an elementwise op lie as it does.
    fn made_in_place(&self, id: NodeId, reach: Reach) -> u128 {
        let reach = Reach { depth: reach.depth + 1, ..reach };
        let of_operand = |&operand: &NodeId| {
            let node = &self.graph.nodes[operand];
            match node.op {
                _ if reach.depth > MOST_DEPTH || self.is_reread[operand] || !self.has_given_sizes(node) => 0,
                Op::Map(_) => self.made_in_place(operand, reach),
                _ => self.through(operand, &Frame::of(&node.shape), reach).map_or(0, |through| through.1),
            }
        };
        self.graph.nodes[id].inputs.iter().map(of_operand).sum()
    }

    /// The source that goes on to the operands of a node, if its op allows that.
    fn through(&self, id: NodeId, frame: &Frame, reach: Reach) -> Option<(Source, u128)> {
        let (node, zero) = (&self.graph.nodes[id], Expr::default());
        let len = |at: usize, dim: usize| &self.graph.nodes[node.inputs[at]].shape[dim];
        // Each part has an operand or is zeros, the position of that operand's first element, and its own end.
        let (dim, parts): (usize, Vec<(Option<usize>, Expr, Expr)>) = match &node.op {
            &Op::Slice { dim, ref start, step: 1 } => {
                (dim, vec![(Some(0), &zero - start, node.shape[dim].clone())])
            }
            &Op::Pad { dim, ref before } => {
                let (start, end) =
                    ((None, zero.clone(), before.clone()), (None, zero.clone(), node.shape[dim].clone()));
                (dim, vec![start, (Some(0), before.clone(), before + len(0, dim)), end])
            }
            &Op::Update { dim, ref start } => {
                let old = |end: &Expr| (Some(0), zero.clone(), end.clone());
                (dim, vec![old(start), (Some(1), start.clone(), start + len(1, dim)), old(&node.shape[dim])])
            }
            &Op::Concat { dim } if node.inputs.len() <= MOST_PARTS => {
                let starts = (0..node.inputs.len()).scan(zero.clone(), |end, at| {
                    let start = std::mem::replace(end, &*end + len(at, dim));
                    Some((Some(at), start, end.clone()))
                });
                (dim, starts.collect())
            }
            Op::Const(_) | Op::Map(_) | Op::Arrange(_) => return self.elementwise(id, frame, reach),
            _ => return None,
        };
        let (mut sources, mut moved, mut start) = (Vec::new(), 0, zero.clone());
        for (operand, at, end) in parts {
            let part = frame.part(dim, &at, [&std::mem::replace(&mut start, end.clone()), &end]);
            if !part.is_empty() {
                let source = operand
                    .map_or((Source::Zeros, 0), |operand| self.best(node.inputs[operand], part, reach));
                sources.push((source.0, end + &frame.shifts[dim].by));
                moved += source.1;
            }
        }
        let source = if sources.len() > 1 {
            Source::Parts(dim, sources)
        } else {
            sources.pop().map_or(Source::Zeros, |only| only.0)
        };
        Some((source, moved))
    }

    fn elementwise(&self, id: NodeId, frame: &Frame, reach: Reach) -> Option<(Source, u128)> {
        let (node, mut own) = (&self.graph.nodes[id], frame.clone());
        if let Op::Arrange(sources) = &node.op {
            own = Frame::of(&self.graph.nodes[node.inputs[0]].shape);
            for (dim, source) in
                sources.iter().enumerate().filter_map(|(dim, source)| Some((dim, (*source)?)))
            {
                (own.shape[source], own.shifts[source]) =
                    (frame.shape[dim].clone(), frame.shifts[dim].clone());
            }
        }
        let (operands, moved): (Vec<_>, Vec<_>) =
            node.inputs.iter().map(|&input| self.best(input, own.clone(), reach)).unzip();
        Some((Source::Op(id, own.shape, operands), moved.into_iter().sum()))
    }

    /// The most elements that a rank sends or receives if a node is shifted into `frame`.
    fn lacking(&self, id: NodeId, frame: &Frame) -> u128 {
        let spans = |shape: &[Expr]| shape.iter().cloned().map(Span::plain).collect();
        let [from, to] = [&self.graph.nodes[id].shape, &frame.shape]
            .map(|shape| Side { layout: self.layouts[id].completed(), spans: spans(shape) });
        let transfer = Transfer { excerpts: vec![frame.excerpt()], ..Transfer::new(from, to, |_| false) };
        let traffic = transfer.evaluate(&|size| size.on_first_rank(&self.sizes)).traffic(self.mesh);
        traffic.sent.max(traffic.received)
    }
}
