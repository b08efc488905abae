//! Which kernels are selected and why, and which early reads the checker refuses.

use super::select;
use crate::{
    dtype::DType::{self, BF16, Bool, F16, F32, F64, I64},
    ir::program::{Action, Program, choice::KernelKind, early_reads::verify},
    passes::{
        samples::{decode_layer, program, updating},
        target::{GpuSpec, Processor},
    },
    trace::{handle::Tensor, tensor::attention::options::AttentionOptions},
};

/// The choice for the last instruction.
fn last(program: &Program) -> String {
    let choice = &program.instructions.last().unwrap().choice;
    format!("{}{}: {}", if choice.is_slow { "slow " } else { "" }, choice.kind.name(), choice.reason)
}

fn on(capability: u32, mut program: Program) -> Program {
    select(&mut program, Processor::Gpu(GpuSpec::new(capability, 100)));
    program
}

fn attention(dtype: DType, queries: usize, width: usize) -> Program {
    program(|t| {
        let (q, k) = (t.input([3, queries, width], dtype), t.input([3, 500, width], dtype));
        vec![q.attention(k, k, AttentionOptions::new())]
    })
}

fn experts(dtype: DType, rows: usize) -> Program {
    program(|t| {
        let weights = t.input([8, 320, 256], dtype).transpose(1, 2);
        vec![t.input([rows, 256], dtype).grouped_matmul(weights, &t.input([rows], I64).group_by(8))]
    })
}

#[test]
fn attention_says_what_keeps_it_off_the_tensor_cores() {
    let found = [
        attention(BF16, 49, 72),
        attention(BF16, 1, 72),
        attention(BF16, 64, 37),
        attention(BF16, 64, 264),
        attention(F32, 64, 256),
        attention(F32, 8, 8),
        attention(F64, 64, 64),
        on(75, attention(F16, 64, 64)),
    ];
    let expected = [
        "flash attention: the heads suit the tensor cores",
        "decode attention: few queries read few keys",
        "flash attention: the heads suit the tensor cores",
        "slow decode attention: a head of 264 is not from 1 to 256 wide",
        "flash attention: the heads suit the tensor cores",
        "decode attention: there is little work",
        "slow decode attention: `f64` does not run on the tensor cores",
        "slow decode attention: the GPU's compute capability is below 8.0",
    ];
    assert_eq!(found.each_ref().map(last), expected);
}

#[test]
fn a_matmul_gets_the_kernel_for_its_shape_and_its_gpu() {
    let found = [
        program(|t| vec![t.input([2, 64], BF16).matmul(t.input([64, 64], BF16))]),
        program(|t| vec![t.input([256, 256], BF16).matmul(t.input([256, 256], BF16))]),
        program(|t| vec![t.input((256, t.n), BF16).matmul(t.input((t.n, 256), BF16))]),
        program(|t| vec![t.input([9, 256], BF16).matmul(t.input([256, 256], BF16)).gelu()]),
        program(|t| vec![t.input((t.n, 4096), BF16).matmul(t.input([4096, 8192], BF16))]),
        program(|t| vec![t.input([300, 256], BF16).matmul(t.input([255, 256], BF16).transpose(0, 1))]),
        program(|t| vec![t.input([64, 64], I64).matmul(t.input([64, 64], I64))]),
        program(|t| {
            let rows = t.input([5000, 64], F16).filter(0, t.input([5000], Bool), None);
            vec![rows.matmul(t.input([64, 256], F16))]
        }),
        experts(BF16, 2),
        experts(BF16, 16),
        experts(BF16, 4000),
        on(80, experts(BF16, 4000)),
        experts(F64, 4000),
    ];
    let expected = [
        "GEMV: few vectors share each matrix",
        "library GEMM: it is a plain GEMM",
        "tiled GEMM: a size varies",
        "skinny GEMM: it is bound by reading its matrices",
        "library or tiled GEMM: a size varies",
        "tiled GEMM: the result's rows are not aligned",
        "slow GEMV: the operands are no floats",
        "tiled GEMM: a size varies",
        "grouped GEMV: rows seldom share a group",
        "skinny GEMM: the groups come from the data",
        "tiled GEMM: the groups come from the data",
        "tiled GEMM: the groups come from the data",
        "slow scalar GEMM: `f64` does not run on the tensor cores",
    ];
    assert_eq!(found.each_ref().map(last), expected);
}

