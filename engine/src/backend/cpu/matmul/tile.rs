//! One thread's part of a matmul.

use std::ops::Range;

use crate::{
    backend::cpu::{
        ahead::Ahead,
        element::CpuElement,
        gemv::{Matrix, Multiply, gemv},
        grid::Grid,
        lines::Lines,
        memory::Elements,
        packed::{PanelMatmul, STRIP},
    },
    error::Result,
};

/// How much of the summed dimension is packed at once.
const DEPTH: usize = 128;

/// One input: a matrix for each member of the batch and each repeat.
pub(super) struct MatmulSide<'a, E> {
    pub first: Matrix<'a, E>,
    pub batch: Grid,
    pub repeats: Grid,
    /// The stride of its rows in the result.
    pub out_stride: i64,
}

impl<'a, E: CpuElement> MatmulSide<'a, E> {
    pub fn rows(&self) -> usize {
        self.first.rows.0
    }

    fn part(&self, member: usize, repeat: usize, rows: &Range<usize>, depth: &Range<usize>) -> Matrix<'a, E> {
        let start =
            self.first.start.wrapping_add(self.batch.at(member)).wrapping_add(self.repeats.at(repeat));
        Matrix { start, ..self.first }.part(rows, depth)
    }
}

/// Part `index` of `range`, in parts of `length`.
pub(super) fn part_of(range: &Range<usize>, length: usize, index: usize) -> Range<usize> {
    range.start + index * length..range.end.min(range.start + (index + 1) * length)
}

#[derive(Default)]
pub(super) struct MatmulRoom {
    packed: [Lines; 2],
    sums: Lines,
    ahead: Ahead,
}

/// The part of the result that some rows of each operand give.
pub(super) struct MatmulTile<'a, E, Out> {
    pub operands: &'a [MatmulSide<'a, E>; 2],
    pub member: usize,
    pub rows: [Range<usize>; 2],
    pub out: Elements<'a, Out>,
    /// Where the member's result starts.
    pub origin: i64,
}

impl<'a, E: Multiply, Out: CpuElement<Lane = E::Lane>> MatmulTile<'a, E, Out> {
    /// Where the sums go that these `columns`, which are rows of the second operand, give.
    fn place(&self, columns: &Range<usize>) -> Grid {
        let sides =
            [&self.rows[0], columns].into_iter().zip(self.operands.iter().map(|side| side.out_stride));
        let corner = sides.clone().map(|(rows, stride)| stride.wrapping_mul(rows.start as i64));
        Grid::new(
            corner.fold(self.origin, i64::wrapping_add),
            sides.map(|(rows, stride)| (rows.len(), stride)),
        )
    }

    /// # Safety
    /// No other thread may use this tile of the result meanwhile.
    pub unsafe fn multiply_directly(&self) -> Result {
        let ([a, b], [rows, columns]) = (self.operands, &self.rows);
        let (mut sums, mut vectors) = (vec![E::Lane::default(); rows.len() * columns.len()], Vec::new());
        let depth = 0..a.first.depth.0;
        for repeat in (0..a.repeats.len()).filter(|_| !depth.is_empty()) {
            let vectors = a.part(self.member, repeat, rows, &depth).widen(&mut vectors)?;
            gemv(&mut sums, vectors, b.part(self.member, repeat, columns, &depth))?;
        }
        // SAFETY: the place is this tile.
        unsafe { self.out.store(&self.place(columns), &sums) }
    }

    /// For each block of the summed dimensions, packs the first operand, and then a strip of the second at a time.
    ///
    /// # Safety
    /// As for [`MatmulTile::multiply_directly`].
    pub unsafe fn multiply_packed(
        &self,
        MatmulRoom { packed: [first, second], sums, ahead }: &mut MatmulRoom,
    ) -> Result {
        let ([a, b], [rows, columns]) = (self.operands, &self.rows);
        let (depth, strips) = (a.first.depth.0, columns.len().div_ceil(STRIP));
        let per_repeat = depth.div_ceil(DEPTH);
        let blocks = a.repeats.len() * per_repeat;
        let part = |operand: &MatmulSide<'a, E>, rows: &Range<usize>, block: usize| {
            operand.part(
                self.member,
                block / per_repeat,
                rows,
                &part_of(&(0..depth), DEPTH, block % per_repeat),
            )
        };
        // With one block, a strip's sums are stored before the next are made.
        let pitch = if blocks > 1 { rows.len() * STRIP } else { 0 };
        let len = pitch * (strips - 1) + rows.len() * STRIP;
        let sums = sums.reserve::<E::Lane>(len).values_mut(len);
        for block in 0..blocks {
            let coming = (block + 1 < blocks).then(|| part(a, rows, block + 1).by_runs());
            let a = E::pack(part(a, rows, block).source()?, first);
            for index in 0..strips {
                let (strip, next) = (part_of(columns, STRIP, index), block * strips + index + 1);
                let place = (block + 1 == blocks).then(|| self.place(&strip));
                ahead.clear();
                if next < blocks * strips {
                    let next = part(b, &part_of(columns, STRIP, next % strips), next / strips);
                    ahead.add(next.elements, &next.by_runs().grid());
                }
                place.iter().for_each(|place| ahead.add(self.out, place));
                // Each strip also fetches a share of the first operand's next block.
                if let Some(coming) = coming {
                    let share = part_of(&(0..coming.rows.0), coming.rows.0.div_ceil(strips), index);
                    if !share.is_empty() {
                        ahead.add(coming.elements, &coming.part(&share, &(0..coming.depth.0)).grid());
                    }
                }
                let b = E::pack(part(b, &strip, block).source()?, second);
                let sums = &mut sums[index * pitch..][..rows.len() * strip.len()];
                E::multiply_panels(PanelMatmul { a, b, sums, adds: block > 0, ahead });
                // SAFETY: the place is a strip of this tile.
                place.iter().try_for_each(|place| unsafe { self.out.store(place, sums) })?;
            }
        }
        Ok(())
    }
}
