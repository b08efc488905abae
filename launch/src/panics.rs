//! Turning a rank's panic into words, so that the job reports it once, however many ranks panic.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    cell::{Cell, RefCell},
    panic::{self, AssertUnwindSafe, PanicHookInfo},
    sync::Once,
};

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    /// The words for this thread's latest panic.
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `work`. If it panics, the error says where and why, and nothing is printed.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    // Where panics abort, nobody would be left to print the words.
    if cfg!(panic = "unwind") {
        HOOK.call_once(install_hook);
    }
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    let caught = CAUGHT.take();
    // A panic that began on another thread, or under a later hook, has left no words here.
    result.map_err(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or(NO_MESSAGE);
        caught.filter(|words| words.contains(text)).unwrap_or_else(|| format!("panicked: {text}"))
    })
}

const NO_MESSAGE: &str = "no message";

fn install_hook() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        // A second panic may come from a destructor during the first, and then aborts the process.
        if !IS_CATCHING.get() || CAUGHT.replace(Some(describe(info))).is_some() {
            usual(info);
        }
    }));
}

fn describe(info: &PanicHookInfo) -> String {
    let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
    let words = format!("panicked{place}: {}", info.payload_as_str().unwrap_or(NO_MESSAGE));
    let backtrace = Backtrace::capture();
    match backtrace.status() {
        BacktraceStatus::Captured => format!("{words}\n{backtrace}"),
        _ => words,
    }
}
