//! Blocks of host memory, and checked access to the buffers inside them.
//!
//! Every access is checked against its buffer. Buffers may overlap and threads share them, so they are
//! reached through pointers. That nothing writes an element while something else uses it is the contract
//! of a program, which the compiler's checker enforces.

use std::{
    alloc::{self, Layout},
    cell::Cell,
    ffi::c_void,
    marker::PhantomData,
    ptr::{self, NonNull},
    rc::Rc,
    slice,
};

use super::{element::Element, grid::Grid, simd::with_simd};
use crate::{
    backend::executor::Memory,
    dtype::DType,
    error::{Error, Result},
    ir::program::ALIGNMENT,
};

/// The bytes that an executor holds.
#[derive(Default)]
pub(super) struct Tally {
    pub held: Cell<usize>,
    pub peak: Cell<usize>,
}

/// A block.
pub(super) struct Bytes {
    start: *mut u8,
    len: usize,
    /// `None` if the memory is the user's.
    _allocation: Option<Allocation>,
}

/// Memory of our own, of which `len` bytes are counted.
struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
    len: usize,
    tally: Rc<Tally>,
}

impl Bytes {
    /// A block that is aligned as places are.
    pub fn new(len: usize, tally: &Rc<Tally>) -> Result<Self> {
        let failure = || Error::new(format!("out of memory: cannot allocate {len} bytes on the CPU"));
        // Aligning by hand lets the allocator hand out fresh pages without touching them.
        let layout = Layout::array::<u8>(len.saturating_add(ALIGNMENT)).map_err(|_| failure())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failure)?;
        prefer_huge_pages(start, len);
        tally.held.set(tally.held.get() + len);
        tally.peak.set(tally.peak.get().max(tally.held.get()));
        let padding = start.addr().get().wrapping_neg() % ALIGNMENT;
        let allocation = Allocation { start, layout, len, tally: tally.clone() };
        let bytes = Bytes { start: start.as_ptr().wrapping_add(padding), len, _allocation: Some(allocation) };
        bytes.range(0, len)?.poison();
        Ok(bytes)
    }

    /// # Safety
    /// The range must be initialised, aligned for the elements that it is used as, and outlive the block.
    pub unsafe fn wrap(start: *mut u8, len: usize) -> Self {
        Bytes { start, len, _allocation: None }
    }

    /// The `len` elements from byte `offset`.
    pub fn span(&self, offset: usize, len: usize, dtype: DType) -> Result<Span<'_>> {
        let end = len.saturating_mul(dtype.bytes()).saturating_add(offset);
        if end > self.len || !offset.is_multiple_of(dtype.bytes()) {
            let what = format!("{len} elements of {dtype} at byte {offset}");
            return Err(Error::internal(format!("{what} do not fit a block of {} bytes", self.len)));
        }
        Ok(Span { start: self.start.wrapping_add(offset), len, dtype, block: PhantomData })
    }

    /// The `len` bytes from `offset`.
    pub fn range(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.span(offset, len, DType::Bool)
    }
}

/// Products stride through large matrices, and with small pages spend much of their time on translating addresses.
fn prefer_huge_pages(start: NonNull<u8>, len: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: this advice changes no contents, and the kernel is free to refuse it.
        unsafe { libc::madvise(start.as_ptr().wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

impl Memory for Bytes {
    fn bytes(&self) -> usize {
        self.len
    }

    fn pointer(&self) -> *mut c_void {
        self.start.cast()
    }

    fn is_aligned(&self) -> bool {
        true
    }

    fn is_mapped(&self) -> bool {
        true
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.tally.held.set(self.tally.held.get() - self.len);
        // SAFETY: this was allocated with this layout, and no span outlives its block.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// A buffer: `len` aligned and initialised elements inside a block.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    start: *mut u8,
    len: usize,
    dtype: DType,
    block: PhantomData<&'a [u8]>,
}

// SAFETY: a span is plain memory that outlives it, and a program's threads write disjoint elements.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn elements<E: Element>(self) -> Result<Elements<'a, E>> {
        if self.dtype != E::DTYPE {
            return Err(Error::internal(format!("a buffer of {} is used as {}", self.dtype, E::DTYPE)));
        }
        Ok(Elements { span: self, element: PhantomData })
    }

    fn byte_len(self) -> usize {
        self.len * self.dtype.bytes()
    }

    /// The contents, which nothing may write while they are in use.
    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: the span lies in its block.
        unsafe { slice::from_raw_parts(self.start, self.byte_len()) }
    }

    /// Lends the contents to `write`, during which nothing else may use them.
    pub fn write<R>(self, write: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the span lies in its block.
        write(unsafe { slice::from_raw_parts_mut(self.start, self.byte_len()) })
    }

    /// In debug builds, fills the span with NaN of every float type, so that padding that reaches a result shows.
    pub fn poison(self) {
        if cfg!(debug_assertions) {
            self.write(|bytes| bytes.fill(0xff));
        }
    }

    pub fn overlaps(self, other: Span) -> bool {
        let end = |span: Span| span.start.addr() + span.byte_len();
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }

    /// Copies as much of `from` as fits. The two may overlap.
    pub fn copy_from(self, from: Span) {
        // SAFETY: the count is within both spans.
        unsafe { ptr::copy(from.start, self.start, self.byte_len().min(from.byte_len())) };
    }
}

/// A [`Span`] whose type is known. Addresses count elements.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a, E> {
    span: Span<'a>,
    element: PhantomData<E>,
}

