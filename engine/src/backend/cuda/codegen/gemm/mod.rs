//! GEMM on the tensor cores: the call of `gemm.cuh`, with its loaders and with the rest of a nest as its epilogue.

mod tiling;
mod windows;

use std::ops::Range;

use self::tiling::{Extents, FULL_TILE, GemmTiling, HALF_TILE};
use super::{
    launch::{Mapped, MappedLines, WARP},
    point::{Point, PointWork},
    scalar::stored_type,
    slot,
    source::{CudaSource, emit},
    tensor_cores::{self, FRAGMENT, WARPGROUP},
};
use crate::{
    dtype::DType,
    ir::{
        kernel::{Axis, BufferId, Nest, VECTOR_LOAD_BYTES},
        program::tiled::{TiledMatmul, TiledOperand},
    },
};

/// The columns that a lane finishes together.
const PACK: usize = 8;
/// So many rows of tiles run together.
const BAND: usize = 16;
/// While some teams wait for quantised weights, others widen their own.
const WIDENING_TEAMS: usize = 3;
/// An epilogue of more values is not repeated for each part of a tile, which would take long to compile.
const SHORT_EPILOGUE: usize = 8;

/// A matmul's groups, as the function `span` gives them. The only axis of its batch counts them.
#[derive(Clone, Copy)]
pub(super) struct Spans {
    pub by_depth: bool,
    /// Whether they may be read before the kernels ahead have ended.
    pub are_settled: bool,
}

pub(super) struct Gemm<'a> {
    pub nest: &'a Nest,
    pub shape: TiledMatmul,
    pub groups: Option<Spans>,
}

/// Chooses the threads of a kernel that runs `all`. Gives how many of them fetch a step, and how many such teams there are.
pub(super) fn share_threads(source: &mut CudaSource, all: &[Gemm]) -> [usize; 2] {
    let is_high = all.iter().any(|gemm| gemm.height(source) > HALF_TILE);
    let by_tma = all.iter().all(|gemm| gemm.mapped(source, [1; 3]).iter().all(Option::is_some));
    let fetchers = if by_tma { WARP } else { WARPGROUP * WARP };
    let teams = if all.iter().any(|gemm| gemm.is_packed(source)) { WIDENING_TEAMS } else { 1 };
    source.threads = if is_high { 2 } else { 1 } * WARPGROUP * WARP + teams * fetchers;
    [fetchers, teams]
}

