//! The generated kernels that a pool has loaded.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use shardstep_device::{Compiler, Function, Gpu};

use super::codegen::launch::{ENTRY, KernelLaunch};
use crate::{error::Result, passes::target::GpuSpec};

/// Kernels by their source. They stay until the pool's work has ended.
pub(super) struct Kernels {
    gpu: Gpu,
    loaded: RefCell<HashMap<String, Rc<Function>>>,
}

impl Kernels {
    pub fn new(gpu: Gpu) -> Self {
        Kernels { gpu, loaded: RefCell::default() }
    }

    pub fn target(&self) -> GpuSpec {
        let properties = self.gpu.properties();
        GpuSpec::new(properties.capability, properties.multiprocessors)
    }

    /// The kernel of each launch. Those that are new are compiled in parallel, each once.
    pub fn load(&self, launches: &[&KernelLaunch]) -> Result<Vec<Rc<Function>>> {
        let mut loaded = self.loaded.borrow_mut();
        let mut new: Vec<_> = launches.iter().filter(|launch| !loaded.contains_key(&launch.source)).collect();
        // The longest take the most time, so they start first.
        new.sort_unstable_by_key(|&launch| (usize::MAX - launch.source.len(), &launch.source));
        new.dedup_by(|a, b| a.source == b.source);
        let _span = tracing::info_span!("kernels", launches = launches.len(), new = new.len()).entered();
        let sources: Vec<_> = new.iter().map(|launch| &launch.source[..]).collect();
        let capability = self.gpu.properties().capability;
        let cubins = Compiler::shared(capability)?.compile_all(&sources, capability)?;
        for (launch, cubin) in new.into_iter().zip(cubins) {
            let function = Function::load(&self.gpu, &cubin, ENTRY)?;
            function.allow_shared(launch.shared_bytes)?;
            loaded.insert(launch.source.clone(), Rc::new(function));
        }
        Ok(launches.iter().map(|launch| loaded[&launch.source].clone()).collect())
    }
}
