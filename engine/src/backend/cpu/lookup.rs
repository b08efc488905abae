//! The keys or values of attention that a load slot looks up, as in a paged cache. A thread copies those of one head at a time.

use std::ops::Range;

use shardstep_sharding::{Expr, Role};

use super::{element::CpuElement, frame::Frame, memory::Elements};
use crate::{
    error::Result,
    ir::{
        kernel::{Access, BufferId, Def, Nest},
        program::{Action, slot::Slot},
    },
};

/// The load slots of `action` that must run before it.
pub(super) fn slots_to_run(action: &Action) -> impl Iterator<Item = &Nest> {
    action.slots().iter().filter(move |nest| !matches!(action, Action::Attend(_)) || plain(nest).is_none())
}

fn plain(nest: &Nest) -> Option<(Slot<'_>, [&Access; 2])> {
    Slot::of(nest, 1).and_then(|slot| slot.plain_lookup().map(|accesses| (slot, accesses)))
}

pub(super) struct Lookup<'a, E> {
    indices: Elements<'a, i64>,
    table: Elements<'a, E>,
    /// The addresses in those two at the slot's first point.
    starts: [i64; 2],
    /// The stride of each axis in the slot's buffer, from the largest, and its strides in those two.
    axes: Vec<(i64, [i64; 2])>,
    row_stride: i64,
    locate: Box<dyn Fn(i64) -> Option<i64> + Sync + 'a>,
}

/// The rows that a thread has copied last. The heads that share them come one after another.
pub(super) struct Copied<E> {
    rows: Option<(i64, Range<usize>)>,
    elements: Vec<E>,
}

impl<E> Default for Copied<E> {
    fn default() -> Self {
        Copied { rows: None, elements: Vec::new() }
    }
}

impl<'a, E: CpuElement> Lookup<'a, E> {
    /// The one among `slots` that stands for `buffer` and has not run.
    pub fn find(slots: &'a [Nest], buffer: BufferId, frame: &'a Frame<'a>) -> Result<Option<Self>> {
        let Some((slot, [index, table])) =
            slots.iter().filter_map(plain).find(|(slot, _)| slot.buffer == buffer)
        else {
            return Ok(None);
        };
        let Def::Lookup { stride, window, fault, .. } = &slot.nest.values[slot.value].def else {
            return Ok(None);
        };
        let start = |access: &Access| {
            frame.eval(&access.at.substitute(&|var| (var.role == Role::Index).then(Expr::default)))
        };
        let axes = slot.axes.iter().map(|(axis, own)| {
            (*own as i64, [index, table].map(|access| access.at.stride(&axis.var).unwrap_or(0)))
        });
        Ok(Some(Lookup {
            indices: frame.elements(index.buffer)?,
            table: frame.elements(table.buffer)?,
            starts: [start(index)?, start(table)?],
            axes: axes.collect(),
            row_stride: *stride as i64,
            locate: Box::new(frame.locate(window, *fault)?),
        }))
    }

    /// The `rows` of `width` that lie `pitch` apart from `start` on in the slot's buffer, one after another.
    pub fn copy<'b>(
        &self,
        [start, pitch]: [i64; 2],
        rows: &Range<usize>,
        width: usize,
        copied: &'b mut Copied<E>,
    ) -> Result<&'b [E]> {
        let wanted = Some((start, rows.clone()));
        if copied.rows != wanted && width > 0 {
            copied.elements.resize(rows.len() * width, E::zeroed());
            for (row, out) in rows.clone().zip(copied.elements.chunks_mut(width)) {
                let (mut rest, [mut index, mut table]) = (start + row as i64 * pitch, self.starts);
                for &(own, [of_index, of_table]) in &self.axes {
                    (index, table, rest) =
                        (index + rest / own * of_index, table + rest / own * of_table, rest % own);
                }
                match (self.locate)(self.indices.get(index)?) {
                    Some(found) => self.table.read_run::<0>(table + found * self.row_stride, out)?,
                    None => out.fill(E::zeroed()),
                }
            }
            copied.rows = wanted;
        }
        Ok(&copied.elements)
    }
}
