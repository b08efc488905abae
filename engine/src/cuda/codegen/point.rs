//! The scalar code of a nest at one point, or at a pack of neighbouring points.

use super::{
    PACK_BYTES,
    scalar::{self, held_type, stored_type},
    source::{Source, emit, is_packed},
};
use crate::compile::nest::{Access, Axis, Def, Nest, ValueId};

/// Longer code is not repeated for each point of a pack, as compiling it would take longer than it saves.
const MOST_PACKED_VALUES: usize = 64;
const MOST_IN_PACK: usize = 8;

/// What a point does with its values.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// The nest's stores.
    Store,
    /// Folds `body` into the variable of reduction `into`, by the named function.
    Fold { into: ValueId, body: ValueId, function: &'static str },
}

/// A task, and the values that it computes. Value `n` is the variable `vn`, and those of reductions and
/// products are already declared.
pub(super) struct Point<'a> {
    nest: &'a Nest,
    task: Task,
    values: Vec<ValueId>,
    /// The reductions and products that it uses.
    pub given: Vec<ValueId>,
}

impl<'a> Point<'a> {
    pub fn new(nest: &'a Nest, task: Task) -> Self {
        let mut needed = vec![false; nest.values.len()];
        match task {
            Task::Store => nest.stores.iter().for_each(|&(_, value)| needed[value] = true),
            Task::Fold { body, .. } => needed[body] = true,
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

    fn stores(&self) -> &'a [(Access, ValueId)] {
        if matches!(self.task, Task::Store) { &self.nest.stores } else { &[] }
    }

    /// Loads now what [`Point::write`] would load later.
    pub fn load_ahead(&mut self, source: &mut Source) {
        let loads: Vec<_> = self.loads().map(|(id, _)| id).collect();
        loads.iter().for_each(|&id| self.declare(source, id));
        self.values.retain(|id| !loads.contains(id));
    }

    /// Does the task at the point that the variables of all axes name.
    pub fn write(&self, source: &mut Source) {
        self.write_packed(source, None);
    }

    /// Does the task at all points of `axes`, shared among `threads`, of which this is number `thread`.
    /// A pack of points is not worth leaving most of `busy` threads idle.
    pub fn write_loop(&self, source: &mut Source, axes: &[Axis], thread: &str, threads: usize, busy: usize) {
        let width = self.width(source, axes, busy);
        let points = source.points(axes);
        emit!(source, "for (ix at = {thread} * {width}; at < {points}; at += {}) {{", threads * width);
        source.declare_point(axes, "at");
        self.write_packed(source, axes.last().zip(Some(width)).filter(|_| width > 1));
        source.line("}");
    }

    /// The number of points in a pack.
    pub fn width(&self, source: &Source, axes: &[Axis], busy: usize) -> usize {
        let Some(axis) = axes.last().filter(|_| self.values.len() <= MOST_PACKED_VALUES) else { return 1 };
        let accesses =
            self.loads().map(|(_, access)| access).chain(self.stores().iter().map(|(access, _)| access));
        let widest = |access: &Access| {
            let most = (PACK_BYTES / source.dtype(access.buffer).bytes()).min(Axis::points(axes) / busy);
            (1..=most.min(MOST_IN_PACK)).rfind(|&n| n.is_power_of_two() && is_packed(&access.at, axis, n))
        };
        accesses.filter_map(widest).max().unwrap_or(1)
    }

    fn write_packed(&self, source: &mut Source, pack: Option<(&Axis, usize)>) {
        let packs = |access: &Access| pack.is_some_and(|(axis, width)| is_packed(&access.at, axis, width));
        let (packed, single): (Vec<_>, Vec<_>) =
            self.stores().iter().enumerate().partition(|(_, (access, _))| packs(access));
        if let Some((axis, width)) = pack {
            for (id, access) in self.loads().filter(|(_, access)| packs(access)) {
                emit!(source, "const auto p{id} = load<{width}>({});", source.address(access));
            }
            for (number, (access, _)) in &packed {
                emit!(source, "Pack<{}, {width}> s{number};", stored_type(source.dtype(access.buffer)));
            }
            emit!(source, "const ix first = {};", axis.var);
            source.line("#pragma unroll");
            emit!(source, "for (int e = 0; e < {width}; e++) {{");
            emit!(source, "const ix {} = first + e;", axis.var);
        }
        for &id in &self.values {
            match &self.nest.values[id].def {
                Def::Load(access) if packs(access) => emit!(source, "const auto v{id} = widen(p{id}[e]);"),
                _ => self.declare(source, id),
            }
        }
        if let Task::Fold { into, body, function } = self.task {
            emit!(source, "v{into} = {function}(v{into}, v{body});");
        }
        let narrowed =
            |value: ValueId| format!("narrow<{}>(v{value})", stored_type(self.nest.values[value].dtype));
        for (_, (access, value)) in single {
            emit!(source, "*{} = {};", source.address(access), narrowed(*value));
        }
        for (number, (_, value)) in &packed {
            emit!(source, "s{number}.set(e, {});", narrowed(*value));
        }
        if pack.is_some() {
            source.line("}");
        }
        for (number, (access, _)) in &packed {
            emit!(source, "store({}, s{number});", source.address(access));
        }
    }

    fn declare(&self, source: &mut Source, id: ValueId) {
        let values = &self.nest.values;
        let dtype = values[id].dtype;
        let value = match &values[id].def {
            Def::Const(scalar) => scalar::constant(*scalar, dtype),
            Def::Index(expr) => source.expr(expr),
            Def::Load(access) => format!("widen(*{})", source.address(access)),
            Def::Lookup { table, stride, index, window, fault } => {
                let [start, len, total] = [&window.start, &window.len, &window.total].map(|e| source.expr(e));
                emit!(source, "const ix k{id} = locate(v{index}, {start}, {len}, {total}, status, {fault});");
                format!("k{id} < 0 ? 0 : widen({}[k{id} * {stride}])", source.address(table))
            }
            Def::Map(op, operands) => {
                let names: Vec<_> = operands.iter().map(|operand| format!("v{operand}")).collect();
                scalar::map(*op, &names, operands.last().map_or(dtype, |&last| values[last].dtype), dtype)
            }
            Def::Reduce { .. } | Def::Dot { .. } => return,
        };
        emit!(source, "const {} v{id} = {value};", held_type(dtype));
    }
}
