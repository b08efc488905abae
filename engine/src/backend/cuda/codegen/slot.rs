//! The functions through which a kernel reads an operand that a load slot may stand for. `slot.cuh` explains them.

use super::{
    point::{Point, PointWork},
    scalar::stored_type,
    source::{CudaSource, emit},
    value,
};
use crate::ir::{
    kernel::{BufferId, Def},
    program::slot::{PACKED_WORDS, Packed, Slot},
    size::is_multiple,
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
    let point = Point::new(slot.nest, PointWork::Give(slot.value));
    if is_multiple(&slot.row().extent, width) {
        point.write_vectorised(source, Some((slot.row(), width)));
    } else {
        emit!(source, "for (int e = 0; e < {width}; e++, address++) {{");
        declare_point(source, &slot);
        point.write(source);
        emit!(source, "given[e] = v{};", slot.value);
        source.line("}");
    }
    emit!(source, "return narrow_all<{element}>(given);");
    source.line("};");
    source.shared = shared;
    Some(name)
}

/// A function that gives the `Packed` at an address in `buffer`, if a slot of quantised weights stands for that. It takes the
/// words by the function `load`.
pub(super) fn packed_loader(source: &mut CudaSource, buffer: BufferId, load: &str) -> Option<String> {
    let slot = source.slot(buffer)?;
    let Packed { code, words, zero, scale } = slot.packed()?;
    source.include(include_str!("slot.cuh"));
    source.include(include_str!("packed.cuh"));
    let (name, element) = (source.new_name("packed"), stored_type(source.dtype(buffer)));
    let shared = source.shared.take();
    emit!(source, "const auto {name} = [&](const {element}* address) {{");
    declare_point(source, &slot);
    emit!(
        source,
        "Packed<{element}, Code::{code:?}> packed = {{{load}<{PACKED_WORDS}>({})}};",
        source.address(words)
    );
    for (field, id) in zero.map(|zero| ("zero", zero)).into_iter().chain([("scale", scale)]) {
        source.line("{");
        Point::new(slot.nest, PointWork::Give(id)).write(source);
        emit!(source, "packed.{field} = v{id};");
        source.line("}");
    }
    source.line("return packed;");
    source.line("};");
    source.shared = shared;
    Some(name)
}

/// A function that says where the words of that `Packed` lie.
pub(super) fn words_finder(source: &mut CudaSource, buffer: BufferId) -> Option<String> {
    let slot = source.slot(buffer)?;
    let (name, words) = (source.new_name("words"), slot.packed()?.words);
    emit!(source, "const auto {name} = [&](const {}* address) {{", stored_type(source.dtype(buffer)));
    declare_point(source, &slot);
    emit!(source, "return {};", source.address(words));
    source.line("};");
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
