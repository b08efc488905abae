//! The pointers by which CUDA and its libraries name their objects.

use std::ptr;

use crate::Result;

/// A handle that CUDA lets any thread use.
#[derive(Debug)]
pub(crate) struct Handle<T>(*mut T);

// SAFETY: Rust never follows the pointer, and the libraries lock what lies behind it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The handle that `create` writes to its argument.
    pub(crate) fn new(create: impl FnOnce(*mut *mut T) -> Result) -> Result<Self> {
        let mut raw = ptr::null_mut();
        create(&mut raw)?;
        Ok(Handle(raw))
    }

    pub(crate) fn raw(&self) -> *mut T {
        self.0
    }

    /// A second name for the same object, for its destructor to take along.
    pub(crate) fn alias(&self) -> Self {
        Handle(self.0)
    }
}
