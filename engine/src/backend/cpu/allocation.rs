//! Host memory that the CPU executor owns, and the count of it.

use std::{
    alloc::{self, Layout},
    cell::Cell,
    ptr::NonNull,
    rc::Rc,
};

use crate::{
    error::{Error, Result},
    ir::program::ALIGNMENT,
};

/// The bytes that an executor holds.
#[derive(Default)]
pub(super) struct Tally {
    pub held: Cell<usize>,
    pub peak: Cell<usize>,
}

/// Owns `len` initialised bytes that are aligned as places are, and counts them in a tally.
pub(super) struct Allocation {
    unaligned: NonNull<u8>,
    layout: Layout,
    len: usize,
    tally: Rc<Tally>,
}

impl Allocation {
    pub fn new(len: usize, tally: &Rc<Tally>) -> Result<Self> {
        let failure = || Error::new(format!("out of memory: cannot allocate {len} bytes on the CPU"));
        // Aligning by hand lets the allocator hand out fresh pages without touching them.
        let layout = Layout::array::<u8>(len.saturating_add(ALIGNMENT)).map_err(|_| failure())?;
        // SAFETY: the layout is not empty.
        let unaligned = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failure)?;
        prefer_huge_pages(unaligned, len);
        tally.held.set(tally.held.get() + len);
        tally.peak.set(tally.peak.get().max(tally.held.get()));
        Ok(Allocation { unaligned, layout, len, tally: tally.clone() })
    }

    pub fn start(&self) -> *mut u8 {
        self.unaligned.as_ptr().wrapping_add(self.unaligned.addr().get().wrapping_neg() % ALIGNMENT)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.tally.held.set(self.tally.held.get() - self.len);
        // SAFETY: this was allocated with this layout.
        unsafe { alloc::dealloc(self.unaligned.as_ptr(), self.layout) };
    }
}

/// Matmuls stride through large matrices, and with small pages spend much of their time on translating addresses.
fn prefer_huge_pages(start: NonNull<u8>, len: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: this advice changes no contents, and the kernel is free to refuse it.
        unsafe { libc::madvise(start.as_ptr().wrapping_add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}
