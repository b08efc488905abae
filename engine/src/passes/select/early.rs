//! Decides what each kernel may read before the kernels ahead of it have ended.

use std::collections::{BTreeMap, HashSet};

use crate::ir::{
    kernel::{BufferId, Def},
    local::volume,
    program::{
        Action, Instruction, Matmul, Place, Program,
        choice::{EarlyReads, KernelKind},
    },
};

/// About what memory delivers while one kernel ends and the next starts.
const PREFETCHED_BYTES: usize = 8 << 20;
/// A GEMM's weights are prefetched from at most so many kernels ahead.
const PREFETCH_REACH: usize = 3;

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
            if known_groups.contains(&groups) && is_constant[rhs.buffer] {
                settled = vec![grouped.starts.buffer, grouped.ends.buffer];
            }
            if choice.triggers_late {
                known_groups.insert(groups);
            }
        }
        choice.early = EarlyReads { sizes: sizes.clone(), constants, settled, upcoming: Vec::new() };
    }
    for at in 0..program.instructions.len() {
        program.instructions[at].choice.early.upcoming = upcoming_weights(program, at).unwrap_or_default();
    }
}

/// A kernel on the tensor cores fills the shared memory, so the skinny GEMM after it cannot start early, and memory would
/// idle while it ends. It therefore prefetches the start of that one's weights.
fn upcoming_weights(program: &Program, at: usize) -> Option<Vec<(BufferId, usize)>> {
    const SKINNY: KernelKind = KernelKind::TiledGemm { is_skinny: true };
    let (own, later) = program.instructions[at..].split_first()?;
    let next = later.iter().take(PREFETCH_REACH).find(|next| next.choice.kind != KernelKind::Loops)?;
    let (SKINNY | KernelKind::FlashAttention, SKINNY, Action::Kernel(kernel)) =
        (own.choice.kind, next.choice.kind, &next.action)
    else {
        return None;
    };
    let mut read = BTreeMap::<_, usize>::new();
    for nest in &kernel.nests {
        for value in &nest.values {
            let Def::Dot { axes, matrix, .. } = &value.def else { continue };
            let own = nest.outer.iter().filter(|axis| matrix.moves_along(axis)).chain(axes);
            let count = read.entry(matrix.buffer).or_default();
            *count = count.saturating_add(volume(own.map(|axis| &axis.extent)));
        }
    }
    read.retain(|buffer, count| {
        next.choice.early.constants.contains(buffer) && *count >= program.buffers[*buffer].len
    });
    let bytes = |buffer: BufferId| program.buffers[buffer].bytes() as f64;
    let most = std::env::var("TRY_MB").map_or(PREFETCHED_BYTES, |text| text.parse::<usize>().unwrap() << 20);
    let share = (most as f64 / read.keys().map(|&buffer| bytes(buffer)).sum::<f64>()).min(1.0);
    Some(read.into_keys().map(|buffer| (buffer, (bytes(buffer) * share) as usize)).collect())
}
