//! Every kind of kernel must compile for each supported GPU. The system tests run them.

use std::collections::BTreeSet;

use shardstep_device::Compiler;

use super::{generate, loop_test::LoopDriver, test_loop};
use crate::{
    code::Code,
    dtype::DType::{self, BF16, Bool, F16, F32, F64, I32, I64},
    ir::program::Program,
    passes::{
        samples::{decode_layer, loops, program},
        select::select,
        target::{GpuSpec, Processor},
    },
    trace::{
        handle::Tensor,
        tensor::{attention::options::AttentionOptions, windows::WindowOptions},
    },
};

const ONLY_ON_9_0: [&str; 3] = ["MapLoader", "WindowLoader", "keep_row"];

fn sources(program: &Program, capability: u32) -> Vec<String> {
    let (target, mut program) = (GpuSpec::new(capability, 132), program.clone());
    select(&mut program, Processor::Gpu(target));
    let launches = (0..program.instructions.len()).map(|index| generate(&program, index, target).unwrap());
    launches.flatten().map(|launch| launch.source).collect()
}

/// Compiles the kernels of `programs`, which together must contain each of `expected`.
fn compile(programs: &[Program], expected: &[&str]) {
    let compiler = Compiler::new(None).expect("these tests need NVRTC; scripts/test installs it");
    for capability in [80, 90] {
        let all: BTreeSet<_> = programs.iter().flat_map(|program| sources(program, capability)).collect();
        let applies = |text: &&&str| capability == 90 || !ONLY_ON_9_0.iter().any(|own| text.starts_with(own));
        for text in expected.iter().filter(applies) {
            let has_it = |source: &String| source.split("__global__").last().unwrap().contains(text);
            assert!(all.iter().any(has_it), "no kernel has `{text}`");
        }
        for source in &all {
            let result = compiler.compile(source, capability);
            assert!(result.is_ok(), "{}\n{source}", result.unwrap_err());
        }
    }
}

#[test]
fn a_decode_layer_compiles() {
    compile(
        &[decode_layer(BF16, 1), decode_layer(F32, 3), decode_layer(BF16, 24)],
        &["stream<8>", "copy_all", "prefetch_all", "attend<", "TiledGemm<bf16, bf16, 2"],
    );
}

