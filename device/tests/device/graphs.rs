//! Launches, capture and replay.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use shardstep_device::{Compiler, DeviceMemory, Error, Function, Graph, Grid, HostMemory, Stream};

use crate::{TIMEOUT, download, stream, upload};

const SOURCE: &str = r#"
extern "C" __global__ void mix(unsigned* x, unsigned term) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    *x = *x * 3 + term;
}
extern "C" __global__ void hold(volatile unsigned* flag) {
    for (long long start = clock64(); !*flag && clock64() - start < 10000000000LL;) {}
}
"#;

fn load(stream: &Stream, name: &str) -> Function {
    let capability = stream.gpu().properties().capability;
    let cubin = Compiler::shared(capability).unwrap().compile(SOURCE, capability).unwrap();
    Function::load(stream.gpu(), &cubin, "mix").unwrap().sibling(name).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replays_a_chain_of_dependent_launches() {
    let (stream, other) = (stream(), stream());
    let (mix, x) = (load(&stream, "mix"), upload(&stream, &[0; 4]));
    let grid = Grid { overlap: stream.gpu().properties().capability >= 90, ..Grid::new(1, 1) };
    // SAFETY: the arguments are the kernel's, and all outlive the downloads.
    let chain = || (0..50).try_for_each(|term| unsafe { mix.launch(&stream, grid, &[x.address(), term]) });
    let graph = Graph::capture(&stream, chain).unwrap();
    assert_eq!(download(&stream, x.address(), 4), [0; 4], "capture runs nothing");
    chain().unwrap();
    stream.finish(TIMEOUT).unwrap();
    graph.upload(&other).unwrap();
    // SAFETY: as above.
    (0..2).try_for_each(|_| unsafe { graph.launch(&other) }).unwrap();
    let expected = (0..150).fold(0u32, |x, i| x.wrapping_mul(3).wrapping_add(i % 50));
    assert_eq!(download(&other, x.address(), 4), expected.to_le_bytes());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_stream_survives_failed_captures() {
    let stream = stream();
    assert!(Graph::capture(&stream, || Err(Error::Timeout(TIMEOUT))).is_err());
    let spoiled = Graph::capture(&stream, || stream.is_idle().map(drop).or(Ok::<_, Error>(())));
    assert!(spoiled.is_err());
    assert_eq!(download(&stream, upload(&stream, &[5]).address(), 1), [5]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_capture_survives_drops_and_other_threads() {
    let stream = stream();
    let (x, doomed) = (upload(&stream, &[0]), (upload(&stream, &[0]), load(&stream, "mix")));
    let gpu = *stream.gpu();
    let graph = Graph::capture(&stream, || {
        drop(doomed);
        thread::spawn(move || DeviceMemory::new(&gpu, 8).map(drop)).join().unwrap()?;
        // SAFETY: `x` outlives the download.
        unsafe { stream.fill(x.address(), 3, 1) }
    });
    // SAFETY: as above.
    unsafe { graph.unwrap().launch(&stream) }.unwrap();
    assert_eq!(download(&stream, x.address(), 1), [3]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_wait_ends_at_its_deadline() {
    let stream = stream();
    let (hold, flag) = (load(&stream, "hold"), HostMemory::new(stream.gpu(), 4).unwrap());
    // SAFETY: the argument is the kernel's, and both outlive the last wait.
    unsafe { hold.launch(&stream, Grid::new(1, 1), &[flag.address()]) }.unwrap();
    let early = stream.finish(Duration::from_millis(20));
    // SAFETY: the word is aligned and alive.
    unsafe { AtomicU32::from_ptr(flag.as_ptr().cast()) }.store(1, Ordering::Release);
    stream.finish(TIMEOUT).unwrap();
    assert!(matches!(early, Err(Error::Timeout(_))));
}
