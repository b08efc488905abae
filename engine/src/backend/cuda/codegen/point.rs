//! The scalar code of a nest at one point, or at a pack: the neighbouring points of one vectorised load.

use super::{
    scalar::{combiner, held_type, stored_type},
    source::{CudaSource, emit, is_vectorised},
    value,
};
use crate::ir::{
    kernel::{Access, Axis, Def, LEAST_PADDED_ROW, Nest, VECTOR_LOAD_BYTES, ValueId},
    size::is_multiple,
};

/// Longer code is not repeated for each point of a pack, as compiling it would take longer than it saves.
const MOST_VECTORISED_VALUES: usize = 80;
const MOST_IN_PACK: usize = 8;

/// A loop of up to this many turns is unrolled, so that later passes find what it loaded in registers.
const MOST_UNROLLED: usize = 4;

/// What a point does with its values.
#[derive(Clone)]
pub(super) enum PointWork {
    /// These of the nest's stores.
    Store(Vec<(Access, ValueId)>),
    /// For each of these reductions, folds its body into its variable.
    Fold(Vec<ValueId>),
    /// The same, into element `e` of the array `cn`, for point `e` of a pack.
    FoldApart(Vec<ValueId>),
    /// Declares this value. For point `e` of a pack, it also becomes element `e` of the array `given`.
    Give(ValueId),
}

/// A task, and the values that it computes. Those of reductions and GEMVs are already declared.
pub(super) struct Point<'a> {
    nest: &'a Nest,
    task: PointWork,
    values: Vec<ValueId>,
    /// The reductions and GEMVs that it uses.
    pub given: Vec<ValueId>,
}

/// The function and the body of each of some reductions.
fn folds<'a>(nest: &'a Nest, ids: &'a [ValueId]) -> impl Iterator<Item = (ValueId, &'static str, ValueId)> {
    ids.iter().filter_map(|&id| match nest.values[id].def {
        Def::Reduce { op, body, .. } => Some((id, combiner(op), body)),
        _ => None,
    })
}

impl<'a> Point<'a> {
    pub fn new(nest: &'a Nest, task: PointWork) -> Self {
        let mut needed = vec![false; nest.values.len()];
        match &task {
            PointWork::Store(stores) => stores.iter().for_each(|&(_, value)| needed[value] = true),
            PointWork::Give(id) => needed[*id] = true,
            PointWork::Fold(ids) | PointWork::FoldApart(ids) => {
                folds(nest, ids).for_each(|(.., body)| needed[body] = true)
            }
        }
        for (id, value) in nest.values.iter().enumerate().rev() {
            match &value.def {
                Def::Map(_, operands) if needed[id] => {
                    operands.iter().for_each(|&operand| needed[operand] = true)
                }
                Def::Lookup { index, .. } if needed[id] => needed[*index] = true,
                _ => {}
            }
        }
        let is_given = |&id: &ValueId| matches!(nest.values[id].def, Def::Reduce { .. } | Def::Dot { .. });
        let (given, values) = (0..needed.len()).filter(|&id| needed[id]).partition(is_given);
        Point { nest, task, values, given }
    }

    pub fn loads(&self) -> impl Iterator<Item = (ValueId, &'a Access)> {
        self.values.iter().filter_map(|&id| match &self.nest.values[id].def {
            Def::Load(access) => Some((id, access)),
            _ => None,
        })
    }

    fn stores(&self) -> &[(Access, ValueId)] {
        if let PointWork::Store(stores) = &self.task { stores } else { &[] }
    }

    /// Loads now what [`Point::write`] would load later.
    pub fn load_ahead(&mut self, source: &mut CudaSource) {
        let loads: Vec<_> = self.loads().map(|(id, _)| id).collect();
        loads.iter().for_each(|&id| value::declare(source, self.nest, id));
        self.values.retain(|id| !loads.contains(id));
    }

    /// Computes now the values that do not change along `axis`.
    pub fn declare_unvarying(&mut self, source: &mut CudaSource, axis: &Axis) {
        self.values = self.write_shared(source, axis, None);
    }

    /// Does the task at the point that the variables of all axes name.
    pub fn write(&self, source: &mut CudaSource) {
        self.write_vectorised(source, None);
    }