impl<'a, E: Element> Elements<'a, E> {
    #[inline(always)]
    pub fn pointer(self, address: i64) -> *mut E {
        self.span.start.cast::<E>().wrapping_offset(address as isize)
    }

    #[inline(always)]
    fn check(self, (least, most): (i64, i64)) -> Result {
        #[cold]
        fn outside(least: i64, most: i64, len: usize) -> Error {
            Error::internal(format!("elements {least} to {most} are outside a buffer of {len}"))
        }
        if least >= 0 && most < self.span.len as i64 {
            Ok(())
        } else {
            Err(outside(least, most, self.span.len))
        }
    }

    /// The elements from `least` to `most`, which nothing may write while they are in use.
    #[inline(always)]
    pub fn slice(self, (least, most): (i64, i64)) -> Result<&'a [E]> {
        self.check((least, most.max(least)))?;
        // SAFETY: the range was just checked.
        Ok(unsafe { slice::from_raw_parts(self.pointer(least), (most.max(least) - least + 1) as usize) })
    }

    #[inline(always)]
    pub fn get(self, address: i64) -> Result<E::Lane> {
        self.check((address, address))?;
        // SAFETY: the address was just checked.
        Ok(unsafe { *self.pointer(address) }.widen())
    }

    #[inline(always)]
    pub fn set(self, address: i64, value: E::Lane) -> Result {
        self.check((address, address))?;
        // SAFETY: the address was just checked.
        unsafe { *self.pointer(address) = E::narrow(value) };
        Ok(())
    }

    /// Fills the start of `out` with the elements of `grid`.
    pub fn load(self, grid: &Grid, out: &mut [E::Lane]) -> Result {
        if grid.len() > 0 {
            self.check(grid.bounds())?;
        }
        let stride = grid.run.1 as isize;
        with_simd!(_ => for (address, points) in grid.runs() {
            let (first, out) = (self.pointer(address), &mut out[points]);
            // SAFETY: all addresses of the grid were checked.
            let read = |offset: isize| unsafe { *first.wrapping_offset(offset) }.widen();
            match stride {
                0 => out.fill(read(0)),
                1 => {
                    // SAFETY: as above.
                    let run = unsafe { slice::from_raw_parts(first, out.len()) };
                    for (out, element) in out.iter_mut().zip(run) {
                        *out = element.widen();
                    }
                }
                _ => {
                    for (out, step) in out.iter_mut().zip(0..isize::MAX) {
                        *out = read(stride.wrapping_mul(step));
                    }
                }
            }
        });
        Ok(())
    }

    /// Rounds the start of `values` into the elements of `grid`.
    pub fn store(self, grid: &Grid, values: &[E::Lane]) -> Result {
        if grid.len() > 0 {
            self.check(grid.bounds())?;
        }
        let stride = grid.run.1 as isize;
        with_simd!(_ => for (address, points) in grid.runs() {
            let (first, values) = (self.pointer(address), &values[points]);
            if stride == 1 {
                // SAFETY: all addresses of the grid were checked.
                let run = unsafe { slice::from_raw_parts_mut(first, values.len()) };
                for (element, &value) in run.iter_mut().zip(values) {
                    *element = E::narrow(value);
                }
            } else {
                for (&value, step) in values.iter().zip(0..isize::MAX) {
                    // SAFETY: as above.
                    unsafe { *first.wrapping_offset(stride.wrapping_mul(step)) = E::narrow(value) };
                }
            }
        });
        Ok(())
    }
}
