//! Capturing a stream's work, and replaying it.

use std::{cell::Cell, marker::PhantomData, mem::ManuallyDrop};

use cudarc::driver::sys;

use crate::{Error, Gpu, Result, Stream, driver::call::driver, handle::Handle};

/// Work that is ready to replay on any stream of its GPU. It owns nothing that the work points to.
pub struct Graph {
    gpu: Gpu,
    handle: Handle<sys::CUgraphExec_st>,
    /// The driver does not lock graphs, so only one thread at a time may use one.
    unshared: PhantomData<Cell<()>>,
}

impl Graph {
    /// Records, without running it, what `enqueue` puts on `stream`. Other threads are not restricted
    /// meanwhile. The stream is usable afterwards, also if `enqueue` fails or panics.
    pub fn capture<E: From<Error>>(
        stream: &Stream,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let capture = Capture::begin(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        enqueue()?;
        let recording = ManuallyDrop::new(capture).end()?;
        // SAFETY: the recording is alive.
        let handle = Handle::new(|out| unsafe {
            driver!(cuGraphInstantiateWithFlags(out, recording.handle.raw(), 0))
        })?;
        Ok(Graph { gpu: *stream.gpu(), handle, unshared: PhantomData })
    }

    /// Calls `enqueue` and throws its work away, so that a library does its lazy set-up and writes nothing.
    /// The calls that would spoil a capture, such as allocations, are allowed here.
    pub fn rehearse<E: From<Error>>(
        stream: &Stream,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let _capture = Capture::begin(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        enqueue()
    }

    /// Enqueues the set-up that the first launch would otherwise do.
    pub fn upload(&self, stream: &Stream) -> Result {
        // SAFETY: both are alive, and no work runs.
        unsafe { driver!(cuGraphUpload(self.handle.raw(), stream.bind()?)) }
    }

    /// Enqueues the recorded work.
    ///
    /// # Safety
    /// All memory, kernels and communicators that it uses must outlive the work.
    pub unsafe fn launch(&self, stream: &Stream) -> Result {
        // SAFETY: the caller vouches for what the graph points to.
        unsafe { driver!(cuGraphLaunch(self.handle.raw(), stream.bind()?)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: this is the handle's last use, and the driver lets a running launch finish.
        self.gpu.release(move || unsafe { driver!(cuGraphExecDestroy(handle.raw())) });
    }
}

/// A capture under way, which is abandoned if it is dropped.
struct Capture<'a>(&'a Stream);

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream, mode: sys::CUstreamCaptureMode) -> Result<Self> {
        let raw = stream.bind()?;
        stream.gpu().capture_begins();
        // SAFETY: the stream is alive.
        unsafe { driver!(cuStreamBeginCapture_v2(raw, mode)) }
            .inspect_err(|_| stream.gpu().capture_ended())?;
        Ok(Capture(stream))
    }

    fn end(&self) -> Result<Recording> {
        // SAFETY: the stream is alive, and this thread began the capture.
        let handle = Handle::new(|out| unsafe { driver!(cuStreamEndCapture(self.0.bind()?, out)) });
        self.0.gpu().capture_ended();
        Ok(Recording { gpu: *self.0.gpu(), handle: handle? })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // The failure that led here says more than the one that ending gives.
        drop(self.end());
    }
}

/// A graph before it is instantiated.
struct Recording {
    gpu: Gpu,
    handle: Handle<sys::CUgraph_st>,
}

impl Drop for Recording {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: this is the handle's last use, and an instantiated graph does not need it.
        self.gpu.release(move || unsafe { driver!(cuGraphDestroy(handle.raw())) });
    }
}
