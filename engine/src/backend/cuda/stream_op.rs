//! What one instruction puts on a stream.

use std::rc::Rc;

use shardstep_collectives::{Collective as Operation, DeviceGroup, DeviceSlice, Element};
use shardstep_device::{Address, Function, Grid, Stream};

use super::{
    bucket::Bucket,
    codegen::{
        self,
        launch::{KernelLaunch, Mapped},
        loop_test::LoopDriver,
    },
    exchange,
    gemm::LibraryGemm,
    pool::GpuPool,
    tensor_map,
};
use crate::{
    backend::wire,
    error::Result,
    ir::{
        kernel::BufferId,
        program::{Action, Buffer, Collective, Instruction, Matmul, Program, choice::KernelKind},
    },
};

/// Where everything lies in one run of a program.
pub(super) struct Addresses {
    pub buffers: Vec<DeviceSlice>,
    pub sizes: Address,
    pub counts: Address,
    pub status: Address,
    /// Where a loop test tells the host its answer.
    pub verdict: Address,
}

/// What an instruction puts on a stream, where `K` is a generated kernel before or after it is loaded.
pub(super) enum StreamOp<K> {
    Kernel(K),
    Gemm(LibraryGemm),
    /// From one whole buffer to another, by a copy engine.
    Copy([BufferId; 2]),
    /// With the kernel that works out its counts first, if they depend on the data.
    Collective(LoadedCollective, Option<K>),
    /// The kernel that answers to the host and, if the loop can lie in a graph, the one that answers to that.
    LoopTest(K, Option<K>),
}

pub(super) struct LoadedKernel {
    pub function: Rc<Function>,
    pub grid: Grid,
    /// Each with the type and the length of its buffer.
    pub maps: Vec<(Mapped, Buffer)>,
    pub buffers: Vec<BufferId>,
}

impl LoadedKernel {
    /// # Safety
    /// `at` must give the places of its program, and `last` be what its last parameter stands for.
    pub unsafe fn launch(&self, stream: &Stream, at: &Addresses, last: u64) -> Result {
        let buffers = self.buffers.iter().map(|&buffer| at.buffers[buffer].address);
        let arguments: Vec<_> = buffers.chain([at.sizes, at.status, last]).collect();
        let encode = |(mapped, buffer): &(Mapped, _)| {
            tensor_map::encode(mapped, buffer, at.buffers[mapped.buffer()].address)
        };
        let maps = self.maps.iter().map(encode).collect::<Result<Vec<_>>>()?;
        // SAFETY: a checked program stays inside its buffers, and these are the parameters of a `KernelLaunch`.
        Ok(unsafe { self.function.launch_with_maps(stream, self.grid, &maps, &arguments) }?)
    }
}

pub(super) struct LoadedCollective {
    pub collective: Collective,
    pub group: DeviceGroup,
    pub operation: Operation,
    pub element: Element,
    pub sent_bytes: usize,
}

/// Threads on one GPU overlap each other anyway. With several streams each, or with the copy engines, they could come to
/// share a hardware queue, where what waits would hold up what it waits for.
pub(super) fn has_side_streams(pool: &GpuPool) -> bool {
    !pool.rank.shares_context() || pool.rank.size() == 1
}

/// What runs the kernel that was selected for instruction `index`, unless the GPU has nothing to do for it.
/// A generated GEMV stands in for a GEMM that cuBLASLt refuses in this bucket.
pub(super) fn stream_op(
    pool: &GpuPool,
    program: &Program,
    index: usize,
    bucket: &Bucket,
    in_graph: bool,
) -> Result<Option<StreamOp<KernelLaunch>>> {
    let Instruction { action, choice, .. } = &program.instructions[index];
    if let Some(test) = action.loop_test() {
        let kernel = |driver| codegen::test_loop(program, index, test, driver, pool.kernels.target());
        return Ok(Some(StreamOp::LoopTest(
            kernel(LoopDriver::Host),
            in_graph.then(|| kernel(LoopDriver::Graph)),
        )));
    }
    if let Action::Host(_) = action {
        return Ok(None);
    }
    if choice.kind == KernelKind::Copy && has_side_streams(pool) {
        return Ok(Some(StreamOp::Copy([action.reads()[0], action.writes()[0]])));
    }
    if let Action::Collective(collective) = action {
        let group = pool.group(&collective.axes)?;
        let (seat, dtype) = ((group.member(), group.size()), program.buffers[collective.input].dtype);
        let operation = exchange::operation(collective, bucket, seat)?;
        let (element, sent_bytes) = (dtype.sent(), wire::sent_bytes(&operation, seat, dtype));
        let may_follow_data = group.reads_counts()
            && collective.counts.is_none()
            && program.symbols.iter().any(|symbol| symbol.is_from_data);
        let counts = may_follow_data.then(|| wire::counts(collective, seat));
        let counts =
            counts.and_then(|counts| codegen::write_counts(program, index, &counts, pool.kernels.target()));
        let exchange =
            LoadedCollective { collective: collective.clone(), group, operation, element, sent_bytes };
        return Ok(Some(StreamOp::Collective(exchange, counts)));
    }
    let for_library = match (action, choice.kind) {
        (Action::Matmul(matmul), KernelKind::LibraryGemm) => Some(matmul.clone()),
        (Action::Matmul(matmul), KernelKind::BoundedGemm) => {
            let shape = matmul.shape.iter().map(|extent| bucket.fixed(extent)).collect::<Option<_>>();
            shape.map(|shape| Matmul { shape, ..matmul.clone() })
        }
        _ => None,
    };
    if let Some(matmul) = for_library
        && let Some(gemm) = LibraryGemm::plan(&pool.gpu, &matmul, &program.buffers, bucket)?
    {
        return Ok(Some(StreamOp::Gemm(gemm)));
    }
    Ok(codegen::generate(program, index, pool.kernels.target())?.map(StreamOp::Kernel))
}
