//! The functions through which a kernel reads an operand that a load slot may stand for. `slot.cuh` explains them.

use super::{
    point::{Point, PointWork},
    scalar::stored_type,
    source::{CudaSource, emit},
    value,
};
use crate::ir::{
    kernel::{BufferId, Def},
    program::slot::Slot,
};

/// A `find` for `buffer`. Any slot of that must be a lookup.
pub(super) fn finder(source: &mut CudaSource, buffer: BufferId) -> String {
    source.include(include_str!("slot.cuh"));
    let Some(slot) = source.slot(buffer) else { return "Placed{}".into() };
    let (name, element) = (source.new_name("find"), stored_type(source.dtype(buffer)));
    emit!(source, "const auto {name} = [&](const {element}* address) -> const {element}* {{");
    declare_point(source, &slot);
    if let Def::Lookup { index, .. } = slot.nest.values[slot.value].def {
        Point::new(slot.nest, PointWork::Give(index)).write(source);
    }
    let row = value::locate(source, slot.nest, slot.value);
    emit!(source, "return k{} < 0 ? nullptr : {row};", slot.value);
    source.line("};");
    name
}

/// A `compute` for packs of `width` elements of `buffer`, if a slot stands for that.
pub(super) fn computer(source: &mut CudaSource, buffer: BufferId, width: usize) -> Option<String> {
    let slot = source.slot(buffer)?;
    source.include(include_str!("slot.cuh"));
    let (name, element) = (source.new_name("compute"), stored_type(source.dtype(buffer)));
    // The first loads come before any vector is in shared memory.
    let shared = source.shared.take();
    emit!(source, "const auto {name} = [&](const {element}* address) {{");
    declare_point(source, &slot);
    emit!(source, "decltype(widen(*address)) given[{width}];");
    Point::new(slot.nest, PointWork::Give(slot.value)).write_vectorised(source, Some((slot.row(), width)));
    emit!(source, "return narrow_all<{element}>(given);");
    source.line("};");
    source.shared = shared;
    Some(name)
}

/// Declares the variables of the point that would store to `address`.
fn declare_point(source: &mut CudaSource, slot: &Slot) {
    emit!(source, "ux rest = address - {};", source.parameter(slot.buffer));
    for (axis, stride) in &slot.axes {
        emit!(source, "const ix {} = rest / (ux){stride};", axis.var);
        emit!(source, "rest %= (ux){stride};");
    }
}
