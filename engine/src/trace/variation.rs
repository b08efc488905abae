//! How the values of local tensors vary along each mesh axis.
//!
//! That shows where `global` would take different values for replicas, and which random numbers must be each rank's own.

use shardstep_sharding::{Expr, Mesh, Placement, Role, Rule};

use crate::{
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{
            Graph, Node, factors,
            op::{Op, Relabel},
        },
    },
};

/// How the ranks along one axis compare in a node's values.
#[derive(Clone, Copy, PartialEq)]
enum Variation {
    Same,
    /// Each has a chunk of this dimension.
    Cut(usize),
    /// They may differ in another way.
    Different,
}

/// What the uses of a node ask of the random numbers in it, where all ranks along an axis compute it alike.
#[derive(Clone, Default)]
struct Uses {
    /// Whether any needs the ranks to stay alike.
    is_shared: bool,
    /// How the ranks' values are to vary, for each use that wants them independent.
    independent: Vec<Variation>,
}

/// The variation of each node along one axis.
pub(super) struct Variations<'a> {
    graph: &'a Graph,
    axis: usize,
    of_nodes: Vec<Variation>,
}

/// The variations along each axis of more than one rank; none in a graph without local tensors.
pub(super) fn along_axes<'a>(graph: &'a Graph, mesh: &Mesh) -> Result<Vec<Variations<'a>>> {
    let has_local = graph.nodes.iter().any(|node| match node.op {
        Op::Relabel { kind, .. } => kind != Relabel::Place,
        _ => false,
    });
    let axes = (0..mesh.sizes().len()).filter(|&axis| has_local && mesh.sizes()[axis] > 1);
    axes.map(|axis| Variations::new(graph, axis)).collect()
}

/// Fails where `global` calls a tensor replicated along an axis on which it may differ.
pub(super) fn check_replicas(graph: &Graph, mesh: &Mesh) -> Result {
    for Variations { axis, of_nodes, .. } in along_axes(graph, mesh)? {
        let is_wrong = |node: &&Node| match &node.op {
            Op::Relabel { to, kind: Relabel::ToGlobal, .. } => {
                to.placement(axis) == Placement::Replicate && of_nodes[node.inputs[0]] != Variation::Same
            }
            _ => false,
        };
        if let Some(node) = graph.nodes.iter().find(is_wrong) {
            return Err(Error::new(format!(
                "{} takes a tensor as replicated along `{}`, but the ranks may hold different values there: \
                 `all_reduce` or `all_gather` it first, or name the axis in the placement",
                node.source,
                mesh.names()[axis]
            )));
        }
    }
    Ok(())
}

pub(super) fn uses_coordinate(size: &Expr, axis: usize) -> bool {
    size.uses(|var| (var.role, var.id) == (Role::Coord, axis))
}

impl<'a> Variations<'a> {
    fn new(graph: &'a Graph, axis: usize) -> Result<Self> {
        let mut all = Variations { graph, axis, of_nodes: Vec::with_capacity(graph.nodes.len()) };
        for node in &graph.nodes {
            let variation = all.of_result(node)?;
            all.of_nodes.push(variation);
        }
        Ok(all)
    }

    pub fn axis(&self) -> usize {
        self.axis
    }

    pub fn varies(&self, id: NodeId) -> bool {
        self.of_nodes[id] != Variation::Same
    }

    fn of_result(&self, node: &Node) -> Result<Variation> {
        if let Op::Relabel { from, to, kind } = &node.op {
            return Ok(match (kind, from.placement(self.axis), to.placement(self.axis)) {
                (Relabel::Collective, Placement::Replicate, Placement::Replicate) => {
                    self.of_nodes[node.inputs[0]]
                }
                (Relabel::Place, ..) | (_, Placement::Replicate, _) => Variation::Same,
                (_, Placement::Shard(dim), _) => Variation::Cut(dim),
                _ => Variation::Different,
            });
        }
        if matches!(node.op, Op::Route { axis, .. } if axis == self.axis) {
            return Ok(Variation::Different);
        }
        if let Some(dim) = self.uneven_dimension(node) {
            return Ok(Variation::Cut(dim));
        }
        if !self.graph.operands_behind(node).iter().any(|&operand| self.varies(operand)) {
            let is_moved = node.sizes().any(|size| uses_coordinate(size, self.axis));
            return Ok(if is_moved { Variation::Different } else { Variation::Same });
        }
        let rule = factors::of(self.graph, node)?;
        let dim = self.cut_factor(node, &rule).and_then(|factor| position_of(factor, &rule.result));
        Ok(dim.map_or(Variation::Different, Variation::Cut))
    }

