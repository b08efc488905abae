//! Tests of the CUDA wrappers. Those of the compiler need NVRTC but no GPU.

mod blas;
mod compiler;
mod graphs;
mod memory;

use std::{ptr, slice, time::Duration};

use shardstep_device::{Address, DeviceMemory, Gpu, HostMemory, Stream};

const TIMEOUT: Duration = Duration::from_secs(20);

fn stream() -> Stream {
    Stream::new(&Gpu::open(0).unwrap()).unwrap()
}

fn upload(stream: &Stream, data: &[u8]) -> DeviceMemory {
    let host = HostMemory::new(stream.gpu(), data.len()).unwrap();
    let memory = DeviceMemory::new(stream.gpu(), data.len()).unwrap();
    // SAFETY: all three have this size, and the copy ends before the host memory is dropped.
    unsafe {
        ptr::copy_nonoverlapping(data.as_ptr(), host.as_ptr(), data.len());
        stream.copy(host.address(), memory.address(), data.len()).unwrap();
    }
    stream.finish(TIMEOUT).unwrap();
    memory
}

fn download(stream: &Stream, from: Address, bytes: usize) -> Vec<u8> {
    let host = HostMemory::new(stream.gpu(), bytes).unwrap();
    // SAFETY: the tests pass live ranges, and the copy ends before the host memory is read.
    unsafe {
        stream.copy(from, host.address(), bytes).unwrap();
        stream.finish(TIMEOUT).unwrap();
        slice::from_raw_parts(host.as_ptr(), bytes).to_vec()
    }
}
