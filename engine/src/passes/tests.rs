//! What fusion and memory planning achieve, and what the checker refuses.

use super::samples::{Tracing, decode_layer, in_a_ring, loops, offloading, program, split, updating};
use crate::{
    dtype::DType::{BF16, Bool, F32, I64},
    ir::program::{Action, FlashPass, Place, Program, Stream, choice::KernelKind, verify::verify},
    runtime::trees::control::scan,
    trace::{handle::Tensor, tensor::attention::options::AttentionOptions},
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
fn a_large_matmul_goes_to_the_library() {
    let matmul = program(|t| vec![t.input([t.n, 64.into()], F32).matmul(t.input([64, 32], F32))]);
    assert_launches(&matmul, 1);
    assert!(matches!(matmul.instructions[0].action, Action::Matmul(_)));
}

#[test]
fn a_large_matmul_adds_its_bias_and_its_residual() {
    let layer = program(|t| {
        let x = t.input((t.n, 64), BF16);
        vec![x + (x.matmul(t.input([64, 64], BF16)) + t.input([64], BF16))]
    });
    assert_launches(&layer, 1);
}

#[test]
fn an_update_is_in_place_unless_it_would_destroy_what_it_reads() {
    let scaled = updating(1, |t| vec![t.input([8, 8], F32) * 2.0]);
    assert_eq!((scaled.instructions.len(), scaled.scratch_bytes), (1, 0));
    assert_launches(&updating(1, |t| vec![t.input([8, 8], F32).transpose(0, 1) * 2.0]), 2);
}

#[test]
fn a_norm_saves_its_statistics_and_works_back_in_two_kernels() {
    let both = program(|t| {
        let inputs = vec![t.input([512, 768], BF16), t.input([768], BF16), t.input([768], BF16)];
        let out = inputs[0].layer_norm(inputs[1], inputs[2], 1e-5).matmul(t.input([768, 64], BF16));
        out.square().sum(..).grad(&inputs)
    });
    // The norm, the matmul with the loss's gradient, the matmul's gradient, and all of the norm's.
    assert_launches(&both, 4);
}

#[test]
fn both_gradients_of_a_large_norm_read_its_rows_together() {
    let both = program(|t| {
        let inputs = vec![t.input([4, 2048, 1024], BF16), t.input([1024], BF16)];
        let out = inputs[0].rms_norm(inputs[1], 1e-5).matmul(t.input([1024, 64], BF16));
        out.square().sum(..).grad(&inputs)
    });
    let Action::Kernel(last) = &both.instructions[both.instructions.len() - 1].action else {
        panic!("{both}")
    };
    assert!(matches!(&last.nests[..], [gain, rows] if gain.reduces_columns_of(rows)), "{both}");
}

#[test]
fn cross_entropy_and_its_gradient_are_one_pass_over_the_logits() {
    let body = |t: &Tracing| {
        let (x, targets) = (t.input([4, 64, 32], BF16), t.input([4, 64], I64));
        let count = targets.ne(-1).sum(..).replicate("tp");
        let losses = x.matmul(t.input([32, 5001], BF16).replicate("tp")).cross_entropy(targets, Some(-1));
        let loss = losses.sum(..) / count;
        vec![loss, loss.grad(&x)]
    };
    for (both, rows) in [(program(body), 256), (split(body), 128)] {
        let is_large = |&buffer: &usize| both.buffers[buffer].len >= rows * 5001;
        let readers = both.instructions.iter().filter(|next| next.action.reads().iter().any(is_large));
        assert_eq!(readers.count(), 2, "the loss, and the matmul of its gradient:\n{both}");
        assert!(both.scratch_bytes < rows * 5001 * 3, "{both}");
    }
}

#[test]
fn a_result_of_each_row_is_made_by_a_later_nest_with_its_reductions() {
    let both = program(|t| {
        let x = t.input((t.n, 300), F32);
        let squares = x.square().sum(-1);
        vec![squares.log() + x.max(-1), x / squares.unsqueeze(-1)]
    });
    assert_eq!((both.instructions.len(), both.scratch_bytes), (1, 0), "{both}");
    assert!(both.instructions[0].action.only_nest().is_some(), "{both}");
}

#[test]
fn logits_are_cut_into_chunks_only_if_that_frees_memory() {
    let matmuls = |width: usize| {
        let both = program(|t| {
            let operands = vec![t.input([8192, width], BF16), t.input([width, 131_072], BF16)];
            operands[0].matmul(operands[1]).cross_entropy(t.input([8192], I64), None).sum(..).grad(&operands)
        });
        both.instructions.iter().filter(|next| next.choice.kind == KernelKind::LibraryGemm).count()
    };
    assert_eq!([2048, 4096].map(matmuls), [4 * 3, 3]);
}

#[test]
fn the_earliest_activations_are_made_again_beside_their_gradients() {
    let both = program(|t| {
        let weights = Vec::from_iter((0..24).map(|_| t.input([2048, 2048], BF16)));
        let out = weights.iter().fold(t.input([8192, 2048], BF16), |x, &weight| x.matmul(weight).gelu());
        out.square().sum(..).grad(&weights)
    });
    let rematerialized = both.instructions.iter().filter(|next| next.action.writes().len() == 2).count();
    assert!((8..16).contains(&rematerialized), "{both}");
    assert!(both.scratch_bytes <= (48 - rematerialized) * 8192 * 2048 * 2, "{both}");
}

#[test]
fn the_earliest_weights_are_cast_again_if_that_frees_much() {
    let casts = |width: usize| {
        let both = program(|t| {
            let weights = Vec::from_iter((0..40).map(|_| t.input([width, width], F32)));
            let x = t.input([16_384, width], BF16);
            weights.iter().fold(x, |x, weight| x.matmul(weight.cast(BF16))).square().sum(..).grad(&vec![x])
        });
        let backward = both.instructions.iter().filter(|next| next.source.is_backward());
        backward.flat_map(|next| next.action.reads()).filter(|read| both.inputs[..40].contains(read)).count()
    };
    assert!((8..40).contains(&casts(8192)), "{}", casts(8192));
    assert_eq!(casts(2048), 0);
}

#[test]
fn a_lookup_casts_only_the_rows_that_it_takes() {
    let rows = program(|t| vec![t.input([5000, 64], F32).cast(BF16).take(0, t.input([100], I64))]);
    assert_eq!((rows.instructions.len(), rows.scratch_bytes), (1, 0), "{rows}");
}

#[test]
fn a_norm_of_the_queries_shares_a_nest_with_their_rotation() {
    let layer = program(|t| {
        let x = t.input([2, 400, 32], BF16);
        let project = || Tensor::einsum("btw,wkd->btkd", x, t.input([32, 4, 16], BF16));
        let q = project().rms_norm(t.input([16], BF16), 1e-5);
        let q = Tensor::cat([-q.narrow(-1, 8, 8), q.narrow(-1, 0, 8)], -1);
        let [q, k, v] = [q, project(), project()].map(|heads| heads.transpose(1, 2));
        vec![Tensor::einsum(
            "bktd,wkd->btw",
            q.attention(k, v, AttentionOptions::new()),
            t.input([32, 4, 16], BF16),
        )]
    });
    // Four matmuls, the norm with the halves, and attention.
    assert_launches(&layer, 6);
}

#[test]
fn a_matmul_in_groups_looks_its_rows_up_itself() {
    let matmuls = program(|t| {
        let rows = t.input([50, 256], BF16).take(0, t.input([400], I64));
        vec![rows.grouped_matmul(t.input([8, 256, 64], BF16), &t.input([400], I64).group_by(8))]
    });
    assert!(matmuls.scratch_bytes < 400 * 256, "{matmuls}");
}

#[test]
fn attention_and_its_gradients_copy_no_heads() {
    let both = program(|t| {
        let (x, weights) =
            (t.input([2, 80, 32], BF16), Vec::from_iter((0..4).map(|_| t.input([32, 4, 16], BF16))));
        let [q, k, v] = [0, 1, 2].map(|at| Tensor::einsum("btw,wkd->btkd", x, weights[at]).transpose(1, 2));
        let mixed = q.attention(k, v, AttentionOptions::new().causal());
        Tensor::einsum("bktd,wkd->btw", mixed, weights[3]).square().sum(..).grad(&weights)
    });
    let count = |test: fn(&Action) -> bool| both.instructions.iter().filter(|i| test(&i.action)).count();
    // The kernels are the loss's gradient, and the dots of the output with its own.
    assert_eq!(
        [count(|a| matches!(a, Action::Attend(_))), count(|a| matches!(a, Action::Kernel(_)))],
        [3, 2],
        "{both}"
    );
}

/// The pass of each attention in `program`, and which of its results that stores.
fn flash_passes(program: &Program) -> Vec<(FlashPass, [bool; 2])> {
    let pass = |action: &Action| match action {
        Action::Attend(attend) => Some((attend.pass, attend.outs.each_ref().map(Option::is_some))),
        _ => None,
    };
    program.instructions.iter().filter_map(|instruction| pass(&instruction.action)).collect()
}

#[test]
fn a_result_of_attention_that_nothing_reads_is_not_stored() {
    use FlashPass::{DkDv, Dq, Forward};
    let passes = |wanted: &[usize]| {
        flash_passes(&program(|t| {
            let qkv = [0, 1, 2].map(|_| t.input([2, 80, 16], F32));
            let loss = qkv[0].attention(qkv[1], qkv[2], AttentionOptions::new()).square().sum(..);
            let sources = Vec::from_iter(wanted.iter().map(|&at| qkv[at]));
            if wanted.is_empty() { vec![loss] } else { loss.grad(&sources) }
        }))
    };
    assert_eq!(passes(&[]), [(Forward, [true, false])]);
    assert_eq!(passes(&[0]), [(Forward, [true; 2]), (Dq, [true, false])]);
    assert_eq!(passes(&[2]), [(Forward, [true; 2]), (DkDv, [false, true])]);
    assert_eq!(passes(&[0, 1, 2]), [(Forward, [true; 2]), (Dq, [true, false]), (DkDv, [true; 2])]);
}

#[test]
fn equal_attentions_are_one_op_though_each_has_a_gradient_of_its_own() {
    let both = program(|t| {
        let [q, k, v] = [0, 1, 2].map(|_| t.input([2, 80, 16], F32));
        let [a, b] = [0, 1].map(|_| q.attention(k, v, AttentionOptions::new()));
        (a * b.exp()).sum(..).grad(&vec![a, b])
    });
    assert_eq!(flash_passes(&both), [(FlashPass::Forward, [true, false])], "{both}");
}

#[test]
fn queries_that_were_joined_from_halves_copy_no_heads() {
    let layer = program(|t| {
        let (x, [input, output]) = (t.input([2, 80, 32], BF16), [0, 1].map(|_| t.input([32, 4, 16], BF16)));
        let [k, v] = [0, 1].map(|_| t.input([2, 4, 80, 16], BF16));
        let q = Tensor::einsum("btw,wkd->btkd", x, input);
        let q = Tensor::cat([-q.narrow(-1, 8, 8), q.narrow(-1, 0, 8)], -1).transpose(1, 2);
        vec![Tensor::einsum("bktd,wkd->btw", q.attention(k, v, AttentionOptions::new()), output)]
    });
    // A matmul, the halves, attention and a matmul.
    assert_launches(&layer, 4);
}

#[test]
fn split_weights_and_their_gradients_travel_beside_matmuls() {
    let both = split(|t| {
        let (x, weights) =
            (t.input([4096, 256], F32), Vec::from_iter((0..6).map(|_| t.input([256, 256], F32))));
        weights.iter().fold(x, |x, &weight| x.matmul(weight).tanh()).sum(..).grad(&weights)
    });
    let collectives = both.instructions.iter().filter(|i| matches!(i.action, Action::Collective(_)));
    let streams: Vec<_> = collectives.map(|instruction| instruction.stream).collect();
    // Nothing can run beside the first gather and the last reduce-scatter.
    assert_eq!(
        streams,
        [&[Stream::Main][..], &[Stream::Collectives; 6 + 5 + 6 - 2], &[Stream::Main]].concat(),
        "{both}"
    );
}

#[test]
fn a_weighted_sum_of_a_few_rows_that_are_looked_up_is_one_kernel() {
    let mixed = program(|t| {
        let rows = t.input([900, 512], BF16).take(0, t.input([100, 8], I64));
        vec![(rows * t.input([100, 8, 1], F32)).sum(1)]
    });
    assert_launches(&mixed, 1);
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
        verify(&program).unwrap_err().to_string()
    };
    let written = |program: &Program, at: usize| program.instructions[at].action.writes()[0];
    let put = |program: &mut Program, at: usize, place: Place| {
        let buffer = written(program, at);
        program.buffers[buffer].place = place;
    };
    assert!(refusal(&|p| p.instructions.swap(0, 1)).contains("unfinished or overwritten"));
    assert!(
        refusal(&|p| p.instructions[1].stream = Stream::Collectives)
            .contains("without waiting for its writer")
    );
    assert!(refusal(&|p| put(p, 1, Place::Scratch(256))).contains("while it is in use"));
    assert!(refusal(&|p| put(p, 0, Place::Input(0))).contains("not the program's to write"));
    assert!(refusal(&|p| put(p, 2, Place::Scratch(0))).contains("at the end"));
}