    fn uneven_dimension(&self, node: &Node) -> Option<usize> {
        node.shape.iter().position(|extent| uses_coordinate(extent, self.axis))
    }

    /// The factor of an op of which each rank has a chunk.
    fn cut_factor(&self, node: &Node, rule: &Rule) -> Option<usize> {
        let of_operand = |(&operand, dims): (&NodeId, &Vec<Option<usize>>)| match self.of_nodes[operand] {
            Variation::Cut(dim) => dims[dim],
            _ => None,
        };
        let inherited = self.graph.operands_behind(node).iter().zip(&rule.operands).find_map(of_operand);
        inherited.or_else(|| rule.result[self.uneven_dimension(node)?])
    }

    /// For each node, whether random numbers in it should differ along the axis, given the global tensors `results`.
    ///
    /// They should where they meet a tensor that varies, or become the parts of a global one. They should not where
    /// they are repeated along the dimension that is cut, as a weight or a bias is, nor where they are a global
    /// tensor themselves. So local code draws from the distribution that the same code has on whole tensors.
    pub fn wants_independent(&self, results: &[NodeId]) -> Result<Vec<bool>> {
        let nodes = &self.graph.nodes;
        let (mut uses, needed) = (vec![Uses::default(); nodes.len()], self.graph.needed_by(results));
        results.iter().for_each(|&result| uses[result].is_shared = true);
        for (id, node) in nodes.iter().enumerate().rev().filter(|&(id, _)| needed[id]) {
            for (&operand, asked) in
                self.graph.operands_behind(node).iter().zip(self.asked_of_operands(id, &uses[id])?)
            {
                let all = &mut uses[operand];
                all.is_shared |= asked.is_shared;
                for variation in asked.independent {
                    if !all.independent.contains(&variation) {
                        all.independent.push(variation);
                    }
                }
            }
        }
        Ok(uses.iter().map(|uses| !uses.is_shared && !uses.independent.is_empty()).collect())
    }

    fn asked_of_operands(&self, id: NodeId, own: &Uses) -> Result<Vec<Uses>> {
        let node = &self.graph.nodes[id];
        let shared = Uses { is_shared: true, independent: Vec::new() };
        match &node.op {
            Op::Relabel { to, kind: Relabel::ToGlobal | Relabel::Collective, .. }
                if to.placement(self.axis) != Placement::Replicate =>
            {
                return Ok(vec![Uses { is_shared: false, independent: vec![Variation::Different] }]);
            }
            Op::Relabel { kind: Relabel::Collective, .. } if !self.varies(id) => {
                return Ok(vec![own.clone()]);
            }
            Op::Relabel { .. } | Op::Place { .. } | Op::SetSize(_) | Op::Loop(_) => {
                return Ok(vec![shared; 2]);
            }
            _ => {}
        }
        let rule = factors::of(self.graph, node)?;
        let meets_variation = self.graph.operands_behind(node).iter().any(|&operand| self.varies(operand));
        // The factors along which the ranks are to differ, with `None` for no factor in particular.
        let (is_shared, factors) = match (self.varies(id), self.cut_factor(node, &rule)) {
            (true, None) if !meets_variation => (true, Vec::new()),
            (true, factor) => (false, vec![factor]),
            (false, _) => {
                let factor = |variation: &Variation| match *variation {
                    Variation::Cut(dim) => rule.result[dim],
                    _ => None,
                };
                (own.is_shared, own.independent.iter().map(factor).collect())
            }
        };
        let of_operand = |dims: &Vec<Option<usize>>| {
            let variation = |factor: &Option<usize>| match *factor {
                Some(factor) => position_of(factor, dims).map(Variation::Cut),
                None => Some(Variation::Different),
            };
            match factors.iter().map(variation).collect() {
                Some(independent) => Uses { is_shared, independent },
                None => shared.clone(),
            }
        };
        Ok(rule.operands.iter().map(of_operand).collect())
    }
}

fn position_of(factor: usize, dims: &[Option<usize>]) -> Option<usize> {
    dims.iter().position(|&other| other == Some(factor))
}
