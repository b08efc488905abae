//! Checking that a pool holds the memory of its owners, and no other.

use std::{collections::HashSet, rc::Rc};

use super::{
    argument::{Argument, TensorArgument},
    tree::Data,
    walker::Walker,
};
use crate::{
    backend::executor::Block,
    error::{Error, Result},
    runtime::pools::pool::Pool,
};

/// What holds memory of a pool: an array, a tree of arrays, or a step.
pub trait Owner {
    #[doc(hidden)]
    fn holdings(&self, name: usize, into: &mut Holdings);
}

/// The blocks that owners have or should have, each with a name.
#[derive(Default)]
pub struct Holdings(pub(crate) Vec<(String, Option<Block>)>);

impl<D: Data> Owner for D {
    fn holdings(&self, name: usize, into: &mut Holdings) {
        let mut walker = Walker::with_paths();
        walker.field(name, |walker| self.arguments(walker));
        for (path, leaf) in walker.paths.iter().zip(walker.leaves) {
            if let Argument::Tensor(_, TensorArgument::Array(array)) = leaf {
                into.0.push((format!("`{path}`, an array of {array:?}"), array.block.clone()));
            }
        }
    }
}

impl Pool {
    /// Waits for this rank's work, and checks that the pool holds memory for `owners` and nothing else.
    ///
    /// The error names each allocation that has leaked, by what made it, and each array whose memory is missing,
    /// by its owner's position and its path. Memory is missing if the array was made by `shapes` or, on a GPU,
    /// if other code has freed it.
    pub fn audit(&self, owners: &[&dyn Owner]) -> Result {
        self.executor.finish()?;
        let mut holdings = Holdings::default();
        owners.iter().enumerate().for_each(|(position, owner)| owner.holdings(position, &mut holdings));
        let identity = |block: &Block| Rc::as_ptr(block).addr();
        let owned: HashSet<_> =
            holdings.0.iter().filter_map(|(_, block)| block.as_ref().map(identity)).collect();
        let missing =
            holdings.0.iter().filter(|(_, block)| !block.as_ref().is_some_and(|block| block.is_mapped()));
        let mut findings: Vec<_> = missing.map(|(name, _)| format!("missing: {name}")).collect();
        for (block, purpose) in &self.ledger.borrow().0 {
            if let Some(block) = block.upgrade().filter(|block| !owned.contains(&identity(block))) {
                findings.push(format!("leaked: {} bytes of {}", block.bytes(), purpose(&self.mesh)));
            }
        }
        if findings.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!(
            "the audit of rank {}'s pool failed\n  {}",
            self.rank(),
            findings.join("\n  ")
        )))
    }
}
