//! Walks over instructions: the buffers that they touch, and the expressions in them.

use shardstep_sharding::{Expr, Role};

use super::{
    Action, Attend, Collective, Groups, Matmul, Program, Strided, control::Control, tiled::MOST_SKINNY_ROWS,
};
use crate::dtype::DType;
use crate::ir::{
    kernel::{Access, Axis, BufferId, Def, Kernel, MOST_VECTORS, Nest, Value},
    local::{Pieces, Window, volume},
};

/// The partial results of reductions down columns that a block of threads can hold beside its work along the rows.
const MOST_COLUMN_SUMS: usize = 8192;
/// Fewer rows are still in the cache for a second pass.
const LEAST_SUMMED_ROWS: usize = 2048;

impl Nest {
    pub fn reads(&self) -> impl Iterator<Item = BufferId> {
        let read = self.values.iter().flat_map(|value| match &value.def {
            Def::Load(access) | Def::Lookup { table: access, .. } => [Some(access), None],
            Def::Dot { matrix, vector, .. } => [Some(matrix), Some(vector)],
            _ => [None, None],
        });
        read.flatten().map(|access| access.buffer)
    }

    fn reads_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
        let read = self.values.iter_mut().flat_map(|value| match &mut value.def {
            Def::Load(access) | Def::Lookup { table: access, .. } => [Some(access), None],
            Def::Dot { matrix, vector, .. } => [Some(matrix), Some(vector)],
            _ => [None, None],
        });
        read.flatten().map(|access| &mut access.buffer)
    }

    pub fn writes(&self) -> impl Iterator<Item = BufferId> {
        self.stores.iter().map(|(access, _)| access.buffer)
    }

    /// The buffer of the vector that this nest's matmuls share, if it has matmuls.
    pub fn vector(&self) -> Option<BufferId> {
        self.values.iter().find_map(|value| match &value.def {
            Def::Dot { vector, .. } => Some(vector.buffer),
            _ => None,
        })
    }

    /// Whether its matmuls have too many vectors for a GEMV.
    pub fn has_gemm(&self) -> bool {
        self.vectors() > MOST_VECTORS
    }

    /// The most vectors that meet one of its matrices.
    pub fn vectors(&self) -> usize {
        let count = |value: &Value| {
            let Def::Dot { matrix, vector, .. } = &value.def else { return 0 };
            let own = self.outer.iter().filter(|axis| vector.moves_along(axis) && !matrix.moves_along(axis));
            volume(own.map(|axis| &axis.extent))
        };
        self.values.iter().map(count).max().unwrap_or(0)
    }

    /// How often its busiest loop turns.
    pub fn visits(&self) -> usize {
        let longest = self.reductions().map(Axis::points).fold(Axis::points(&self.inner), usize::max);
        Axis::points(&self.outer).saturating_mul(longest)
    }

    /// Whether this reduces down the columns of a matrix along which `rows` works, and the threads of that have the
    /// registers to do both. A norm's gradients by its gain and by its input are such a pair.
    pub fn reduces_columns_of(&self, rows: &Nest) -> bool {
        let are_alike = |a: &[Axis], b: &[Axis]| a.iter().map(|a| &a.extent).eq(b.iter().map(|b| &b.extent));
        let ([columns], []) = (&self.outer[..], &self.inner[..]) else { return false };
        let (width, count) = (columns.extent.bound(), self.reductions().count());
        let is_shared = |value: &Value| {
            let Def::Load(load) = &value.def else { return false };
            load.at.stride(&columns.var) == Some(1) && rows.reads().any(|buffer| buffer == load.buffer)
        };
        let is_float_sum = |value: &Value| match &value.def {
            Def::Reduce { axes, .. } => value.dtype.widened() == DType::F32 && are_alike(axes, &rows.outer),
            _ => true,
        };
        (1..=2).contains(&count)
            && (64..=MOST_COLUMN_SUMS / count).contains(&width)
            && width.is_multiple_of(8)
            && Axis::are_fixed(&self.outer)
            && Axis::points(&rows.outer) >= LEAST_SUMMED_ROWS
            && are_alike(&self.outer, &rows.inner)
            && rows.reductions().all(|axes| are_alike(axes, &rows.inner))
            && self.values.iter().all(is_float_sum)
            && self.values.iter().any(is_shared)
    }

    /// Whether a store is made once for all the inner points.
    pub fn is_of_row(&self, store: &Access) -> bool {
        !self.inner.is_empty() && !self.inner.iter().any(|axis| store.moves_along(axis))
    }

    /// The loops of each reduction.
    pub fn reductions(&self) -> impl Iterator<Item = &[Axis]> {
        self.values.iter().filter_map(|value| match &value.def {
            Def::Reduce { axes, .. } => Some(&axes[..]),
            _ => None,
        })
    }

    pub(crate) fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        fn extents(axes: &mut [Axis]) -> impl Iterator<Item = &mut Expr> {
            axes.iter_mut().map(|axis| &mut axis.extent)
        }
        let mut all: Vec<_> = extents(&mut self.outer).chain(extents(&mut self.inner)).collect();
        all.extend(self.stores.iter_mut().map(|(access, _)| &mut access.at));
        for value in &mut self.values {
            match &mut value.def {
                Def::Const(_) | Def::Map(..) => {}
                Def::Index(expr) => all.push(expr),
                Def::Load(access) => all.push(&mut access.at),
                Def::Lookup { table, window, .. } => all.extend(window.exprs_mut().chain([&mut table.at])),
                Def::Reduce { axes, .. } => all.extend(extents(axes)),
                Def::Dot { axes, matrix, vector } => {
                    all.extend(extents(axes).chain([&mut matrix.at, &mut vector.at]));
                }
            }
        }
        all
    }
}

