//! Owning wrappers over CUDA. The libraries are found at run time, and a missing one is an error.
//!
//! Every object binds its GPU to the calling thread before it uses the driver. Nothing here waits for
//! the GPU without a deadline, except that the driver may wait for running kernels when it frees plain
//! memory or loads or unloads a module.

mod blas;
mod cache;
mod conditional;
mod driver;
mod environment;
mod error;
mod gpu;
mod graph;
mod handle;
mod library;
mod memory;
mod module;
mod nvrtc;
mod nvtx;
mod stopwatch;
mod stream;
mod tensor_map;

pub use blas::{Element, Gemm, GemmPlan, Matrix, Operands, find_cublas};
pub use cache::Cache;
pub use conditional::Condition;
pub use driver::{find_driver, gpu_count, newest_toolkit};
pub use environment::{default_variable, set_variable};
pub use error::{Error, Result};
pub use gpu::{Gpu, Properties};
pub use graph::Graph;
pub use library::{Found, Library};
pub use memory::{Address, Arena, DeviceMemory, ForeignMemory, Heap, HeapMemory, HostMemory};
pub use module::{Function, Grid};
pub use nvrtc::{Compiler, Cubin};
pub use nvtx::Range;
pub use stopwatch::Stopwatch;
pub use stream::{Event, Stream};
pub use tensor_map::{SlidingWindows, TensorMap};
