//! Faults, bad programs and memory.

use super::{Machine, input, list, numbers};
use crate::{
    backend::executor::{Executor, Rows},
    dtype::DType::{F32, I64},
    trace::handle::Tensor,
};

const ONE: Machine = Machine { ranks: 1, cores: 1 };

#[test]
fn a_bad_index_is_a_fault_that_names_the_line() {
    for (ranks, id) in [(1, 5.0), (1, -1.0), (2, 5.0), (2, 9e18)] {
        let machine = Machine { ranks, cores: 1 };
        let inputs = || [input(F32, &numbers(&[5])).split(0), input(I64, &list(&[1.0, id]))];
        let taken = machine.run(inputs(), |[table, ids]| table.take(0, ids));
        let added = machine.run(inputs(), |[table, ids]| table.index_add(0, ids, Tensor::ones([2], F32)));
        for message in [taken, added].map(|result| result.unwrap_err().to_string()) {
            assert!(message.contains("index") && message.contains(file!()), "{message}");
        }
    }
}

#[test]
fn an_access_outside_a_buffer_is_an_error() {
    let functions: [fn([Tensor; 2]) -> Tensor; 5] = [
        |[x, y]| x + y,
        |[x, y]| x.matmul(y),
        |[x, y]| y.narrow(0, 0, 1).matmul(x),
        |[x, y]| x.cumsum(0) + y,
        |[x, y]| y.attention(x, y, crate::trace::tensor::attention::options::AttentionOptions::new()),
    ];
    for f in functions {
        let mut function = ONE.compile([(); 2].map(|()| input(F32, &numbers(&[20, 20]))), f);
        let program = &mut function.programs[0];
        program.buffers[program.inputs[0]].len -= 1;
        let message = ONE.call(&function).unwrap_err().to_string();
        assert!(message.ends_with("outside a buffer of 399"), "{message}");
    }
}

#[test]
fn blocks_are_copied_by_rows_within_their_bounds() {
    let copied = ONE.on_each_rank(|cpu| {
        let (from, to) = (cpu.alloc(8)?, cpu.alloc(4)?);
        cpu.write(&from, 0, &[0, 1, 2, 3, 4, 5, 6, 7])?;
        let rows = Rows { from: (1, 4), to: (0, 2), bytes: 2, rows: 2 };
        cpu.copy(&from, &to, &[rows])?;
        assert!(cpu.copy(&from, &to, &[Rows { rows: 3, ..rows }]).is_err());
        assert!(cpu.write(&to, 3, &[0; 2]).is_err() && cpu.read(&to, usize::MAX, &mut [0]).is_err());
        assert!(cpu.alloc(usize::MAX / 4).is_err_and(|error| error.to_string().starts_with("out of memory")));
        let mut bytes = [0; 4];
        cpu.read(&to, 0, &mut bytes).map(|()| bytes)
    });
    assert_eq!(copied, Ok([1, 2, 5, 6]));
}

#[test]
fn the_arena_costs_its_largest_size() {
    let pool = crate::backend::cpu::pool::CpuPool::new(1).unwrap();
    for bytes in [1000, 3000, 2000] {
        pool.reserve(bytes, "a test").unwrap();
    }
    assert_eq!(pool.tally.peak.get(), 3000);
}

#[test]
#[cfg(debug_assertions)]
fn fresh_memory_is_nan_in_debug_builds() {
    let read = ONE.on_each_rank(|cpu| super::Stored::new(cpu, F32, &[3.into()])?.read(&[3]));
    assert!(read.unwrap().iter().all(|value| value.is_nan()));
}
