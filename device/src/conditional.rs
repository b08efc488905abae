//! Loops within a graph, which are conditional nodes of the kind `WHILE`.

use std::{mem, ptr};

use cudarc::driver::sys;

use crate::{Error, Result, Stream, driver::call::driver};

/// What decides whether a loop has another trip. A kernel sets it by `cudaGraphSetConditional`.
pub struct Condition<'a> {
    stream: &'a Stream,
    handle: sys::CUgraphConditionalHandle,
}

impl<'a> Condition<'a> {
    /// A condition in the graph that `stream` is capturing.
    pub fn new(stream: &'a Stream) -> Result<Self> {
        let (graph, mut handle) = (Frontier::of(stream)?.graph, 0);
        // SAFETY: the graph is being captured, and the context is never released.
        unsafe { driver!(cuGraphConditionalHandleCreate(&mut handle, graph, stream.gpu().context(), 0, 0)) }?;
        Ok(Condition { stream, handle })
    }

    /// The first argument of `cudaGraphSetConditional`.
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Adds a loop to the capture, which repeats for as long as this is true. A kernel before it must set that.
    ///
    /// The body is what `enqueue` puts on `inner`, another stream of the same GPU. It may hold only kernels, copies,
    /// fills and further loops.
    pub fn repeat<E: From<Error>>(
        self,
        inner: &Stream,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let body = BodyCapture::begin(inner, self.add_node()?)?;
        enqueue()?;
        Ok(mem::ManuallyDrop::new(body).end()?)
    }

    /// Puts the loop's node behind all that the stream has captured, and gives its empty body.
    fn add_node(&self) -> Result<sys::CUgraph> {
        let Frontier { graph, nodes, edges, count } = Frontier::of(self.stream)?;
        let mut node = ptr::null_mut();
        // SAFETY: zeros are valid for the plain struct, as they name a kernel node. The frontier stays valid until the
        // stream is next used, which is after the node has been added. The driver then points `phGraph_out` at one graph.
        unsafe {
            let mut parameters: sys::CUgraphNodeParams = mem::zeroed();
            parameters.type_ = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL;
            parameters.__bindgen_anon_1.conditional = sys::CUDA_CONDITIONAL_NODE_PARAMS {
                handle: self.handle,
                type_: sys::CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE,
                size: 1,
                phGraph_out: ptr::null_mut(),
                ctx: self.stream.gpu().context(),
            };
            driver!(cuGraphAddNode_v2(&mut node, graph, nodes, edges, count, &mut parameters))?;
            let replace =
                sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
            driver!(cuStreamUpdateCaptureDependencies_v2(
                self.stream.bind()?,
                &mut node,
                ptr::null(),
                1,
                replace
            ))?;
            Ok(*parameters.__bindgen_anon_1.conditional.phGraph_out)
        }
    }
}

/// The graph that a stream is capturing, and the `count` nodes that its next one will depend on.
struct Frontier {
    graph: sys::CUgraph,
    nodes: *const sys::CUgraphNode,
    edges: *const sys::CUgraphEdgeData,
    count: usize,
}

impl Frontier {
    fn of(stream: &Stream) -> Result<Self> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut nodes, mut edges, mut count) = (ptr::null_mut(), ptr::null(), ptr::null(), 0);
        // SAFETY: the stream is alive, and the pointers are to locals.
        unsafe {
            driver!(cuStreamGetCaptureInfo_v3(
                stream.bind()?,
                &mut status,
                ptr::null_mut(),
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))
        }?;
        match status {
            sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => {
                Ok(Frontier { graph, nodes, edges, count })
            }
            _ => Err(Error::Call {
                call: "cuStreamGetCaptureInfo",
                reason: "the stream is not capturing".into(),
            }),
        }
    }
}

/// The capture of a loop's body, which is ended if it is dropped. The loop's node owns the graph.
struct BodyCapture<'a>(&'a Stream);

impl<'a> BodyCapture<'a> {
    fn begin(stream: &'a Stream, graph: sys::CUgraph) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: both are alive, as the capture that owns the graph is still under way.
        unsafe {
            driver!(cuStreamBeginCaptureToGraph(stream.bind()?, graph, ptr::null(), ptr::null(), 0, mode))
        }?;
        Ok(BodyCapture(stream))
    }

    fn end(&self) -> Result {
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is alive, and this thread began the capture.
        unsafe { driver!(cuStreamEndCapture(self.0.bind()?, &mut graph)) }
    }
}

impl Drop for BodyCapture<'_> {
    fn drop(&mut self) {
        // The failure that led here says more than the one that ending gives.
        drop(self.end());
    }
}