impl Window {
    fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        [&mut self.start, &mut self.len, &mut self.total].into_iter()
    }
}

impl Kernel {
    /// The prologue, if any, and then the other nests.
    pub fn all_nests(&self) -> impl Iterator<Item = &Nest> {
        self.prologue.iter().chain(&self.nests)
    }

    /// Whether `new` may take the place of `old`: each element of `old` is read only by the point that
    /// stores the same element of `new`, and by the reductions of that point's row.
    pub fn can_replace(&self, old: BufferId, new: BufferId) -> bool {
        let mut involved =
            self.all_nests().filter(|n| n.reads().any(|b| b == old) || n.writes().any(|b| b == new));
        let (Some(nest), None) = (involved.next(), involved.next()) else { return false };
        // Other blocks may still be repeating the prologue when one stores its vector.
        if self.stores_vector && self.prologue.as_ref() == Some(nest) {
            return false;
        }
        let mut stores = nest.stores.iter().filter(|(access, _)| access.buffer == new);
        let (Some((store, _)), None) = (stores.next(), stores.next()) else { return false };
        let own_element = |def: &Def| match def {
            Def::Load(load) => load.buffer == old && nest.is_same_element(&store.at, &load.at),
            _ => false,
        };
        let harmless = nest.values.iter().filter(|value| own_element(&value.def)).count();
        let in_slots = self.slots.iter().flat_map(Nest::reads);
        harmless == nest.reads().chain(in_slots).filter(|&buffer| buffer == old).count()
            && !nest.is_of_row(store)
    }
}

impl Action {
    pub fn slots(&self) -> &[Nest] {
        match self {
            Action::Kernel(kernel) => &kernel.slots,
            Action::Matmul(Matmul { groups: Some(groups), .. }) => &groups.slots,
            Action::Attend(attend) => &attend.slots,
            _ => &[],
        }
    }

    /// `None` for a kind that has none.
    pub fn slots_mut(&mut self) -> Option<&mut Vec<Nest>> {
        match self {
            Action::Kernel(kernel) => Some(&mut kernel.slots),
            Action::Matmul(Matmul { groups: Some(groups), .. }) => Some(&mut groups.slots),
            Action::Attend(attend) => Some(&mut attend.slots),
            _ => None,
        }
    }

    /// Its nest, if it is a kernel that has just one.
    pub fn only_nest(&self) -> Option<&Nest> {
        match self {
            Action::Kernel(Kernel { prologue: None, slots, nests, .. })
                if nests.len() == 1 && slots.is_empty() =>
            {
                nests.first()
            }
            _ => None,
        }
    }

    /// One of its factors, if it is a matmul of more rows than a skinny one has.
    pub fn large_factor(&self) -> Option<BufferId> {
        match self {
            Action::Matmul(matmul) => Some(matmul.lhs.buffer),
            Action::Kernel(kernel) => {
                kernel.nests.iter().find(|nest| nest.vectors() > MOST_SKINNY_ROWS)?.vector()
            }
            _ => None,
        }
    }

    /// The multiply-adds of its matmuls, where `size` gives the value of each extent.
    pub fn multiply_adds(&self, size: &dyn Fn(&Expr) -> f64) -> f64 {
        let points = |axes: &[Axis]| axes.iter().map(|axis| size(&axis.extent)).product::<f64>();
        match self {
            Action::Kernel(kernel) => {
                let values =
                    kernel.nests.iter().flat_map(|nest| nest.values.iter().map(move |value| (nest, value)));
                values.fold(0.0, |sum, (nest, value)| match &value.def {
                    Def::Dot { axes, .. } => sum + points(&nest.outer) * points(axes),
                    _ => sum,
                })
            }
            Action::Matmul(matmul) => matmul.shape.iter().map(size).product::<f64>() * matmul.usual_share(),
            Action::Attend(attend) => {
                let scores: f64 =
                    attend.batch.iter().chain([&attend.queries, &attend.keys]).map(size).product();
                scores * (attend.key_width + attend.value_width) as f64
            }
            Action::SetSize(_)
            | Action::ScanScatter(_)
            | Action::Collective(_)
            | Action::Host(_)
            | Action::Foreign(_)
            | Action::Control(_) => 0.0,
        }
    }

