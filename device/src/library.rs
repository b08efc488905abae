//! Finding shared libraries at run time.

use std::{
    env,
    ffi::{CStr, OsStr},
    fs,
    mem::{self, ManuallyDrop},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{Error, Result, newest_toolkit};

/// A shared library, which stays loaded until the process ends.
#[derive(Debug)]
pub struct Library {
    title: &'static str,
    path: PathBuf,
    handle: ManuallyDrop<libloading::Library>,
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
        Ok(Library::choose(title, names, |_| Ok(()))?.0)
    }

    /// As [`Library::open`], but the first that passes `test`, with the value of that. A copy that fails is unloaded,
    /// so that other libraries do not find it under its name, and `test` must keep none of its functions.
    pub fn choose<T>(
        title: &'static str,
        names: &[impl AsRef<str>],
        test: impl Fn(&Library) -> Result<T>,
    ) -> Result<(Library, T)> {
        let (folders, mut rejected) = (folders(), Vec::new());
        for path in names.iter().flat_map(|name| folders.iter().map(|folder| folder.join(name.as_ref()))) {
            // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
            let reason = match unsafe { libloading::Library::new(&path) } {
                Ok(handle) => {
                    let library = Library { title, path: path.clone(), handle: ManuallyDrop::new(handle) };
                    let error = match test(&library) {
                        Ok(value) => return Ok((library, value)),
                        Err(error) => error,
                    };
                    drop(ManuallyDrop::into_inner(library.handle));
                    error.to_string()
                }
                Err(error) if path.is_file() => {
                    std::error::Error::source(&error).unwrap_or(&error).to_string()
                }
                Err(_) => continue,
            };
            // The loader's find comes up again under its whole path, which says more.
            rejected.retain(|(_, earlier)| *earlier != reason);
            rejected.push((path, reason));
        }
        if rejected.is_empty() {
            let names = names.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" or ");
            return Err(Error::Missing(format!(
                "{title} was not found: there is no {names} on LD_LIBRARY_PATH, under CUDA_HOME or in the active \
                 Python environment"
            )));
        }
        let rejected =
            Vec::from_iter(rejected.iter().map(|(path, reason)| format!("{} ({reason})", path.display())));
        Err(Error::Missing(format!("{title} was found only as {}", rejected.join(" and "))))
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

/// The file names of a toolkit library that may suit the driver and a GPU of `capability`, newest first.
pub(crate) fn toolkit_names(stem: &str, capability: Option<u32>) -> Vec<String> {
    (12..=newest_toolkit(capability)).rev().map(|major| format!("{stem}.so.{major}")).collect()
}

/// How to install the first of those.
pub(crate) fn pip_install(wheel: &str, capability: Option<u32>) -> String {
    let suffix = if newest_toolkit(capability) == 12 { "-cu12" } else { "" };
    format!("run `pip install --upgrade {wheel}{suffix}`")
}

/// Where to look, in order. The empty path leaves the search to the loader. That stops at its first find, so the
/// folders that it usually searches are listed too.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let pythons = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let pythons = pythons
        .chain(variable("HOME").map(|home| home.join(".local")))
        .chain(["/usr/local".into(), "/usr".into()]);
    let list = |name: &str| {
        Vec::from_iter(
            env::split_paths(&env::var_os(name).unwrap_or_default()).filter(|path| path.is_absolute()),
        )
    };
    let mut folders = [vec![PathBuf::new()], list("LD_LIBRARY_PATH")].concat();
    for root in toolkits.chain(["/usr/local/cuda".into()]) {
        folders.extend([root.join("lib64"), root.join("lib")]);
    }
    let sites = list("PYTHONPATH").into_iter().chain(pythons.flat_map(site_folders));
    folders.extend(sites.flat_map(|site| children(&site.join("nvidia"))).map(|wheel| wheel.join("lib")));
    folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
    folders
        .extend(["/usr/lib64", "/usr/lib", "/usr/local/nvidia/lib64", "/usr/lib/wsl/lib"].map(PathBuf::from));
    folders
}

/// The folders of packages in the Python installation at `prefix`.
fn site_folders(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    children(&prefix.join("lib"))
        .into_iter()
        .filter(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python")))
        .flat_map(|python| [python.join("site-packages"), python.join("dist-packages")])
}

pub(crate) fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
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
