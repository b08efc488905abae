//! A user's function that runs on the host in the middle of a step.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use crate::error::Result;

/// A rank's values of a tensor, row-major and without padding.
pub(crate) struct HostShard<'a> {
    pub rank: usize,
    pub shape: &'a [usize],
    pub bytes: &'a mut [u8],
}

/// A function on the host. Its number stands for it in comparisons, so no two calls are merged.
#[derive(Clone)]
pub(crate) struct Callback {
    number: usize,
    pub function: Arc<dyn Fn(HostShard) -> Result + Send + Sync>,
}

impl Callback {
    pub fn new(number: usize, function: impl Fn(HostShard) -> Result + Send + Sync + 'static) -> Self {
        Callback { number, function: Arc::new(function) }
    }
}

impl PartialEq for Callback {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Callback {}

impl Hash for Callback {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.number.hash(state);
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "callback {}", self.number)
    }
}
