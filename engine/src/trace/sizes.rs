//! The sizes that a trace takes from the data.

use shardstep_sharding::Expr;

use super::{
    handle::Tensor,
    tracer::{DataSize, Tracer},
};
use crate::{
    dtype::DType,
    error::Result,
    ir::{dag::GraphOutput, graph::op::Op, size::Symbol},
};

impl Tracer {
    /// The size that `value` gives. One value gives the same size each time, if the symbol is the same.
    pub fn set_size(&mut self, value: Tensor, symbol: Symbol, may_leave_range: bool) -> Result<Expr> {
        let (id, symbol) = (self.id(value)?, Symbol { is_from_data: true, ..symbol });
        ensure!(
            !may_leave_range || self.within.is_none(),
            "in a loop or a branch, a size from the data cannot have a range that must be checked"
        );
        let is_set =
            |size: &&DataSize| size.value == id && self.is_open(self.graph.nodes[size.setter].source.within);
        let mut known = self.data_sizes.all.iter().filter(is_set).map(|size| size.symbol);
        if let Some(known) = known.find(|&known| self.graph.symbols[known] == symbol) {
            return Ok(symbol.expr(known));
        }
        let number = self.graph.symbols.len();
        let setter = self.add(Op::SetSize(number), &[value], Vec::new(), DType::I64)?;
        self.data_sizes.all.push(DataSize {
            value: id,
            setter: self.id(setter)?,
            symbol: number,
            may_leave_range,
        });
        self.graph.symbols.push(symbol);
        Ok(self.graph.symbols[number].expr(number))
    }

    /// Adds a result for each size that a result's shape has or that must be checked, and gives those sizes.
    pub(super) fn report_sizes(&mut self) -> Vec<usize> {
        let graph = &mut self.graph;
        let is_needed = |size: &&DataSize| {
            let mut extents = graph.outputs.iter().flat_map(|output| &graph.nodes[output.node].shape);
            size.may_leave_range || extents.any(|extent| extent.uses(|var| var.is_size(size.symbol)))
        };
        let needed: Vec<_> = self.data_sizes.all.iter().filter(is_needed).collect();
        graph.outputs.extend(needed.iter().map(|size| GraphOutput { node: size.setter, updates: None }));
        needed.iter().map(|size| size.symbol).collect()
    }
}
