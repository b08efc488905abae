//! GPU memory that processes on one host share, through CUDA IPC.

use cudarc::driver::sys;

use super::{Address, DeviceMemory};
use crate::{Gpu, Result, driver::call::driver};

/// Another process's [`DeviceMemory`], at an address in this one.
pub struct ForeignMemory {
    gpu: Gpu,
    address: Address,
}

impl DeviceMemory {
    /// What another process needs for [`ForeignMemory::open`].
    pub fn share(&self) -> Result<[u8; ForeignMemory::KEY_BYTES]> {
        self.gpu.bind()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
        // SAFETY: this is the start of an allocation, and the pointer is to a local.
        unsafe { driver!(cuIpcGetMemHandle(&mut handle, self.address)) }?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }
}

impl ForeignMemory {
    /// The size of a key.
    pub const KEY_BYTES: usize = 64;

    /// Maps the memory that gave `key`, which may lie on another GPU.
    pub fn open(gpu: &Gpu, key: [u8; Self::KEY_BYTES]) -> Result<Self> {
        gpu.bind()?;
        let handle =
            sys::CUipcMemHandle { reserved: key.map(|byte| std::ffi::c_char::from_ne_bytes([byte])) };
        let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: a context is bound, and the driver checks the key.
        unsafe { driver!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(ForeignMemory { gpu: *gpu, address })
    }

    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for ForeignMemory {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: whoever enqueued work on this memory vouched that it outlives the work.
        self.gpu.release(move || unsafe { driver!(cuIpcCloseMemHandle(address)) });
    }
}
