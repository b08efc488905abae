//! Programs as text.

use std::fmt::{self, Display, Formatter};

use super::{Action, Instruction, Program, choice::KernelKind, control::Control};
use crate::ir::{
    kernel::{Access, Axis, BufferId, Def, Nest},
    print::list,
};

impl Display for Axis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} < {}", self.var, self.extent)
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "b{}[{}]", self.buffer, self.at)
    }
}

impl Display for Def {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Def::Const(scalar) => write!(f, "{}", scalar.to_f64()),
            Def::Index(expr) => write!(f, "{expr}"),
            Def::Load(access) => write!(f, "{access}"),
            Def::Lookup { table, index, .. } => write!(f, "row v{index} of {table}"),
            Def::Map(op, operands) => write!(f, "{op:?}({})", list(operands.iter().map(|v| format!("v{v}")))),
            Def::Reduce { op, axes, body } => write!(f, "{op:?} of v{body} over {}", list(axes)),
            Def::Dot { axes, matrix, vector } => write!(f, "{matrix} . {vector} over {}", list(axes)),
        }
    }
}

impl Display for Nest {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  for [{}] [{}]", list(&self.outer), list(&self.inner))?;
        for (id, value) in self.values.iter().enumerate() {
            writeln!(f, "    v{id}: {} = {}", value.dtype, value.def)?;
        }
        self.stores.iter().try_for_each(|(access, value)| writeln!(f, "    {access} = v{value}"))
    }
}

/// Its ops and its line, such as ``matmul, gelu at main.rs:3:9``.
impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Action::Collective(collective) = &self.action {
            return write!(f, "the {} of {}", collective.pattern.name(), self.source);
        }
        write!(f, "{} at {}", list(self.ops()), self.source.line)
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let buffers = |mut ids: Vec<BufferId>| {
            ids.sort_unstable();
            ids.dedup();
            list(ids.into_iter().map(|id| format!("b{id} in {:?}", self.buffers[id].place)))
        };
        for instruction in &self.instructions {
            let action = &instruction.action;
            let name = match action {
                Action::Kernel(_) => "kernel".into(),
                Action::Matmul(matmul) => match &matmul.groups {
                    Some(groups) => format!("matmul {:?} in {} groups", matmul.shape, groups.count),
                    None => format!("matmul {:?}", matmul.shape),
                },
                Action::SetSize(set) => format!("set u{}", set.symbol),
                Action::Attend(attend) => {
                    format!("attention of {} on {} keys, {:?}", attend.queries, attend.keys, attend.pass)
                }
                Action::ScanScatter(scan) => {
                    let name = if scan.scatter.is_some() { "scatter" } else { "scan" };
                    format!("{name} {:?} along {}", scan.shape, scan.dim)
                }
                Action::Control(Control::Call(call)) => format!("loop {}", call.of),
                Action::Control(Control::Pause) => "pause".into(),
                Action::Control(Control::Test(test)) => {
                    let edge = if test.is_first { "begin" } else { "repeat" };
                    format!(
                        "{edge} u{} < {}{}",
                        test.counter,
                        test.length,
                        if test.is_reversed { ", downwards" } else { "" }
                    )
                }
                Action::Host(call) => format!("{:?} on {:?}", call.callback, call.shape),
                Action::Foreign(call) => call.foreign.kernel.name.clone(),
                Action::Collective(c) => {
                    format!("{:?} of {:?} on axes {:?}", c.pattern, c.pieces.counts(), c.axes)
                }
            };
            let (reads, writes) = (buffers(action.reads()), buffers(action.writes()));
            write!(f, "{name}: {reads} -> {writes} ({})", instruction.source.line)?;
            if instruction.choice.kind != KernelKind::None {
                write!(f, " as {}", instruction.choice.kind.name())?;
            }
            if !instruction.after.is_empty() {
                write!(f, " on stream {:?} after {:?}", instruction.stream, instruction.after)?;
            }
            writeln!(f)?;
            action.slots().iter().try_for_each(|slot| write!(f, "  in a slot:\n{slot}"))?;
            if let Action::Kernel(kernel) = action {
                kernel.all_nests().try_for_each(|nest| nest.fmt(f))?;
            }
        }
        writeln!(f, "scratch: {} bytes", self.scratch_bytes)
    }
}