impl Gemm<'_> {
    /// The bytes that it loads of the right operands, by which the nests of a kernel share its blocks.
    pub fn bytes(&self, source: &CudaSource) -> usize {
        let TiledMatmul { columns, segments, depth, rights, .. } = &self.shape;
        let [columns, segments, depth] = [columns, segments, depth].map(|axes| Axis::points(axes));
        let (runs, length) = self.runs();
        let counts = [runs, length.div_ceil(FULL_TILE), columns, segments, depth];
        counts
            .into_iter()
            .fold(rights.len() * source.dtype(rights[0].start.buffer).bytes(), usize::saturating_mul)
    }

    fn is_packed(&self, source: &CudaSource) -> bool {
        slot::packed_len(source, self.shape.rights.iter().map(|right| right.start.buffer)).is_some()
    }

    /// The rows of a slab, if the products of a batch share their tiles.
    fn slab(&self) -> Option<usize> {
        let TiledMatmul { batch, rows, left, rights, .. } = &self.shape;
        let is_shared = |right: &TiledOperand| !batch.iter().any(|axis| right.start.moves_along(axis));
        let fills_tiles = Axis::are_fixed(rows) && Axis::points(rows).is_multiple_of(FULL_TILE);
        let packs = self.groups.is_none() && Axis::points(batch) > 1 && left.is_k_major && !fills_tiles;
        (packs && rights.iter().all(is_shared)).then_some(FRAGMENT)
    }

    /// How many runs of rows there are, each of which starts a tile, and their length.
    fn runs(&self) -> (usize, usize) {
        let [batches, rows] = [&self.shape.batch, &self.shape.rows].map(|axes| Axis::points(axes));
        self.slab().map_or((batches, rows), |slab| (1, batches.saturating_mul(rows.next_multiple_of(slab))))
    }

    fn height(&self, source: &CudaSource) -> usize {
        let (rows, left) = (self.runs().1, &self.shape.left);
        let likely = match self.groups {
            // Groups are uneven.
            Some(Spans { by_depth: false, .. }) => {
                (2 * rows.div_ceil(Axis::points(&self.shape.batch)) + FRAGMENT).min(rows)
            }
            _ => rows,
        };
        let unit = if left.is_k_major { 8 } else { tensor_cores::panel(source.dtype(left.start.buffer)) };
        likely.next_multiple_of(unit).min(FULL_TILE)
    }

    /// What the TMA fetches of each operand for tiles of this height, width and depth, where it can.
    fn mapped(&self, source: &CudaSource, [height, width, step]: [usize; 3]) -> Vec<Option<Mapped>> {
        let rights = &self.shape.rights;
        let mapped = |number: usize, count: usize| {
            let (operand, along) = (self.shape.operand(number), self.shape.line(number));
            let (lines, taken) = if operand.is_k_major { (count, step) } else { (step, count) };
            if let Some(windows) = windows::mapped(source, &self.shape, number) {
                return Some(Mapped::Windows(windows, lines));
            }
            let (buffer, width) = (operand.start.buffer, Axis::points(along));
            // The lines of other products or slabs lie between one's panels.
            let is_stacked = match number == 0 {
                true => self.slab().is_some(),
                false => operand.is_k_major && rights.len() > 1,
            };
            let panels =
                if is_stacked { 1 } else { tensor_cores::joined_panels(source.dtype(buffer), width, taken) };
            let lines = MappedLines {
                buffer,
                pitch: operand.pitch,
                width,
                lines,
                panels,
                reads_ahead: height <= HALF_TILE,
            };
            (Axis::are_fixed(along) && tensor_cores::can_map(source, &lines)).then_some(Mapped::Lines(lines))
        };
        let all: Option<Vec<_>> = (1..=rights.len()).map(|number| mapped(number, width)).collect();
        let rights = (0..rights.len()).map(|dot| all.as_ref().map(|all| all[dot].clone()));
        [mapped(0, self.slab().unwrap_or(height))].into_iter().chain(rights).collect()
    }

    /// Writes the code for at most `most_blocks` blocks, numbered by `block`, and gives how many it needs.
    pub fn write(&self, source: &mut CudaSource, [fetchers, teams]: [usize; 2], most_blocks: usize) -> usize {
        let TiledMatmul { batch, rows, columns, segments, depth, left, rights, dots } = &self.shape;
        let (dtype, height) = (source.dtype(left.start.buffer), self.height(source));
        let (batches, length) = self.runs();
        let whole = length.div_ceil(height);
        let by_rows = self.groups.is_some_and(|groups| !groups.by_depth);
        let extents = Extents {
            dtype,
            dots: dots.len(),
            height,
            down: if by_rows {
                Axis::points(rows).min(whole + batches - 1)
            } else {
                batches.saturating_mul(whole)
            },
            columns: Axis::points(columns),
            depth: Axis::points(depth) / if self.groups.is_some() && !by_rows { batches } else { 1 },
            segments: Axis::points(segments),
            k_major: [left.is_k_major, rights[0].is_k_major],
            may_split: !by_rows,
        };
        let tiling = extents.tiling(source, most_blocks);
        let GemmTiling { width, depth: step, stages, splits, tiles, shared_bytes } = tiling;
        let warps = tiles.saturating_mul(height.div_ceil(FRAGMENT));
        let counters = if splits > 1 { source.reserve_counters(warps) } else { None };
        let (splits, counters) = counters.map_or((1, "nullptr".into()), |counters| (splits, counters));
        let share_bytes =
            if splits > 1 { warps * splits * FRAGMENT * dots.len() * width * size_of::<f32>() } else { 0 };
        let shares = source.reserve_workspace(share_bytes);
        let jobs = tiles.saturating_mul(splits);
        source.count_to(length);
        source.count_to(jobs.max(extents.segments.saturating_mul(Axis::points(depth))));
        source.reserve_stage(shared_bytes);
        tensor_cores::include(source, dtype, &[dots.len() * width], &[]);

        self.write_operands(source);
        let pack = self.write_epilogue(source);
        let is_streamed = extents.down == 1;
        let mapped = self.mapped(source, [height, width, step]);
        let loaders = [(0..1, false), (1..mapped.len(), is_streamed)].map(|(side, is_read_once)| {
            if let Some(Mapped::Windows(windows, lines)) = &mapped[side.start] {
                return vec![windows::loader(source, windows, *lines)];
            }
            let lines = |operand: usize| {
                if let Some(Mapped::Lines(lines)) = mapped[operand] { Some(lines) } else { None }
            };
            self.slot_loaders(source, side.clone()).unwrap_or_else(|| {
                side.map(|operand| tensor_cores::loader(source, lines(operand), is_read_once)).collect()
            })
        });
        let loaders = loaders.concat();
        source.include(include_str!("parts.cuh"));
        source.include(include_str!("gemm.cuh"));
        let even =
            format!("EvenParts{{{}}}", [batch, rows, depth].map(|axes| source.points(axes)).join(", "));
        let parts = match self.groups {
            None => self.slab().map_or(even.clone(), |slab| format!("PackedParts<{slab}>{{{even}}}")),
            Some(Spans { by_depth: true, .. }) => format!("GroupsOfDepth<decltype(span)>{{{even}, span}}"),
            Some(_) => format!("GroupsOfRows<decltype(span)>{{{even}, span}}"),
        };
        let early = rights.iter().all(|right| source.is_constant(right.start.buffer))
            && self.groups.is_none_or(|groups| groups.are_settled);
        let types = [dtype, self.nest.values[dots[0]].dtype].map(stored_type).join(", ");
        let ([left_k_major, right_k_major], count) = (extents.k_major, dots.len());
        let band = if self.groups.is_some() { 1 } else { BAND };
        let is_short = pack == PACK && self.nest.values.len() <= SHORT_EPILOGUE;
        let blocks = jobs.min(most_blocks);
        let [live_columns, live_segments] = [columns, segments].map(|axes| source.points(axes));
        emit!(source, "const decltype({}) right_loaders[] = {{{}}};", loaders[1], loaders[1..].join(", "));
        emit!(
            source,
            "TiledGemm<{types}, {count}, {height}, {width}, {step}, {left_k_major}, {right_k_major}, {}, {fetchers},",
            extents.segments > 1
        );
        emit!(
            source,
            "    {teams}, {stages}, {splits}, {band}, {is_streamed}, {early}, {pack}, {is_short}>::run(block, {blocks}, {parts},"
        );
        emit!(source, "    {live_columns}, {live_segments}, stage, {counters}, (float*){shares},");
        emit!(source, "    {}, left, right_loaders, right, epilogue);", loaders[0]);
        blocks
    }

    /// The loaders of the operands on one `side`, which have one type, if a load slot stands for any of those.
    fn slot_loaders(&self, source: &mut CudaSource, side: Range<usize>) -> Option<Vec<String>> {
        let buffers = Vec::from_iter(side.clone().map(|operand| self.shape.operand(operand).start.buffer));
        let slot = buffers.iter().find_map(|&buffer| source.slot(buffer))?;
        let dtype = source.dtype(slot.buffer);
        let pack = VECTOR_LOAD_BYTES / dtype.bytes();
        if side.clone().all(|operand| self.shape.is_looked_up(operand, &slot, pack)) {
            return Some(vec![tensor_cores::lookup_loader(source, slot.buffer); side.len()]);
        }
        let loader = if side.start > 0 && self.is_packed(source) {
            let loads =
                buffers.iter().filter_map(|&buffer| slot::packed_loader(source, buffer, "stream")).collect();
            let load = by_operand(source, dtype, loads, true);
            format!("PackedLoader<decltype({load})>{{{load}")
        } else {
            let load = |&buffer: &BufferId| {
                slot::computer(source, buffer, pack).unwrap_or_else(|| format!("load<{pack}>"))
            };
            let loads = buffers.iter().map(load).collect();
            let compute = by_operand(source, dtype, loads, false);
            format!("ComputeLoader<decltype({compute})>{{{compute}")
        };
        Some((0..side.len()).map(|operand| format!("{loader}, {operand}}}")).collect())
    }

    fn write_operands(&self, source: &mut CudaSource) {
        let TiledMatmul { batch, segments, left, rights, .. } = &self.shape;
        for (name, operands) in
            [("left = [&](", std::slice::from_ref(left)), ("right = [&](int dot, ", rights)]
        {
            emit!(source, "const auto {name}ix batch, ix segment) {{");
            source.declare_point(batch, "batch");
            source.declare_point(segments, "segment");
            for (dot, TiledOperand { start, pitch, .. }) in operands.iter().enumerate().rev() {
                let condition = if dot > 0 { format!("if (dot == {dot}) ") } else { String::new() };
                let element = stored_type(source.dtype(start.buffer));
                emit!(
                    source,
                    "{condition}return Matrix<const {element}>{{{}, {pitch}, 1}};",
                    source.address(start)
                );
            }
            source.line("};");
        }
    }

    /// Declares `epilogue`, and gives the number of columns that it takes.
    fn write_epilogue(&self, source: &mut CudaSource) -> usize {
        let TiledMatmul { batch, rows, columns, dots, .. } = &self.shape;
        let point = Point::new(self.nest, PointWork::Store(self.nest.stores.clone()));
        let pack = columns
            .last()
            .map(|axis| (axis, point.width_along(source, axis, PACK)))
            .filter(|pack| pack.1 > 1);
        source.line("const auto epilogue = [&](ix batch, ix row, ix column) {");
        source.declare_point(batch, "batch");
        source.declare_point(rows, "row");
        source.declare_point(columns, "column");
        point.write_epilogue(source, pack, dots);
        source.line("};");
        pack.map_or(1, |(_, width)| width)
    }
}

/// Declares a function of an operand's number and an address in it, which calls that operand's own of `functions`.
fn by_operand(source: &mut CudaSource, dtype: DType, functions: Vec<String>, prefetches: bool) -> String {
    let [parameter, argument] = if prefetches { [", int ahead", ", ahead"] } else { [""; 2] };
    let name = source.new_name("of_operand");
    emit!(
        source,
        "const auto {name} = [&](int operand, const {}* address{parameter}) {{",
        stored_type(dtype)
    );
    for (operand, function) in functions.into_iter().enumerate().rev() {
        let condition = if operand > 0 { format!("if (operand == {operand}) ") } else { String::new() };
        emit!(source, "{condition}return {function}(address{argument});");
    }
    source.line("};");
    name
}