    /// The buffers that must be complete before this starts, perhaps repeated.
    pub fn reads(&self) -> Vec<BufferId> {
        let mut reads = self.operands();
        for slot in self.slots() {
            reads.retain(|&buffer| slot.writes().all(|own| own != buffer));
            reads.extend(slot.reads());
        }
        reads
    }

    /// The same, with the buffer of each load slot for those that the slot reads.
    fn operands(&self) -> Vec<BufferId> {
        let of =
            |tensors: &[Option<&Strided>]| tensors.iter().flatten().map(|tensor| tensor.buffer).collect();
        match self {
            Action::Kernel(kernel) => {
                let own = kernel.prologue.as_ref().and_then(|nest| nest.writes().next());
                kernel.all_nests().flat_map(Nest::reads).filter(|&buffer| Some(buffer) != own).collect()
            }
            Action::Matmul(matmul) => matmul.inputs().map(|tensor| tensor.buffer).collect(),
            Action::SetSize(set) => vec![set.input.buffer],
            Action::Attend(a) => {
                let tensors =
                    [&a.q, &a.k, &a.v].into_iter().chain(a.given.iter().flatten()).chain(&a.first_key);
                tensors.chain(&a.operands).chain(&a.cover).map(|tensor| tensor.buffer).collect()
            }
            Action::ScanScatter(scan) => of(&[Some(&scan.input), scan.scatter.as_ref().map(|s| &s.index)]),
            Action::Collective(collective) => {
                [collective.input].into_iter().chain(collective.counts).collect()
            }
            Action::Host(call) => vec![call.input],
            Action::Foreign(call) => call.operands.iter().map(|tensor| tensor.buffer).collect(),
            Action::Control(control) => control.reads(),
        }
    }

    /// Each mention of a buffer that this reads.
    pub fn reads_mut(&mut self) -> Vec<&mut BufferId> {
        let mut nests: Vec<&mut Nest> = Vec::new();
        let tensors: Vec<&mut Strided> = match self {
            Action::Kernel(Kernel { prologue, slots, nests: own, .. }) => {
                nests.extend(prologue.iter_mut().chain(slots).chain(own));
                Vec::new()
            }
            Action::Matmul(Matmul { lhs, rhs, bias, addend, groups, .. }) => {
                let lists = groups.as_deref_mut().map(|Groups { starts, ends, slots, .. }| {
                    nests.extend(slots);
                    [starts, ends]
                });
                [lhs, rhs].into_iter().chain(bias).chain(addend).chain(lists.into_iter().flatten()).collect()
            }
            Action::SetSize(set) => vec![&mut set.input],
            Action::Attend(attend) => {
                let Attend { q, k, v, given, first_key, operands, cover, slots, .. } = &mut **attend;
                nests.extend(slots);
                [q, k, v]
                    .into_iter()
                    .chain(given.iter_mut().flatten())
                    .chain(first_key)
                    .chain(operands)
                    .chain(cover)
                    .collect()
            }
            Action::ScanScatter(scan) => {
                scan.scatter.iter_mut().map(|s| &mut s.index).chain([&mut scan.input]).collect()
            }
            Action::Foreign(call) => call.operands.iter_mut().collect(),
            Action::Collective(Collective { input, counts, .. }) => {
                return [input].into_iter().chain(counts).collect();
            }
            Action::Host(call) => return vec![&mut call.input],
            Action::Control(control) => return control.reads_mut(),
        };
        tensors
            .into_iter()
            .map(|tensor| &mut tensor.buffer)
            .chain(nests.into_iter().flat_map(Nest::reads_mut))
            .collect()
    }

