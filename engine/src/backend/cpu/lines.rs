//! Memory in lines of the cache.

use bytemuck::{Pod, Zeroable};

/// The bytes in a line.
pub(super) const LINE: usize = 64;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u64; LINE / 8]);

/// Room for values of any type. It is aligned, so that no vector straddles two lines.
#[derive(Clone, Default)]
pub(super) struct Lines(Vec<CacheLine>);

impl Lines {
    /// Grows to at least `len` values, and keeps those that it has.
    #[inline]
    pub fn reserve<T: Pod>(&mut self, len: usize) -> &mut Self {
        let lines = (len * size_of::<T>()).div_ceil(LINE);
        if self.0.len() < lines {
            self.0.resize(lines, CacheLine::default());
        }
        self
    }

    /// The first `len` values.
    #[inline]
    pub fn values<T: Pod>(&self, len: usize) -> &[T] {
        &bytemuck::cast_slice(&self.0)[..len]
    }

    #[inline]
    pub fn values_mut<T: Pod>(&mut self, len: usize) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}
