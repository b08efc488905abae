use proptest::prelude::*;

use super::{Expr, Role, Var, arithmetic};

const VALUES: [(i64, i64); 3] = [(0, 6), (1, 4), (0, 9)];

fn var(id: usize) -> Var {
    Var { role: Role::Size, id, min: VALUES[id].0, max: VALUES[id].1 }
}

/// A random expression beside its value, which is worked out without any simplification.
fn expression(at: [i64; 3]) -> impl Strategy<Value = (Expr, i64)> {
    let leaf = prop_oneof![
        (-3..9i64).prop_map(|n| (Expr::from(n), n)),
        (0..3usize).prop_map(move |id| (Expr::from(var(id)), at[id])),
    ];
    leaf.prop_recursive(4, 16, 2, |inner| {
        (0..7, inner.clone(), inner).prop_map(|(op, (a, x), (b, y))| match op {
            0 => (a + b, x + y),
            1 => (a - b, x - y),
            2 => (a * b, x * y),
            3 => (a.div_floor(b), arithmetic::quotient(x, y)),
            4 => (a.modulo(b), arithmetic::remainder(x, y)),
            5 => (a.at_most(b), x.min(y)),
            _ => (a.at_least(b), x.max(y)),
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..Default::default() })]
    #[test]
    fn simplifying_keeps_the_value(
        (at, (expr, want)) in [0..=6i64, 1..=4i64, 0..=9i64].prop_flat_map(|at| (Just(at), expression(at)))
    ) {
        prop_assert_eq!(expr.eval(&|var| at[var.id]), want);
        prop_assert_eq!(expr.join_digits().eval(&|var| at[var.id]), want);
        prop_assert_eq!(expr.bind(Role::Size, &at).known(), Some(want));
        prop_assert!(expr.range().0 <= want && want <= expr.range().1);
    }
}

#[test]
fn a_reshape_and_its_inverse_cancel() {
    let index = |id, count| Expr::from(Var::below(Role::Index, id, count));
    let (row, column, flat) = (index(0, 5), index(1, 8), index(2, 40));
    let joined = &row * 8 + &column;
    assert_eq!((joined.div_floor(8), joined.modulo(8)), (row, column));
    let digits = flat.div_floor(4).div_floor(2) * 8 + flat.div_floor(4).modulo(2) * 4 + flat.modulo(4);
    assert_eq!(digits.join_digits(), flat);
}

#[test]
fn text_reads_as_arithmetic() {
    let n = Expr::from(var(0));
    assert_eq!(((&n + 3).div_floor(4) * 2 - &n + 1).to_string(), "2*((u0 + 3)/4) + 1 - u0");
}
