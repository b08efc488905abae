//! Compiling CUDA source to machine code, which needs no GPU.

use std::{
    collections::{BTreeMap, HashMap},
    env,
    ffi::{CStr, CString, c_char, c_int, c_void},
    num::NonZero,
    path::{Path, PathBuf},
    ptr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use cudarc::nvrtc::sys::nvrtcProgram;

use crate::{
    Cache, Error, Found, Library, Result, Stopwatch, cache,
    gpu::lock,
    library::{pip_install, toolkit_names},
};

/// NVRTC recurses deeply on long expressions.
const STACK_BYTES: usize = 16 << 20;
const FORMAT: &str = "kernels-v1";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

crate::functions! {
    struct Api {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetErrorString(c_int) -> *const c_char;
        fn nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char,
        ) -> c_int;
        fn nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
        fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
        fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    }
}

/// Machine code for one compute capability. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cubin(Arc<[u8]>);

impl Cubin {
    /// The ELF image.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// NVRTC behind two caches: one in memory, so that threads compile a source once, and one on disk.
pub struct Compiler {
    api: Arc<Api>,
    found: Found,
    cache: Option<Cache>,
    timeout: Duration,
    results: Mutex<HashMap<String, Arc<OnceLock<Result<Cubin>>>>>,
    compiled: AtomicUsize,
}

impl Compiler {
    /// The process's compiler for GPUs of `capability`: the first NVRTC that knows them, and whose output the driver
    /// can load. It caches in `SHARDSTEP_CACHE`, or else in the user's cache folder.
    pub fn shared(capability: u32) -> Result<&'static Compiler> {
        static SHARED: Mutex<BTreeMap<u32, Result<&'static Compiler>>> = Mutex::new(BTreeMap::new());
        let new = || {
            let compiler = Compiler::open(Cache::default_root(), Some(capability))?;
            Ok(&*Box::leak(Box::new(compiler.with_timeout(chosen_timeout()?))))
        };
        lock(&SHARED).entry(capability).or_insert_with(new).clone()
    }

    /// A compiler for no GPU in particular. It caches in `folder`, as far as that can be written.
    pub fn new(folder: Option<PathBuf>) -> Result<Compiler> {
        Compiler::open(folder, None)
    }

    fn open(folder: Option<PathBuf>, capability: Option<u32>) -> Result<Compiler> {
        let (library, (api, version)) =
            Library::choose("NVRTC", &toolkit_names("libnvrtc", capability), |library| {
                Api::of(library, capability)
            })
            .map_err(|error| error.remedied_by(pip_install("nvidia-cuda-nvrtc", capability)))?;
        let found = Found { version, ..library.found("nvrtcVersion", 0) };
        Ok(Compiler {
            api: Arc::new(api),
            found,
            cache: folder.map(|folder| Cache::new(&folder, FORMAT)),
            timeout: DEFAULT_TIMEOUT,
            results: Mutex::default(),
            compiled: AtomicUsize::new(0),
        })
    }

    /// Gives up on a source after this long.
    pub fn with_timeout(self, timeout: Duration) -> Compiler {
        Compiler { timeout, ..self }
    }

    /// Which NVRTC this is.
    pub fn library(&self) -> &Found {
        &self.found
    }

    /// How many sources were in neither cache.
    pub fn compiled(&self) -> usize {
        self.compiled.load(Ordering::Relaxed)
    }

    /// Compiles header-free `source` for a compute capability such as 90.
    pub fn compile(&self, source: &str, capability: u32) -> Result<Cubin> {
        // The products of warp groups exist only in this variant.
        let variant = if capability == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{capability}{variant}");
        // Generic lambdas would otherwise count as the host's.
        let options =
            [&architecture, "--std=c++17", "--disable-warnings", "--device-as-default-execution-space"];
        let key = cache::key(&[&self.found.version, &options.join(" "), source]);
        let result = lock(&self.results).entry(key.clone()).or_default().clone();
        let build = || {
            if let Some(image) = self.cache.as_ref().and_then(|cache| cache.read(&key)) {
                return Ok(image);
            }
            self.compiled.fetch_add(1, Ordering::Relaxed);
            let image = self.compile_in_time(source, options.map(String::from))?;
            self.cache.iter().for_each(|cache| cache.write(&key, &image));
            Ok(image)
        };
        result.get_or_init(|| build().map(|image| Cubin(image.into()))).clone()
    }

