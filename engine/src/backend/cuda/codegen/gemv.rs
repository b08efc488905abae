//! GEMV, for nests that multiply matrices by a few vectors: how a block's threads share the matrices, and the
//! call of `gemv.cuh`.

use shardstep_sharding::Expr;

use super::{
    launch::{THREADS, WARP},
    point::{Point, PointWork},
    scalar::{held_type, rounded},
    slot,
    source::{CudaSource, emit, is_vectorised},
};
use crate::ir::kernel::{Access, Axis, Def, MOST_VECTORS, Nest, VECTOR_LOAD_BYTES, ValueId};

/// The vectorised loads that a thread makes before it uses any.
pub(super) const LOADS_IN_FLIGHT: usize = 8;
/// With up to this many tiles for each block, claiming them costs more than it evens out.
const FEW_TILES: usize = 2;
/// For quantised weights the compiler would take so many registers that fewer blocks than this fit.
const PACKED_RESIDENT_BLOCKS: usize = 2;
/// The most sums that a thread keeps in registers.
const MOST_SUMS: usize = 32;
/// Memory is read in sectors of this size, so neighbouring threads should cover at least one.
const SECTOR_BYTES: usize = 32;

struct GemvTerm<'a> {
    id: ValueId,
    axes: &'a [Axis],
    matrix: &'a Access,
    vector: &'a Access,
}

/// The matrix-vector products of a nest, with its axes parted by whether the matrices vary along them.
pub(super) struct Gemv<'a> {
    nest: &'a Nest,
    dots: Vec<GemvTerm<'a>>,
    rows: Vec<Axis>,
    vectors: Vec<Axis>,
}

/// The parameters of the template, which `gemv.cuh` explains.
struct GemvTiling {
    lanes: usize,
    loads: usize,
    deep: usize,
    wide: usize,
    across: bool,
}

impl GemvTiling {
    fn rows(&self) -> usize {
        THREADS / self.lanes * self.wide
    }
}

impl<'a> Gemv<'a> {
    /// `None` for a nest without products.
    pub fn of(nest: &'a Nest) -> Option<Self> {
        let dots = nest.values.iter().enumerate().filter_map(|(id, value)| match &value.def {
            Def::Dot { axes, matrix, vector } => Some(GemvTerm { id, axes, matrix, vector }),
            _ => None,
        });
        let dots: Vec<_> = dots.collect();
        let matrices: Vec<_> = dots.iter().map(|dot| dot.matrix.at.clone()).collect();
        let (mut rows, mut vectors) = (Vec::new(), Vec::new());
        for axis in &nest.outer {
            let fits = Axis::points(&vectors).saturating_mul(axis.extent.bound()) <= MOST_VECTORS;
            if fits && !axis.moves(&matrices) { &mut vectors } else { &mut rows }.push(axis.clone());
        }
        (!dots.is_empty()).then_some(Gemv { nest, dots, rows, vectors })
    }

    /// The bytes of the matrices, by which the nests of a kernel share its blocks.
    pub fn bytes(&self, source: &CudaSource) -> usize {
        let GemvTerm { axes, matrix, .. } = self.dots[0];
        let counts = [Axis::points(&self.rows), Axis::points(axes), source.dtype(matrix.buffer).bytes()];
        counts.into_iter().fold(self.dots.len(), usize::saturating_mul)
    }

    /// Writes the code for at most `most_blocks` blocks, numbered by `block`, and gives how many it needs.
    /// A function `prepare`, which makes the vector, is in scope.
    pub fn write(&self, source: &mut CudaSource, most_blocks: usize) -> usize {
        let tiling = self.tiling(source, most_blocks);
        let GemvTiling { lanes, loads, deep, wide, across } = tiling;
        let tiles = Axis::points(&self.rows).div_ceil(tiling.rows());
        let blocks = tiles.div_ceil(tiles.div_ceil(most_blocks));
        let (dots, vectors) = (self.dots.len(), Axis::points(&self.vectors));
        let sum = self.nest.values[self.dots[0].id].dtype.widened();
        let parts = if across { THREADS / WARP } else { lanes.div_ceil(WARP) };
        source.reserve_stage(parts * dots * vectors * tiling.rows() * sum.bytes());
        let early = self.dots.iter().all(|dot| source.is_constant(dot.matrix.buffer));

        if self.packed_len(source).is_some() {
            source.resident_blocks = PACKED_RESIDENT_BLOCKS;
        }
        self.write_matrix(source, deep * wide, early);
        self.write_vector(
            source,
            deep.min(VECTOR_LOAD_BYTES / source.dtype(self.dots[0].matrix.buffer).bytes()),
        );
        self.write_epilogue(source);
        let live = [&self.rows, &self.vectors, self.dots[0].axes].map(|axes| source.points(axes)).join(", ");
        let claims = tiles > FEW_TILES * blocks && u32::try_from(tiles).is_ok();
        let counter = claims.then(|| source.reserve_counters(1)).flatten().unwrap_or("nullptr".into());
        let shape = format!("{dots}, {vectors}, {lanes}, {loads}, {deep}, {wide}, {across}, {early}");
        emit!(source, "gemv<{}, {shape}>(", held_type(sum));
        emit!(source, "    block, {blocks}, {live}, stage, {counter}, matrix, factor, prepare, epilogue);");
        blocks
    }

    fn packed_len(&self, source: &CudaSource) -> Option<usize> {
        slot::packed_len(source, self.dots.iter().map(|dot| dot.matrix.buffer))
    }

