//! Load slots. A slot is a nest that stands for an operand of a matmul or of attention. A GPU computes its elements where
//! it would have loaded them, so its buffer has no memory there. The CPU runs it first, unless it is a plain lookup of attention.

use std::cmp::Reverse;

use shardstep_sharding::Expr;

use crate::{
    code::Code,
    ir::{
        graph::scalar::MapOp,
        kernel::{Access, Axis, BufferId, Def, Nest, ValueId},
        size::is_multiple,
    },
};

/// So many words of quantised weights are loaded at once.
pub(crate) const PACKED_WORDS: usize = 4;

/// A slot that gives `(unpack(word) - zero) * scale` in half floats, with one zero and one scale for each load of words.
pub(crate) struct Packed<'a> {
    pub code: Code,
    pub words: &'a Access,
    /// Each is a load or a constant.
    pub zero: Option<&'a Def>,
    pub scale: &'a Def,
    /// Whether four neighbouring loads have the same scale.
    pub fours_share: bool,
}

impl Packed<'_> {
    /// The elements in one load.
    pub fn len(&self) -> usize {
        PACKED_WORDS * self.code.per_word()
    }

    /// What the start of a matrix's row must be a multiple of.
    pub fn alignment(&self) -> usize {
        if self.fours_share { 4 * self.len() } else { self.len() }
    }
}

/// A nest that only fills one buffer, in such a way that each address names its point.
pub(crate) struct Slot<'a> {
    pub nest: &'a Nest,
    pub buffer: BufferId,
    pub value: ValueId,
    /// Each with its stride in the buffer, from the largest to 1.
    pub axes: Vec<(&'a Axis, usize)>,
}

impl<'a> Slot<'a> {
    /// `None` unless the buffer's rows are made of aligned packs of `pack` elements.
    pub fn of(nest: &'a Nest, pack: usize) -> Option<Self> {
        let [(Access { buffer, at }, value)] = &nest.stores[..] else { return None };
        let with_stride = |axis: &'a Axis| Some((axis, usize::try_from(at.stride(&axis.var)?).ok()?));
        let mut axes: Vec<_> = nest.outer.iter().map(with_stride).collect::<Option<_>>()?;
        axes.sort_by_key(|&(_, stride)| Reverse(stride));
        let (&(last, 1), rest) = axes.split_last()? else { return None };
        let is_nested =
            axes.windows(2).all(|pair| pair[0].1 >= pair[1].0.extent.bound().saturating_mul(pair[1].1));
        let has_packs =
            is_multiple(&last.extent, pack) && rest.iter().all(|(_, stride)| stride.is_multiple_of(pack));
        let suits = is_nested
            && *at == axes.iter().map(|&(axis, stride)| Expr::from(axis.var) * stride).sum::<Expr>()
            && nest.inner.is_empty()
            && nest.reductions().next().is_none()
            && nest.vector().is_none();
        let slot = suits.then_some(Slot { nest, buffer: *buffer, value: *value, axes });
        slot.filter(|slot| has_packs || slot.packed().is_some())
    }

