//! Stand-ins for NVIDIA's libraries, so that the choices that depend on a host are tested without a GPU.

use std::{fs, path::Path, process::Command};

/// Builds `libraries` under `root`, a folder for each, and gives the library path that has them in this order.
/// Each is a file name and then settings of `libraries.c`, such as `libcuda.so.1 VERSION=12040`.
pub fn library_path(root: &Path, libraries: &[&str]) -> String {
    let source = root.join("libraries.c");
    fs::write(&source, include_str!("libraries.c")).unwrap();
    let build = |(index, library): (usize, &&str)| {
        let (mut words, folder) = (library.split(' '), root.join(index.to_string()));
        let name = words.next().unwrap();
        fs::create_dir(&folder).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}"), "-o"])
            .arg(folder.join(name))
            .arg(&source);
        assert!(cc.args(words.map(|setting| format!("-D{setting}"))).status().unwrap().success());
        folder.display().to_string()
    };
    libraries.iter().enumerate().map(build).collect::<Vec<_>>().join(":")
}
