//! Finding shared libraries at run time.

use std::{
    env,
    ffi::{CStr, OsStr},
    fs, mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

/// A shared library, which stays loaded until the process ends.
#[derive(Debug)]
pub struct Library {
    title: &'static str,
    path: PathBuf,
    handle: &'static libloading::Library,
}

/// Which copy of a library was loaded.
#[derive(Clone, Debug)]
pub struct Found {
    /// Its file.
    pub path: PathBuf,
    /// Such as `2.28.3`.
    pub version: String,
}

impl Library {
    /// Opens the first of `names` that exists: on the loader's path, in a CUDA toolkit, or among NVIDIA's
    /// pip wheels. `title` names the library in errors.
    pub fn open(title: &'static str, names: &[impl AsRef<str>]) -> Result<Library> {
        let folders = folders();
        let mut broken = String::new();
        for path in names.iter().flat_map(|name| folders.iter().map(|folder| folder.join(name.as_ref()))) {
            // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
            match unsafe { libloading::Library::new(&path) } {
                Ok(handle) => return Ok(Library { title, path, handle: Box::leak(Box::new(handle)) }),
                Err(error) if path.is_file() => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    broken = format!(" ({} did not load: {cause})", path.display());
                }
                Err(_) => {}
            }
        }
        let names = names.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" or ");
        Err(Error::Missing(format!(
            "{title} was not found: there is no {names} on LD_LIBRARY_PATH, under CUDA_HOME or in the active \
             Python environment{broken}"
        )))
    }

    /// The name under which the library was opened: a bare one if the loader found it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file that holds `function`, and a version whose last four decimal digits are the minor and the patch.
    pub fn found(&self, function: &str, version: usize) -> Found {
        // SAFETY: the address is never called, and the loader's name for a file lasts while that is loaded.
        let file = unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            let is_known = self.function(function).is_ok_and(|address| libc::dladdr(address, &mut info) != 0);
            (is_known && !info.dli_fname.is_null())
                .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
        };
        let version = format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
        Found { path: file.map_or_else(|| self.path.clone(), PathBuf::from), version }
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be a pointer to a function with its signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.handle.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| {
            Error::Missing(format!("{} is too old: {} lacks {name}", self.title, self.path.display()))
        })
    }
}

/// Declares a struct of C functions, with `unsafe fn load(&Library) -> Result<Self>` to look them all up.
/// The caller of `load` vouches for the signatures.
#[macro_export]
macro_rules! functions {
    ($visibility:vis struct $table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            $visibility unsafe fn load(library: &$crate::Library) -> $crate::Result<Self> {
                // SAFETY: the caller vouches for the signatures.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

/// The file names of a toolkit library that the installed driver can run, newest first.
pub(crate) fn toolkit_names(stem: &str) -> Vec<String> {
    let newest = crate::driver_version().map_or(13, |(major, _)| major.min(13));
    (12..=newest).rev().map(|major| format!("{stem}.so.{major}")).collect()
}

/// Where to look, in order. The empty path leaves the search to the loader.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let pythons = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let pythons = pythons
        .chain(variable("HOME").map(|home| home.join(".local")))
        .chain(["/usr/local".into(), "/usr".into()]);
    let mut folders = vec![PathBuf::new()];
    for root in toolkits.chain(["/usr/local/cuda".into()]) {
        folders.extend([root.join("lib64"), root.join("lib")]);
    }
    let targets = env::var_os("PYTHONPATH").unwrap_or_default();
    let sites =
        env::split_paths(&targets).filter(|path| path.is_absolute()).chain(pythons.flat_map(site_folders));
    folders.extend(sites.flat_map(|site| children(&site.join("nvidia"))).map(|wheel| wheel.join("lib")));
    folders
}

/// The folders of packages in the Python installation at `prefix`.
fn site_folders(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    children(&prefix.join("lib"))
        .into_iter()
        .filter(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python")))
        .flat_map(|python| [python.join("site-packages"), python.join("dist-packages")])
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

/// The cuBLASLt that products would load.
pub fn find_cublas() -> Result<Found> {
    find("cuBLASLt", &toolkit_names("libcublasLt"), "cublasLtGetVersion")
}

/// The cuDNN that is installed.
pub fn find_cudnn() -> Result<Found> {
    find("cuDNN", &["libcudnn.so.9".into()], "cudnnGetVersion")
}

fn find(title: &'static str, names: &[String], function: &str) -> Result<Found> {
    let library = Library::open(title, names)?;
    // SAFETY: both libraries declare theirs as `size_t f(void)`.
    let version = unsafe { library.function::<extern "C" fn() -> usize>(function) }?;
    Ok(library.found(function, version()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named() {
        let message = Library::open("Nothing", &["libnothing.so.7"]).unwrap_err().to_string();
        assert!(message.starts_with("Nothing was not found: there is no libnothing.so.7"), "{message}");
    }

    #[test]
    fn a_later_name_is_tried_and_a_missing_function_is_named() {
        let library = Library::open("libm", &["libnothing.so.7", "libm.so.6"]).unwrap();
        type Unary = extern "C" fn(f64) -> f64;
        // SAFETY: this is the signature of `sqrt`, and the other function does not exist.
        let (root, absent) =
            unsafe { (library.function::<Unary>("sqrt"), library.function::<Unary>("nope")) };
        assert_eq!(root.unwrap()(9.0), 3.0);
        assert_eq!(absent.unwrap_err().to_string(), "libm is too old: libm.so.6 lacks nope");
    }
}