#[test]
fn a_body_stands_once_and_updates_what_it_carries_in_place() {
    let summed = program(|t| {
        let rows = t.input([2048, 512], F32);
        vec![scan(Tensor::zeros([512], F32), &rows, |total, row| (total + row.exp(), ())).0]
    });
    // The zeros, a test, the body and a test.
    assert_launches(&summed, 4);
    assert_eq!(summed.scratch_bytes, 0, "{summed}");
}

#[test]
fn a_trip_reads_its_slices_where_they_lie_unless_a_library_takes_them() {
    let layers = |rows: usize| {
        program(|t| {
            let (x, weights) = (t.input([rows, 256], F32), t.input([6, 256, 256], F32));
            vec![scan(x, &weights, |x, weight| (x.matmul(weight).tanh(), ())).0]
        })
    };
    assert!(layers(1).scratch_bytes < 256 * 256, "{}", layers(1));
    let large = layers(64);
    assert!(
        large.instructions.iter().any(|instruction| instruction.choice.kind == KernelKind::LibraryGemm),
        "{large}"
    );
}

#[test]
fn the_checker_refuses_a_loop_whose_second_trip_would_be_wrong() {
    let sound = program(|t| {
        let outer = t.input([1024], F32).cumsum(0);
        let body = |x: Tensor, _| (((x + outer).cumsum(0).cumsum(0) * 2).cumsum(0).sin(), ());
        vec![scan(t.input([1024], F32), &Tensor::arange(3), body).0.cumsum(0)]
    });
    let tests: Vec<_> =
        sound.instructions.iter().filter_map(|instruction| instruction.action.loop_test()).collect();
    let written = |at: usize| sound.instructions[at].action.writes()[0];
    let refusal = |buffer: usize, place: Place| {
        let mut program = Program { scratch_bytes: 1 << 20, ..sound.clone() };
        program.buffers[buffer].place = place;
        verify(&program).unwrap_err().to_string()
    };
    let last_sum = written(tests[0].partner - 2);
    assert!(
        refusal(last_sum, sound.buffers[written(0)].place).contains("which the last one has overwritten"),
        "{sound}"
    );
    assert!(refusal(tests[1].carried[0], Place::Scratch(1 << 19)).contains("to another place"), "{sound}");
}

