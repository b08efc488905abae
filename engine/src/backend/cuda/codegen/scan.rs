//! Scans (running sums) and scatters. Each element of a result is one thread's, or one warp's, so the order of
//! additions is fixed. Only integers, whose sums have no order, are added atomically.

use super::{
    launch::{THREADS, WARP},
    scalar::held_type,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::{Access, Axis, VECTOR_LOAD_BYTES},
    program::{Indices, ScanScatter, choice::KernelKind},
};

/// The slices of a scatter that are worth a class of targets of their own. Every class reads all the indices.
const SLICES_IN_CLASS: usize = 16;
const MOST_CLASSES: usize = 256;
/// The loads of a lane for one piece of a slice.
const PIECE_LOADS: usize = 4;

/// Gives the number of blocks.
pub(super) fn write(source: &mut CudaSource, scan: &ScanScatter) -> usize {
    let mut lines = Axis::over(&scan.shape);
    if Axis::points(&lines) == 0 {
        return 0;
    }
    // A scatter's result has an extent of its own, and addresses leave out a variable that can only be 0.
    let mut out_shape = scan.shape.clone();
    if let Some(scatter) = &scan.scatter {
        out_shape[scan.dim] = scatter.window.len.clone();
    }
    let (input, out) = (scan.input.at(&lines), scan.out.at(&Axis::over(&out_shape)));
    source.line("await_earlier_kernels();");
    if let (Some(indices), KernelKind::SliceScatter) = (&scan.scatter, source.choice.kind) {
        return slice_scatter(source, scan, indices, [input, out]);
    }
    let along = lines.remove(scan.dim);
    match &scan.scatter {
        None if source.choice.kind == KernelKind::WarpScan => warp_scan(source, &lines, &along, [input, out]),
        None => thread_scan(source, &lines, &along, [input, out]),
        Some(indices) => scatter(source, &lines, (scan.dim, &along), [input, out], indices),
    }
}

/// A thread for each line.
fn thread_scan(source: &mut CudaSource, lines: &[Axis], along: &Axis, [input, out]: [Access; 2]) -> usize {
    let blocks = Axis::points(lines).div_ceil(THREADS).min(source.target.blocks());
    let (count, step) = (source.points(lines), blocks * THREADS);
    emit!(source, "for (ix line = blockIdx.x * THREADS + threadIdx.x; line < {count}; line += {step}) {{");
    source.declare_point(lines, "line");
    emit!(source, "{} sum = 0;", held_type(source.dtype(out.buffer)));
    emit!(source, "for (ix {0} = 0; {0} < {1}; {0}++) {{", along.var, source.expr(&along.extent));
    emit!(source, "*{} = sum = add(sum, *{});", source.address(&out), source.address(&input));
    source.line("}");
    source.line("}");
    blocks
}

/// A warp for each line.
fn warp_scan(source: &mut CudaSource, lines: &[Axis], along: &Axis, accesses: [Access; 2]) -> usize {
    declare_addresses(source, lines, along, accesses);
    emit!(source, "scan({}, {}, from, to);", source.points(lines), source.expr(&along.extent));
    Axis::points(lines).div_ceil(THREADS / WARP).min(source.target.blocks())
}

/// Declares `from` and `to`, which find an element of a line.
fn declare_addresses(source: &mut CudaSource, lines: &[Axis], along: &Axis, accesses: [Access; 2]) {
    source.include(include_str!("scan.cuh"));
    for (name, access) in ["from", "to"].into_iter().zip(accesses) {
        emit!(source, "const auto {name} = [&](ix line, ix {}) {{", along.var);
        source.declare_point(lines, "line");
        emit!(source, "return {};", source.address(&access));
        source.line("};");
    }
}

