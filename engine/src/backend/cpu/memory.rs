//! Blocks of host memory, and checked access to the buffers inside them.
//!
//! Buffers may overlap and threads share them, so the borrow checker alone cannot keep their uses apart. Access
//! narrows in steps instead, and a use that breaks a step's rule is an error.
//!
//! 1. A [`Span`] is a range of a block. It stays on the block's thread, and only copies bytes in and out.
//! 2. [`lend`] turns spans into [`Buffers`], and locks every other way to the thread's blocks until it returns.
//! 3. A [`Loan`] borrows those for one kernel, and knows which of them that kernel writes.
//! 4. [`Elements`] are one buffer of a loan. They give slices only of memory that the kernel does not write.
//!
//! What is left cannot be checked at a kernel's speed: that its threads write different elements. So storing is
//! `unsafe`, and each kernel says how it divides its result.

use std::{cell::Cell, ffi::c_void, marker::PhantomData, ptr, rc::Rc, slice};

use super::{
    allocation::{Allocation, Tally},
    element::CpuElement,
    grid::Grid,
    math::copy,
    simd::with_simd,
};
use crate::{
    backend::executor::Memory,
    dtype::DType,
    error::{Error, Result},
    ir::kernel::BufferId,
};

thread_local! {
    /// Whether this thread is inside [`lend`]. Neither a block nor a span can leave its thread.
    static IS_LENT: Cell<bool> = const { Cell::new(false) };
}

fn require_unlent() -> Result {
    if IS_LENT.get() {
        Err(Error::internal("host memory is used while it is lent to a kernel"))
    } else {
        Ok(())
    }
}

/// A block.
pub(super) struct HostBlock {
    start: *mut u8,
    len: usize,
    /// `None` if the memory is the user's.
    _allocation: Option<Allocation>,
}

impl HostBlock {
    /// A block that is aligned as places are.
    pub fn new(len: usize, tally: &Rc<Tally>) -> Result<Self> {
        let allocation = Allocation::new(len, tally)?;
        let bytes = HostBlock { start: allocation.start(), len, _allocation: Some(allocation) };
        bytes.range(0, len)?.poison()?;
        Ok(bytes)
    }

    /// # Safety
    /// The range must be initialised and outlive the block. Other code must leave it alone while a span of it is used.
    pub unsafe fn wrap(start: *mut u8, len: usize) -> Self {
        HostBlock { start, len, _allocation: None }
    }

    /// The `len` elements from byte `offset`.
    pub fn span(&self, offset: usize, len: usize, dtype: DType) -> Result<Span<'_>> {
        let end = len.saturating_mul(dtype.bytes()).saturating_add(offset);
        let start = self.start.wrapping_add(offset);
        if end > self.len || !start.addr().is_multiple_of(dtype.bytes()) {
            let what = format!("{len} elements of {dtype} at byte {offset}");
            return Err(Error::internal(format!("{what} do not fit a block of {} bytes", self.len)));
        }
        Ok(Span { start, len, dtype, block: PhantomData })
    }

    /// The `len` bytes from `offset`.
    pub fn range(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.span(offset, len, DType::Bool)
    }
}

impl Memory for HostBlock {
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

/// A buffer: `len` aligned and initialised elements inside a block.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    start: *mut u8,
    len: usize,
    dtype: DType,
    block: PhantomData<&'a [u8]>,
}

impl Span<'_> {
    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn byte_len(self) -> usize {
        self.len * self.dtype.bytes()
    }

    fn overlaps(self, other: Span) -> bool {
        let end = |span: Span| span.start.addr() + span.byte_len();
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }

    /// Copies as much of the contents as fits to `out`.
    pub fn read(self, out: &mut [u8]) -> Result {
        require_unlent()?;
        // SAFETY: the count is within both ranges, and no block of this thread is lent.
        unsafe { ptr::copy(self.start, out.as_mut_ptr(), self.byte_len().min(out.len())) };
        Ok(())
    }

    /// Copies as much of `data` as fits.
    pub fn write(self, data: &[u8]) -> Result {
        require_unlent()?;
        // SAFETY: as for `read`.
        unsafe { ptr::copy(data.as_ptr(), self.start, self.byte_len().min(data.len())) };
        Ok(())
    }

    /// Copies as much of `from` as fits. The two may overlap.
    pub fn copy_from(self, from: Span) -> Result {
        require_unlent()?;
        // SAFETY: as for `read`.
        unsafe { ptr::copy(from.start, self.start, self.byte_len().min(from.byte_len())) };
        Ok(())
    }

    /// In debug builds, fills the span with NaN of every float type, so that padding that reaches a result shows.
    pub fn poison(self) -> Result {
        if cfg!(debug_assertions) {
            require_unlent()?;
            // SAFETY: as for `read`.
            unsafe { self.start.write_bytes(0xff, self.byte_len()) };
        }
        Ok(())
    }
}

