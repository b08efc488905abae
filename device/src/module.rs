//! Loaded kernels and their launches.

use std::{ffi::CString, ptr, sync::Arc};

use cudarc::driver::sys;

use crate::{Cubin, Error, Gpu, Result, Stream, TensorMap, driver::call::driver, handle::Handle};

/// How a kernel is launched.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The number of blocks.
    pub blocks: u32,
    /// The threads in each block.
    pub threads: u32,
    /// The size of its `extern __shared__` array. See [`Function::allow_shared`].
    pub shared_bytes: u32,
    /// Whether it may start before the kernel ahead of it has ended (compute capability 9.0). It must then
    /// run `griddepcontrol.wait` before it touches anything that earlier kernels use.
    pub overlap: bool,
}

impl Grid {
    /// A launch that starts when earlier work has ended.
    pub fn new(blocks: u32, threads: u32) -> Grid {
        Grid { blocks, threads, shared_bytes: 0, overlap: false }
    }
}

struct Module {
    gpu: Gpu,
    handle: Handle<sys::CUmod_st>,
}

impl Drop for Module {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: whoever launched a function of this module vouched that it outlives the work.
        self.gpu.release(move || unsafe { driver!(cuModuleUnload(handle.raw())) });
    }
}

/// A kernel that is wholly on its GPU, so that no launch has to load anything.
pub struct Function {
    module: Arc<Module>,
    handle: Handle<sys::CUfunc_st>,
}

impl Function {
    /// Loads the `extern "C"` kernel called `name`. This may wait for all running kernels.
    pub fn load(gpu: &Gpu, cubin: &Cubin, name: &str) -> Result<Function> {
        gpu.bind()?;
        // SAFETY: a `Cubin` is a whole image from NVRTC.
        let handle =
            Handle::new(|out| unsafe { driver!(cuModuleLoadData(out, cubin.bytes().as_ptr().cast())) })?;
        Function::find(Arc::new(Module { gpu: *gpu, handle }), name)
    }

    /// Loads another kernel of the same source.
    pub fn sibling(&self, name: &str) -> Result<Function> {
        self.module.gpu.bind()?;
        Function::find(self.module.clone(), name)
    }

    fn find(module: Arc<Module>, name: &str) -> Result<Function> {
        let missing =
            |reason: String| Error::Missing(format!("there is no kernel called {name:?}: {reason}"));
        let text = CString::new(name).map_err(|error| missing(error.to_string()))?;
        // SAFETY: the module is alive, and the name ends in a NUL.
        let find = |out| unsafe { driver!(cuModuleGetFunction(out, module.handle.raw(), text.as_ptr())) };
        let handle = Handle::new(find).map_err(|error| missing(error.to_string()))?;
        // SAFETY: the function is alive.
        unsafe { driver!(cuFuncLoad(handle.raw())) }?;
        Ok(Function { module, handle })
    }

    /// Lets launches ask for up to `bytes` of shared memory, which may be more than the usual 48 KB.
    pub fn allow_shared(&self, bytes: u32) -> Result {
        self.module.gpu.bind()?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is alive.
        unsafe { driver!(cuFuncSetAttribute(self.handle.raw(), limit, bytes as i32)) }
    }

    /// Enqueues the kernel. Each parameter takes one of `arguments`, or its low bytes if it is narrower.
    ///
    /// # Safety
    /// The kernel must have exactly these parameters and be sound for them. It and the memory that it uses
    /// must outlive the work, and every replay of a graph that captures it.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, arguments: &[u64]) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { self.launch_with_maps(stream, grid, &[], arguments) }
    }

    /// The same for a kernel whose first parameters are `maps`.
    ///
    /// # Safety
    /// As for [`Function::launch`].
    pub unsafe fn launch_with_maps(
        &self,
        stream: &Stream,
        grid: Grid,
        maps: &[TensorMap],
        arguments: &[u64],
    ) -> Result {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.bind()?,
            attrs: &mut overlap,
            numAttrs: grid.overlap.into(),
        };
        let maps = maps.iter().map(|map| map.as_ptr().cast_mut().cast());
        let mut pointers: Vec<_> =
            maps.chain(arguments.iter().map(|value| ptr::from_ref(value).cast_mut().cast())).collect();
        // SAFETY: the driver copies the arguments before it returns, and the caller vouches for the rest.
        unsafe {
            driver!(cuLaunchKernelEx(&config, self.handle.raw(), pointers.as_mut_ptr(), ptr::null_mut()))
        }
    }
}
