//! Fused kernels: loop nests over scalar expressions. The CPU interprets them; CUDA compiles them.

use shardstep_sharding::{Expr, Var};

use super::{
    graph::{
        op::ReduceOp,
        scalar::{MapOp, Scalar},
    },
    intern::intern,
    local::{Window, index_along, volume},
};
use crate::dtype::DType;

/// The bytes of the widest vectorised load, which takes neighbouring elements with one instruction.
pub(crate) const VECTOR_LOAD_BYTES: usize = 16;

/// A row longer than this is too much for one group of threads, unless there are [`MANY_ROWS`].
pub(crate) const LONG_ROW: usize = 16 * 1024;
pub(crate) const MANY_ROWS: usize = 64;
/// Up to this many vectors, a matmul is a GEMV: a pass over its matrix, without the tensor cores.
pub(crate) const MOST_VECTORS: usize = 4;
/// Every block of a GPU kernel keeps vectors of up to this size in shared memory.
pub(crate) const MOST_SHARED_BYTES: usize = 16 * 1024;

/// From this length, rows are padded to start aligned, and loops take them in packs and a remainder.
pub(crate) const LEAST_PADDED_ROW: usize = 1024;

/// A position in a nest's list of values.
pub(crate) type ValueId = usize;

/// A loop of `var`, of role `Index`, from 0 to below `extent`. Extents never use loop variables. Of a
/// nest's loops, only those of reductions may share a variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub var: Var,
    pub extent: Expr,
}

impl Axis {
    /// A loop for each dimension of `shape`.
    pub fn over(shape: &[Expr]) -> Vec<Axis> {
        let axis = |(d, extent): (usize, &Expr)| Axis { var: index_along(d, extent), extent: extent.clone() };
        shape.iter().enumerate().map(axis).collect()
    }

    /// The most points that loops over `axes` can have.
    pub fn points(axes: &[Axis]) -> usize {
        volume(axes.iter().map(|axis| &axis.extent))
    }

    /// Whether loops over `axes` always have that many.
    pub fn are_fixed(axes: &[Axis]) -> bool {
        axes.iter().all(|axis| axis.extent.known().is_some())
    }

    /// Whether any of `exprs` changes along this axis.
    pub fn moves(&self, exprs: &[Expr]) -> bool {
        exprs.iter().any(|expr| expr.uses(|var| *var == self.var))
    }
}

/// One element of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: BufferId,
    /// Counted in elements.
    pub at: Expr,
}

impl Access {
    pub fn moves_along(&self, axis: &Axis) -> bool {
        axis.moves(std::slice::from_ref(&self.at))
    }
}

/// How a value is computed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Def {
    Const(Scalar),
    Index(Expr),
    Load(Access),
    /// The element `(index - window.start) * stride` past `table`. `fault` is reported for a bad index.
    Lookup {
        table: Access,
        stride: usize,
        index: ValueId,
        window: Window,
        fault: usize,
    },
    Map(MapOp, Vec<ValueId>),
    /// `body`, combined over `axes`. Besides those, it varies only with the nest's outer axes.
    Reduce {
        op: ReduceOp,
        axes: Vec<Axis>,
        body: ValueId,
    },
    /// The sum over `axes` of `matrix * vector`, accumulated in the widened type. Both addresses have a
    /// constant stride along each of `axes`, and the value has the buffers' type or the widened one.
    Dot {
        axes: Vec<Axis>,
        matrix: Access,
        vector: Access,
    },
}

impl Def {
    /// The values that this is computed from.
    pub fn operands_mut(&mut self) -> &mut [ValueId] {
        match self {
            Def::Map(_, operands) => operands,
            Def::Lookup { index: operand, .. } | Def::Reduce { body: operand, .. } => {
                std::slice::from_mut(operand)
            }
            Def::Const(_) | Def::Index(_) | Def::Load(_) | Def::Dot { .. } => &mut [],
        }
    }
}

/// A scalar, rounded to its type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub dtype: DType,
    pub def: Def,
}