/// Makes `work` the only user of this thread's blocks, and gives it `spans` by their positions.
pub(super) fn lend<R>(spans: &[Span], work: impl FnOnce(Buffers) -> Result<R>) -> Result<R> {
    struct Unlock;

    impl Drop for Unlock {
        fn drop(&mut self) {
            IS_LENT.set(false);
        }
    }

    require_unlent()?;
    IS_LENT.set(true);
    let _unlock = Unlock;
    work(Buffers(spans))
}

/// The only way to some spans, for as long as [`lend`] runs.
pub(super) struct Buffers<'a>(&'a [Span<'a>]);

// SAFETY: this gives out no span, and the thread of the blocks cannot reach them while this exists.
unsafe impl Send for Buffers<'_> {}

impl Buffers<'_> {
    /// Lends all the buffers to a kernel that may change those in `writes`.
    pub fn loan<'a>(&'a mut self, writes: &'a [BufferId]) -> Loan<'a> {
        Loan { spans: self.0, writes }
    }

    /// The bytes of two buffers, which must not overlap.
    pub fn input_and_output(&mut self, input: BufferId, output: BufferId) -> Result<(&[u8], &mut [u8])> {
        let (input, output) = (find(self.0, input)?, find(self.0, output)?);
        if input.overlaps(output) {
            return Err(Error::internal("an input overlaps its output"));
        }
        // SAFETY: the spans lie apart in their blocks, and the slices borrow the only way to them.
        Ok(unsafe {
            (
                slice::from_raw_parts(input.start, input.byte_len()),
                slice::from_raw_parts_mut(output.start, output.byte_len()),
            )
        })
    }
}

#[inline]
pub(super) fn find<'a>(spans: &[Span<'a>], buffer: BufferId) -> Result<Span<'a>> {
    spans.get(buffer).copied().ok_or_else(|| Error::internal(format!("no buffer {buffer}")))
}

/// The buffers, as the threads of one kernel share them.
#[derive(Clone, Copy)]
pub(super) struct Loan<'a> {
    spans: &'a [Span<'a>],
    writes: &'a [BufferId],
}

// SAFETY: this gives out no span, and safe code can only read through what it does give out.
unsafe impl Sync for Loan<'_> {}

impl<'a> Loan<'a> {
    #[inline]
    pub fn dtype(&self, buffer: BufferId) -> Result<DType> {
        Ok(find(self.spans, buffer)?.dtype)
    }

    /// A buffer that the kernel may write, or else only copy elements out of. That needs no look at other buffers.
    #[inline(always)]
    pub fn without_slices<E: CpuElement>(&self, buffer: BufferId) -> Result<Elements<'a, E>> {
        #[cold]
        fn mistyped(held: DType, used: DType) -> Error {
            Error::internal(format!("a buffer of {held} is used as {used}"))
        }
        let span = find(self.spans, buffer)?;
        if span.dtype != E::DTYPE || size_of::<E>() != E::DTYPE.bytes() {
            return Err(mistyped(span.dtype, E::DTYPE));
        }
        let is_written = self.writes.contains(&buffer);
        let right = if is_written { Right::Write } else { Right::Copy };
        Ok(Elements { start: span.start.cast(), len: span.len, right, loan: PhantomData })
    }

    #[inline]
    pub fn elements<E: CpuElement>(&self, buffer: BufferId) -> Result<Elements<'a, E>> {
        let (elements, span) = (self.without_slices(buffer)?, find(self.spans, buffer)?);
        let mut written = self.writes.iter().filter_map(|&written| self.spans.get(written));
        let may_borrow = elements.right == Right::Copy && !written.any(|written| written.overlaps(span));
        Ok(if may_borrow { Elements { right: Right::Borrow, ..elements } } else { elements })
    }
}

/// What a kernel may do with a buffer. It can always copy elements out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Right {
    /// Take slices, since the kernel writes none of its bytes.
    Borrow,
    /// Nothing more, since the kernel may replace it in place.
    Copy,
    Write,
}

