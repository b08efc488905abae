//! The generated kernels that a pool has loaded.

use std::{cell::RefCell, collections::HashMap, env, rc::Rc};

use shardstep_device::{Compiler, Function, Gpu};

use super::codegen::launch::{ENTRY, KernelLaunch};
use crate::{
    error::{Error, Result},
    passes::target::GpuSpec,
};

/// What kernels are written for. `SHARDSTEP_CAPABILITY` names a lower compute capability than the GPU's own, such as 80, so
/// that the kernels of older cards can be tried on it.
pub(crate) fn spec_of(gpu: &Gpu) -> Result<GpuSpec> {
    let properties = gpu.properties();
    let chosen = env::var_os("SHARDSTEP_CAPABILITY").map_or(Ok(u32::MAX), |text| {
        let number = text.to_str().and_then(|text| text.parse().ok());
        number.ok_or_else(|| {
            Error::new(format!("SHARDSTEP_CAPABILITY is {text:?}, and not a number such as 80"))
        })
    })?;
    Ok(GpuSpec::new(properties.capability.min(chosen), properties.multiprocessors))
}

/// Kernels by their source. They stay until the pool's work has ended.
pub(super) struct Kernels {
    gpu: Gpu,
    target: GpuSpec,
    loaded: RefCell<HashMap<String, Rc<Function>>>,
}

impl Kernels {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Kernels { gpu, target: spec_of(&gpu)?, loaded: RefCell::default() })
    }

    pub fn target(&self) -> GpuSpec {
        self.target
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