    /// Does the task at all points of `axes`, shared among `threads`, of which this is number `thread`.
    /// A pack of points is not worth leaving most of `busy` threads idle.
    pub fn write_loop(
        &self,
        source: &mut CudaSource,
        axes: &[Axis],
        thread: &str,
        threads: usize,
        busy: usize,
    ) {
        let width = self.width(source, axes, busy);
        let Some((last, rest)) = axes.split_last().filter(|_| width > 1) else {
            return self.share(source, axes, (thread, threads, 1), |source| self.write(source));
        };
        let along = |extent| [rest, &[Axis { extent, ..last.clone() }]].concat();
        let whole = whole_packs(last, width);
        self.share(source, &along(whole.extent.clone()), (thread, threads, width), |source| {
            self.write_vectorised(source, Some((&whole, width)));
        });
        if whole != *last {
            self.share(source, &along(&last.extent - &whole.extent), (thread, threads, 1), |source| {
                emit!(source, "if (const ix past = {} + {}; true) {{", source.expr(&whole.extent), last.var);
                emit!(source, "const ix {} = past;", last.var);
                self.write(source);
                source.line("}");
            });
        }
    }

    /// A loop in which `threads`, of which this is number `thread`, take turns at `width` points of `axes`.
    fn share(
        &self,
        source: &mut CudaSource,
        axes: &[Axis],
        (thread, threads, width): (&str, usize, usize),
        body: impl FnOnce(&mut CudaSource),
    ) {
        let (count, step) = (Axis::points(axes), threads * width);
        // An empty nest has no threads.
        if Axis::are_fixed(axes) && step > 0 && count.is_multiple_of(step) && count / step <= MOST_UNROLLED {
            source.count_to(count);
            source.line("#pragma unroll");
            emit!(source, "for (int turn = 0; turn < {}; turn++) {{", count / step);
            emit!(source, "const ix at = {thread} * {width} + (ix)turn * {step};");
        } else {
            source.count_to(step);
            if let PointWork::Fold(_) = self.task {
                emit!(source, "#pragma unroll {MOST_UNROLLED}");
            }
            emit!(source, "for (ix at = {thread} * {width}; at < {}; at += {step}) {{", source.points(axes));
        }
        source.declare_point(axes, "at");
        body(source);
        source.line("}");
    }

    /// The number of points in a pack.
    pub fn width(&self, source: &CudaSource, axes: &[Axis], busy: usize) -> usize {
        let most = Axis::points(axes) / busy;
        let is_long = |axis: &Axis| axis.extent.bound() >= LEAST_PADDED_ROW;
        axes.last().map_or(1, |axis| match is_long(axis) {
            true => self.width_along(source, &whole_packs(axis, MOST_IN_PACK), most),
            false => self.width_along(source, axis, most),
        })
    }

    /// The widest pack, of at most `most` points, that divides `axis` and in which some access is one instruction.
    pub fn width_along(&self, source: &CudaSource, axis: &Axis, most: usize) -> usize {
        let most = if self.values.len() <= MOST_VECTORISED_VALUES { most.min(MOST_IN_PACK) } else { 1 };
        let accesses =
            self.loads().map(|(_, access)| access).chain(self.stores().iter().map(|(access, _)| access));
        let widest = |access: &Access| {
            let most = most.min(VECTOR_LOAD_BYTES / source.dtype(access.buffer).bytes());
            (1..=most).rfind(|&n| n.is_power_of_two() && is_vectorised(&access.at, axis, n))
        };
        accesses.filter_map(widest).max().unwrap_or(1)
    }

    /// Does the task at the points of a pack along an axis, from the one that the variables name.
    pub fn write_vectorised(&self, source: &mut CudaSource, pack: Option<(&Axis, usize)>) {
        self.write_in_phases(source, pack, &[]);
    }

    /// Writes the body of a GEMM's epilogue. It loads what a pack needs, and returns the function that does the rest,
    /// given a function `sums(dot, e)` for the value of each of `dots` at each point.
    pub fn write_epilogue(&self, source: &mut CudaSource, pack: Option<(&Axis, usize)>, dots: &[ValueId]) {
        self.write_in_phases(source, pack, dots);
        source.line("};");
    }

