//! What a program does for the sake of looking inside it.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::ir::provenance::Provenance;

/// None of this changes a result.
#[derive(Clone, Default)]
pub(crate) struct Instruments {
    /// The `call` of each op that must not be captured.
    pub uncaptured: BTreeSet<usize>,
    /// Where to report each op's result, in the debug mode.
    pub sightings: Option<Sightings>,
}

/// What one rank saw of one op's result.
pub(crate) struct Sighting {
    pub source: Provenance,
    /// The path, if it is an argument.
    pub argument: Option<String>,
    /// 0 for no elements.
    pub hash: u64,
    pub has_nan: bool,
    /// The lowest rank that must have seen the same.
    pub replica: usize,
}

/// Where a program leaves its sightings, in program order.
#[derive(Clone, Default)]
pub(crate) struct Sightings(Arc<Mutex<Vec<Sighting>>>);

impl Sightings {
    pub fn lock(&self) -> MutexGuard<'_, Vec<Sighting>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Vec<Sighting> {
        std::mem::take(&mut self.lock())
    }
}
