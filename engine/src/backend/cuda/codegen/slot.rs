//! The functions through which a kernel reads an operand that a load slot may stand for. `slot.cuh` explains them.

use shardstep_sharding::Expr;

use super::{
    point::{Point, PointWork},
    scalar::{constant, stored_type},
    source::{CudaSource, emit},
    value,
};
use crate::ir::{
    kernel::{Access, BufferId, Def},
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

/// The `list` and the `locate` for a slot that is a [plain lookup](Slot::plain_lookup), and the `Span` of the indices that have a row.
pub(super) fn lister(source: &mut CudaSource, slot: &Slot) -> Option<String> {
    let ([index, table], Def::Lookup { window, fault, .. }) =
        (slot.plain_lookup()?, &slot.nest.values[slot.value].def)
    else {
        return None;
    };
    source.include(include_str!("slot.cuh"));
    let (list, element) = (source.new_name("list"), stored_type(source.dtype(slot.buffer)));
    emit!(source, "const auto {list} = [&](const {element}* address) {{");
    declare_point(source, slot);
    emit!(source, "return Listed<{element}>{{{}, {}}};", source.address(index), source.address(table));
    source.line("};");
    let locate = source.new_name("locate");
    emit!(
        source,
        "const auto {locate} = [&](i64 index) {{ return {}; }};",
        source.locate("index", window, *fault)
    );
    let len = window.len.at_most(&(&window.total - &window.start)).at_least(0);
    let [start, end] = [window.start.clone(), &window.start + len].map(|bound| source.expr(&bound));
    Some(format!("{list}, {locate}, Span{{{start}, {end}}}"))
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

/// How many elements a load gives, if slots of quantised weights of one kind stand for all of `buffers`.
pub(super) fn packed_len(source: &CudaSource, buffers: impl Iterator<Item = BufferId>) -> Option<usize> {
    let kind =
        |buffer| source.slot(buffer)?.packed().map(|packed| (packed.code, packed.fours_share, packed.len()));
    let kinds: Vec<_> = buffers.map(kind).collect::<Option<_>>()?;
    kinds
        .first()
        .filter(|first| source.target.tensor_cores && kinds.iter().all(|own| own == *first))
        .map(|first| first.2)
}

/// A function that gives the `Packed` at an address in `buffer`, if a slot of quantised weights stands for that. It takes the
/// words by the function `load`, and brings those that lie so far `ahead` into the L2 cache.
pub(super) fn packed_loader(source: &mut CudaSource, buffer: BufferId, load: &str) -> Option<String> {
    let slot = source.slot(buffer)?;
    let Packed { code, words, zero, scale, fours_share } = slot.packed()?;
    source.include(include_str!("slot.cuh"));
    source.include(include_str!("packed.cuh"));
    let (name, dtype) = (source.new_name("packed"), source.dtype(buffer));
    let element = stored_type(dtype);
    let [zero, scale] = [zero, Some(scale)].map(|def| match def {
        Some(Def::Load(access)) => format!("{}->bits", by_element(source, &slot, access)),
        Some(Def::Const(scalar)) => format!("narrow<{element}>({}).bits", constant(*scalar, dtype)),
        _ => "0".into(),
    });
    let words = by_element(source, &slot, words);
    emit!(source, "const auto {name} = [&](const {element}* address, int ahead = 0) {{");
    emit!(source, "const ux element = address - {};", source.parameter(buffer));
    emit!(source, "const int* const words = {words};");
    source.line("if (ahead > 0) prefetch(words + ahead);");
    emit!(
        source,
        "return Packed<{element}, Code::{code:?}, {fours_share}>{{{load}<{PACKED_WORDS}>(words), {zero}, {scale}}};"
    );
    source.line("};");
    Some(name)
}

/// The address of a strided `access` at the point that would store the slot's `element`. Axes that lie together in both take
/// just one division.
fn by_element(source: &mut CudaSource, slot: &Slot, access: &Access) -> String {
    // Each has its strides in the slot and in the access.
    let (mut runs, mut start) = (Vec::<(usize, i64)>::new(), access.at.clone());
    for &(axis, own) in &slot.axes {
        let (len, stride) = (axis.extent.bound(), access.at.stride(&axis.var).unwrap_or(0));
        start = start - Expr::from(axis.var) * stride;
        match runs.last_mut() {
            Some(run) if *run == (len * own, len as i64 * stride) => *run = (own, stride),
            _ => runs.push((own, stride)),
        }
    }
    let term = |(at, &(own, stride)): (usize, &(usize, i64))| {
        let within = at.checked_sub(1).map_or(String::new(), |outer| format!(" % (ux){}", runs[outer].0));
        (stride != 0).then(|| format!(" + (ix)(element{within} / (ux){own}) * {stride}"))
    };
    let terms: String = runs.iter().enumerate().filter_map(term).collect();
    format!("({} + ({}){terms})", source.parameter(access.buffer), source.expr(&start))
}

/// Declares the variables of the point that would store to `address`.
fn declare_point(source: &mut CudaSource, slot: &Slot) {
    emit!(source, "ux rest = address - {};", source.parameter(slot.buffer));
    for (axis, stride) in &slot.axes {
        emit!(source, "const ix {} = rest / (ux){stride};", axis.var);
        emit!(source, "rest %= (ux){stride};");
    }
}
