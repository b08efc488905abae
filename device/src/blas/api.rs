//! The functions of cuBLASLt.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_void},
    sync::{Mutex, OnceLock},
};

use cudarc::{cublaslt::sys::*, driver::sys::CUstream};

use crate::{
    Error, Found, Gpu, Library, Result,
    gpu::lock,
    handle::Handle,
    library::{pip_install, toolkit_names},
};

/// The status with which cuBLASLt says that it has no kernel for a product.
pub(super) const NOT_SUPPORTED: c_int = cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as c_int;

crate::functions! {
    pub(super) struct Api {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtCreate(*mut cublasLtHandle_t) -> c_int;
        fn cublasLtGetStatusString(c_int) -> *const c_char;
        fn cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> c_int;
        fn cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> c_int;
        fn cublasLtMatmulDescSetAttribute(
            cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize,
        ) -> c_int;
        fn cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64) -> c_int;
        fn cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) -> c_int;
        fn cublasLtMatrixLayoutSetAttribute(
            cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize,
        ) -> c_int;
        fn cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> c_int;
        fn cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> c_int;
        fn cublasLtMatmulPreferenceSetAttribute(
            cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize,
        ) -> c_int;
        fn cublasLtMatmulAlgoGetHeuristic(
            cublasLtHandle_t, cublasLtMatmulDesc_t,
            cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
            cublasLtMatmulPreference_t, c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int,
        ) -> c_int;
        fn cublasLtMatmul(
            cublasLtHandle_t, cublasLtMatmulDesc_t,
            *const c_void, u64, cublasLtMatrixLayout_t, u64, cublasLtMatrixLayout_t,
            *const c_void, u64, cublasLtMatrixLayout_t, u64, cublasLtMatrixLayout_t,
            *const cublasLtMatmulAlgo_t, u64, usize, CUstream,
        ) -> c_int;
    }
}

/// The process's cuBLASLt. The first call chooses it, for a GPU of `capability` if there is one.
pub fn find_cublas(capability: Option<u32>) -> Result<Found> {
    let (library, api) = load(capability)?;
    // SAFETY: it asks nothing of its caller.
    Ok(library.found("cublasLtGetVersion", unsafe { (api.cublasLtGetVersion)() }))
}

fn load(capability: Option<u32>) -> Result<&'static (Library, Api)> {
    static LOADED: OnceLock<Result<(Library, Api)>> = OnceLock::new();
    let choose = || {
        // SAFETY: the signatures are those of cublasLt.h, with device pointers as addresses.
        Library::choose("cuBLASLt", &toolkit_names("libcublasLt", capability), |library| unsafe {
            Api::load(library)
        })
        .map_err(|error| error.remedied_by(pip_install("nvidia-cublas", capability)))
    };
    LOADED.get_or_init(choose).as_ref().map_err(Error::clone)
}

impl Api {
    pub(super) fn get() -> Result<&'static Api> {
        Ok(&load(None)?.1)
    }

    /// The GPU's one handle. It is never destroyed, because that waits for the whole GPU.
    pub(super) fn handle(&self, gpu: &Gpu) -> Result<Handle<cublasLtContext>> {
        static HANDLES: Mutex<BTreeMap<usize, Handle<cublasLtContext>>> = Mutex::new(BTreeMap::new());
        gpu.bind()?;
        let (mut handles, ordinal) = (lock(&HANDLES), gpu.properties().ordinal);
        if let Some(handle) = handles.get(&ordinal) {
            return Ok(handle.alias());
        }
        // SAFETY: a context is bound.
        let handle = Handle::new(|out| self.check("cublasLtCreate", unsafe { (self.cublasLtCreate)(out) }))?;
        Ok(handles.entry(ordinal).or_insert(handle).alias())
    }

    pub(super) fn check(&self, call: &'static str, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuBLASLt has a static string for every number.
        let reason = unsafe { CStr::from_ptr((self.cublasLtGetStatusString)(status)) };
        Err(Error::Call { call, reason: reason.to_string_lossy().into_owned() })
    }
}

type Setter<T, A> = unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> c_int;

/// A host object of cuBLASLt, with attributes named by `A`.
pub(super) struct Descriptor<T, A> {
    handle: Handle<T>,
    set: Setter<T, A>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T, A> Descriptor<T, A> {
    pub(super) fn new(
        create: impl FnOnce(*mut *mut T) -> c_int,
        set: Setter<T, A>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let handle = Handle::new(|out| Api::get()?.check("creating a cuBLASLt descriptor", create(out)))?;
        Ok(Descriptor { handle, set, destroy })
    }

    pub(super) fn set<V: Copy>(&self, attribute: A, value: V) -> Result {
        // SAFETY: the descriptor is alive, and cuBLASLt checks the size of the value.
        let status = unsafe { (self.set)(self.raw(), attribute, (&raw const value).cast(), size_of::<V>()) };
        Api::get()?.check("setting a cuBLASLt attribute", status)
    }

    pub(super) fn raw(&self) -> *mut T {
        self.handle.raw()
    }
}

impl<T, A> Drop for Descriptor<T, A> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use; enqueued work does not refer to descriptors.
        unsafe { (self.destroy)(self.raw()) };
    }
}
