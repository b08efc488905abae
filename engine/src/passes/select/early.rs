//! Decides what each kernel may read before the kernels ahead of it have ended.

use std::collections::HashSet;

use crate::ir::{
    kernel::BufferId,
    program::{
        Action, FlashPass, Instruction, Matmul, Place, Program,
        choice::{EarlyReads, KernelKind},
    },
};

/// Every kernel may read the caller's sizes and the inputs that the program never writes. Some may also read the lists that say
/// where their operands lie, if those were complete before an earlier kernel that triggers late. They then start to load while
/// others end.
pub(super) fn allow_early_reads(program: &mut Program) {
    let Program { instructions, buffers, outputs, symbols, .. } = program;
    let written: HashSet<_> = outputs.iter().map(|&(_, place)| place).collect();
    let is_constant: Vec<_> = buffers
        .iter()
        .map(|buffer| matches!(buffer.place, Place::Input(_)) && !written.contains(&buffer.place))
        .collect();
    let sizes: Vec<_> = (0..symbols.len()).filter(|&size| !symbols[size].is_from_data).collect();
    // What a kernel that triggers late has read, or what was made before that.
    let (mut complete, mut recent) = (HashSet::new(), Vec::new());
    for instruction in instructions {
        let (mut constants, mut settled) = (instruction.action.reads(), lists(instruction, &is_constant));
        constants.retain(|&buffer| is_constant[buffer]);
        settled.retain(|&buffer| !is_constant[buffer]);
        let Instruction { action, choice, .. } = instruction;
        if !settled.iter().all(|buffer| complete.contains(buffer)) {
            // Later ones often have the same lists, as the layers of a model do.
            choice.triggers_late = true;
            settled.clear();
        }
        if choice.triggers_late {
            complete.extend(recent.drain(..).chain(action.reads()));
        }
        for buffer in action.writes() {
            complete.remove(&buffer);
            recent.push(buffer);
        }
        choice.early = EarlyReads { sizes: sizes.clone(), constants, settled };
    }
}

/// The lists that the kernel would gain by reading early. All such kernels can trigger late.
fn lists(Instruction { action, choice, .. }: &Instruction, is_constant: &[bool]) -> Vec<BufferId> {
    match (action, choice.kind) {
        (Action::Matmul(Matmul { rhs, groups: Some(grouped), .. }), _) if choice.triggers_late => {
            let slot = grouped.slots.iter().find(|slot| slot.writes().any(|own| own == rhs.buffer));
            let is_known =
                slot.map_or(is_constant[rhs.buffer], |slot| slot.reads().all(|read| is_constant[read]));
            if is_known { vec![grouped.starts.buffer, grouped.ends.buffer] } else { Vec::new() }
        }
        (Action::Attend(attend), KernelKind::DecodeAttention | KernelKind::FlashAttention)
            if attend.pass == FlashPass::Forward && attend.has_work() =>
        {
            attend.key_lists().unwrap_or_default()
        }
        _ => Vec::new(),
    }
}