/// A warp for each band of lines and class of targets.
fn scatter(
    source: &mut CudaSource,
    lines: &[Axis],
    (dim, along): (usize, &Axis),
    [input, out]: [Access; 2],
    indices: &Indices,
) -> usize {
    let (bands, warps) = (Axis::points(lines).div_ceil(WARP), source.target.blocks() * THREADS / WARP);
    let classes = (warps / bands).min(along.extent.bound() / SLICES_IN_CLASS).clamp(1, MOST_CLASSES);
    let blocks = (bands * classes).div_ceil(THREADS / WARP).min(source.target.blocks());

    source.count_to(bands * classes * WARP);
    let is_shared = indices.index.strides.len() == 1;
    let mut own = if is_shared { Vec::new() } else { lines.to_vec() };
    own.insert(if is_shared { 0 } else { dim }, along.clone());
    emit!(source, "const auto target = [&](ix line, ix {}) {{", along.var);
    source.declare_point(lines, "line");
    let index = format!("*{}", source.address(&indices.index.at(&own)));
    emit!(source, "return {};", source.locate(&index, &indices.window, indices.fault));
    source.line("};");

    declare_addresses(source, lines, along, [input, out]);
    let (count, slices) = (source.points(lines), source.expr(&along.extent));
    if source.choice.kind == KernelKind::AtomicScatter {
        let elements = Axis::points(lines).saturating_mul(along.extent.bound());
        source.count_to(elements);
        emit!(source, "scatter_integers({count}, {slices}, target, from, to);");
        return elements.div_ceil(THREADS).min(source.target.blocks());
    }
    if !is_shared {
        emit!(source, "scatter_each_line<{}>({count}, {slices}, target, from, to);", indices.adds);
        return Axis::points(lines).div_ceil(THREADS / WARP).min(source.target.blocks());
    }
    emit!(
        source,
        "scatter<{}, {}>({count}, {slices}, target, from, to);",
        1 << classes.ilog2(),
        indices.adds
    );
    blocks
}

/// A warp for each piece of a slice.
fn slice_scatter(
    source: &mut CudaSource,
    scan: &ScanScatter,
    indices: &Indices,
    accesses: [Access; 2],
) -> usize {
    let (axes, dims) = (Axis::over(&scan.shape), scan.slice_dims());
    let along = &axes[scan.dim];
    let others = (0..axes.len()).filter(|dim| *dim != scan.dim && !dims.contains(dim));
    let (lines, slice) = (
        Vec::from_iter(others.map(|dim| axes[dim].clone())),
        Vec::from_iter(dims.iter().map(|&dim| axes[dim].clone())),
    );
    let widest = VECTOR_LOAD_BYTES / source.dtype(scan.out.buffer).bytes();
    let width =
        slice.last().filter(|_| dims.last() == Some(&(axes.len() - 1))).and_then(|axis| axis.extent.known());
    let has_packs = width.is_some_and(|width| {
        [&scan.input, &scan.out].iter().all(|own| own.has_vectorised_rows(width as usize, widest))
    });
    let pack = if has_packs { widest } else { 1 };

    source.include(include_str!("scan.cuh"));
    let own = if indices.index.strides.len() == 1 { std::slice::from_ref(along) } else { &axes };
    emit!(source, "const auto index = [&](ix line, ix {}) {{", along.var);
    source.declare_point(&lines, "line");
    emit!(source, "return *{};", source.address(&indices.index.at(own)));
    source.line("};");
    emit!(
        source,
        "const auto target = [&](i64 given) {{ return {}; }};",
        source.locate("given", &indices.window, indices.fault)
    );
    for (name, access) in ["from", "to"].into_iter().zip(accesses) {
        emit!(source, "const auto {name} = [&](ix line, ix {}, ix element) {{", along.var);
        source.declare_point(&lines, "line");
        source.declare_point(&slice, "element");
        emit!(source, "return {};", source.address(&access));
        source.line("};");
    }
    let pieces = Axis::points(&slice).div_ceil(WARP * pack * PIECE_LOADS);
    let jobs = [along.extent.bound(), pieces].into_iter().fold(Axis::points(&lines), usize::saturating_mul);
    source.count_to(Axis::points(&axes));
    let counts = [source.points(&lines), source.expr(&along.extent), source.points(&slice)].join(", ");
    emit!(source, "scatter_slices<{pack}, {PIECE_LOADS}>({counts}, index, target, from, to);");
    jobs.div_ceil(THREADS / WARP).min(source.target.blocks())
}
