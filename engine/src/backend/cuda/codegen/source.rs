//! The text of a kernel under construction, and the buffers, sizes and work space that it has asked for.

use std::collections::BTreeSet;

use shardstep_sharding::{Atom, Expr, Role, Term};

use super::{
    launch::{ENTRY, KernelLaunch, Mapped, THREADS},
    scalar::stored_type,
};
use crate::{
    dtype::DType,
    ir::{
        intern::intern,
        kernel::{Access, Axis, BufferId, Nest},
        local::Window,
        program::{ALIGNMENT, Program, choice::KernelChoice, slot::Slot},
        size::is_multiple,
    },
    passes::target::GpuSpec,
};

/// The workspace starts with this many counters, which are zero between kernels.
const COUNTERS: usize = 16 << 10;
/// Indices are 32 bits wide unless a number can pass this. It leaves room for a loop's last step.
const NARROW_LIMIT: u64 = 1 << 30;

/// Adds a formatted line to a [`CudaSource`].
macro_rules! emit {
    ($source:expr, $($text:tt)*) => {{
        let text = format!($($text)*);
        $source.line(&text);
    }};
}
pub(super) use emit;

pub(super) struct CudaSource<'a> {
    program: &'a Program,
    slots: &'a [Nest],
    pub target: GpuSpec,
    /// What the selection pass has decided for the instruction.
    pub choice: &'a KernelChoice,
    /// The buffer that is kept in shared memory, as `vector`.
    pub shared: Option<BufferId>,
    /// In a block.
    pub threads: usize,
    /// How many blocks must find registers on one multiprocessor.
    pub resident_blocks: usize,
    templates: Vec<String>,
    constants: String,
    body: String,
    depth: usize,
    maps: Vec<Mapped>,
    buffers: Vec<BufferId>,
    sizes: BTreeSet<usize>,
    largest_index: u64,
    stage_bytes: usize,
    /// Whether `stage` is sized at launch, which lifts the limit of 48 KB, and aligned for the tensor cores.
    pub has_large_stage: bool,
    has_lookups: bool,
    counters: usize,
    workspace_bytes: usize,
}

impl<'a> CudaSource<'a> {
    pub fn new(program: &'a Program, index: usize, target: GpuSpec) -> Self {
        CudaSource {
            program,
            slots: program.instructions[index].action.slots(),
            target,
            choice: &program.instructions[index].choice,
            shared: None,
            threads: THREADS,
            resident_blocks: 1,
            templates: vec![include_str!("prelude.cuh").into()],
            constants: format!("constexpr bool DEPENDENT_LAUNCH = {};\n", target.dependent_launch),
            body: String::new(),
            depth: 1,
            maps: Vec::new(),
            buffers: Vec::new(),
            sizes: BTreeSet::new(),
            largest_index: 0,
            stage_bytes: 1,
            has_large_stage: false,
            has_lookups: false,
            counters: 0,
            workspace_bytes: 0,
        }
    }

    pub fn include(&mut self, template: &str) {
        if !self.templates.iter().any(|other| other == template) {
            self.templates.push(template.into());
        }
    }

    /// Defines a constant ahead of all code, so that lines may use it before its value is known.
    pub fn define(&mut self, name: &str, value: usize) {
        self.constants += &format!("constexpr int {name} = {value};\n");
    }

    /// Adds a line, indented by the braces that are open.
    pub fn line(&mut self, text: &str) {
        self.depth -= usize::from(text.starts_with('}'));
        self.body.extend([&"    ".repeat(self.depth), text, "\n"]);
        self.depth += usize::from(text.ends_with('{'));
    }

    pub fn is_from_data(&self, size: &Expr) -> bool {
        crate::ir::size::is_from_data(size, &self.program.symbols)
    }

    pub fn dtype(&self, buffer: BufferId) -> DType {
        self.program.buffers[buffer].dtype
    }

    pub fn len(&self, buffer: BufferId) -> usize {
        self.program.buffers[buffer].len
    }

    pub fn bytes(&self, buffer: BufferId) -> usize {
        self.len(buffer).saturating_mul(self.dtype(buffer).bytes())
    }

