//! Sizes that change from call to call.

use std::ops::{Bound, RangeBounds};

use shardstep_sharding::{Expr, Role, SizeRange, Var};

use crate::error::{Error, Result};

/// A named size that may change from call to call without a new compilation.
///
/// Buffers have room for the end of its range, and the work done follows its value. A size that any
/// buffer depends on therefore needs a range with an end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Size(pub(crate) Symbol);

impl Size {
    /// A size with values in `range`, such as `0..=4096` or `1..`. It can be at most `i32::MAX`.
    pub fn new(name: impl Into<String>, range: impl RangeBounds<usize>) -> Self {
        let min = match range.start_bound() {
            Bound::Included(&min) => min,
            Bound::Excluded(below) => below.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let (min, max) = match range.end_bound() {
            Bound::Included(&max) => (min, Some(max)),
            Bound::Excluded(0) => (min.max(1), Some(0)),
            Bound::Excluded(above) => (min, Some(above - 1)),
            Bound::Unbounded => (min, None),
        };
        Size(Symbol { name: name.into(), min, max, hint: None, is_from_data: false })
    }

    /// The usual value, which plans are chosen for. It never changes a result.
    #[must_use]
    pub fn hint(mut self, value: usize) -> Self {
        self.0.hint = Some(value);
        self
    }
}

/// An unbacked size. Expressions name it by its position, as a variable of role `Size`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Symbol {
    pub name: String,
    pub min: usize,
    /// Without a bound, the variable's range ends at [`Symbol::UNBOUNDED`], and no buffer may depend on it.
    pub max: Option<usize>,
    pub hint: Option<usize>,
    /// Whether an [`Op::SetSize`](super::Op::SetSize) gives its value. Such sizes follow those that the caller gives.
    pub is_from_data: bool,
}

impl Symbol {
    pub const UNBOUNDED: usize = i32::MAX as usize;

    /// The expression for this symbol, if it is a graph's symbol number `id`.
    pub fn expr(&self, id: usize) -> Expr {
        Var { role: Role::Size, id, min: self.min as i64, max: self.greatest() as i64 }.into()
    }

    pub fn range(&self) -> SizeRange {
        SizeRange { min: self.min, max: self.max, hint: self.hint, is_divisible: !self.is_from_data }
    }

    /// The value in its range that is nearest to `value`.
    pub fn nearest(&self, value: i64) -> i64 {
        value.clamp(self.min as i64, self.greatest() as i64)
    }

    pub fn greatest(&self) -> usize {
        self.max.unwrap_or(Symbol::UNBOUNDED)
    }

    pub fn check(&self) -> Result {
        let problem = if self.min.max(self.greatest()) > Symbol::UNBOUNDED {
            format!("goes beyond the limit of {}", Symbol::UNBOUNDED)
        } else if self.min > self.greatest() {
            "is empty".into()
        } else if let Some(hint) = self.hint.filter(|hint| !(self.min..=self.greatest()).contains(hint)) {
            format!("does not hold its hint, {hint}")
        } else {
            return Ok(());
        };
        Err(Error::new(format!("the range of the size `{}` {problem}", self.name)))
    }
}

/// Whether `size` depends on the data.
pub(crate) fn is_from_data(size: &Expr, symbols: &[Symbol]) -> bool {
    size.uses(|var| var.role == Role::Size && symbols.get(var.id).is_some_and(|symbol| symbol.is_from_data))
}

/// A size as text, with the names of `symbols`.
pub(crate) fn show(size: &Expr, symbols: &[Symbol]) -> String {
    size.render(&|var| match (var.role, symbols.get(var.id)) {
        (Role::Size, Some(symbol)) => symbol.name.clone(),
        (Role::Coord, _) => format!("coordinate{}", var.id),
        _ => var.to_string(),
    })
}

/// Whether `expr` is a multiple of `count`, whatever its variables are.
pub(crate) fn is_multiple(expr: &Expr, count: usize) -> bool {
    expr.terms().iter().all(|term| term.scale % count as i64 == 0)
}
