//! Cuts the points of loops into boxes.

/// The first position and the count along each axis of a box.
pub(super) type Tile = [(usize, usize)];

/// Equal boxes, apart from the last along each axis, that cover some loops.
pub(super) struct LoopTiling {
    /// The extent of each axis, and the count of a whole tile along it.
    axes: Vec<(usize, usize)>,
}

impl LoopTiling {
    /// Tiles of at most `lanes` points, which go to the first `favoured` axes, and then to the last ones.
    pub fn new(extents: &[usize], mut lanes: usize, favoured: usize) -> Self {
        let mut axes: Vec<_> = extents.iter().map(|&extent| (extent, 1)).collect();
        let (first, rest) = axes.split_at_mut(favoured);
        for (extent, count) in first.iter_mut().chain(rest.iter_mut().rev()) {
            let tiles = extent.div_ceil(lanes.max(1));
            // Whole vectors, where an axis is cut.
            let even = if tiles > 1 { extent.div_ceil(tiles).next_multiple_of(16) } else { *extent };
            *count = even.min(lanes).max(1);
            lanes /= *count;
        }
        LoopTiling { axes }
    }

    pub fn tiles(&self) -> usize {
        product(self.axes.iter().map(|&(extent, count)| extent.div_ceil(count)))
    }

    /// The number of points in the largest tile.
    pub fn lanes(&self) -> usize {
        product(self.axes.iter().map(|&(_, count)| count))
    }

    /// The axis along which most tiles follow the one before, and how far on they are. `None` if there is one tile.
    pub fn advance(&self) -> Option<(usize, usize)> {
        let axis = self.axes.iter().rposition(|(extent, count)| count < extent)?;
        Some((axis, self.axes[axis].1))
    }

    /// Puts tile `index` in `tile`, and gives its number of points.
    pub fn place(&self, mut index: usize, tile: &mut Tile) -> usize {
        for (&(extent, count), side) in self.axes.iter().zip(&mut *tile).rev() {
            let tiles = extent.div_ceil(count);
            let first = index % tiles * count;
            *side = (first, count.min(extent - first));
            index /= tiles;
        }
        product(tile.iter().map(|&(_, count)| count))
    }
}

pub(super) fn product(counts: impl IntoIterator<Item = usize>) -> usize {
    counts.into_iter().fold(1, usize::saturating_mul)
}