    /// Whether the program never writes the buffer, so that it may be read before earlier kernels have ended.
    pub fn is_constant(&self, buffer: BufferId) -> bool {
        let is_early = |buffer| self.choice.early.constants.contains(&buffer);
        self.slot(buffer).map_or_else(|| is_early(buffer), |slot| slot.nest.reads().all(is_early))
    }

    /// Whether the buffer is constant or settled.
    pub fn is_early(&self, buffer: BufferId) -> bool {
        self.is_constant(buffer) || self.choice.early.settled.contains(&buffer)
    }

    /// The load slot that stands for a buffer.
    pub fn slot(&self, buffer: BufferId) -> Option<Slot<'a>> {
        Slot::of(self.slots.iter().find(|nest| nest.writes().any(|own| own == buffer))?, 1)
    }

    /// A name that starts with `stem`, for a variable that the next line declares.
    pub fn new_name(&self, stem: &str) -> String {
        format!("{stem}{}", self.body.lines().count())
    }

    /// The start of a buffer, which is a parameter unless a slot stands for that.
    pub fn parameter(&mut self, buffer: BufferId) -> String {
        self.count_to(self.len(buffer));
        if self.slot(buffer).is_some() {
            return format!("unplaced<{}>()", stored_type(self.dtype(buffer)));
        }
        format!("b{}", intern(&mut self.buffers, buffer))
    }

    /// The parameter through which the TMA fetches what is `mapped`.
    pub fn tensor_map(&mut self, mapped: Mapped) -> String {
        format!("m{}", intern(&mut self.maps, mapped))
    }

    pub fn pointer(&mut self, buffer: BufferId, at: &Expr) -> String {
        let start = if self.shared == Some(buffer) { "vector".into() } else { self.parameter(buffer) };
        format!("({start} + ({}))", self.expr(at))
    }

    pub fn address(&mut self, access: &Access) -> String {
        self.pointer(access.buffer, &access.at)
    }

    /// The element at `access`. What is settled is read past the L1 cache, which without a wait may hold what was there before.
    pub fn load(&mut self, access: &Access) -> String {
        let read = if self.choice.early.settled.contains(&access.buffer) { "__ldcg" } else { "*" };
        format!("{read}{}", self.address(access))
    }

    /// Where `index` lies in the local part of `window`, or -1.
    pub fn locate(&mut self, index: &str, window: &Window, fault: usize) -> String {
        self.has_lookups = true;
        let [start, len, total] = [&window.start, &window.len, &window.total].map(|e| self.expr(e));
        format!("lookups->locate({index}, {start}, {len}, {total}, {fault})")
    }

    /// Makes the index type wide enough for `count`.
    pub fn count_to(&mut self, count: usize) {
        self.largest_index = self.largest_index.max(count as u64);
    }

    pub fn expr(&mut self, expr: &Expr) -> String {
        let magnitude = |term: &Term| {
            let (least, most) = Expr::from(term.clone()).range();
            least.unsigned_abs().max(most.unsigned_abs())
        };
        let largest = expr.terms().iter().map(magnitude).fold(0, u64::saturating_add);
        self.largest_index = self.largest_index.max(largest);
        let terms: Vec<_> = expr.terms().iter().map(|term| self.term(term)).collect();
        if terms.is_empty() { "0".into() } else { terms.join(" + ") }
    }

    fn term(&mut self, term: &Term) -> String {
        let mut factors: Vec<_> = term.atoms.iter().map(|atom| self.atom(atom)).collect();
        if term.scale != 1 || factors.is_empty() {
            factors.push(term.scale.to_string());
        }
        factors.join(" * ")
    }

    fn atom(&mut self, atom: &Atom) -> String {
        let (function, a, b) = match atom {
            Atom::Var(var) => {
                self.sizes.extend((var.role == Role::Size).then_some(var.id));
                return var.to_string();
            }
            Atom::Div(a, b) => ("quotient", a, b),
            Atom::Rem(a, b) => ("modulo", a, b),
            Atom::Min(a, b) => ("least", a, b),
            Atom::Max(a, b) => ("most", a, b),
        };
        format!("{function}({}, {})", self.expr(a), self.expr(b))
    }

    /// The live number of points of `axes`.
    pub fn points(&mut self, axes: &[Axis]) -> String {
        let count: Expr = axes.iter().map(|axis| axis.extent.at_least(0)).product();
        format!("({})", self.expr(&count))
    }

    /// Declares the variables of `axes` at point number `flat`. The last axis runs fastest.
    pub fn declare_point(&mut self, axes: &[Axis], flat: &str) {
        for (position, axis) in axes.iter().enumerate() {
            let mut digit = format!("(ux){flat}");
            if position + 1 < axes.len() {
                digit += &format!(" / (ux){}", self.points(&axes[position + 1..]));
            }
            if position > 0 {
                digit += &format!(" % (ux)({})", self.expr(&axis.extent));
            }
            emit!(self, "const ix {} = {digit};", axis.var);
        }
    }

    /// Makes `stage`, the block's scratch in shared memory, at least this large.
    pub fn reserve_stage(&mut self, bytes: usize) {
        self.stage_bytes = self.stage_bytes.max(bytes);
    }

    /// A pointer to `count` counters, if the kernel has that many left.
    pub fn reserve_counters(&mut self, count: usize) -> Option<String> {
        let start = self.counters;
        self.counters = Some(start + count).filter(|&end| end <= COUNTERS)?;
        self.reserve_workspace(0);
        Some(format!("((unsigned*)workspace + {start})"))
    }

    /// A pointer to bytes through which blocks pass partial results.
    pub fn reserve_workspace(&mut self, bytes: usize) -> String {
        let start = self.workspace_bytes.max(COUNTERS * size_of::<u32>());
        self.workspace_bytes = start + bytes.next_multiple_of(ALIGNMENT);
        format!("(workspace + {start})")
    }

    pub fn finish(self, blocks: usize) -> KernelLaunch {
        let index = if self.largest_index > NARROW_LIMIT { "long long" } else { "int" };
        let mut source = format!("typedef {index} ix;\ntypedef unsigned {index} ux;\n");
        source += &format!("constexpr int THREADS = {};\n{}\n", self.threads, self.constants);
        if self.has_large_stage {
            source += &format!("constexpr int STAGE_BYTES = {};\n", self.stage_bytes);
        }
        source += &self.templates.join("\n");
        let bounds = format!("__launch_bounds__(THREADS, {})", self.resident_blocks);
        source += &format!("\nextern \"C\" __global__ void {bounds} {ENTRY}(\n");
        source.extend(
            (0..self.maps.len()).map(|map| format!("    const __grid_constant__ TensorMap m{map},\n")),
        );
        for (number, &buffer) in self.buffers.iter().enumerate() {
            let element = stored_type(self.dtype(buffer));
            source += &match self.is_constant(buffer) {
                true => format!("    const {element}* __restrict__ b{number},\n"),
                false => format!("    {element}* b{number},\n"),
            };
        }
        source += "    const i64* __restrict__ sizes, int* status, char* workspace) {\n";
        if !self.choice.triggers_late {
            source += "    trigger_dependent_launch();\n";
        }
        source.extend((0..self.maps.len()).map(|map| format!("    prefetch(m{map});\n")));
        if self.has_lookups {
            source += "    Lookups own_lookups = {status}, *const lookups = &own_lookups;\n";
        }
        let shared_bytes = if self.has_large_stage { self.stage_bytes } else { 0 };
        source += &match shared_bytes {
            0 => format!("    __shared__ __align__(16) char stage[{}];\n", self.stage_bytes),
            _ => "    extern __shared__ __align__(1024) char stage[];\n".into(),
        };
        source.extend(self.sizes.iter().map(|&size| match self.choice.early.sizes.contains(&size) {
            true => format!("    const ix u{size} = sizes[{size}];\n"),
            false => format!(
                "    await_earlier_kernels();\n    const ix u{size} = ((const volatile i64*)sizes)[{size}];\n"
            ),
        }));
        KernelLaunch {
            source: source + &self.body + "}\n",
            maps: self.maps,
            buffers: self.buffers,
            blocks: blocks as u32,
            threads: self.threads as u32,
            shared_bytes: shared_bytes as u32,
            workspace_bytes: self.workspace_bytes,
        }
    }
}

/// Whether `count` elements from `at`, along `axis` from a multiple of `count`, are one vectorised load.
pub(super) fn is_vectorised(at: &Expr, axis: &Axis, count: usize) -> bool {
    at.stride(&axis.var) == Some(1)
        && is_multiple(&axis.extent, count)
        && is_multiple(&(at - axis.var), count)
}