    fn write_in_phases(&self, source: &mut CudaSource, pack: Option<(&Axis, usize)>, dots: &[ValueId]) {
        let packs =
            |access: &Access| pack.is_some_and(|(axis, width)| is_vectorised(&access.at, axis, width));
        let (packed, single): (Vec<_>, Vec<_>) =
            self.stores().iter().enumerate().partition(|(_, (access, _))| packs(access));
        let mut rest = self.values.clone();
        if let Some((axis, width)) = pack {
            rest = self.write_shared(source, axis, Some(width));
            for (id, access) in self.loads().filter(|(_, access)| packs(access)) {
                emit!(source, "const auto p{id} = load<{width}>({});", source.address(access));
            }
        }
        if !dots.is_empty() {
            source.line("return [=](auto sums) {");
        }
        if let Some((axis, width)) = pack {
            for (number, (access, _)) in &packed {
                emit!(source, "{} s{number}[{width}];", held_type(source.dtype(access.buffer)));
            }
            emit!(source, "const ix first = {};", axis.var);
            source.line("#pragma unroll");
            emit!(source, "for (int e = 0; e < {width}; e++) {{");
            emit!(source, "const ix {} = first + e;", axis.var);
        }
        for (dot, id) in dots.iter().enumerate() {
            emit!(source, "const auto v{id} = sums({dot}, {});", if pack.is_some() { "e" } else { "0" });
        }
        for id in rest {
            match &self.nest.values[id].def {
                Def::Load(access) if packs(access) => emit!(source, "const auto v{id} = widen(p{id}[e]);"),
                Def::Lookup { .. }
                    if pack.is_some_and(|(axis, width)| self.is_vectorised_row(id, axis, width)) =>
                {
                    emit!(source, "const auto v{id} = widen(p{id}[e]);");
                }
                _ => value::declare(source, self.nest, id),
            }
        }
        match &self.task {
            &PointWork::Give(id) if pack.is_some() => {
                emit!(source, "given[e] = {};", value::unrounded(self.nest, id))
            }
            PointWork::Store(_) | PointWork::Give(_) => {}
            PointWork::Fold(ids) => {
                folds(self.nest, ids).for_each(|(id, f, body)| emit!(source, "v{id} = {f}(v{id}, v{body});"));
            }
            PointWork::FoldApart(ids) => {
                folds(self.nest, ids)
                    .for_each(|(id, f, body)| emit!(source, "c{id}[e] = {f}(c{id}[e], v{body});"));
            }
        }
        let stored = |value: ValueId| stored_type(self.nest.values[value].dtype);
        for (_, (access, value)) in single {
            emit!(
                source,
                "*{} = narrow<{}>({});",
                source.address(access),
                stored(*value),
                value::unrounded(self.nest, *value)
            );
        }
        for (number, (_, value)) in &packed {
            emit!(source, "s{number}[e] = {};", value::unrounded(self.nest, *value));
        }
        if pack.is_some() {
            source.line("}");
        }
        for (number, (access, value)) in &packed {
            emit!(source, "store({}, narrow_all<{}>(s{number}));", source.address(access), stored(*value));
        }
    }

    /// Whether value `id` is a lookup that finds a whole pack in one row.
    fn is_vectorised_row(&self, id: ValueId, axis: &Axis, width: usize) -> bool {
        let Def::Lookup { table, stride, index, .. } = &self.nest.values[id].def else { return false };
        is_vectorised(&table.at, axis, width)
            && stride.is_multiple_of(width)
            && !self.nest.varying(axis)[*index]
    }

    /// Writes what the points of a pack have in common, and gives the other values.
    fn write_shared(&self, source: &mut CudaSource, axis: &Axis, width: Option<usize>) -> Vec<ValueId> {
        let varying = self.nest.varying(axis);
        let (rest, shared): (Vec<_>, Vec<_>) = self.values.iter().partition(|&&id| varying[id]);
        shared.into_iter().for_each(|id| value::declare(source, self.nest, id));
        let Some(width) = width else { return rest };
        for &id in rest.iter().filter(|&&id| self.is_vectorised_row(id, axis, width)) {
            let (dtype, row) =
                (stored_type(self.nest.values[id].dtype), value::locate(source, self.nest, id));
            emit!(
                source,
                "const auto p{id} = k{id} < 0 ? Vectorised<{dtype}, {width}>{{}} : load<{width}>({row});"
            );
        }
        rest
    }
}

/// The part of `axis` that packs of `width` fill.
fn whole_packs(axis: &Axis, width: usize) -> Axis {
    match is_multiple(&axis.extent, width) {
        true => axis.clone(),
        false => Axis { var: axis.var, extent: axis.extent.at_least(0).div_floor(width) * width },
    }
}
