//! Integer expressions over unbacked sizes, mesh coordinates and loop indices.
//!
//! An expression is kept as a sorted sum of products, so that two spellings of one polynomial compare
//! equal. Each variable carries its range, which lets every constructor simplify without a context.

mod arithmetic;
mod range;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// What a variable stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    /// An unbacked size, known only at run time.
    Size,
    /// This rank's coordinate on a mesh axis.
    Coord,
    /// The position in its group of the rank that sends a piece.
    Sender,
    /// The position in its group of the rank that receives a piece.
    Receiver,
    /// A position along a dimension or a loop.
    Index,
}

/// A variable and the inclusive range of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Var {
    /// What it stands for.
    pub role: Role,
    /// Which size, mesh axis or dimension it is.
    pub id: usize,
    /// Its least value.
    pub min: i64,
    /// Its greatest value.
    pub max: i64,
}

impl Var {
    /// A variable that counts from 0 to below `count`.
    pub fn below(role: Role, id: usize, count: usize) -> Self {
        Var { role, id, min: 0, max: i64::try_from(count.saturating_sub(1)).unwrap_or(i64::MAX) }
    }

    /// Whether it stands for the size `id`.
    pub fn is_size(&self, id: usize) -> bool {
        (self.role, self.id) == (Role::Size, id)
    }
}

/// A factor that is not a polynomial.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Atom {
    /// A variable.
    Var(Var),
    /// The quotient, rounded down; 0 if the divisor is not positive.
    Div(Expr, Expr),
    /// The remainder of [`Atom::Div`], never negative; 0 if the divisor is not positive.
    Rem(Expr, Expr),
    /// The smaller of two.
    Min(Expr, Expr),
    /// The larger of two.
    Max(Expr, Expr),
}

/// A constant times a product of atoms.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term {
    /// The factors, sorted; none in the constant term.
    pub atoms: Vec<Atom>,
    /// The constant, never 0.
    pub scale: i64,
}

/// An integer expression. Cloning is cheap, and arithmetic saturates.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Expr(Arc<[Term]>);

impl Expr {
    /// The terms of the sum; none for 0.
    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    /// The value, if it is a constant.
    pub fn known(&self) -> Option<i64> {
        match self.terms() {
            [] => Some(0),
            [term] if term.atoms.is_empty() => Some(term.scale),
            _ => None,
        }
    }

    /// The value when each variable has the value that `value` gives it.
    pub fn eval(&self, value: &dyn Fn(&Var) -> i64) -> i64 {
        let atom = |atom: &Atom| match atom {
            Atom::Var(var) => value(var),
            Atom::Div(a, b) => arithmetic::quotient(a.eval(value), b.eval(value)),
            Atom::Rem(a, b) => arithmetic::remainder(a.eval(value), b.eval(value)),
            Atom::Min(a, b) => a.eval(value).min(b.eval(value)),
            Atom::Max(a, b) => a.eval(value).max(b.eval(value)),
        };
        let product = |term: &Term| term.atoms.iter().map(atom).fold(term.scale, i64::saturating_mul);
        self.terms().iter().map(product).fold(0, i64::saturating_add)
    }

    /// The value at `sizes` on the first rank, which has the largest shards.
    pub fn on_first_rank(&self, sizes: &[usize]) -> i128 {
        self.eval(&|var| if var.role == Role::Size { sizes[var.id] as i64 } else { 0 }).into()
    }

    /// Replaces, all at once, each variable for which `with` gives an expression.
    pub fn substitute(&self, with: &dyn Fn(&Var) -> Option<Expr>) -> Expr {
        if self.known().is_some() {
            return self.clone();
        }
        self.map_atoms(|atom| match atom {
            Atom::Var(var) => with(var).unwrap_or_else(|| Expr::atom(atom.clone())),
            Atom::Div(a, b) => a.substitute(with).div_floor(b.substitute(with)),
            Atom::Rem(a, b) => a.substitute(with).modulo(b.substitute(with)),
            Atom::Min(a, b) => a.substitute(with).at_most(b.substitute(with)),
            Atom::Max(a, b) => a.substitute(with).at_least(b.substitute(with)),
        })
    }