    /// NVRTC cannot be interrupted, so it runs on a thread that is left behind at the deadline.
    fn compile_in_time(&self, source: &str, options: [String; 4]) -> Result<Vec<u8>> {
        let _span = tracing::debug_span!("nvrtc", bytes = source.len()).entered();
        let (api, source, (sender, receiver)) = (self.api.clone(), source.to_owned(), mpsc::channel());
        let work = move || drop(sender.send(api.compile(&source, &options)));
        let started = thread::Builder::new().stack_size(STACK_BYTES).spawn(work);
        started.map_err(|error| Error::Compile(format!("NVRTC's thread did not start: {error}")))?;
        Stopwatch::start().receive(&receiver, self.timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                spare_at_exit();
                Error::CompileTimeout(self.timeout)
            }
            RecvTimeoutError::Disconnected => Error::Compile("NVRTC's thread ended without a result".into()),
        })?
    }

    /// Compiles `sources` on all cores, and gives the results in order.
    pub fn compile_all(&self, sources: &[&str], capability: u32) -> Result<Vec<Cubin>> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(source) = sources.get(next.fetch_add(1, Ordering::Relaxed))
                && self.compile(source, capability).is_ok()
            {}
        };
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, NonZero::get).min(sources.len()) {
                // What no worker does is done below.
                drop(thread::Builder::new().spawn_scoped(scope, work));
            }
        });
        sources.iter().map(|source| self.compile(source, capability)).collect()
    }
}

/// Makes the process end without running NVRTC's destructors, which would crash a compile that still runs.
fn spare_at_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn end_now(status: c_int, _: *mut c_void) {
        // SAFETY: a null pointer flushes all streams, and the process is ending anyway.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status)
        }
    }
    // SAFETY: this is glibc's signature, and the handler ignores its argument. The latest handler runs first.
    unsafe { on_exit(end_now, ptr::null_mut()) };
}

fn chosen_timeout() -> Result<Duration> {
    let Some(text) = env::var_os("SHARDSTEP_COMPILE_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::Compile(format!(
            "SHARDSTEP_COMPILE_TIMEOUT is {text:?}, which is not a positive number of seconds"
        ))
    })
}

impl Api {
    /// The functions and the version of an NVRTC that can compile for `capability`.
    fn of(library: &Library, capability: Option<u32>) -> Result<(Api, String)> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the signatures are those of nvrtc.h. The pointers are to locals, and to a list of the stated length.
        let (api, known) = unsafe {
            let api = Api::load(library)?;
            api.check("nvrtcVersion", (api.nvrtcVersion)(&mut major, &mut minor))?;
            api.check("nvrtcGetNumSupportedArchs", (api.nvrtcGetNumSupportedArchs)(&mut count))?;
            let mut known = vec![0; count as usize];
            api.check("nvrtcGetSupportedArchs", (api.nvrtcGetSupportedArchs)(known.as_mut_ptr()))?;
            (api, known)
        };
        let version = format!("{major}.{minor}");
        if let Some(capability) = capability.filter(|&capability| !known.contains(&(capability as c_int))) {
            return Err(Error::Missing(format!(
                "version {version} does not know this GPU, an sm_{capability}"
            )));
        }
        if library.path().parent() != Some(Path::new("")) {
            // NVRTC looks for this only on the loader's path, but takes one that is already loaded.
            Library::open("NVRTC's built-ins", &[format!("libnvrtc-builtins.so.{version}")])?;
        }
        Ok((api, version))
    }

    fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|error| Error::Compile(error.to_string()));
        let (source, options) = (text(source)?, options.iter().map(|o| text(o)).collect::<Result<Vec<_>>>()?);
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (name, none, mut program) = (c"kernel.cu".as_ptr(), ptr::null(), ptr::null_mut());
        // SAFETY: the strings end in NULs and outlive the program, which is destroyed after its last use.
        unsafe {
            let status = (self.nvrtcCreateProgram)(&mut program, source.as_ptr(), name, 0, none, none);
            self.check("nvrtcCreateProgram", status)?;
            let status = (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let result = match self.check("nvrtcCompileProgram", status) {
                Ok(()) => self.fetch(program, self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
                Err(error) => self
                    .fetch(program, self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog)
                    .and_then(|log| {
                        let log = String::from_utf8_lossy(&log);
                        Err(Error::Compile(format!("{}{error}", log.trim_end_matches('\0'))))
                    }),
            };
            (self.nvrtcDestroyProgram)(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` must be alive, and `size` must give the number of bytes that `get` writes.
    unsafe fn fetch(
        &self,
        program: nvrtcProgram,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> c_int,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the caller vouches for the program and the size.
        unsafe {
            self.check("sizing NVRTC's output", size(program, &mut len))?;
            let mut bytes = vec![0u8; len];
            self.check("reading NVRTC's output", get(program, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }

    fn check(&self, call: &'static str, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC has a static string for every number.
        let reason = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) };
        Err(Error::Call { call, reason: reason.to_string_lossy().into_owned() })
    }
}
