//! Interval analysis of expressions.

use super::{Atom, Expr, Term, arithmetic::quotient};

type Range = (i64, i64);

/// The range of a function that is monotonic in each argument.
fn corners(a: Range, b: Range, f: fn(i64, i64) -> i64) -> Range {
    let values = [f(a.0, b.0), f(a.0, b.1), f(a.1, b.0), f(a.1, b.1)];
    values.into_iter().fold((i64::MAX, i64::MIN), |(least, most), v| (least.min(v), most.max(v)))
}

impl Atom {
    pub(super) fn range(&self) -> Range {
        match self {
            Atom::Var(var) => (var.min, var.max),
            Atom::Div(a, b) => match b.range() {
                (_, most) if most <= 0 => (0, 0),
                (least, most) if least <= 0 => {
                    let positive = corners(a.range(), (1, most), quotient);
                    (positive.0.min(0), positive.1.max(0))
                }
                divisor => corners(a.range(), divisor, quotient),
            },
            Atom::Rem(a, b) => {
                let (a, limit) = (a.range(), b.range().1.max(1) - 1);
                (0, if a.0 >= 0 { limit.min(a.1) } else { limit })
            }
            Atom::Min(a, b) => corners(a.range(), b.range(), i64::min),
            Atom::Max(a, b) => corners(a.range(), b.range(), i64::max),
        }
    }
}

impl Expr {
    /// A least and a greatest value. They enclose every real value, but need not be reached.
    pub fn range(&self) -> (i64, i64) {
        let product = |term: &Term| {
            let start = (term.scale, term.scale);
            term.atoms.iter().fold(start, |range, atom| corners(range, atom.range(), i64::saturating_mul))
        };
        self.terms().iter().map(product).fold((0, 0), |a, b| corners(a, b, i64::saturating_add))
    }

    /// The greatest value of an extent, which is what a buffer makes room for.
    pub fn bound(&self) -> usize {
        usize::try_from(self.range().1).unwrap_or(0)
    }
}