    /// Replaces variable `i` of `role` by `values[i]`.
    pub fn bind<T: Clone + Into<Expr>>(&self, role: Role, values: &[T]) -> Expr {
        self.substitute(&|var| values.get(var.id).filter(|_| var.role == role).cloned().map(Into::into))
    }

    /// Calls `visit` on every occurrence of a variable.
    pub fn for_each_var(&self, visit: &mut dyn FnMut(&Var)) {
        for atom in self.terms().iter().flat_map(|term| &term.atoms) {
            match atom {
                Atom::Var(var) => visit(var),
                Atom::Div(a, b) | Atom::Rem(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.for_each_var(visit);
                    b.for_each_var(visit);
                }
            }
        }
    }

    /// Whether any variable passes `test`.
    pub fn uses(&self, test: impl Fn(&Var) -> bool) -> bool {
        let mut found = false;
        self.for_each_var(&mut |var| found |= test(var));
        found
    }

    /// The constant by which the value grows with each step of `var`, if there is one.
    pub fn stride(&self, var: &Var) -> Option<i64> {
        let alone = [Atom::Var(*var)];
        let mut stride = 0;
        for term in self.terms() {
            if term.atoms == alone {
                stride = term.scale;
            } else if Expr::from(term.clone()).uses(|other| other == var) {
                return None;
            }
        }
        Some(stride)
    }

    /// The expression as text, with the variables named by `name`.
    pub fn render(&self, name: &dyn Fn(&Var) -> String) -> String {
        let group = |e: &Expr| match e.terms() {
            [term] if term.atoms.len() + usize::from(term.scale != 1) <= 1 => e.render(name),
            _ => format!("({})", e.render(name)),
        };
        let atom = |atom: &Atom| match atom {
            Atom::Var(var) => name(var),
            Atom::Div(a, b) => format!("({}/{})", group(a), group(b)),
            Atom::Rem(a, b) => format!("({}%{})", group(a), group(b)),
            Atom::Min(a, b) => format!("min({}, {})", a.render(name), b.render(name)),
            Atom::Max(a, b) => format!("max({}, {})", a.render(name), b.render(name)),
        };
        let mut terms: Vec<_> = self.terms().iter().collect();
        terms.sort_by_key(|term| (term.scale < 0, term.atoms.is_empty()));
        let mut text = String::new();
        for term in terms {
            text += match (text.is_empty(), term.scale < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let scale = term.scale.unsigned_abs();
            let shown = (scale != 1 || term.atoms.is_empty()).then(|| scale.to_string());
            text += &shown.into_iter().chain(term.atoms.iter().map(atom)).collect::<Vec<_>>().join("*");
        }
        if text.is_empty() { "0".into() } else { text }
    }

    fn atom(atom: Atom) -> Expr {
        Term { atoms: vec![atom], scale: 1 }.into()
    }

    fn map_atoms(&self, map: impl Fn(&Atom) -> Expr) -> Expr {
        let product = |term: &Term| term.atoms.iter().fold(Expr::from(term.scale), |e, atom| e * map(atom));
        self.terms().iter().map(product).sum()
    }
}

impl From<Term> for Expr {
    fn from(term: Term) -> Self {
        if term.scale == 0 { Expr::default() } else { Expr(Arc::new([term])) }
    }
}

impl From<i64> for Expr {
    fn from(scale: i64) -> Self {
        Term { atoms: Vec::new(), scale }.into()
    }
}

impl From<i32> for Expr {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Expr {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

/// A variable with only one possible value becomes that constant.
impl From<Var> for Expr {
    fn from(var: Var) -> Self {
        if var.min == var.max { var.min.into() } else { Expr::atom(Atom::Var(var)) }
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

impl fmt::Display for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Size => write!(f, "u{}", self.id),
            Role::Coord => write!(f, "c{}", self.id),
            Role::Index => write!(f, "i{}", self.id),
            Role::Sender => f.write_str("sender"),
            Role::Receiver => f.write_str("receiver"),
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Var::to_string))
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
