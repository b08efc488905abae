//! NCCL's functions, found at run time under the name that wheels and runtime packages use.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::CUstream;
use shardstep_device::{Address, Found, Library, newest_toolkit, set_variable};

use crate::{Element, Error, Reduce, Result};

/// The version whose [`Config`] we pass, which later versions accept.
const OLDEST_VERSION: c_int = 21700;
/// Each is a variable, the value that we need, and the first version that does not need it.
const WORKAROUNDS: [(&str, &str, c_int); 2] = [
    // Between threads, NCCL would write straight into the peer's buffer, which only that one's GPU may access.
    ("NCCL_P2P_DIRECT_DISABLE", "1", 22300),
    // Of a captured buffer it would register only the first mapping, and an arena gains one each time it grows.
    ("NCCL_GRAPH_REGISTER", "0", 22803),
];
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
        let start = || {
            let (_, (nccl, version)) = Nccl::open()?;
            for (name, value, _) in WORKAROUNDS.into_iter().filter(|&(.., mended_in)| version < mended_in) {
                set_variable(name, value);
            }
            Ok(nccl)
        };
        SHARED.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// The first copy that is new enough, with its version. It has not read its variables yet.
    fn open() -> shardstep_device::Result<(Library, (Nccl, c_int))> {
        let test = |library: &Library| {
            // SAFETY: the signatures are those of nccl.h, where pointers have the size of an `Address`.
            let nccl = unsafe { Nccl::load(library) }?;
            let mut version = 0;
            // SAFETY: the pointer is to a local.
            unsafe { (nccl.ncclGetVersion)(&mut version) };
            if version < OLDEST_VERSION {
                return Err(shardstep_device::Error::Missing(format!(
                    "2.17 or later is needed, but this is version {version}"
                )));
            }
            Ok((nccl, version))
        };
        Library::choose("NCCL", &["libnccl.so.2"], test).map_err(|error| {
            error.remedied_by(format!("run `pip install --upgrade nvidia-nccl-cu{}`", newest_toolkit(None)))
        })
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
pub fn find_nccl() -> shardstep_device::Result<Found> {
    let (library, (_, version)) = Nccl::open()?;
    Ok(library.found("ncclGetVersion", version.unsigned_abs() as usize))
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
