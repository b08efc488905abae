//! What fusion and memory planning achieve, and what the checker refuses.

use super::{
    check::check,
    program::{Action, Place, Program},
    samples::{decode_layer, program, updating},
};
use crate::{
    DType::{BF16, F32},
    Tensor,
};

#[track_caller]
fn assert_launches(program: &Program, count: usize) {
    assert_eq!(program.instructions.len(), count, "{program}");
}

#[test]
fn a_decode_layer_is_five_kernels() {
    assert_launches(&decode_layer(BF16, 1), 5);
    assert_launches(&decode_layer(F32, 2), 5);
}

#[test]
fn another_norm_activation_and_orientation_fuse_as_well() {
    let mlp = program(|t| {
        let (x, [gain, bias]) = (t.input([1, 512], BF16), [0, 1].map(|_| t.input([512], BF16)));
        let normed = x.layer_norm(gain, bias, 1e-5);
        let [gate, up] = [0, 1].map(|_| normed.matmul(t.input([512, 2048], BF16)));
        vec![x + (gate.gelu_tanh() * up).matmul(t.input([2048, 512], BF16))]
    });
    assert_launches(&mlp, 2);
}

#[test]
fn softmax_is_one_kernel_without_scratch() {
    let softmax = program(|t| vec![(t.input([t.n, 300.into()], BF16) * 0.5).softmax(-1)]);
    assert_launches(&softmax, 1);
    assert_eq!(softmax.scratch_bytes, 0);
}

#[test]
fn a_large_product_goes_to_the_library() {
    let product = program(|t| vec![t.input([t.n, 64.into()], F32).matmul(t.input([64, 32], F32))]);
    assert_launches(&product, 1);
    assert!(matches!(product.instructions[0].action, Action::Matmul(_)));
}

#[test]
fn an_update_is_in_place_unless_it_would_destroy_what_it_reads() {
    let scaled = updating(1, |t| vec![t.input([8, 8], F32) * 2.0]);
    assert_eq!((scaled.instructions.len(), scaled.scratch_bytes), (1, 0));
    assert_launches(&updating(1, |t| vec![t.input([8, 8], F32).transpose(0, 1) * 2.0]), 2);
}

fn chain(length: usize) -> Program {
    program(|t| vec![(0..length).fold(t.input([1024], F32), |x: Tensor, _| x.cumsum(0))])
}

#[test]
fn a_chain_reuses_two_places() {
    assert_eq!(chain(10).scratch_bytes, 2 * 4096);
}

#[test]
fn the_checker_refuses_broken_programs() {
    let refusal = |damage: &dyn Fn(&mut Program)| {
        let mut program = chain(3);
        damage(&mut program);
        check(&program).unwrap_err().to_string()
    };
    let written = |program: &Program, at: usize| program.instructions[at].action.writes()[0];
    let put = |program: &mut Program, at: usize, place: Place| {
        let buffer = written(program, at);
        program.buffers[buffer].place = place;
    };
    assert!(refusal(&|p| p.instructions.swap(0, 1)).contains("unfinished or overwritten"));
    assert!(refusal(&|p| p.instructions[1].stream = 1).contains("without waiting for its writer"));
    assert!(refusal(&|p| put(p, 1, Place::Scratch(256))).contains("while it is in use"));
    assert!(refusal(&|p| put(p, 0, Place::Input(0))).contains("not the program's to write"));
    assert!(refusal(&|p| put(p, 2, Place::Scratch(0))).contains("at the end"));
}
