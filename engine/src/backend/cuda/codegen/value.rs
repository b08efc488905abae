//! The code of one value of a nest. Value `n` is the variable `vn`.

use super::{
    scalar::{self, held_type},
    source::{CudaSource, emit},
};
use crate::{
    dtype::DType,
    ir::{
        graph::scalar::MapOp,
        kernel::{Def, Nest, Value, ValueId},
    },
};

/// Declares `kn`, the row that lookup `n` finds, and gives the address in that row.
pub(super) fn locate(source: &mut CudaSource, nest: &Nest, id: ValueId) -> String {
    let Def::Lookup { table, stride, index, window, fault } = &nest.values[id].def else {
        return String::new();
    };
    emit!(source, "const ix k{id} = {};", source.locate(&format!("v{index}"), window, *fault));
    format!("({} + k{id} * {stride})", source.address(table))
}

/// Whether value `id` is the exponential of what was rounded to a half float, or a quotient by one plus that.
/// Its operand's own error is then a thousand times that of the quick way.
fn may_approximate(nest: &Nest, id: ValueId) -> bool {
    let values = &nest.values;
    let mut is_coarse: Vec<bool> = Vec::with_capacity(id);
    for value in &values[..id] {
        let inherits =
            matches!(&value.def, Def::Map(_, operands) if operands.iter().any(|&at| is_coarse[at]));
        is_coarse.push(inherits || value.dtype.is_half());
    }
    let is_quick_exp = |id: ValueId| matches!(&values[id].def, Def::Map(MapOp::Exp, of) if is_coarse[of[0]]);
    let is_one = |id: ValueId| matches!(values[id].def, Def::Const(one) if one.to_f64() == 1.0);
    match &values[id].def {
        Def::Map(MapOp::Div, of) => {
            matches!(&values[of[1]].def, Def::Map(MapOp::Add, terms) if is_one(terms[0]) && is_quick_exp(terms[1]))
        }
        _ => is_quick_exp(id),
    }
}

/// The variable that holds value `id` before it is rounded to a half float, so that a store rounds it only once.
pub(super) fn unrounded(nest: &Nest, id: ValueId) -> String {
    format!("{}{id}", if is_rounded(nest, id) { 'w' } else { 'v' })
}

fn is_rounded(nest: &Nest, id: ValueId) -> bool {
    let Value { dtype, def } = &nest.values[id];
    dtype.is_half() && matches!(def, Def::Map(op, _) if *op != MapOp::Select)
}

fn map(nest: &Nest, id: ValueId, op: MapOp, operands: &[ValueId]) -> String {
    let values = &nest.values;
    let (from, to) = (values[*operands.last().unwrap_or(&id)].dtype, values[id].dtype);
    // An index is often narrower than its value's type, and so quicker to compare.
    let compares_index = matches!(op, MapOp::Eq | MapOp::Lt | MapOp::Le)
        && from == DType::I64
        && operands.iter().any(|&operand| matches!(values[operand].def, Def::Index(_)));
    let name = |operand| if compares_index { format!("as_index(v{operand})") } else { format!("v{operand}") };
    let names: Vec<_> = operands.iter().map(name).collect();
    let quick = scalar::approximate(op, &names).filter(|_| to == DType::F32 && may_approximate(nest, id));
    quick.unwrap_or_else(|| scalar::map(op, &names, from, to))
}

pub(super) fn declare(source: &mut CudaSource, nest: &Nest, id: ValueId) {
    let values = &nest.values;
    let dtype = values[id].dtype;
    let value = match &values[id].def {
        Def::Const(scalar) => scalar::constant(*scalar, dtype),
        Def::Index(expr) => source.expr(expr),
        Def::Load(access) => format!("widen({})", source.load(access)),
        Def::Lookup { .. } => format!("k{id} < 0 ? 0 : widen(*{})", locate(source, nest, id)),
        Def::Map(op, operands) if is_rounded(nest, id) => {
            emit!(source, "const float w{id} = {};", map(nest, id, *op, operands));
            scalar::rounded(&format!("w{id}"), dtype)
        }
        Def::Map(op, operands) => map(nest, id, *op, operands),
        Def::Reduce { .. } | Def::Dot { .. } => return,
    };
    emit!(source, "const {} v{id} = {value};", held_type(dtype));
}
