//! Setting the variables that are the only way to configure CUDA and NCCL.
//!
//! A job may start while other threads run, and `std::env::set_var` may free the list of variables under one that is
//! in `getenv`. So the list is never changed: a copy takes its place, which POSIX allows.

use std::{
    env,
    ffi::{CStr, CString, c_char},
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

use crate::gpu::lock;

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Gives the variable `name` a value, unless it has one.
pub fn default_variable(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        set_variable(name, value);
    }
}

/// Gives the variable `name` a value. Neither may hold a NUL.
pub fn set_variable(name: &str, value: &str) {
    static WRITER: Mutex<()> = Mutex::new(());
    let _only_writer = lock(&WRITER);
    if env::var_os(name).is_some_and(|old| old == value) {
        return;
    }
    let prefix = format!("{name}=");
    let entry = CString::new(format!("{prefix}{value}")).expect("a variable holds no NUL");
    let mut list = vec![entry.into_raw().cast_const()];
    // SAFETY: `environ` is null or a list of C strings that ends in null, and whoever calls `setenv` vouches that no
    // other thread reads it meanwhile. A reader finds the old list or the new, which are whole and never freed.
    unsafe {
        let mut next = environ.load(Ordering::Acquire);
        while let Some(&entry) = next.as_ref().filter(|entry| !entry.is_null()) {
            if !CStr::from_ptr(entry).to_bytes().starts_with(prefix.as_bytes()) {
                list.push(entry);
            }
            next = next.add(1);
        }
        list.push(ptr::null());
        environ.store(list.leak().as_mut_ptr(), Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn variables_are_set_while_another_thread_reads_them() {
        set_variable("SHARDSTEP_TEST", "first");
        default_variable("SHARDSTEP_TEST", "ignored");
        let before = env::vars_os().count();
        let writer =
            thread::spawn(|| (0..300).for_each(|n| default_variable(&format!("SHARDSTEP_TEST_{n}"), "new")));
        while !writer.is_finished() {
            // SAFETY: the name ends in a NUL, and the variable is set.
            assert_eq!(unsafe { CStr::from_ptr(libc::getenv(c"SHARDSTEP_TEST".as_ptr())) }, c"first");
        }
        set_variable("SHARDSTEP_TEST", "second");
        assert_eq!(
            ["SHARDSTEP_TEST", "SHARDSTEP_TEST_299"].map(|name| env::var(name).unwrap()),
            ["second", "new"]
        );
        assert_eq!(env::vars_os().count(), before + 300);
    }
}
