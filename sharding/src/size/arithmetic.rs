//! The operations that build expressions, each simplifying as it goes.

use std::{iter, ops};

use super::{Atom, Expr, Term};

pub(super) fn quotient(a: i64, b: i64) -> i64 {
    if b > 0 { a.div_euclid(b) } else { 0 }
}

pub(super) fn remainder(a: i64, b: i64) -> i64 {
    if b > 0 { a.rem_euclid(b) } else { 0 }
}

impl Expr {
    /// The quotient, rounded down; 0 if the divisor is not positive.
    pub fn div_floor(&self, divisor: impl Into<Expr>) -> Expr {
        let divisor = divisor.into();
        if let Some((a, b)) = self.known().zip(divisor.known()) {
            return quotient(a, b).into();
        }
        let (whole, rest) = self.split_multiples(&divisor);
        whole + rest.fixed_quotient(&divisor).map_or_else(|| Expr::atom(Atom::Div(rest, divisor)), Expr::from)
    }

    /// The quotient, rounded up; 0 if the divisor is not positive.
    pub fn div_ceil(&self, divisor: impl Into<Expr>) -> Expr {
        let divisor = divisor.into();
        (self + &divisor - 1).div_floor(divisor)
    }

    /// The remainder of [`Expr::div_floor`]; 0 if the divisor is not positive.
    pub fn modulo(&self, divisor: impl Into<Expr>) -> Expr {
        let divisor = divisor.into();
        let (_, rest) = self.split_multiples(&divisor);
        match rest.fixed_quotient(&divisor) {
            _ if divisor.range().1 <= 0 => Expr::default(),
            Some(quotient) if divisor.range().0 > 0 || rest.known() == Some(0) => rest - divisor * quotient,
            _ => Expr::atom(Atom::Rem(rest, divisor)),
        }
    }

    /// The smaller of the two.
    pub fn at_most(&self, other: impl Into<Expr>) -> Expr {
        self.choose(other.into(), |small, _| small, Atom::Min)
    }

    /// The larger of the two.
    pub fn at_least(&self, other: impl Into<Expr>) -> Expr {
        self.choose(other.into(), |_, large| large, Atom::Max)
    }

    /// The same value, with each `n*(a/n) + a%n` joined into `a`: the address of a reshaped element.
    pub fn join_digits(&self) -> Expr {
        let mut best = self.clone();
        while let Some(shorter) = best.terms().iter().find_map(|term| {
            let [Atom::Rem(a, n)] = &term.atoms[..] else { return None };
            let joined = &best - Expr::from(term.clone()) + (a - a.div_floor(n) * n) * term.scale;
            (n.range().0 > 0 && joined.divisions() < best.divisions()).then_some(joined)
        }) {
            best = shorter;
        }
        best
    }

    fn divisions(&self) -> usize {
        let count = |atom: &Atom| match atom {
            Atom::Var(_) => 0,
            Atom::Div(a, b) | Atom::Rem(a, b) => 1 + a.divisions() + b.divisions(),
            Atom::Min(a, b) | Atom::Max(a, b) => a.divisions() + b.divisions(),
        };
        self.terms().iter().flat_map(|term| &term.atoms).map(count).sum()
    }

    fn choose(&self, other: Expr, pick: fn(Expr, Expr) -> Expr, atom: fn(Expr, Expr) -> Atom) -> Expr {
        let this = self.clone();
        let gap = other.known().zip(self.known()).map(|(other, own)| other.saturating_sub(own));
        match gap.map_or_else(|| (&other - self).range(), |gap| (gap, gap)) {
            (least, _) if least >= 0 => pick(this, other),
            (_, most) if most <= 0 => pick(other, this),
            _ if this < other => Expr::atom(atom(this, other)),
            _ => Expr::atom(atom(other, this)),
        }
    }

    /// `(whole, rest)` such that `self = whole * divisor + rest`.
    fn split_multiples(&self, divisor: &Expr) -> (Expr, Expr) {
        let ([unit], true) = (divisor.terms(), divisor.range().0 > 0) else {
            return (Expr::default(), self.clone());
        };
        let divide = |term: &Term| {
            let mut atoms = term.atoms.clone();
            for atom in &unit.atoms {
                atoms.remove(atoms.iter().position(|other| other == atom)?);
            }
            (term.scale.checked_rem(unit.scale)? == 0).then(|| Term { atoms, scale: term.scale / unit.scale })
        };
        let whole = Expr::collect(self.terms().iter().filter_map(divide));
        (whole, Expr::collect(self.terms().iter().filter(|term| divide(term).is_none()).cloned()))
    }

    fn fixed_quotient(&self, divisor: &Expr) -> Option<i64> {
        let (least, most) = Atom::Div(self.clone(), divisor.clone()).range();
        (least == most).then_some(least)
    }

    fn collect(terms: impl Iterator<Item = Term>) -> Expr {
        let mut terms: Vec<_> = terms.collect();
        terms.sort();
        terms.dedup_by(|next, kept| {
            let same = next.atoms == kept.atoms;
            if same {
                kept.scale = kept.scale.saturating_add(next.scale);
            }
            same
        });
        terms.retain(|term| term.scale != 0);
        Expr(terms.into())
    }

    fn plus(&self, other: Expr) -> Expr {
        match (self.known(), other.known()) {
            (_, Some(0)) => self.clone(),
            (Some(0), _) => other,
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            _ => Expr::collect(self.terms().iter().chain(other.terms()).cloned()),
        }
    }

    fn minus(&self, other: Expr) -> Expr {
        self.plus(other * -1)
    }

    fn times(&self, other: Expr) -> Expr {
        match (self.known(), other.known()) {
            (_, Some(1)) => return self.clone(),
            (Some(1), _) => return other,
            (Some(a), Some(b)) => return a.saturating_mul(b).into(),
            _ => {}
        }
        let product = |a: &Term, b: &Term| {
            let mut atoms = [&a.atoms[..], &b.atoms[..]].concat();
            atoms.sort();
            Term { atoms, scale: a.scale.saturating_mul(b.scale) }
        };
        Expr::collect(self.terms().iter().flat_map(|a| other.terms().iter().map(move |b| product(a, b))))
    }
}

macro_rules! operator {
    ($($name:ident $method:ident $with:ident),*) => {$(
        impl<T: Into<Expr>> ops::$name<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.$with(other.into())
            }
        }

        impl<T: Into<Expr>> ops::$name<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.$with(other.into())
            }
        }
    )*};
}

operator!(Add add plus, Sub sub minus, Mul mul times);

impl<T: Into<Expr>> iter::Sum<T> for Expr {
    fn sum<I: Iterator<Item = T>>(items: I) -> Expr {
        Expr::collect(items.flat_map(|item| item.into().terms().to_vec()))
    }
}

impl<T: Into<Expr>> iter::Product<T> for Expr {
    fn product<I: Iterator<Item = T>>(items: I) -> Expr {
        items.fold(Expr::from(1), |product, item| product * item)
    }
}