    /// Its parts, if it widens quantised weights in a way that kernels have their own code for.
    pub fn packed(&self) -> Option<Packed<'a>> {
        let values = &self.nest.values;
        let operands = |id: ValueId, wanted: MapOp| match &values[id].def {
            Def::Map(op, operands) if *op == wanted => Some([operands[0], operands[1]]),
            _ => None,
        };
        let [centred, scale] = operands(self.value, MapOp::Mul)?;
        let (unpacked, zero) = operands(centred, MapOp::Sub).map_or((centred, None), |[a, b]| (a, Some(b)));
        let Def::Map(MapOp::Unpack(code), of) = &values[unpacked].def else { return None };
        let (Def::Load(words), Def::Index(position)) = (&values[of[0]].def, &values[of[1]].def) else {
            return None;
        };
        let [ref outer @ .., (word, step), (within, 1)] = self.axes[..] else { return None };
        let fours_share = is_multiple(&word.extent, 4 * PACKED_WORDS);
        let (zero, scale) = (zero.map(|zero| &values[zero].def), &values[scale].def);
        let packed = Packed { code: *code, words, zero, scale, fours_share };
        let is_strided =
            |access: &Access| self.axes.iter().all(|(axis, _)| access.at.stride(&axis.var).is_some());
        let is_shared = |def: &Def| match def {
            Def::Load(access) => {
                is_strided(access) && !access.moves_along(word) && !access.moves_along(within)
            }
            other => matches!(other, Def::Const(_)),
        };
        let suits = values[self.value].dtype.is_half()
            && *position == Expr::from(within.var)
            && (step, within.extent.known()) == (code.per_word(), Some(step as i64))
            && words.at.stride(&word.var) == Some(1)
            && !words.moves_along(within)
            && is_strided(words)
            && [&word.extent, &(&words.at - Expr::from(word.var))]
                .iter()
                .all(|size| is_multiple(size, PACKED_WORDS))
            && outer.iter().all(|(_, stride)| stride.is_multiple_of(packed.alignment()))
            && zero.into_iter().chain([scale]).all(is_shared);
        suits.then_some(packed)
    }

    /// Whether it is [packed](Slot::packed), and a matrix at `at` in it has whole loads along its `depth`.
    pub fn has_loads_along(&self, at: &Expr, depth: &Axis) -> bool {
        self.packed().is_some_and(|packed| {
            at.stride(&depth.var) == Some(1)
                && is_multiple(&depth.extent, packed.len())
                && is_multiple(&(at - Expr::from(depth.var)), packed.alignment())
        })
    }

    /// The load of its index and the place in its table, if it only looks up by a stored index, and both move by strides.
    pub fn plain_lookup(&self) -> Option<[&'a Access; 2]> {
        let Def::Lookup { table, index, .. } = &self.nest.values[self.value].def else { return None };
        let Def::Load(index) = &self.nest.values[*index].def else { return None };
        let is_strided =
            |access: &&Access| self.axes.iter().all(|(axis, _)| access.at.stride(&axis.var).is_some());
        Some([index, table]).filter(|both| both.iter().all(is_strided))
    }

    /// How far apart the indices lie, if it is a plain lookup with one for each of so many `lines`, which are `pitch` apart from
    /// `start` on.
    pub fn index_step(&self, start: &Expr, pitch: usize, lines: usize) -> Option<i64> {
        let [index, table] = self.plain_lookup()?;
        let (outer, [(axis, _), ..]) = self.axes.split_at(self.axes.iter().position(|axis| axis.1 == pitch)?)
        else {
            return None;
        };
        // All lines must lie along that axis, from its start.
        let period = outer.last().map(|&(_, stride)| stride as i64);
        let is_outer = |stride: i64| period.is_some_and(|period| stride % period == 0);
        let within: Expr =
            start.terms().iter().filter(|term| !is_outer(term.scale)).cloned().map(Expr::from).sum();
        let (least, most) = within.range();
        let suits = outer.iter().all(|&(_, stride)| is_outer(stride as i64))
            && least >= 0
            && most < pitch as i64
            && lines <= axis.extent.bound()
            && !table.moves_along(axis);
        index.at.stride(&axis.var).filter(|_| suits)
    }

    /// The contiguous axis.
    pub fn row(&self) -> &'a Axis {
        self.axes[self.axes.len() - 1].0
    }

    /// Whether it only looks rows up, and each line of a matrix in it lies within one of those, at a multiple of `pack`.
    /// Such a line can be copied from the table. The lines are `width` long, and `pitch` apart from `start` on.
    pub fn finds_lines(&self, start: &Expr, pitch: usize, width: usize, pack: usize) -> bool {
        let Def::Lookup { table, stride, index, .. } = &self.nest.values[self.value].def else {
            return false;
        };
        let (mut run, mut rest) = (1, table.at.clone());
        for &(axis, step) in self.axes.iter().rev() {
            let continues = step == run && table.at.stride(&axis.var) == Some(step as i64);
            if !continues || axis.extent.known().is_none() || self.nest.varying(axis)[*index] {
                break;
            }
            (run, rest) = (run * axis.extent.bound(), rest - Expr::from(axis.var) * step);
        }
        let (constants, moving): (Vec<_>, Vec<_>) =
            start.terms().iter().partition(|term| term.atoms.is_empty());
        let steps = moving.iter().map(|term| term.scale.unsigned_abs() as usize);
        let outer = self.axes.iter().map(|&(_, step)| step).filter(|&step| step >= run);
        let period = steps.chain(outer).chain([pitch]).fold(run, greatest_common_divisor);
        let offset = constants.iter().map(|term| term.scale).sum::<i64>().rem_euclid(period as i64) as usize;
        offset + width <= period && stride.is_multiple_of(pack) && is_multiple(&rest, pack)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
