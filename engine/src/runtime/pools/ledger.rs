//! The record of what each block of a pool is for.

use std::rc::{Rc, Weak};

use shardstep_sharding::Mesh;

use crate::backend::executor::{Block, Memory};

/// Says what a block is for.
pub(crate) type Purpose = Box<dyn Fn(&Mesh) -> String>;

/// The blocks that a pool has given out.
#[derive(Default)]
pub(crate) struct Ledger(pub Vec<(Weak<dyn Memory>, Purpose)>);

impl Ledger {
    pub fn enter(&mut self, block: &Block, purpose: Purpose) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(block, _)| block.strong_count() > 0);
            // Leaving room keeps the next sweep far off.
            self.0.reserve(self.0.len());
        }
        self.0.push((Rc::downgrade(block), purpose));
    }
}