/// A buffer of a [`Loan`], with its type. Addresses count elements.
#[derive(Clone, Copy)]
pub(super) struct Elements<'a, E> {
    start: *mut E,
    len: usize,
    right: Right,
    loan: PhantomData<&'a [E]>,
}

// SAFETY: the safe methods only read, and the callers of the others keep threads apart.
unsafe impl<E: CpuElement> Send for Elements<'_, E> {}
// SAFETY: as for `Send`.
unsafe impl<E: CpuElement> Sync for Elements<'_, E> {}

impl<'a, E: CpuElement> Elements<'a, E> {
    /// A thread's own elements, for reading.
    pub fn of(own: &'a [E]) -> Self {
        Elements { start: own.as_ptr().cast_mut(), len: own.len(), right: Right::Borrow, loan: PhantomData }
    }

    #[inline(always)]
    pub fn pointer(self, address: i64) -> *mut E {
        self.start.wrapping_offset(address as isize)
    }

    #[inline(always)]
    fn check(self, (least, most): (i64, i64)) -> Result {
        #[cold]
        fn outside(least: i64, most: i64, len: usize) -> Error {
            Error::internal(format!("elements {least} to {most} are outside a buffer of {len}"))
        }
        if least >= 0 && most < self.len as i64 { Ok(()) } else { Err(outside(least, most, self.len)) }
    }

    #[inline(always)]
    fn require(self, right: Right) -> Result {
        #[cold]
        fn refusal(wanted: Right, held: Right) -> Error {
            Error::internal(format!("a kernel needs the right {wanted:?} to a buffer, but has {held:?}"))
        }
        if self.right == right { Ok(()) } else { Err(refusal(right, self.right)) }
    }

    /// The elements from `least` to `most`.
    #[inline(always)]
    pub fn slice(self, (least, most): (i64, i64)) -> Result<&'a [E]> {
        self.require(Right::Borrow)?;
        self.check((least, most.max(least)))?;
        // SAFETY: the range was just checked, and nothing can write it during the loan.
        Ok(unsafe { slice::from_raw_parts(self.pointer(least), (most.max(least) - least + 1) as usize) })
    }

    #[inline(always)]
    pub fn get(self, address: i64) -> Result<E::Lane> {
        self.check((address, address))?;
        // SAFETY: the address was just checked.
        Ok(unsafe { *self.pointer(address) }.widen())
    }

    /// # Safety
    /// No other thread may read or write this element meanwhile.
    #[inline(always)]
    pub unsafe fn set(self, address: i64, value: E::Lane) -> Result {
        self.require(Right::Write)?;
        self.check((address, address))?;
        // SAFETY: the address was just checked, no slice covers it, and the caller keeps other threads away.
        unsafe { *self.pointer(address) = E::narrow(value) };
        Ok(())
    }

    /// Copies the elements from `address` on to `out`. It costs no call if `out` is `N` long.
    #[inline(always)]
    pub fn read_run<const N: usize>(self, address: i64, out: &mut [E]) -> Result {
        self.check((address, address.saturating_add(out.len() as i64 - 1)))?;
        // SAFETY: the range was just checked.
        copy::<E, N>(out, unsafe { slice::from_raw_parts(self.pointer(address), out.len()) });
        Ok(())
    }

    /// The reverse of [`Elements::read_run`].
    ///
    /// # Safety
    /// No other thread may read or write those elements meanwhile.
    #[inline(always)]
    pub unsafe fn write_run<const N: usize>(self, address: i64, values: &[E]) -> Result {
        self.require(Right::Write)?;
        self.check((address, address.saturating_add(values.len() as i64 - 1)))?;
        // SAFETY: the range was just checked, no slice covers it, and the caller keeps other threads away.
        copy::<E, N>(unsafe { slice::from_raw_parts_mut(self.pointer(address), values.len()) }, values);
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
    ///
    /// # Safety
    /// No other thread may read or write those elements meanwhile.
    pub unsafe fn store(self, grid: &Grid, values: &[E::Lane]) -> Result {
        self.require(Right::Write)?;
        if grid.len() > 0 {
            self.check(grid.bounds())?;
        }
        let stride = grid.run.1 as isize;
        with_simd!(_ => for (address, points) in grid.runs() {
            let (first, values) = (self.pointer(address), &values[points]);
            if stride == 1 {
                // SAFETY: all addresses of the grid were checked. No slice covers a buffer that may be written,
                // and the caller keeps other threads away.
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
