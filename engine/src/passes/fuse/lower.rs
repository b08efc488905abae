//! Writing the elements of nodes as the values of nests.

use std::cmp::Reverse;

use shardstep_sharding::{Expr, Role};

use super::{
    dot_dims::{DotDims, stride_of},
    draft::{Demand, DotShape, Draft},
    fuser::Fuser,
    policy::Origin,
    views::{StridedView, beneath_views},
};
use crate::{
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{op::Contraction, scalar::Scalar},
        kernel::{Access, Axis, Def, MOST_VECTORS, Value, ValueId},
        local::{LocalOp, Spot, volume},
        program::tiled::TiledMatmul,
    },
};

/// Each matmul in a nest takes registers for its weights and sums.
const MOST_DOTS: usize = 4;
const LEAST_COLUMNS: usize = 16;
/// Reductions often build on each other, as those of the top elements do, and each further nest then costs a launch.
const MOST_REDUCTIONS: usize = 16;

impl Fuser<'_> {
    /// The value that stands for element `index` of a node, as asked for on behalf of `parent`.
    fn demand(&mut self, parent: &Demand, id: NodeId, index: Vec<Expr>) -> ValueId {
        let (id, index) = beneath_views(self.nodes, id, index);
        let Demand { draft, nested, .. } = *parent;
        let (value, new) = self.drafts[draft].promise(id, &index);
        if new {
            self.demands[id].push(Demand { draft, value, index, within: parent.within.clone(), nested });
        } else if nested {
            let earlier = self.demands[id].iter_mut().filter(|d| (d.draft, d.value) == (draft, value));
            earlier.for_each(|demand| demand.nested = true);
        }
        value
    }

    fn fulfil(&mut self, id: NodeId, demand: &Demand, def: Def) {
        self.drafts[demand.draft].fulfil(demand.value, Value { dtype: self.nodes[id].dtype, def });
    }

    fn access(&mut self, operand: &StridedView, index: &[Expr]) -> Access {
        Access { buffer: self.buffer(operand.node), at: operand.address(index) }
    }

    /// Meets a demand by reading the node's buffer.
    pub(super) fn load(&mut self, id: NodeId, demand: &Demand) {
        let node = &self.nodes[id];
        self.needed_at[id] = self.needed_at[id].min(self.drafts[demand.draft].root);
        let def = if volume(&node.shape) == 0 {
            Def::Const(Scalar::zero(node.dtype))
        } else {
            Def::Load(self.access(&StridedView::whole(self.nodes, id), &demand.index))
        };
        self.fulfil(id, demand, def);
    }

    /// Meets demands by computing the node. Gives back those that their nest has no room for.
    pub(super) fn inline(&mut self, id: NodeId, demands: Vec<Demand>) -> Result<Vec<Demand>> {
        let mut refused = Vec::new();
        if !demands.is_empty() {
            self.note_needs(id);
        }
        for demand in demands {
            match self.define(id, &demand)? {
                Some(def) => {
                    self.drafts[demand.draft].inlined.push(id);
                    self.fulfil(id, &demand, def);
                }
                None => refused.push(demand),
            }
        }
        Ok(refused)
    }

    /// Has the nest that makes `demand` compute the node, and fill its buffer too.
    pub(super) fn store_beside(&mut self, id: NodeId, demand: Demand) -> Result {
        let draft = &mut self.drafts[demand.draft];
        let varying = draft.axes_in(&demand.index);
        if varying.contains(&false) {
            draft.outer = Some(varying);
        }
        self.add_store(&demand, &StridedView::whole(self.nodes, id), demand.value);
        if self.inline(id, vec![demand])?.is_empty() {
            Ok(())
        } else {
            Err(Error::internal("a nest refused to compute what it stores"))
        }
    }

    /// Starts the nests that fill the node's buffer.
    pub(super) fn store(&mut self, id: NodeId) -> Result {
        let node = &self.nodes[id];
        let whole = StridedView::whole(self.nodes, id);
        let mut parts = Vec::new();
        match &node.op {
            LocalOp::Concat { dim } => self.split_parts(id, *dim, whole, &mut parts),
            LocalOp::Assemble(spots) => {
                for (&part, Spot { offset, strides }) in node.inputs.iter().zip(spots.iter().cloned()) {
                    self.add_part(part, StridedView { node: id, offset, strides }, &mut parts);
                }
            }
            LocalOp::Update { dim, start } => {
                self.start_from_input(id);
                let offset = start * whole.strides[*dim];
                self.add_part(node.inputs[1], StridedView { offset, ..whole }, &mut parts);
            }
            _ => {
                let mut demand = self.later_host(id).unwrap_or_else(|| self.open_draft(id, &node.shape));
                demand.value = self.drafts[demand.draft].promise(id, &demand.index).0;
                return self.store_beside(id, demand);
            }
        }
        // Parts of one shape share a nest, and so share whatever they have in common.
        let nodes = self.nodes;
        let groups = parts.chunk_by(|a, b| nodes[a.0].shape == nodes[b.0].shape);
        let are_reduced = parts.iter().all(|(part, _)| self.traits[*part].origin == Some(Origin::Reduction));
        for group in
            groups.flat_map(|group| group.chunks(if are_reduced { MOST_REDUCTIONS } else { MOST_DOTS }))
        {
            let point = self.open_draft(id, &nodes[group[0].0].shape);
            for (part, target) in group {
                let value = self.demand(&point, *part, point.index.clone());
                self.add_store(&point, target, value);
            }
        }
        Ok(())
    }

    fn open_draft(&mut self, root: NodeId, shape: &[Expr]) -> Demand {
        let (draft, index) = Draft::over(root, self.traits[root].segment, shape);
        self.drafts.push(draft);
        Demand { draft: self.drafts.len() - 1, value: 0, index, within: Vec::new(), nested: false }
    }

    fn add_store(&mut self, point: &Demand, target: &StridedView, value: ValueId) {
        let access = self.access(target, &point.index);
        self.drafts[point.draft].stores.push((access, value));
    }

    fn split_parts(
        &self,
        concat: NodeId,
        dim: usize,
        mut target: StridedView,
        parts: &mut Vec<(NodeId, StridedView)>,
    ) {
        for &part in &self.nodes[concat].inputs {
            self.add_part(part, target.clone(), parts);
            target.offset = target.offset + &self.nodes[part].shape[dim] * target.strides[dim];
        }
    }

    /// A concatenation that nothing else reads is written part by part, straight into `target`.
    fn add_part(&self, part: NodeId, target: StridedView, parts: &mut Vec<(NodeId, StridedView)>) {
        match self.nodes[part].op {
            LocalOp::Concat { dim } if self.readers[part] == 1 => self.split_parts(part, dim, target, parts),
            _ => parts.push((part, target)),
        }
    }

    fn define(&mut self, id: NodeId, demand: &Demand) -> Result<Option<Def>> {
        let nodes = self.nodes;
        let (inputs, index) = (&nodes[id].inputs, &demand.index);
        Ok(Some(match &nodes[id].op {
            LocalOp::Const(scalar) => Def::Const(*scalar),
            LocalOp::Index(expr) => Def::Index(expr.bind(Role::Index, index)),
            LocalOp::Map(op) => {
                Def::Map(*op, inputs.iter().map(|&input| self.demand(demand, input, index.clone())).collect())
            }
            LocalOp::Reduce { op, dims } => {
                let draft = &mut self.drafts[demand.draft];
                draft.outer = Some(draft.axes_in(index));
                let extents: Vec<_> = dims.iter().map(|&d| nodes[inputs[0]].shape[d].clone()).collect();
                let (axes, along) = draft.open_reduction(extents);
                let mut index = index.clone();
                dims.iter().zip(along).for_each(|(&d, i)| index.insert(d, i));
                let inside = Demand { index: Vec::new(), within: axes.clone(), nested: true, ..*demand };
                Def::Reduce { op: *op, axes, body: self.demand(&inside, inputs[0], index) }
            }
            LocalOp::Take { dim, window } => {
                let table = self.operand(inputs[0])?;
                let mut at = index.clone();
                let taken =
                    at.splice(*dim..dim + index.len() + 1 - table.strides.len(), [Expr::default()]).collect();
                let chosen = if nodes[inputs[1]].shape.len() == index.len() { index.clone() } else { taken };
                Def::Lookup {
                    table: self.access(&table, &at),
                    stride: table.strides[*dim],
                    index: self.demand(demand, inputs[1], chosen),
                    window: window.clone(),
                    fault: self.fault(id, window),
                }
            }
            LocalOp::Contract(labels) => return self.dot(id, labels, demand),
            other => return Err(Error::internal(format!("no nest computes {other:?}"))),
        }))
    }

    /// `None` if the nest has matmuls already, and this one cannot run in step with them.
    fn dot(&mut self, id: NodeId, labels: &Contraction, demand: &Demand) -> Result<Option<Def>> {
        let nodes = self.nodes;
        let inputs = &nodes[id].inputs;
        let dot = DotDims::new(labels, &nodes[inputs[0]], &nodes[inputs[1]]);
        let sides = [dot.larger_side(), 1 - dot.larger_side()];
        let operands = [self.operand(inputs[sides[0]])?, self.operand(inputs[sides[1]])?];
        let stride = |i: usize, label| stride_of(dot.side(sides[i]), &operands[i].strides, label);
        let [mut matrix, mut vector] = [0, 1].map(|i| {
            let strides = labels.out.iter().map(|&label| stride(i, label)).collect();
            self.access(&StridedView { strides, ..operands[i].clone() }, &demand.index)
        });
        let is_gemm = dot.vectors() > MOST_VECTORS;
        if !is_gemm {
            self.vectors.insert(vector.buffer);
        }
        let summed = dot.summed.iter().map(|&l| (dot.extent(l).clone(), stride(0, l), stride(1, l)));
        let summed = merge_runs(summed.collect());

        let draft = &mut self.drafts[demand.draft];
        let rows = draft.axes.iter().map(|axis| matrix.at.stride(&axis.var)).collect();
        let shape = DotShape { summed: summed.clone(), vector: vector.clone(), rows };
        if draft.dots == MOST_DOTS || draft.dot.as_ref().is_some_and(|other| *other != shape) {
            return Ok(None);
        }
        let mut axes: Vec<Axis> = Vec::new();
        for (extent, matrix_stride, vector_stride) in summed {
            let (axis, along) = draft.open(&[extent]);
            matrix.at = matrix.at + &along[0] * matrix_stride;
            vector.at = vector.at + &along[0] * vector_stride;
            axes.extend(axis);
        }
        if is_gemm && draft.root != id {
            // The nest's loops may cut the matrix into pieces that are too small for tiles.
            let tiled = TiledMatmul::of_operands(
                &draft.axes,
                &axes,
                &vector,
                std::slice::from_ref(&matrix),
                nodes[inputs[0]].dtype,
            );
            if !tiled.is_ok_and(|tiled| {
                Axis::points(&tiled.columns) >= LEAST_COLUMNS && Axis::points(&tiled.rows) > MOST_VECTORS
            }) {
                return Ok(None);
            }
        }
        (draft.outer, draft.dot) = (Some(vec![true; draft.axes.len()]), Some(shape));
        draft.dots += 1;
        Ok(Some(Def::Dot { axes, matrix, vector }))
    }
}

/// Joins the summed dimensions that follow each other in the memory of both operands.
fn merge_runs(mut dims: Vec<(Expr, usize, usize)>) -> Vec<(Expr, usize, usize)> {
    dims.retain(|(extent, ..)| extent.known() != Some(1));
    dims.sort_by_key(|(_, matrix, _)| Reverse(*matrix));
    dims.dedup_by(|inner, outer| {
        let span = |stride: usize| stride.saturating_mul(inner.0.bound());
        let joins = inner.0.known().is_some() && (outer.1, outer.2) == (span(inner.1), span(inner.2));
        if joins {
            *outer = (&outer.0 * &inner.0, inner.1, inner.2);
        }
        joins
    });
    dims
}
