//! A nest under construction. It grows backwards from its stores, so its values start as promises.

use std::collections::HashMap;

use shardstep_sharding::Expr;

use crate::ir::{
    dag::NodeId,
    intern::intern,
    kernel::{Access, Axis, Nest, Value, ValueId},
    local::{index_along, volume},
};

/// What all the matmuls of one nest have in common.
#[derive(PartialEq)]
pub(super) struct DotShape {
    /// The extent, matrix stride and vector stride of each summed axis.
    pub summed: Vec<(Expr, usize, usize)>,
    /// The vector's first element.
    pub vector: Access,
    /// The matrix's stride along each of the nest's axes.
    pub rows: Vec<Option<i64>>,
}

pub(super) struct Draft {
    /// The node that this nest stores.
    pub root: NodeId,
    /// That of the root's traits.
    pub segment: usize,
    pub axes: Vec<Axis>,
    pub stores: Vec<(Access, ValueId)>,
    /// Which of `axes` the reductions vary with, once there is one.
    pub outer: Option<Vec<bool>>,
    pub dot: Option<DotShape>,
    pub dots: usize,
    /// The nodes that it computes.
    pub inlined: Vec<NodeId>,
    values: Vec<Option<Value>>,
    promised: HashMap<(NodeId, Vec<Expr>), ValueId>,
    loops: usize,
    /// The loops of reductions, by their extents.
    reductions: HashMap<Vec<Expr>, (Vec<Axis>, Vec<Expr>)>,
}

impl Draft {
    /// A nest over `shape`, and the index of its point.
    pub fn over(root: NodeId, segment: usize, shape: &[Expr]) -> (Self, Vec<Expr>) {
        let (values, promised) = Default::default();
        let (axes, stores, inlined) = Default::default();
        let mut draft = Draft {
            root,
            segment,
            axes,
            stores,
            outer: None,
            dot: None,
            dots: 0,
            inlined,
            values,
            promised,
            loops: 0,
            reductions: HashMap::new(),
        };
        let (axes, index) = draft.open(shape);
        draft.axes = axes;
        (draft, index)
    }

    /// New loops over `extents`, and the index along each extent. An extent of 1 needs no loop.
    pub fn open(&mut self, extents: &[Expr]) -> (Vec<Axis>, Vec<Expr>) {
        let mut axes = Vec::new();
        let index = extents.iter().map(|extent| {
            let var = index_along(self.loops, extent);
            if extent.known() != Some(1) {
                self.loops += 1;
                axes.push(Axis { var, extent: extent.clone() });
            }
            Expr::from(var)
        });
        let index = index.collect();
        (axes, index)
    }

    /// As [`Draft::open`]. Reductions over equal extents share their variables, and so the values that they read.
    pub fn open_reduction(&mut self, extents: Vec<Expr>) -> (Vec<Axis>, Vec<Expr>) {
        let loops = self.reductions.get(&extents).cloned().unwrap_or_else(|| self.open(&extents));
        self.reductions.insert(extents, loops.clone());
        loops
    }

    /// The value that stands for an element of `node`, and whether it is asked for the first time.
    pub fn promise(&mut self, node: NodeId, index: &[Expr]) -> (ValueId, bool) {
        let next = self.values.len();
        let value = *self.promised.entry((node, index.to_vec())).or_insert(next);
        if value == next {
            self.values.push(None);
        }
        (value, value == next)
    }

    pub fn fulfil(&mut self, id: ValueId, value: Value) {
        self.values[id] = Some(value);
    }

    pub fn size(&self) -> usize {
        self.values.len()
    }

    /// Which of the nest's axes `index` varies with.
    pub fn axes_in(&self, index: &[Expr]) -> Vec<bool> {
        self.axes.iter().map(|axis| axis.moves(index)).collect()
    }

    /// The number of points along the axes whose flag in `chosen` is `wanted`.
    pub fn points(&self, chosen: &[bool], wanted: bool) -> usize {
        let axes = self.axes.iter().zip(chosen).filter(|(_, flag)| **flag == wanted);
        volume(axes.map(|(axis, _)| &axis.extent))
    }

    /// The nest, with each value after those that it uses and equal values merged.
    pub fn finish(mut self) -> Nest {
        let mut sorted = Sorter { old: self.values, placed: HashMap::new(), new: Vec::new() };
        self.stores.iter_mut().for_each(|(_, value)| *value = sorted.place(*value));
        let flags = self.outer.unwrap_or_else(|| vec![true; self.axes.len()]);
        let pick = |wanted| {
            self.axes
                .iter()
                .zip(&flags)
                .filter(|(_, flag)| **flag == wanted)
                .map(|(a, _)| a.clone())
                .collect()
        };
        Nest { outer: pick(true), inner: pick(false), values: sorted.new, stores: self.stores }
    }
}

struct Sorter {
    old: Vec<Option<Value>>,
    placed: HashMap<ValueId, ValueId>,
    new: Vec<Value>,
}

impl Sorter {
    fn place(&mut self, id: ValueId) -> ValueId {
        let Some(mut value) = self.old[id].take() else { return self.placed[&id] };
        value.def.operands_mut().iter_mut().for_each(|operand| *operand = self.place(*operand));
        let position = intern(&mut self.new, value);
        self.placed.insert(id, position);
        position
    }
}

/// A nest's need for one element of a node at each point of its loops.
pub(super) struct Demand {
    pub(super) draft: usize,
    pub(super) value: ValueId,
    pub(super) index: Vec<Expr>,
    /// The loops of the reduction that first asked for it, if one did.
    pub(super) within: Vec<Axis>,
    /// Whether any reduction asks for it.
    pub(super) nested: bool,
}
