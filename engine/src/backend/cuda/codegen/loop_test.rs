//! The kernel that starts a loop's next trip, or ends the loop.

use super::source::{CudaSource, emit};
use crate::{backend::cuda::faults::STOPPED, ir::program::control::LoopTest};

/// Who learns whether a trip starts. The kernel's last parameter names that, in the place of the workspace.
#[derive(Clone, Copy)]
pub(crate) enum LoopDriver {
    /// It reads a word at that address.
    Host,
    /// The conditional node with that handle.
    Graph,
}

/// The status word is in host memory, and so takes a microsecond to read.
const TRIPS_BETWEEN_POLLS: usize = 64;

const SET_CONDITIONAL: &str =
    "extern \"C\" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long, unsigned);";

/// It does what [`LoopTest::next_trip`] does.
pub(super) fn write(source: &mut CudaSource, test: &LoopTest, driver: LoopDriver) {
    source.threads = 1;
    source.line("await_earlier_kernels();");
    emit!(source, "volatile i64* const counter = (i64*)sizes + {};", test.counter);
    emit!(source, "const i64 length = {};", source.expr(&test.length));
    let trip = match (test.is_first, test.is_reversed) {
        (true, false) => "0",
        (true, true) => "length - 1",
        (false, false) => "*counter + 1",
        (false, true) => "*counter - 1",
    };
    let holds = test.condition.map_or("true".into(), |condition| format!("*{}", source.parameter(condition)));
    emit!(source, "const i64 trip = {trip};");
    emit!(
        source,
        "const bool is_stopped = trip % {TRIPS_BETWEEN_POLLS} == {} && *(volatile int*)status == {STOPPED};",
        TRIPS_BETWEEN_POLLS - 1
    );
    emit!(source, "const bool starts = 0 <= trip && trip < length && {holds} && !is_stopped;");
    source.line("if (starts) *counter = trip;");
    match driver {
        LoopDriver::Host => source.line("*(volatile unsigned*)workspace = starts;"),
        LoopDriver::Graph => {
            source.include(SET_CONDITIONAL);
            source.line("cudaGraphSetConditional((unsigned long long)workspace, starts);");
        }
    }
}
