//! Finding and starting NVIDIA's driver, and telling a host without a GPU from one whose GPU cannot be used.

pub(crate) mod call;

use std::{
    env,
    ffi::{c_int, c_uint},
    fs::File,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use call::{Status, describe, driver};
use cudarc::driver::sys::CUresult::*;

use crate::{Error, Found, Library, Result, default_variable, library::children};

/// The first version that can load a function ahead of its launch.
const OLDEST_DRIVER: (u32, u32) = (12, 4);
const INSTALL: &str = "install NVIDIA's driver 550 or later";

/// A driver that has started.
struct Driver {
    library: Library,
    /// The newest CUDA that it supports.
    version: (u32, u32),
}

crate::functions! {
    struct Start {
        fn cuInit(c_uint) -> Status;
        fn cuDriverGetVersion(*mut c_int) -> Status;
    }
}

impl Driver {
    fn get() -> Result<&'static Driver> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Driver::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Driver> {
        if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES")
            && (list.is_empty() || list.starts_with('-'))
        {
            return Err(Error::NoGpu(format!("no GPU is visible: CUDA_VISIBLE_DEVICES is {list:?}")));
        }
        let (library, (status, number)) = Library::choose("the NVIDIA driver", &["libcuda.so.1"], start)
            .map_err(|problem| without_driver(problem.to_string(), Path::new("/dev")))?;
        let version = (number / 1000, number % 1000 / 10);
        if status == CUDA_ERROR_NO_DEVICE as Status {
            Err(Error::NoGpu("no GPU is visible".into()))
        } else if status != 0 {
            let file = library.found("cuInit", 0).path;
            let problem =
                format!("the NVIDIA driver {} did not start: {}", file.display(), describe(&library, status));
            Err(Error::Missing(problem).remedied_by(remedy(status)))
        } else if version < OLDEST_DRIVER {
            let [found, needed] = [version, OLDEST_DRIVER].map(|(major, minor)| format!("{major}.{minor}"));
            let problem = format!("the NVIDIA driver supports CUDA {found}, but {needed} or later is needed");
            Err(Error::Missing(problem).remedied_by(INSTALL))
        } else {
            Ok(Driver { library, version })
        }
    }
}

/// The status with which a driver starts, and its version. A stub is an error.
fn start(library: &Library) -> Result<(Status, u32)> {
    // Streams that share a hardware queue can hold up the very kernel that one of them waits for.
    default_variable("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    let mut number = 0;
    // SAFETY: the signatures are those of cuda.h, and the pointer is to a local.
    let statuses = unsafe {
        let api = Start::load(library)?;
        [(api.cuInit)(0), (api.cuDriverGetVersion)(&mut number)]
    };
    // The stubs of toolkits before 11.1 fail in every function with -1.
    if statuses[0] == CUDA_ERROR_STUB_LIBRARY as Status || statuses == [Status::MAX; 2] {
        return Err(Error::Missing("it is a toolkit's stub".into()));
    }
    Ok((statuses[0], number.unsigned_abs()))
}

/// What to do about a driver that failed to start with `status`.
fn remedy(status: Status) -> &'static str {
    let mismatches = [CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE];
    if mismatches.map(|mismatch| mismatch as Status).contains(&status) {
        "take any `compat` folder off the library path, or reboot if the driver was just updated"
    } else if status == CUDA_ERROR_SYSTEM_NOT_READY as Status {
        "start the service nvidia-fabricmanager"
    } else if status == CUDA_ERROR_INVALID_DEVICE as Status {
        "name each GPU only once in CUDA_VISIBLE_DEVICES"
    } else {
        "see what `nvidia-smi` reports, and reload the module nvidia_uvm or reboot"
    }
}

/// Without the driver's library, a GPU shows only as a device file that this process may open.
fn without_driver(problem: String, devices: &Path) -> Error {
    let is_gpu = |path: &PathBuf| {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok()) && File::open(path).is_ok()
    };
    match children(devices).into_iter().find(is_gpu) {
        Some(gpu) => Error::Missing(format!("{} is a GPU, but {problem}", gpu.display()))
            .remedied_by(format!("{INSTALL}, or add the folder of its libcuda.so.1 to LD_LIBRARY_PATH")),
        None => Error::NoGpu(problem),
    }
}

/// Starts CUDA, and gives the driver's file and the newest CUDA that it supports.
pub fn find_driver() -> Result<Found> {
    gpu_count()?;
    let Driver { library, version: (major, minor) } = Driver::get()?;
    Ok(Found { version: format!("CUDA {major}.{minor}"), ..library.found("cuInit", 0) })
}

/// Starts CUDA and counts the visible GPUs. Where there is none, the error is [`Error::NoGpu`].
pub fn gpu_count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(cuDeviceGetCount(&mut count)) }?;
    if count > 0 { Ok(count as usize) } else { Err(Error::NoGpu("no GPU is visible".into())) }
}

/// The major version of the newest toolkit whose code the driver can load, and which has not dropped GPUs of
/// `capability`. Within one major version, a driver also loads the machine code of later toolkits.
pub fn newest_toolkit(capability: Option<u32>) -> u32 {
    let newest = if capability.is_some_and(|capability| capability < 75) { 12 } else { 13 };
    Driver::get().map_or(newest, |driver| driver.version.0.min(newest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_driver_a_device_file_shows_the_gpu() {
        let devices = tempfile::tempdir().unwrap();
        let after_adding = |name: &str| {
            File::create(devices.path().join(name)).unwrap();
            without_driver("there is no driver".into(), devices.path())
        };
        assert!(
            ["null", "nvidiactl", "nvidia-uvm"]
                .map(after_adding)
                .iter()
                .all(|error| matches!(error, Error::NoGpu(_)))
        );
        let message = after_adding("nvidia3").to_string();
        assert!(message.contains("nvidia3 is a GPU, but there is no driver; install"), "{message}");
    }
}