    fn tiling(&self, source: &CudaSource, most_blocks: usize) -> GemvTiling {
        let (first, vectors) = (&self.dots[0], Axis::points(&self.vectors));
        let bytes = source.dtype(first.matrix.buffer).bytes();
        let (rows, depth) = (Axis::points(&self.rows), Axis::points(first.axes).max(1));
        let widest = |most: usize, fits: &dyn Fn(&GemvTerm, usize) -> bool| {
            let fits_all = |n: usize| n.is_power_of_two() && self.dots.iter().all(|dot| fits(dot, n));
            (1..=most.min(VECTOR_LOAD_BYTES / bytes)).rfind(|&n| fits_all(n))
        };
        let along_depth =
            |dot: &GemvTerm, n| dot.axes.last().is_some_and(|axis| is_vectorised(&dot.matrix.at, axis, n));
        let along_rows = |dot: &GemvTerm, n| {
            let alone = |axis: &Axis| n == 1 || !dot.vector.moves_along(axis);
            self.rows.last().is_some_and(|axis| is_vectorised(&dot.matrix.at, axis, n) && alone(axis))
        };
        let in_flight = (LOADS_IN_FLIGHT / self.dots.len()).max(1);
        let most_wide = MOST_SUMS / (self.dots.len() * vectors);
        let deep = self.packed_len(source).or_else(|| widest(VECTOR_LOAD_BYTES, &along_depth));
        match (deep, widest(most_wide, &along_rows)) {
            (None, Some(wide)) => {
                // The longest runs of rows that still give most multiprocessors a tile.
                let least = (SECTOR_BYTES / (wide * bytes)).max(1);
                let most = (THREADS / MOST_VECTORS / wide).min(WARP);
                let spread = rows / wide / most_blocks.div_ceil(3);
                let lanes = THREADS >> spread.max(least).min(most).ilog2();
                // Such tiles are too few for a second block on each, so one block loads for two.
                GemvTiling {
                    lanes,
                    loads: depth.div_ceil(lanes).min(2 * in_flight),
                    deep: 1,
                    wide,
                    across: true,
                }
            }
            (deep, _) => {
                // Enough lanes for one batch of loads to cover a row, and for each multiprocessor to have a tile.
                let deep = deep.unwrap_or(1);
                let to_fill = (most_blocks * THREADS / 2 / rows).min(depth / deep);
                let lanes = depth.div_ceil(deep * in_flight).max(to_fill).clamp(MOST_VECTORS, THREADS);
                let lanes = lanes.next_power_of_two();
                GemvTiling {
                    lanes,
                    loads: depth.div_ceil(lanes * deep).min(in_flight),
                    deep,
                    wide: 1,
                    across: false,
                }
            }
        }
    }

    fn write_matrix(&self, source: &mut CudaSource, pack: usize, constant: bool) {
        let first = &self.dots[0];
        let is_read_once = self.rows.iter().all(|axis| first.matrix.moves_along(axis));
        let load = if constant && is_read_once { "stream" } else { "load" };
        let is_packed = self.packed_len(source).is_some();
        let loads = self.dots.iter().map(|dot| match is_packed {
            true => slot::packed_loader(source, dot.matrix.buffer, load),
            false => slot::computer(source, dot.matrix.buffer, pack),
        });
        let loads =
            Vec::from_iter(loads.map(|computer| computer.unwrap_or_else(|| format!("{load}<{pack}>"))));
        source.line("const auto matrix = [&](int dot, ix row, ix k) {");
        source.declare_point(&self.rows, "row");
        source.declare_point(first.axes, "k");
        for (number, dot) in self.dots.iter().enumerate().rev() {
            let position = |var: &_| dot.axes.iter().position(|axis| axis.var == *var);
            let at = dot.matrix.at.substitute(&|var| position(var).map(|p| Expr::from(first.axes[p].var)));
            let condition = if number > 0 { format!("if (dot == {number}) ") } else { String::new() };
            // A matrix may be the vector too, but its first loads come before that is in shared memory.
            let (start, at) = (source.parameter(dot.matrix.buffer), source.expr(&at));
            emit!(source, "{condition}return {}(({start} + ({at})));", loads[number]);
        }
        source.line("};");
    }

    fn write_vector(&self, source: &mut CudaSource, deep: usize) {
        let GemvTerm { axes, vector, .. } = self.dots[0];
        source.line("const auto factor = [&](ix row, ix which, ix k) {");
        source.declare_point(&self.rows, "row");
        source.declare_point(&self.vectors, "which");
        source.declare_point(axes, "k");
        let address = source.address(vector);
        match axes.last().filter(|axis| !is_vectorised(&vector.at, axis, deep)) {
            Some(axis) => {
                let stride = vector.at.stride(&axis.var).unwrap_or(0);
                emit!(source, "return load_strided<{deep}>({address}, {stride});");
            }
            None => emit!(source, "return load<{deep}>({address});"),
        }
        source.line("};");
    }

    /// Declares `epilogue`, which is the rest of the nest: it takes the sums of one row, and stores the results.
    fn write_epilogue(&self, source: &mut CudaSource) {
        let mut point = Point::new(self.nest, PointWork::Store(self.nest.stores.clone()));
        source.line("const auto epilogue = [&](ix row, ix which) {");
        source.declare_point(&self.rows, "row");
        source.declare_point(&self.vectors, "which");
        point.load_ahead(source);
        let dtype = self.nest.values[self.dots[0].id].dtype;
        emit!(source, "return [=](const {}* sums) {{", held_type(dtype));
        for (number, dot) in self.dots.iter().enumerate() {
            emit!(source, "const auto v{} = {};", dot.id, rounded(&format!("sums[{number}]"), dtype));
        }
        point.write(source);
        source.line("};");
        source.line("};");
    }
}
