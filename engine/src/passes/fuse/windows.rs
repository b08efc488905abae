//! Windows as views of their image. Each reader gets its own, so a convolution saves only the image for its gradient.

use shardstep_sharding::Expr;

use super::{
    dot_dims::DotDims,
    rewriter::Rewriter,
    views::{StridedView, same_storage},
};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::scalar::{MapOp, Scalar},
        kernel::MOST_VECTORS,
        local::{LocalNode, LocalOp, clamped, position, volume},
    },
    passes::target::Processor,
};

/// The TMA fetches this many half floats of a pixel at a time.
const PANEL: usize = 64;
/// Windows that it fetches load so much quicker that a matmul may have this many times the work.
const MOST_WASTE: usize = 3;
/// With a smaller image, the further kernels take longer than the matmul.
const LEAST_PADDED_IMAGE: usize = 1 << 16;

impl Rewriter {
    /// The matmul `node` with zeros after the channels of its windows, if the TMA can then fetch those, and that pays.
    pub(super) fn with_padded_channels(&mut self, node: &LocalNode) -> Option<NodeId> {
        let (LocalOp::Contract(labels), &[lhs, rhs]) = (&node.op, &node.inputs[..]) else { return None };
        let side =
            [lhs, rhs].iter().position(|&input| matches!(self.nodes[input].op, LocalOp::Windows(_)))?;
        let (mut windows, dot) =
            (self.nodes[node.inputs[side]].clone(), DotDims::new(labels, &self.nodes[lhs], &self.nodes[rhs]));
        let (label, last) = (*dot.side(side).last()?, windows.shape.len() - 1);
        let channels = usize::try_from(windows.shape[last].known()?).ok()?;
        let (whole, image) = (channels.next_multiple_of(PANEL), &self.nodes[windows.inputs[0]].shape);
        let pays = matches!(self.processor, Processor::Gpu(gpu) if gpu.warpgroups)
            && windows.dtype.is_half()
            && (channels + 1..=MOST_WASTE * channels).contains(&whole)
            && (LEAST_PADDED_IMAGE..=volume(&windows.shape) / 2).contains(&volume(image))
            && image[1..].iter().all(|len| len.known().is_some())
            && volume(&dot.extents(&dot.batch)) == 1
            && dot.vectors() > MOST_VECTORS;
        if !pays {
            return None;
        }
        let place = |labels: &[usize]| labels.iter().position(|&other| other == label);
        let (in_image, in_other, in_result) =
            (image.len() - 1, place(dot.side(1 - side)), place(&labels.out));
        windows.inputs[0] = self.padded(windows.inputs[0], in_image, whole);
        windows.shape[last] = whole.into();
        let (mut wider, windows) = (node.clone(), self.push(windows));
        let other = self.unfolded(node.inputs[1 - side], true);
        wider.inputs[side] = self.unfolded(windows, true);
        wider.inputs[1 - side] = in_other.map_or(other, |dim| self.padded(other, dim, whole));
        in_result.into_iter().for_each(|dim| wider.shape[dim] = whole.into());
        let product = self.with_operands(wider);
        if in_result.is_none() {
            return Some(product);
        }
        self.nodes.padded_products.push(StridedView::find(&self.nodes, product)?.node);
        Some(self.derive(product, LocalOp::View(position(&node.shape)), node.shape.clone()))
    }

    /// `id` with zeros after its elements along `dim`, up to `len`.
    fn padded(&mut self, id: NodeId, dim: usize, len: usize) -> NodeId {
        let mut like = self.nodes[id].clone();
        let own = std::mem::replace(&mut like.shape[dim], len.into());
        let mut index = position(&like.shape);
        let at = index[dim].clone();
        index[dim] = clamped(&at, &own);
        let values = self.derive(id, LocalOp::View(index), like.shape.clone());
        let padded = self.guarded(values, vec![(MapOp::Lt, [at, own])]);
        self.push(padded)
    }

    /// A node that has `values` where all `guards` hold, of which there must be one, and else zeros.
    fn guarded(&mut self, values: NodeId, guards: Vec<(MapOp, [Expr; 2])>) -> LocalNode {
        let like = self.nodes[values].clone();
        let node =
            |op, inputs: &[NodeId], dtype| LocalNode { op, inputs: inputs.into(), dtype, ..like.clone() };
        let mut inside = None;
        for (op, sides) in guards {
            let sides = sides.map(|side| self.push(node(LocalOp::Index(side), &[], DType::I64)));
            let holds = self.push(node(LocalOp::Map(op), &sides, DType::Bool));
            let both = |others| self.push(node(LocalOp::Map(MapOp::And), &[others, holds], DType::Bool));
            inside = Some(inside.map_or(holds, both));
        }
        let zeros = self.push(node(LocalOp::Const(Scalar::zero(like.dtype)), &[], like.dtype));
        node(LocalOp::Map(MapOp::Select), &[inside.expect("there is a guard"), values, zeros], like.dtype)
    }

    /// `id`, or if it is windows, new nodes that compute those. For a matmul they read a dense image, and are in the form
    /// that `ir/program/windows.rs` knows.
    pub(super) fn unfolded(&mut self, id: NodeId, is_for_matmul: bool) -> NodeId {
        let LocalOp::Windows(slides) = &self.nodes[id].op else { return id };
        let (slides, windows) = (slides.clone(), self.nodes[id].clone());
        let (mut image, at) = (windows.inputs[0], position(&windows.shape));
        if is_for_matmul && same_storage(&self.nodes, image).is_none() {
            image = self.shared_copy(image);
        }
        let (lens, channels) = (self.nodes[image].shape.clone(), at.len() - 1);
        let taps = channels - slides.len();
        let mut index = [&at[..taps], &at[channels..]].concat();
        let mut guards = Vec::new();
        for ((dim, slide), tap) in (1..).zip(slides).zip(&at[taps..]) {
            let source = slide.source(&at[dim], tap);
            index[dim] = clamped(&source, &lens[dim]);
            guards.extend((slide.before > 0).then(|| (MapOp::Le, [Expr::default(), source.clone()])));
            guards.push((MapOp::Lt, [source, lens[dim].clone()]));
        }
        let values = self.push(LocalNode { op: LocalOp::View(index), inputs: vec![image], ..windows });
        self.grains[values] = self.grains[image].map(|dim| if dim < taps { dim } else { channels });
        let padded = self.guarded(values, guards);
        match same_storage(&self.nodes, image).filter(|_| is_for_matmul) {
            Some(stored) => {
                let id = self.push(padded);
                self.nodes.windows.insert(id, stored);
                id
            }
            None => self.in_memory_order(&padded).unwrap_or_else(|| self.push(padded)),
        }
    }
}