    /// The buffers that this writes, perhaps repeated.
    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Action::Kernel(kernel) => kernel.all_nests().flat_map(Nest::writes).collect(),
            Action::Matmul(matmul) => vec![matmul.out.buffer],
            Action::Attend(attend) => attend.outs.iter().flatten().map(|out| out.buffer).collect(),
            Action::SetSize(set) => vec![set.output],
            Action::ScanScatter(scan) => vec![scan.out.buffer],
            Action::Collective(collective) => vec![collective.output],
            Action::Host(call) => vec![call.output],
            Action::Foreign(call) => call.results.iter().map(|tensor| tensor.buffer).collect(),
            Action::Control(control) => control.writes(),
        }
    }

    /// Gives each buffer that this mentions another number. It must not be a [`Control::Call`].
    pub fn rename(&mut self, new: &[BufferId]) {
        self.reads_mut().into_iter().for_each(|buffer| *buffer = new[*buffer]);
        let of_slots = self.slots_mut().into_iter().flatten().flat_map(|slot| &mut slot.stores);
        of_slots.for_each(|(access, _)| access.buffer = new[access.buffer]);
        let written: Vec<&mut BufferId> = match self {
            Action::Kernel(Kernel { prologue, nests, .. }) => {
                let stores = prologue.iter_mut().chain(nests).flat_map(|nest| &mut nest.stores);
                stores.map(|(access, _)| &mut access.buffer).collect()
            }
            Action::Matmul(matmul) => vec![&mut matmul.out.buffer],
            Action::Attend(attend) => attend.outs.iter_mut().flatten().map(|out| &mut out.buffer).collect(),
            Action::SetSize(set) => vec![&mut set.output],
            Action::ScanScatter(scan) => vec![&mut scan.out.buffer],
            Action::Collective(collective) => vec![&mut collective.output],
            Action::Host(call) => vec![&mut call.output],
            Action::Foreign(call) => call.results.iter_mut().map(|tensor| &mut tensor.buffer).collect(),
            Action::Control(_) => Vec::new(),
        };
        written.into_iter().for_each(|buffer| *buffer = new[*buffer]);
    }

    pub fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        let (mut all, tensors): (Vec<&mut Expr>, Vec<&mut Strided>) = match self {
            Action::Kernel(Kernel { prologue, slots, nests, .. }) => (
                prologue.iter_mut().chain(slots).chain(nests).flat_map(Nest::exprs_mut).collect(),
                Vec::new(),
            ),
            Action::Matmul(Matmul { shape, lhs, rhs, out, groups, .. }) => {
                let mut parts = (Vec::from_iter(shape), vec![lhs, rhs, out]);
                if let Some(Groups { count, starts, ends, slots, .. }) = groups.as_deref_mut() {
                    parts.0.extend(slots.iter_mut().flat_map(Nest::exprs_mut).chain([count]));
                    parts.1.extend([starts, ends]);
                }
                parts
            }
            Action::Attend(attend) => {
                let a = &mut **attend;
                let tensors = [&mut a.q, &mut a.k, &mut a.v]
                    .into_iter()
                    .chain(&mut a.first_key)
                    .chain(&mut a.operands)
                    .chain(&mut a.cover);
                let tensors = tensors.chain(a.given.iter_mut().flatten()).chain(a.outs.iter_mut().flatten());
                let own = a.batch.iter_mut().chain([&mut a.queries, &mut a.keys, &mut a.reach]);
                (own.chain(a.slots.iter_mut().flat_map(Nest::exprs_mut)).collect(), tensors.collect())
            }
            Action::ScanScatter(scan) => {
                let mut parts = (Vec::from_iter(&mut scan.shape), vec![&mut scan.input, &mut scan.out]);
                if let Some(scatter) = &mut scan.scatter {
                    parts.0.extend(scatter.window.exprs_mut());
                    parts.1.push(&mut scatter.index);
                }
                parts
            }
            Action::SetSize(set) => (Vec::new(), vec![&mut set.input]),
            Action::Control(Control::Test(test)) => (vec![&mut test.length], Vec::new()),
            Action::Control(_) => Default::default(),
            Action::Host(call) => (call.shape.iter_mut().collect(), Vec::new()),
            Action::Foreign(call) => {
                let shards = call.foreign.operands.iter_mut().chain(&mut call.foreign.results);
                (
                    shards.flat_map(|shard| shard.shape.iter_mut().chain(&mut shard.starts)).collect(),
                    Vec::new(),
                )
            }
            Action::Collective(collective) => match &mut collective.pieces {
                Pieces::Pitched { count, .. } | Pieces::Counted { count, .. } => (vec![count], Vec::new()),
                Pieces::Listed { send, receive } => {
                    (send.iter_mut().chain(receive).map(|p| &mut p.count).collect(), Vec::new())
                }
            },
        };
        all.extend(tensors.into_iter().map(|tensor| &mut tensor.offset));
        all
    }
}

impl Program {
    /// The program of the rank at these mesh coordinates.
    pub fn for_rank(mut self, coords: &[usize]) -> Program {
        for expr in self.instructions.iter_mut().flat_map(|instruction| instruction.action.exprs_mut()) {
            if expr.uses(|var| var.role == Role::Coord) {
                *expr = expr.bind(Role::Coord, coords);
            }
        }
        self
    }
}
