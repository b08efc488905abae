//! The loader of `paged.cuh`, for keys and values that each have an index of their own.

use crate::{
    backend::cuda::codegen::{launch::MappedLines, slot, source::CudaSource, tensor_cores},
    ir::{
        kernel::{Axis, Def},
        program::{Attend, Strided},
    },
};

/// For fewer neighbouring rows, the TMA would take more instructions than the threads' own copies.
pub(super) const PAGE_LINES: usize = 16;

/// For steps of so many `lines` of `tensor`, if a slot with such a list stands for that.
pub(super) fn loader(
    source: &mut CudaSource,
    attend: &Attend,
    tensor: &Strided,
    [lines, width]: [usize; 2],
    is_read_once: bool,
) -> Option<String> {
    let slot = source.slot(tensor.buffer)?;
    let Def::Lookup { table, stride, .. } = &slot.nest.values[slot.value].def else { return None };
    let start = tensor.at(&Axis::over(&attend.batch)).at;
    let step = slot.index_step(&start, tensor.strides[attend.batch.len()], attend.keys.bound())?;
    let list = slot::lister(source, &slot)?;
    let panels = tensor_cores::joined_panels(source.dtype(table.buffer), width, width);
    let whole = MappedLines { buffer: table.buffer, pitch: *stride, width, lines, panels, reads_ahead: true };
    // A tile keeps the panels of a page apart.
    let page = MappedLines { lines: PAGE_LINES, panels: 1, ..whole };
    let maps = [whole, page].map(|lines| match tensor_cores::can_map(source, &lines) {
        true => tensor_cores::loader(source, Some(lines), is_read_once),
        false => "Absent{}".into(),
    });
    Some(format!("paged_loader<{step}, {stride}>({list}, {})", maps.join(", ")))
}