#[test]
fn the_cpu_reads_nothing_early() {
    let mut layer = decode_layer(BF16, 1);
    assert!(layer.instructions.iter().any(|instruction| !instruction.choice.early.constants.is_empty()));
    select(&mut layer, Processor::Cpu);
    assert!(
        layer
            .instructions
            .iter()
            .all(|i| i.choice.kind == KernelKind::Cpu && i.choice.early.constants.is_empty())
    );
}

#[track_caller]
fn assert_refused(program: &Program, damage: impl FnOnce(&mut Program)) {
    verify(program).unwrap();
    let mut broken = program.clone();
    damage(&mut broken);
    let error = verify(&broken).unwrap_err().to_string();
    assert!(error.contains("early, while instruction"), "{error}");
}

#[test]
fn the_checker_refuses_an_early_read_of_an_updated_input() {
    let update = updating(1, |t| {
        let new = t.input([64], F32) * 2.0;
        vec![new, new.cumsum(0).cumsum(0)]
    });
    // The writer is the reader itself, and then two kernels ahead of it.
    for at in [0, 2] {
        assert_refused(&update, |p| p.instructions[at].choice.early.constants.push(p.inputs[0]));
    }
}

#[test]
fn the_checker_refuses_an_early_read_of_a_size_from_the_data() {
    let filtered = program(|t| vec![t.input([50], F32).filter(0, t.input([50], Bool), None).exp()]);
    let set = |action: &Action| if let Action::SetSize(set) = action { Some(set.symbol) } else { None };
    let size = filtered.instructions.iter().find_map(|instruction| set(&instruction.action)).unwrap();
    assert_refused(&filtered, |p| p.instructions.last_mut().unwrap().choice.early.sizes.push(size));
}

#[test]
fn the_checker_refuses_an_early_read_of_groups_that_are_not_settled() {
    let twice = program(|t| {
        let groups = t.input([2], I64).group_by(8);
        let through =
            |rows: Tensor| rows.grouped_matmul(t.input([8, 256, 256], F16).transpose(1, 2), &groups);
        vec![through(through(t.input([2, 256], F16)))]
    });
    let is_grouped = |&at: &usize| matches!(twice.instructions[at].action, Action::Matmul(_));
    let [first, second] = Vec::from_iter((0..twice.instructions.len()).filter(is_grouped))[..] else {
        panic!("{twice}");
    };
    let groups = twice.instructions[second].choice.early.settled.clone();
    assert_refused(&twice, |p| p.instructions[first].choice.triggers_late = false);
    assert_refused(&twice, |p| p.instructions[first].choice.early.settled = groups);
    // A kernel that triggers late may itself still be running.
    let result = twice.instructions[first].action.writes();
    assert_refused(&twice, |p| p.instructions[second].choice.early.settled = result);
}

#[test]
fn only_attentions_after_the_first_read_their_indices_early() {
    let twice = program(|t| {
        let slots = t.input([8, 1000], I64).cumsum(1);
        let layer = |x: Tensor| {
            let keys = t.input([9000, 64], F16).take(0, slots);
            x.attention(keys, keys, AttentionOptions::new())
        };
        vec![layer(layer(t.input([8, 1, 64], F16)))]
    });
    let [_, first, second] = &twice.instructions[..] else { panic!("{twice}") };
    let slots = twice.instructions[0].action.writes();
    assert!(first.choice.early.settled.is_empty());
    assert_eq!(second.choice.early.settled, slots);
    assert_refused(&twice, |p| p.instructions[1].choice.triggers_late = false);
    assert_refused(&twice, |p| p.instructions[1].choice.early.settled = slots);
}
