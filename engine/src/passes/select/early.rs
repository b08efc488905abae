//! Decides what each kernel may read before the kernels ahead of it have ended.

use std::collections::HashSet;

use crate::ir::program::{Action, Instruction, Matmul, Place, Program, choice::EarlyReads};

/// Every kernel may read the caller's sizes and the inputs that the program never writes. A grouped GEMM may also read
/// its groups, if an earlier one that triggers late has read them. It then loads its weights while others end.
pub(super) fn allow_early_reads(program: &mut Program) {
    let Program { instructions, buffers, outputs, symbols, .. } = program;
    let written: HashSet<_> = outputs.iter().map(|&(_, place)| place).collect();
    let is_constant: Vec<_> = buffers
        .iter()
        .map(|buffer| matches!(buffer.place, Place::Input(_)) && !written.contains(&buffer.place))
        .collect();
    let sizes: Vec<_> = (0..symbols.len()).filter(|&size| !symbols[size].is_from_data).collect();
    let mut known_groups = HashSet::new();
    for Instruction { action, choice, .. } in instructions {
        let (mut constants, mut settled) = (action.reads(), Vec::new());
        constants.retain(|&buffer| is_constant[buffer]);
        if let Action::Matmul(Matmul { rhs, groups: Some(grouped), .. }) = action {
            let groups = (grouped.starts.clone(), grouped.ends.clone());
            let slot = grouped.slots.iter().find(|slot| slot.writes().any(|own| own == rhs.buffer));
            let is_known =
                slot.map_or(is_constant[rhs.buffer], |slot| slot.reads().all(|read| is_constant[read]));
            if known_groups.contains(&groups) && is_known {
                settled = vec![grouped.starts.buffer, grouped.ends.buffer];
            }
            if choice.triggers_late {
                known_groups.insert(groups);
            }
        }
        choice.early = EarlyReads { sizes: sizes.clone(), constants, settled };
    }
}
