//! Which nests become load slots.

use crate::{
    dtype::DType::{BF16, Bool, F32, I64},
    ir::{
        kernel::Axis,
        program::{Action, Program, slot::Slot},
    },
    passes::samples::{Tracing, program, updating},
    trace::{handle::Tensor, tensor::attention::options::AttentionOptions},
};

fn slots(program: &Program) -> usize {
    program.instructions.iter().map(|instruction| instruction.action.slots().len()).sum()
}

/// The first `n` tokens of eight sequences, each in up to 63 pages of 16.
fn paged(t: &Tracing, cache: Tensor, pages: Tensor) -> Tensor {
    cache
        .take(0, pages)
        .reshape([8.into(), (63 * 16).into(), 2.into(), cache.dim(3)])
        .narrow(1, 0, t.n)
        .transpose(1, 2)
}

#[test]
fn weights_are_cast_as_they_are_loaded_if_they_are_read_once() {
    let layer = |rows: usize| {
        program(|t| vec![t.input([rows, 256], BF16).matmul(t.input([256, 512], F32).cast(BF16)).relu()])
    };
    for few in [1, 5, 128].map(layer) {
        assert_eq!((few.instructions.len(), slots(&few), few.scratch_bytes), (1, 1, 0), "{few}");
    }
    assert_eq!(slots(&layer(4096)), 0);
}

#[test]
fn an_operand_is_stored_if_another_op_reads_it_or_it_is_costly() {
    let with = |weight: fn(Tensor) -> Tensor, is_kept: bool| {
        program(|t| {
            let weight = weight(t.input([256, 256], F32)).cast(BF16);
            [t.input([9, 256], BF16).matmul(weight)].into_iter().chain(is_kept.then_some(weight)).collect()
        })
    };
    let found = [with(|w| w * 2.0, false), with(|w| w * 2.0, true), with(Tensor::tanh, false)];
    assert_eq!(found.each_ref().map(slots), [1, 0, 0]);
}

#[test]
fn rows_that_pass_a_filter_are_not_gathered() {
    let filtered = program(|t| {
        vec![
            t.input([5000, 256], BF16)
                .filter(0, t.input([5000], Bool), None)
                .matmul(t.input([256, 256], BF16)),
        ]
    });
    assert_eq!(slots(&filtered), 1, "{filtered}");
    assert!(filtered.scratch_bytes < 5000 * 256);
}

#[test]
fn attention_reads_the_pages_of_a_cache_where_they_lie() {
    for queries in [1, 100] {
        let step = updating(2, |t| {
            let (caches, pages) = ([0, 1].map(|_| t.input([1001, 16, 2, 64], BF16)), t.input([8, 63], I64));
            let caches = caches.map(|cache| cache.update(0, t.n, t.input([1, 16, 2, 64], BF16)));
            let [k, v] = caches.map(|cache| paged(t, cache, pages));
            vec![
                caches[0],
                caches[1],
                t.input([8, 8, queries, 64], BF16).attention(k, v, AttentionOptions::new()),
            ]
        });
        assert_eq!((step.instructions.len(), slots(&step), step.scratch_bytes), (2, 2, 0), "{step}");
    }
}

#[test]
fn keys_and_values_may_share_their_pages() {
    let joined = program(|t| {
        let both = paged(t, t.input([500, 16, 2, 96], BF16), t.input([8, 63], I64));
        vec![t.input([8, 2, 1, 64], BF16).attention(
            both.narrow(3, 0, 64),
            both.narrow(3, 64, 32),
            AttentionOptions::new(),
        )]
    });
    assert_eq!((joined.instructions.len(), slots(&joined)), (1, 1), "{joined}");
}

#[test]
fn only_keys_with_an_index_each_have_a_list() {
    let step = |keys: fn(&Tracing) -> Tensor| {
        let built = program(|t| {
            let keys = keys(t);
            vec![t.input([8, 2, 1, 64], BF16).attention(keys, keys, AttentionOptions::new())]
        });
        let Action::Attend(attend) = &built.instructions[0].action else { panic!("{built}") };
        let (slot, start) =
            (Slot::of(&attend.slots[0], 1).unwrap(), attend.k.at(&Axis::over(&attend.batch)).at);
        slot.index_step(&start, attend.k.strides[attend.batch.len()], attend.keys.bound())
    };
    assert_eq!(
        step(|t| t.input([900, 2, 64], BF16).take(0, t.input([8, 300], I64)).transpose(1, 2)),
        Some(1)
    );
    assert_eq!(
        step(|t| t.input([900, 2, 64], BF16).take(0, t.input([300, 8], I64)).permute([1, 2, 0, 3])),
        Some(8)
    );
    assert_eq!(step(|t| paged(t, t.input([900, 16, 2, 64], BF16), t.input([8, 63], I64))), None);
}

#[test]
fn a_head_that_spans_several_lookups_is_gathered() {
    let split = program(|t| {
        let keys = t.input([500, 32], BF16).take(0, t.input([300, 2], I64)).reshape([300, 64]);
        vec![t.input([1, 64], BF16).attention(keys, keys, AttentionOptions::new())]
    });
    assert_eq!(slots(&split), 0, "{split}");
}

#[test]
fn a_lookup_is_not_put_off_past_an_update_of_its_table() {
    let step = updating(1, |t| {
        let (cache, pages) = (t.input([1001, 16, 2, 64], BF16), t.input([8, 63], I64));
        let old = paged(t, cache, pages);
        let new = cache.update(0, t.n, t.input([1, 16, 2, 64], BF16));
        vec![new, t.input([8, 2, 1, 64], BF16).attention(old, paged(t, new, pages), AttentionOptions::new())]
    });
    assert_eq!(slots(&step), 1, "{step}");
}