#[test]
fn the_host_drives_only_the_loops_that_no_graph_can_hold() {
    let asking = |capture: bool, is_repeatable: fn(&Action) -> bool| {
        let regions = loops().regions(capture, |instruction| is_repeatable(&instruction.action));
        (regions.len(), regions.iter().filter(|region| region.asks_host).count())
    };
    assert_eq!(asking(true, |_| true), (1, 0));
    // The scan and its gradient have matmuls.
    assert_eq!(asking(true, |action| !matches!(action, Action::Matmul(_))), (5, 4));
    assert_eq!(asking(false, |_| true), (10, 10));
}

#[test]
fn a_ring_gives_all_ranks_the_same_causal_work_at_every_turn() {
    let programs = in_a_ring(4, |t| {
        let [q, k, v] = [0, 1, 2].map(|_| t.input([2, 4096, 16], F32));
        vec![q.attention(k, v, AttentionOptions::new().causal())]
    });
    for program in &programs {
        let scores = program.instructions.iter().filter_map(|instruction| {
            let Action::Attend(attend) = &instruction.action else { return None };
            let [queries, keys, reach] =
                [&attend.queries, &attend.keys, &attend.reach].map(|size| size.known().unwrap());
            Some((0..queries).map(|query| (query + reach + 1).clamp(0, keys)).sum::<i64>())
        });
        let turns: Vec<_> = scores.collect();
        assert!(
            turns.len() == 4 && turns.iter().all(|scores| (scores - 1024 * 1024 / 2).abs() <= 512),
            "{turns:?}"
        );
    }
}

