//! Windows as views of their image. Each reader gets its own, so a convolution saves only the image for its gradient.

use shardstep_sharding::Expr;

use super::{rewriter::Rewriter, views::same_storage};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::scalar::{MapOp, Scalar},
        local::{LocalNode, LocalOp, clamped, position},
    },
};

impl Rewriter {
    /// `id`, or if it is windows, new nodes that compute those. For a matmul they read a dense image, and are in the form
    /// that `ir/program/windows.rs` knows.
    pub(super) fn unfolded(&mut self, id: NodeId, is_for_matmul: bool) -> NodeId {
        let LocalOp::Windows(slides) = self.nodes[id].op.clone() else { return id };
        let windows = self.nodes[id].clone();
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
        let node =
            |op, inputs: &[NodeId], dtype| LocalNode { op, inputs: inputs.into(), dtype, ..windows.clone() };
        let mut inside = None;
        for (op, sides) in guards {
            let sides = sides.map(|side| self.push(node(LocalOp::Index(side), &[], DType::I64)));
            let holds = self.push(node(LocalOp::Map(op), &sides, DType::Bool));
            let both = |others| self.push(node(LocalOp::Map(MapOp::And), &[others, holds], DType::Bool));
            inside = Some(inside.map_or(holds, both));
        }
        let values = self.push(node(LocalOp::View(index), &[image], windows.dtype));
        self.grains[values] = self.grains[image].map(|dim| if dim < taps { dim } else { channels });
        let Some(inside) = inside else { return values };
        let zeros = self.push(node(LocalOp::Const(Scalar::zero(windows.dtype)), &[], windows.dtype));
        let padded = node(LocalOp::Map(MapOp::Select), &[inside, values, zeros], windows.dtype);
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
