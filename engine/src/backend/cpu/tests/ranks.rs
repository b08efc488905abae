//! Programs with collectives, over even, uneven and empty shards.

use ndarray::Axis;

use super::{Machine, einsum, input, list, numbers};
use crate::dtype::DType::{F32, I64};

fn machines() -> [Machine; 3] {
    [2, 3, 4].map(|ranks| Machine { ranks, cores: 1 })
}

#[test]
fn a_split_matmul_is_summed() {
    for machine in machines() {
        for rows in [1, 12] {
            let (x, w) = (numbers(&[rows, 5]), numbers(&[5, 14]));
            let inputs = || [input(F32, &x).split(1), input(F32, &w).split(0)];
            let expected = einsum("mk,kn->mn", &x, &w);
            assert_eq!(machine.run(inputs(), |[x, w]| x.matmul(w)).unwrap(), expected);
            let scattered = machine.run(inputs(), |[x, w]| x.matmul(w).shard(1, "x").abs());
            assert_eq!(scattered.unwrap(), expected.abs());
        }
    }
}

#[test]
fn shards_move_between_dimensions() {
    for machine in machines() {
        for rows in [0, 1, 7] {
            let x = numbers(&[rows, 5]);
            let moved =
                machine.run([input(F32, &x).unbacked(0).split(0)], |[x]| (x + 1.0).shard(1, "x") * 2.0);
            assert_eq!(moved.unwrap(), (&x + 1.0) * 2.0);
        }
    }
}

#[test]
fn a_split_table_is_read_where_it_lies() {
    for machine in machines() {
        let table = numbers(&[5, 30]);
        let inputs = [input(F32, &table).split(0), input(I64, &list(&[4.0, 0.0, 2.0]))];
        let rows = machine.run(inputs, |[table, ids]| table.take(0, ids));
        assert_eq!(rows.unwrap(), table.select(Axis(0), &[4, 0, 2]));
    }
}
