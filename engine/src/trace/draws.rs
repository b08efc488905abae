//! The random numbers of a trace, and which of them are each rank's own.

use shardstep_sharding::Expr;

use super::{handle::Tensor, tracer::Tracer, variation};
use crate::{
    dtype::DType,
    error::Result,
    ir::{dag::NodeId, graph::op::Op},
};

impl Tracer {
    /// The seed, and a number that no other draw of this trace gets.
    pub fn draw(&mut self) -> Result<(Tensor, i64)> {
        // `finish` gives the seed its position, behind all declared inputs.
        let seed = self.add(Op::Input(usize::MAX), &[], Vec::new(), DType::I64)?;
        let node = self.id(seed)?;
        (self.draws.seed, self.graph.nodes[node].source.within) = (Some(node), None);
        self.draws.count += 1;
        Ok((seed, self.draws.count))
    }

    /// Makes the draws that the global `results` depend on local, along the axes on which their uses ask for that.
    /// A gradient must know which tensors are local, so this comes before it.
    pub fn settle_draws(&mut self, results: &[NodeId]) -> Result {
        if self.draws.unsettled.is_empty() {
            return Ok(());
        }
        let needed = self.graph.needed_by(results);
        let (mut draws, mut later) = (Vec::new(), Vec::new());
        for draw in std::mem::take(&mut self.draws.unsettled) {
            let [key, salted_key, salt, bits] = [draw.key, draw.salted_key, draw.salt, draw.bits]
                .map(|tensor| self.index(tensor.0, "tensor"));
            let nodes = [key?, salted_key?, salt?, bits?];
            if needed[nodes[3]] { draws.push((nodes, Expr::default())) } else { later.push(draw) }
        }
        self.draws.unsettled = later;
        for along in variation::along_axes(&self.graph, &self.mesh)? {
            let (axis, is_wanted) = (along.axis(), along.wants_independent(results)?);
            for ([key, .., bits], position) in &mut draws {
                // A key that varies is the user's own way to tell the ranks apart.
                if !along.varies(*key) && (along.varies(*bits) || is_wanted[*bits]) {
                    *position = &*position + self.mesh.coord(axis) * self.mesh.stride(axis);
                }
            }
        }
        for ([key, salted_key, salt, _], position) in draws {
            if position.known().is_none() {
                (self.graph.nodes[salt].op, self.graph.nodes[key].inputs) =
                    (Op::Size(position), vec![salted_key]);
            }
        }
        Ok(())
    }
}
