//! Reverse-mode differentiation of single numbers, which knows nothing of tensors or of the engine's rules.

use std::cell::{Cell, RefCell};

/// A value, and its place on a tape.
#[derive(Clone, Copy, Debug)]
pub struct Number {
    pub value: f64,
    id: usize,
}

/// How each number follows from earlier ones.
#[derive(Default)]
pub struct Tape {
    numbers: Cell<usize>,
    /// A number, one that it is made from, and the slope between them.
    slopes: RefCell<Vec<(usize, usize, f64)>>,
}

/// The derivative of a loss by one number. It is a sum with a term for each path between them.
#[derive(Clone, Copy, Debug)]
pub struct Derivative {
    pub value: f64,
    /// How far rounding may move it. This is 0 where the type holds every partial sum.
    pub slack: f64,
    /// The sum of the terms' magnitudes.
    pub magnitude: f64,
    /// A power of two that divides all terms, or 0 if there is none, as when three elements share a maximum.
    grain: f64,
}

/// The derivatives by all numbers of a tape.
pub struct Derivatives(pub Vec<Derivative>);

impl Derivatives {
    pub fn by(&self, number: Number) -> Derivative {
        self.0[number.id]
    }
}

impl Tape {
    pub fn number(&self, value: f64, slopes: impl IntoIterator<Item = (Number, f64)>) -> Number {
        let id = self.numbers.replace(self.numbers.get() + 1);
        self.slopes.borrow_mut().extend(slopes.into_iter().map(|(from, slope)| (id, from.id, slope)));
        Number { value, id }
    }

    pub fn constant(&self, value: f64) -> Number {
        self.number(value, [])
    }

    /// `slope * x + offset`.
    pub fn affine(&self, x: Number, slope: f64, offset: f64) -> Number {
        self.number(slope * x.value + offset, [(x, slope)])
    }

    pub fn sum(&self, terms: &[Number]) -> Number {
        self.number(terms.iter().map(|term| term.value).sum(), terms.iter().map(|&term| (term, 1.0)))
    }

    pub fn sum_of_products(&self, pairs: &[[Number; 2]]) -> Number {
        let value = pairs.iter().map(|[x, y]| x.value * y.value).sum();
        self.number(value, pairs.iter().flat_map(|&[x, y]| [(x, y.value), (y, x.value)]))
    }

    pub fn greatest(&self, numbers: &[Number]) -> Number {
        self.best(numbers, numbers.iter().map(|number| number.value).fold(f64::NEG_INFINITY, f64::max))
    }

    pub fn least(&self, numbers: &[Number]) -> Number {
        self.best(numbers, numbers.iter().map(|number| number.value).fold(f64::INFINITY, f64::min))
    }

    /// Equal numbers share the slope.
    fn best(&self, numbers: &[Number], value: f64) -> Number {
        let ties: Vec<_> = numbers.iter().filter(|number| number.value == value).collect();
        self.number(value, ties.iter().map(|&&tie| (tie, 1.0 / ties.len() as f64)))
    }

    /// The derivatives of `loss`, for a type that holds all whole numbers up to `limit`.
    pub fn differentiate(&self, loss: Number, limit: f64) -> Derivatives {
        // Half floats are rounded a few times for each op, and wider ones for each term of a long sum.
        let rounding = (4.0 / limit).max(1e-5);
        let least_normal_f16 = 0.5f64.powi(14);
        let settled = |sum: Derivative| match sum.magnitude <= sum.grain * limit {
            true => sum,
            false => Derivative { slack: sum.slack + rounding * sum.magnitude.max(least_normal_f16), ..sum },
        };
        let mut sums =
            vec![Derivative { value: 0.0, slack: 0.0, magnitude: 0.0, grain: 1.0 }; self.numbers.get()];
        sums[loss.id] = Derivative { value: 1.0, magnitude: 1.0, ..sums[loss.id] };
        for &(id, from, slope) in self.slopes.borrow().iter().rev() {
            let (outer, sum, size) = (settled(sums[id]), &mut sums[from], slope.abs());
            if outer.magnitude * size > 0.0 {
                let grain = if size >= 1.0 { 1.0 } else { size * f64::from(size.log2().fract() == 0.0) };
                sum.value += slope * outer.value;
                sum.slack += size * outer.slack;
                sum.magnitude += size * outer.magnitude;
                sum.grain = sum.grain.min(grain * outer.grain);
            }
        }
        Derivatives(sums.into_iter().map(settled).collect())
    }
}