#[test]
fn offloaded_activations_travel_beside_matmuls_and_come_back_late() {
    let both = offloading(|t| {
        let (x, weights) =
            (t.input([32_768, 8192], BF16), Vec::from_iter((0..8).map(|_| t.input([8192, 8192], BF16))));
        weights.iter().fold(x, |x, &weight| x.matmul(weight).gelu()).square().sum(..).grad(&weights)
    });
    let on = |stream| {
        Vec::from_iter((0..both.instructions.len()).filter(|&at| both.instructions[at].stream == stream))
    };
    let (out, back) = (on(Stream::Offload), on(Stream::Prefetch));
    assert!(out.len() >= 3 && back.len() == out.len(), "{both}");
    for &copy in out.iter().chain(&back) {
        let beside = both.instructions[copy..]
            .iter()
            .take_while(|i| i.stream != Stream::Main || !i.after.contains(&copy));
        let matmuls = beside.filter(|i| matches!(i.action, Action::Matmul(_))).count();
        // A copy takes as long as two matmuls, and may queue behind the others.
        assert!((2..=2 * out.len()).contains(&matmuls), "{matmuls} beside {copy} in {both}");
    }
}

#[test]
fn a_matmul_that_no_library_runs_takes_any_epilogue() {
    let layer = |rows: fn(&Tracing) -> Tensor| {
        program(|t| vec![(rows(t).matmul(t.input([256, 512], BF16)) + t.input([512], BF16)).relu()])
    };
    assert_launches(&layer(|t| t.input((t.n, 256), BF16)), 1);
    let filtered = layer(|t| t.input([90_000, 256], BF16).filter(0, t.input([90_000], Bool), None));
    let last = filtered.instructions.last().unwrap();
    assert_eq!(last.ops(), ["filter", "matmul", "+", "relu"], "{filtered}");
}

