//! The global passes, each as the text that it makes of a small graph.

use super::{phases::separate, recompute::recompute, widen::widen_matmuls};
use crate::{
    dtype::DType::{F16, F32},
    ir::{
        graph::{Graph, op::Op, scalar::MapOp},
        verify::Verify,
    },
    passes::samples::graph,
    trace::record::scope,
};

#[track_caller]
fn assert_text(graph: &Graph, expected: &str) {
    graph.verify().unwrap();
    let expected: Vec<_> = expected.trim().lines().map(str::trim).collect();
    assert!(graph.to_string().lines().eq(expected), "the graph is:\n{graph}");
}

#[test]
fn a_matmul_of_f16_gets_a_wide_result() {
    let traced = graph(0, |t| vec![t.input([t.n, 4.into()], F16).matmul(t.input([4], F16))]);
    assert_text(
        &widen_matmuls(&traced).unwrap(),
        "
        %0: f16[n, 4] = Input(0)
        %1: f16[4] = Input(1)
        %2: f32[n] = Contract(Contraction { lhs: [0, 1], rhs: [1], out: [0] }) %0, %1
        %3: f16[n] = Map(Cast) %2
        return %3
        ",
    );
}

#[test]
fn a_backward_pass_recomputes_a_region_from_its_inputs() {
    let traced = graph(0, |t| {
        let x = t.input((), F32);
        vec![scope("block", || x.sin().sin()).grad(&x)]
    });
    assert_text(
        &recompute(&traced, &traced.regions(&["block".into()]).unwrap()),
        "
        %0: f32[] = Input(0)
        %1: f32[] = Const(1.0)
        Backward 0:
        %2: f32[] = Map(Sin) %0
        %3: f32[] = Map(Cos) %2
        %4: f32[] = Map(Mul) %1, %3
        %5: f32[] = Map(Cos) %0
        %6: f32[] = Map(Mul) %4, %5
        %7: f32[] = Like %6, %0
        return %7
        ",
    );
}

#[test]
fn each_pass_casts_an_argument_for_itself() {
    let traced = graph(0, |t| {
        let (weight, x) = (t.input((), F16), t.input((), F32));
        let loss = weight.cast(F32) * x;
        vec![loss, loss.grad(&x)]
    });
    assert_text(
        &separate(&traced),
        "
        %0: f16[] = Input(0)
        %1: f32[] = Input(1)
        %2: f32[] = Map(Cast) %0
        %3: f32[] = Map(Mul) %2, %1
        %4: f32[] = Const(1.0)
        Backward 0:
        %5: f16[] = Like %0, %0
        %6: f32[] = Map(Cast) %5
        %7: f32[] = Map(Mul) %4, %6
        %8: f32[] = Like %7, %1
        return %3
        return %8
        ",
    );
}

#[test]
fn the_verifier_refuses_a_broken_graph() {
    type Damage = fn(&mut Graph);
    let damages: [(Damage, &str); 5] = [
        (|graph| graph.nodes[2].inputs[0] = 2, "precedes an input"),
        (|graph| graph.nodes[2].dtype = F16, "makes f16 by Add"),
        (|graph| graph.nodes[2].op = Op::Map(MapOp::Neg), "by Neg"),
        (|graph| graph.nodes[1].shape[0] = 5.into(), "sizes differ"),
        (|graph| graph.outputs[0].node = 3, "is no tensor"),
    ];
    for (damage, problem) in damages {
        let mut broken = Graph::clone(&graph(0, |t| vec![t.input([4], F32) + t.input([4], F32)]));
        broken.verify().unwrap();
        damage(&mut broken);
        let found = broken.verify().unwrap_err();
        assert!(found.contains(problem), "{found}");
    }
}
