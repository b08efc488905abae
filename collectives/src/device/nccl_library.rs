//! NCCL's functions, found at run time under the name that wheels and runtime packages use.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::CUstream;
use shardstep_device::{Address, Found, Library};

use crate::{Element, Error, Reduce, Result};

/// The version whose [`Config`] we pass, which later versions accept.
const OLDEST_VERSION: c_int = 21700;
const IN_PROGRESS: Status = 7;

pub(super) type Status = c_int;
/// The address of a communicator, which only NCCL follows.
pub(super) type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    cluster_and_block_counts: [c_int; 3],
    network: *const c_char,
}

impl Config {
    /// Calls that would block return at once instead. The rest is left to NCCL.
    pub const NON_BLOCKING: Config = Config {
        size: size_of::<Config>(),
        magic: 0xcafe_beef,
        version: OLDEST_VERSION,
        blocking: 0,
        cluster_and_block_counts: [c_int::MIN; 3],
        network: ptr::null(),
    };
}

shardstep_device::functions! {
    pub(super) struct Nccl {
        fn ncclGetVersion(*mut c_int) -> Status;
        fn ncclGetErrorString(Status) -> *const c_char;
        fn ncclGetLastError(Handle) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId) -> Status;
        fn ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
        fn ncclCommGetAsyncError(Handle, *mut Status) -> Status;
        fn ncclCommAbort(Handle) -> Status;
        fn ncclGroupStart() -> Status;
        fn ncclGroupEnd() -> Status;
        fn ncclAllReduce(Address, Address, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclAllGather(Address, Address, usize, c_int, Handle, CUstream) -> Status;
        fn ncclReduceScatter(Address, Address, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclReduce(Address, Address, usize, c_int, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclBroadcast(Address, Address, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclSend(Address, usize, c_int, c_int, Handle, CUstream) -> Status;
        fn ncclRecv(Address, usize, c_int, c_int, Handle, CUstream) -> Status;
    }
}

impl Nccl {
    /// The process's copy of the library.
    pub fn shared() -> Result<&'static Nccl> {
        static SHARED: OnceLock<Result<Nccl>> = OnceLock::new();
        SHARED.get_or_init(|| Ok(Nccl::open()?.0)).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<(Nccl, Found)> {
        let library = Library::open("NCCL", &["libnccl.so.2"])?;
        // SAFETY: the signatures are those of nccl.h, where pointers have the size of an `Address`.
        let nccl = unsafe { Nccl::load(&library) }?;
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        nccl.is_done(unsafe { (nccl.ncclGetVersion)(&mut number) })?;
        if number < OLDEST_VERSION {
            return Err(Error::Other(format!("NCCL 2.17 or later is needed, but this is version {number}")));
        }
        Ok((nccl, library.found("ncclGetVersion", number.unsigned_abs() as usize)))
    }

    /// Whether `status` means that a call has ended, and not that it is still under way.
    pub fn is_done(&self, status: Status) -> Result<bool> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(status == 0);
        }
        // SAFETY: both functions return a static string, and the second ignores its argument.
        let [reason, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(0)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Other(format!("NCCL failed: {reason}. {detail}").trim().into()))
    }
}

/// The NCCL that jobs would load.
pub fn find_nccl() -> Result<Found> {
    Ok(Nccl::open()?.1)
}

pub(super) fn data_type(element: Element) -> c_int {
    match element {
        Element::U8 => 1,
        Element::I32 => 2,
        Element::I64 => 4,
        Element::F16 => 6,
        Element::F32 => 7,
        Element::F64 => 8,
        Element::BF16 => 9,
    }
}

pub(super) fn reduction(op: Reduce) -> c_int {
    match op {
        Reduce::Sum => 0,
        Reduce::Max => 2,
        Reduce::Min => 3,
    }
}