/// For each point of `outer`: do the reductions; then, for each point of `inner`, do the stores. A store
/// whose address has no inner variable is done once, and the inner axes are then never empty.
///
/// Points are independent. A store may replace an element that is read only at its own point, or by the reductions
/// of its own row. So a point does all its loads before its stores, and a row ends its reductions before any store.
/// A nest that has a `Dot` has no `Reduce` and no inner axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Nest {
    pub outer: Vec<Axis>,
    pub inner: Vec<Axis>,
    /// Each value follows those that it uses.
    pub values: Vec<Value>,
    pub stores: Vec<(Access, ValueId)>,
}

impl Nest {
    /// Adds the work of `guest`, which has the same loops. What this nest stores, the guest takes without loading it.
    pub fn append(&mut self, guest: Nest) {
        let mut moved = Vec::new();
        for mut value in guest.values {
            value.def.operands_mut().iter_mut().for_each(|operand| *operand = moved[*operand]);
            let stored = self
                .stores
                .iter()
                .find(|(access, _)| matches!(&value.def, Def::Load(load) if load == access));
            moved.push(stored.map_or_else(|| intern(&mut self.values, value), |&(_, id)| id));
        }
        self.stores.extend(guest.stores.into_iter().map(|(access, value)| (access, moved[value])));
    }

    /// Drops the values that no store needs.
    pub fn prune(&mut self) {
        let mut is_needed = vec![false; self.values.len()];
        self.stores.iter().for_each(|&(_, value)| is_needed[value] = true);
        for (id, value) in self.values.iter_mut().enumerate().rev() {
            if is_needed[id] {
                value.def.operands_mut().iter().for_each(|&operand| is_needed[operand] = true);
            }
        }
        let mut moved = Vec::new();
        for (mut value, is_needed) in std::mem::take(&mut self.values).into_iter().zip(is_needed) {
            value.def.operands_mut().iter_mut().for_each(|operand| *operand = moved[*operand]);
            moved.push(self.values.len());
            self.values.extend(is_needed.then_some(value));
        }
        self.stores.iter_mut().for_each(|(_, value)| *value = moved[*value]);
    }

    /// For each value, whether it changes along `axis`.
    pub fn varying(&self, axis: &Axis) -> Vec<bool> {
        let moves = |expr: &Expr| axis.moves(std::slice::from_ref(expr));
        let mut varying: Vec<bool> = Vec::new();
        for value in &self.values {
            varying.push(match &value.def {
                Def::Index(at) | Def::Load(Access { at, .. }) => moves(at),
                Def::Lookup { table, index, .. } => varying[*index] || moves(&table.at),
                Def::Map(_, operands) => operands.iter().any(|&operand| varying[operand]),
                Def::Dot { .. } => true,
                Def::Const(_) | Def::Reduce { .. } => false,
            });
        }
        varying
    }

    /// Whether `other` is the address `at` of an inner point, or that address as one of the reductions names it.
    pub fn is_same_element(&self, at: &Expr, other: &Expr) -> bool {
        other == at || self.reductions().any(|axes| *other == self.in_reduction(at, axes))
    }

    /// The address `at` of an inner point, as a reduction over `axes` would name it.
    pub fn in_reduction(&self, at: &Expr, axes: &[Axis]) -> Expr {
        let pairs = || self.inner.iter().zip(axes).filter(|(inner, own)| inner.extent == own.extent);
        at.substitute(&|var| pairs().find(|(inner, _)| inner.var == *var).map(|(_, own)| own.var.into()))
    }
}

/// One launch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    /// Makes the vector of the matmuls in `nests`. A GPU repeats it in each block and keeps the vector in shared memory; the CPU
    /// runs it first.
    pub prologue: Option<Nest>,
    /// Whether later instructions read that vector too, so that a GPU must also store it.
    pub stores_vector: bool,
    /// The load slots that stand for matrices of those matmuls.
    pub slots: Vec<Nest>,
    /// Independent of each other.
    pub nests: Vec<Nest>,
}

/// A position in a program's list of buffers.
pub(crate) type BufferId = usize;