#[test]
fn loops_compile_for_the_host_and_for_a_conditional_node() {
    let (program, compiler) = (loops(), Compiler::new(None).unwrap());
    let mut sources = Vec::new();
    for (index, instruction) in program.instructions.iter().enumerate() {
        let Some(test) = instruction.action.loop_test() else { continue };
        let launch = |driver| test_loop(&program, index, test, driver, GpuSpec::H100).source;
        sources.extend([LoopDriver::Host, LoopDriver::Graph].map(launch));
    }
    assert!(["*counter + 1", "*counter - 1"].iter().all(|step| sources.concat().contains(step)));
    for source in sources {
        compiler.compile(&source, 90).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn bf16_compiles_for_a_card_without_its_instructions() {
    let (compiler, sources) = (Compiler::new(None).unwrap(), sources(&decode_layer(BF16, 1), 75));
    assert!(sources.iter().any(|source| source.split("__global__").last().unwrap().contains("bf16")));
    for source in &sources {
        compiler.compile(source, 75).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn an_empty_nest_compiles_beside_another() {
    compile(&[program(|t| vec![t.input([0, 3], F32) + 1.0, t.input([5], F32).exp()])], &["exp"]);
}

#[test]
fn every_elementwise_op_compiles_in_every_type() {
    let of_type = |dtype: DType| {
        program(|t| {
            let (a, b) = (t.input([t.n, 512.into()], dtype), t.input([512], dtype));
            let mut all = vec![a.lt(b).select(a, b), a.le(b), a.eq(b)];
            if dtype != Bool {
                all.extend([a + b, a - b, a * b, a / b, -a, a.abs(), a.maximum(b), a.minimum(b)]);
                all.push(a.argmax(1).unsqueeze(1));
            }
            match dtype.is_float() {
                true => all.extend([a.exp().log().sqrt().sin().cos().tanh().erf().floor().pow(b)]),
                false => all.extend([(a & b) | (a ^ !b)]),
            }
            let casts = [Bool, I32, I64, F16, BF16, F32, F64].map(|to| a.cast(to).cast(dtype));
            vec![
                all.into_iter()
                    .chain(casts)
                    .map(|x| x.cast(dtype))
                    .reduce(|x, y| x.lt(y).select(x, y))
                    .unwrap(),
            ]
        })
    };
    let random = program(|_| vec![Tensor::randn([1 << 16, 1 << 16]).cast(BF16)]);
    let programs: Vec<_> =
        [Bool, I32, I64, F16, BF16, F32, F64].map(of_type).into_iter().chain([random]).collect();
    compile(&programs, &["sticky(", "saturate<", "__float_as_int(", "pow(", ">> (", "store("]);
}

#[test]
fn reductions_of_every_shape_compile() {
    let programs = [
        program(|t| vec![t.input([t.n, 768.into()], BF16).softmax(-1)]),
        program(|t| vec![t.input([5, 3], I32).min(1), t.input([0, 3], F32).sum(0)]),
        program(|t| vec![t.input([64, 1 << 20], F64).sum(0)]),
        program(|t| vec![t.input([t.n, 768.into()], BF16).sum(0), t.input([300, 41], I32).max(0)]),
        program(|t| vec![t.input([2, 128_256], BF16).argmax(-1)]),
        program(|t| {
            let (x, gain) = (t.input([8192, 768], BF16), t.input([768], BF16));
            (x.rms_norm(gain, 1e-5) * t.input([8192, 768], BF16)).sum(..).grad(&vec![x, gain])
        }),
        program(|t| {
            let (x, targets) = (t.input([64, 32], BF16), t.input([64], I64));
            let loss = x.matmul(t.input([32, 20_003], BF16)).cross_entropy(targets, Some(-1)).sum(..)
                / targets.ne(-1).sum(..);
            vec![loss, loss.grad(&x)]
        }),
    ];
    compile(
        &programs,
        &[
            "keep_row",
            "combine<1>",
            "combine<2>",
            "combine<256>",
            "arrives_last",
            "join_parts",
            "join_columns",
        ],
    );
}

#[test]
fn matmuls_of_every_orientation_compile() {
    let programs = [
        program(|t| vec![t.input([2, 768], F16).matmul(t.input([768, 3072], F16)).gelu()]),
        program(|t| vec![t.input([7], F64).matmul(t.input([7, 9], F64))]),
        program(|t| vec![Tensor::einsum("kb,nk->bn", t.input([64, 2], BF16), t.input([32, 64], BF16))]),
        program(|t| vec![t.input([t.n, 5.into()], I64).matmul(t.input([5, 40], I64))]),
    ];
    compile(&programs, &["gemv<float", "gemv<double", "gemv<i64", "load_strided<8>"]);
}

#[test]
fn a_matrix_that_is_also_the_vector_is_read_from_device_memory() {
    let gram = program(|t| {
        let x = t.input([2, 64], F32);
        vec![Tensor::einsum("ak,bk->ab", x, x)]
    });
    let source = sources(&gram, 90).concat();
    let (before, after) = source.split_once("const auto factor").unwrap();
    let matrix = before.split_once("const auto matrix").unwrap().1;
    assert!(after.contains("(vector + ") && !matrix.contains("(vector + "), "{source}");
    compile(&[gram], &["gemv<float"]);
}

#[test]
fn a_scatter_of_one_slice_goes_where_its_index_says() {
    let one = program(|t| vec![t.input([9, 4], F32).index_add(0, t.input([1], I64), t.input([1, 4], F32))]);
    let source = sources(&one, 90).concat();
    let target = source.split_once("const auto to = [&](ix line, ix i0)").unwrap().1;
    assert!(target.split_once("};").unwrap().0.contains("i0 * 4"), "{source}");
}

#[test]
fn attention_lookups_scans_and_scatters_compile() {
    let attention = |dtype, queries: usize, width: usize| {
        program(move |t| {
            let (q, k) = (t.input([3, queries, width], dtype), t.input([3, 5000, width], dtype));
            vec![q.attention(k, k, AttentionOptions::new().causal().first_key(t.input([3], I64)))]
        })
    };
    let indexed = program(|t| {
        let (table, index) = (t.input([9, 4], F32), t.input([t.n], I64));
        vec![table.index_add(0, index, table.take(0, index).cumsum(1))]
    });
    let programs = [attention(F16, 1, 128), attention(BF16, 3, 128), attention(F64, 4000, 5), indexed];
    compile(
        &programs,
        &[
            "attend<f16",
            "flash_attention<bf16",
            "attend<double",
            "(unsigned*)workspace",
            "locate(v",
            "scatter<",
            "sum = add",
        ],
    );
}

#[test]
fn attention_and_its_gradients_compile_in_tiles_and_by_rows() {
    let gradients = |dtype, key_width: usize, value_width: usize| {
        program(move |t| {
            let [q, k, v] = [key_width, key_width, value_width].map(|width| t.input((3, t.n, width), dtype));
            let options = AttentionOptions::new().causal().first_key(t.input([3], I64));
            let out =
                q.attention(k, v, if dtype == BF16 { options } else { options.window(9).soft_cap(5.0) });
            out.square().sum(..).grad(&vec![q, k, v])
        })
    };
    let calls = [
        "flash_attention<bf16",
        "flash_attention<f16",
        "flash_attention<float",
        "MapLoader",
        "by_rows<double",
    ];
    compile(
        &[gradients(BF16, 64, 64), gradients(F16, 128, 16), gradients(F64, 5, 70), gradients(F32, 72, 72)],
        &calls,
    );
}

#[test]
fn matmuls_in_groups_and_with_sizes_from_the_data_compile() {
    let grouped = |dtype, rows: usize| {
        program(move |t| {
            let inputs = vec![t.input([rows, 256], dtype), t.input([8, 256, 320], dtype)];
            let out = inputs[0].grouped_matmul(inputs[1], &t.input([rows], I64).group_by(8));
            out.square().sum(..).grad(&inputs)
        })
    };
    let filtered = program(|t| {
        let rows = t.input([5000, 64], F16).filter(0, t.input([5000], Bool), None);
        vec![rows.matmul(t.input([64, 64], F16))]
    });
    let looked_up = |dtype, rows: usize| {
        program(move |t| {
            let found = t.input([50, 256], dtype).take(0, t.input([rows], I64));
            vec![found.grouped_matmul(t.input([8, 256, 320], dtype), &t.input([rows], I64).group_by(8))]
        })
    };
    let in_turn = program(|t| {
        let groups = t.input([2], I64).group_by(8);
        let through =
            |rows: Tensor| rows.grouped_matmul(t.input([8, 256, 256], F16).transpose(1, 2), &groups);
        vec![through(through(t.input([50, 256], F16).take(0, t.input([2], I64))))]
    });
    compile(
        &[in_turn],
        &["grouped_gemv<f16, 8, 1, 8, false", "grouped_gemv<f16, 8, 1, 8, true", "whole, find"],
    );
    compile(&[looked_up(BF16, 16), looked_up(BF16, 1000), looked_up(F32, 9)], &["LookupLoader"]);
    let calls = [
        "TiledGemm<bf16",
        "TiledGemm<f16",
        "TiledGemm<float",
        "GroupsOfRows",
        "GroupsOfDepth",
        "scalar_gemm<double, double, true",
        "scatter_integers(",
        "scan(",
        "(i64*)sizes",
    ];
    compile(&[grouped(BF16, 16), grouped(BF16, 4000), grouped(F32, 9), grouped(F64, 9), filtered], &calls);
}

#[test]
fn equal_instructions_on_other_buffers_have_equal_sources() {
    let program = program(|t| {
        let (x, first, second) = (t.input([64], F32), t.input([64, 64], F32), t.input([64, 64], F32));
        vec![x.cumsum(0).matmul(first).matmul(second)]
    });
    let sources = sources(&program, 90);
    assert_eq!((sources.len(), &sources[1]), (3, &sources[2]));
}

#[test]
fn a_kernel_makes_only_the_early_reads_that_are_recorded() {
    let mut gemv = program(|t| vec![t.input([64], F32).matmul(t.input((64, t.n), F32))]);
    let signs = |program: &Program| {
        let source = generate(program, 0, GpuSpec::H100).unwrap().unwrap().source;
        let kernel = source.split("__global__").last().unwrap();
        ["__restrict__ b", "true>(", "u0 = sizes[0]"].map(|sign| kernel.contains(sign))
    };
    assert_eq!(signs(&gemv), [true; 3]);
    gemv.instructions[0].choice.early = Default::default();
    assert_eq!(signs(&gemv), [false; 3]);
}

#[test]
fn a_head_that_is_too_wide_is_refused() {
    let program = program(|t| {
        let x = t.input([2, 1025], F32);
        vec![x.attention(x, x, AttentionOptions::new())]
    });
    let error = generate(&program, 0, GpuSpec::new(75, 1)).unwrap_err();
    assert!(error.to_string().ends_with("a head of f32 is at most 1024 wide"), "{error}");
}

#[test]
fn load_slots_compile() {
    let from_wide = |rows: usize| {
        program(move |t| {
            let x = t.input([rows, 256], BF16);
            let weights = [t.input([256, 256], F32).cast(BF16), t.input([256, 256], BF16)];
            vec![x.matmul(weights[0]) * x.matmul(weights[1])]
        })
    };
    let paged = |dtype, queries: usize, options: AttentionOptions| {
        program(move |t| {
            let pages = t.input([64, 63], I32);
            let [k, v] = [0, 1].map(|_| {
                let rows = t.input([900, 16, 2, 64], dtype).take(0, pages).reshape([64, 63 * 16, 2, 64]);
                rows.narrow(1, 0, t.n).transpose(1, 2)
            });
            vec![t.input([64, 2, queries, 64], dtype).attention(k, v, options)]
        })
    };
    let programs = [
        from_wide(1),
        from_wide(9),
        paged(BF16, 1, AttentionOptions::new()),
        paged(F64, 1, AttentionOptions::new()),
        paged(F64, 9, AttentionOptions::new().window(5)),
    ];
    compile(&programs, &["return compute", "ComputeLoader", "LookupLoader", "query, find", "Absent{}, find"]);
}

#[test]
fn the_layers_on_a_paged_cache_share_their_kernels() {
    let model = |dtype, layers: usize| {
        program(move |t| {
            let (slots, written) =
                (t.input([64, 1000], I64).cumsum(1).narrow(1, 0, t.n), t.input([64, 1, 1], I64));
            let layer = |x: Tensor, _| {
                let cache = t.input([9000, 2, 64], dtype).scatter(0, written, x.squeeze(2));
                let keys = cache.take(0, slots).transpose(1, 2);
                x.attention(keys, keys, AttentionOptions::new())
            };
            vec![(0..layers).fold(t.input([64, 2, 1, 64], dtype), layer)]
        })
    };
    compile(
        &[model(BF16, 2), model(F32, 2), model(F64, 2)],
        &["paged_loader<1, 128>", "__ldcg", "query, find"],
    );
    let [few, many] = [3, 9].map(|layers| BTreeSet::from_iter(sources(&model(BF16, layers), 90)).len());
    assert_eq!(few, many);
}

#[test]
fn quantised_weights_compile() {
    let layer = |code: Code, dtype, rows: usize| {
        program(move |t| {
            let matrices = |count: usize| {
                let numbers = t.input([count, 256, 4, 64 / code.per_word()], I32).unpack(code, dtype);
                let [zeros, scales] = [0, 1].map(|_| t.input([count, 256, 4, 1, 1], dtype));
                (if code == Code::U4 { numbers - zeros } else { numbers } * scales)
                    .reshape([count, 256, 256])
                    .transpose(1, 2)
            };
            let x = t.input([rows, 256], dtype);
            let hidden = x.matmul(matrices(1).squeeze(0)) * x.matmul(matrices(1).squeeze(0));
            vec![hidden.grouped_matmul(matrices(8), &t.input([rows], I64).group_by(8))]
        })
    };
    let cases = [(Code::U4, BF16, 1), (Code::E2M1, F16, 2), (Code::E4M3, BF16, 40), (Code::U4, F32, 1)];
    compile(
        &cases.map(|(code, dtype, rows)| layer(code, dtype, rows)),
        &["Packed<bf16, Code::U4", "grouped_gemv<f16, 4, 1, 32", "PackedLoader", "unpack<Code::U4>"],
    );
}

#[test]
fn convolutions_load_their_windows_through_a_slot() {
    let layer = |dtype, channels: usize| {
        program(|t| {
            let (x, weight) = (t.input([8, channels, 28, 28], dtype), t.input([64, channels, 3, 3], dtype));
            let y = x.conv2d(weight, &WindowOptions::new().stride([2]).padding([1])).relu();
            y.square().sum(..).grad(&vec![x, weight])
        })
    };
    let layers = [layer(BF16, 128), layer(F32, 64), layer(BF16, 43), layer(BF16, 16)];
    for program in &layers {
        let slots = program.instructions.iter().filter(|instruction| !instruction.action.slots().is_empty());
        assert_eq!(slots.count(), 3, "{program}");
    }
    let by_tma =
        |program| sources(program, 90).iter().filter(|source| source.contains("WindowLoader<Slide")).count();
    assert_eq!(layers.each_ref().map(by_tma), [3, 3, 3, 1]);
    compile(&layers, &["WindowLoader<Slide<14, 3, 2, 1, 1>", "ComputeLoader"]);
}

#[test]
fn attention_over_uneven_rows_compiles() {
    let uneven = program(|t| {
        let (keys, options) =
            (t.input([300, 2, 4096, 64], BF16), AttentionOptions::new().first_key(t.input([300], I64)));
        vec![t.input([300, 8, 1, 64], BF16).attention(keys, keys, options)]
    });
    assert!(!sources(&uneven, 90).concat().contains("LONG_STEPS = 0"));
    compile(&[uneven], &["flash_attention"]);
}

#[test]
fn sorts_and_scatters_by_element_compile() {
    let sorted = program(|t| {
        let x = t.input([3, 5000], F32);
        vec![x.sort(1), x.flip(1).scatter_add(1, x.argsort(1) / 2, x), x.gather(0, x.argsort(0))]
    });
    let replaced = program(|t| {
        let write = |table: [usize; 3], index: [usize; 3], dtype| {
            t.input(table, dtype).scatter(
                1,
                t.input(index, I64),
                t.input([table[0], index[1], table[2]], dtype),
            )
        };
        vec![
            write([2, 90, 64], [2, 7, 1], BF16),
            write([1, 9, 1], [1, 1, 1], I64),
            write([2, 90, 3], [2, 700, 3], F16),
            write([2, 9, 5], [1, 4, 1], Bool),
        ]
    });
    compile(
        &[sorted, replaced],
        &[
            "own::kernel",
            "scatter_each_line<true>",
            "scatter_each_line<false>",
            "scatter_slices<8",
            "scatter_slices<1",
        ],
    );
}
