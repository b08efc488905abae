//! GPUs and their primary contexts.

use std::{
    ffi::CStr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::sys::{self, CUdevice_attribute::*};

use crate::{Error, Result, driver::call::driver, gpu_count, handle::Handle};

/// What does not change about a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// Its position among the visible GPUs.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its compute capability as NVRTC writes it: 90 for 9.0.
    pub capability: u32,
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    /// The size of its memory.
    pub total_bytes: usize,
    /// Equal for two processes only if they use the same GPU.
    pub uuid: [u8; 16],
}

impl Properties {
    /// Describes a visible GPU without making a context on it.
    pub fn of(ordinal: usize) -> Result<Properties> {
        let device = device(ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the device is valid, and the pointer is to a local.
            unsafe { driver!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value.unsigned_abs())
        };
        let (mut name, mut uuid, mut total_bytes) = ([0u8; 256], sys::CUuuid { bytes: [0; 16] }, 0);
        // SAFETY: the device is valid, and the pointers are to locals of the stated sizes.
        unsafe {
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            driver!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            driver!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
        }
        Ok(Properties {
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            total_bytes,
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
        })
    }
}

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let count = gpu_count()?;
    if ordinal >= count {
        return Err(Error::Missing(format!("there is no GPU {ordinal}: {count} are visible")));
    }
    let mut device = 0;
    // SAFETY: CUDA has started, and the pointer is to a local.
    unsafe { driver!(cuDeviceGet(&mut device, ordinal as i32)) }?;
    Ok(device)
}

type Release = Box<dyn FnOnce() -> Result + Send>;

/// The captures under way on a GPU, and the releases that wait for them to end.
#[derive(Default)]
struct Captures {
    active: usize,
    deferred: Vec<Release>,
}

struct Context {
    handle: Handle<sys::CUctx_st>,
    properties: Properties,
    captures: Mutex<Captures>,
}

/// A GPU's primary context, which all threads share and which lasts until the process ends.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Context);

impl Gpu {
    /// Opens a visible GPU and binds it to this thread.
    pub fn open(ordinal: usize) -> Result<Gpu> {
        static OPEN: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.iter().find(|gpu| gpu.properties().ordinal == ordinal) {
            return gpu.bind().map(|()| *gpu);
        }
        let (device, properties) = (device(ordinal)?, Properties::of(ordinal)?);
        // SAFETY: the device is valid.
        let handle = Handle::new(|out| unsafe { driver!(cuDevicePrimaryCtxRetain(out, device)) })?;
        let gpu = Gpu(Box::leak(Box::new(Context { handle, properties, captures: Mutex::default() })));
        open.push(gpu);
        gpu.bind().map(|()| gpu)
    }

    /// Its name, capability and so on.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// Makes this the calling thread's GPU, which is how other libraries choose theirs.
    pub fn bind(&self) -> Result {
        // SAFETY: the context is never released.
        unsafe { driver!(cuCtxSetCurrent(self.0.handle.raw())) }
    }

    pub(crate) fn context(&self) -> sys::CUcontext {
        self.0.handle.raw()
    }

    /// How much of its memory no process holds.
    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Whether CUDA knows of memory at `address`.
    pub fn is_mapped(&self, address: crate::Address) -> bool {
        let (mut kind, attribute) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        // SAFETY: the attribute is an unsigned int, and the address is only looked up.
        let ask = |()| unsafe { driver!(cuPointerGetAttribute((&raw mut kind).cast(), attribute, address)) };
        self.bind().and_then(ask).is_ok()
    }

    /// Runs a destructor now or, as it could spoil a capture, when the last capture on this GPU ends.
    pub(crate) fn release(&self, release: impl FnOnce() -> Result + Send + 'static) {
        let mut captures = lock(&self.0.captures);
        captures.deferred.push(Box::new(release));
        self.run_deferred(&mut captures);
    }

    pub(crate) fn capture_begins(&self) {
        lock(&self.0.captures).active += 1;
    }

    pub(crate) fn capture_ended(&self) {
        let mut captures = lock(&self.0.captures);
        captures.active -= 1;
        self.run_deferred(&mut captures);
    }

    fn run_deferred(&self, captures: &mut Captures) {
        if captures.active == 0 {
            for release in captures.deferred.drain(..) {
                if let Err(error) = self.bind().and_then(|()| release()) {
                    tracing::debug!(%error, "a CUDA object was not released");
                }
            }
        }
    }
}

/// Locks a mutex whose contents stay valid across a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
