//! The generated kernels that a pool has loaded.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use shardstep_device::{Compiler, Function, Gpu};

use super::codegen::{ENTRY, Target};
use crate::Result;

/// Kernels by their source. They stay until the pool's work has ended.
pub(super) struct Kernels {
    gpu: Gpu,
    loaded: RefCell<HashMap<String, Rc<Function>>>,
}

impl Kernels {
    pub fn new(gpu: Gpu) -> Self {
        Kernels { gpu, loaded: RefCell::default() }
    }

    pub fn target(&self) -> Target {
        let properties = self.gpu.properties();
        Target {
            multiprocessors: properties.multiprocessors,
            overlap: properties.capability >= 90,
            tensor_cores: properties.capability >= 80,
        }
    }

    /// The kernel of each source. Those that are new are compiled in parallel, each once.
    pub fn load(&self, sources: &[&str]) -> Result<Vec<Rc<Function>>> {
        let mut loaded = self.loaded.borrow_mut();
        let mut new: Vec<_> =
            sources.iter().copied().filter(|source| !loaded.contains_key(*source)).collect();
        // The longest take the most time, so they start first.
        new.sort_unstable_by_key(|&source| (usize::MAX - source.len(), source));
        new.dedup();
        let _span = tracing::info_span!("kernels", launches = sources.len(), new = new.len()).entered();
        let cubins = Compiler::shared()?.compile_all(&new, self.gpu.properties().capability)?;
        for (source, cubin) in new.into_iter().zip(cubins) {
            loaded.insert(source.into(), Rc::new(Function::load(&self.gpu, &cubin, ENTRY)?));
        }
        Ok(sources.iter().map(|source| loaded[*source].clone()).collect())
    }
}