#[test]
fn a_large_matmul_has_its_kernel_to_itself() {
    let both = program(|t| {
        let x = t.input([11, 512], BF16).narrow(0, 0, t.n / 100 + 1);
        let given = t.input([11, 4096], BF16).narrow(0, 0, t.n / 100 + 1);
        vec![x.matmul(t.input([512, 4096], BF16)), x.transpose(0, 1).matmul(given)]
    });
    assert_launches(&both, 2);
}

#[test]
fn a_shallow_batch_reads_its_operands_where_they_lie_and_takes_an_epilogue() {
    let scores = |depth: usize| {
        program(|t| {
            let [a, b] = [0, 1].map(|_| t.input([6, 64, 4, depth], BF16));
            vec![Tensor::einsum("bihk,bjhk->bhij", a, b).tanh()]
        })
    };
    assert_launches(&scores(128), 1);
    assert!(scores(512).instructions.iter().any(|next| matches!(next.action, Action::Matmul(_))));
}

#[test]
fn a_value_between_two_casts_is_stored_in_its_half_type() {
    let both = program(|t| {
        let [a, b] = [0, 1].map(|_| t.input([512, 256], F32));
        let sum = (a + b).cast(BF16).cast(F32);
        vec![sum.transpose(0, 1).sin().cumsum(0), sum.narrow(0, 1, 511).exp().cumsum(1)]
    });
    let is_stored = |dtype| both.buffers.iter().any(|own| own.dtype == dtype && own.len == 512 * 256);
    assert!(is_stored(BF16), "{both}");
}
