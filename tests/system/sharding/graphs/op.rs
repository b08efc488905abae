//! The ops of random graphs: as tensors, and element by element as a reference.

use shardstep::{
    DType, Dim, Tensor,
    ndarray::{ArrayD, Dimension},
};

/// An op on `x` and perhaps `y` and `z`, which keeps whole numbers whole. A lone number is a dimension of `x`.
#[derive(Clone, Debug)]
pub enum Op {
    /// `1 - 2x`.
    Affine,
    Abs,
    /// To the range from -3 to 3.
    Clamp,
    /// Adds each element's position.
    AddPosition(usize),
    Add,
    Subtract,
    Multiply,
    Maximum,
    /// `x` where it is less than `y`, and otherwise `-y`.
    Pick,
    Transpose(usize, usize),
    /// Joins the dimension with the next.
    Merge(usize),
    /// Makes two dimensions of one, of which the first has this size.
    Split(usize, usize),
    /// Reshapes so that the dimension and the next swap their sizes.
    Regroup(usize),
    /// Inserts a dimension of this size.
    Repeat(usize, usize),
    Shift(usize, isize),
    /// Adds this many zeros before the dimension, and one after it.
    Pad(usize, usize),
    /// Every `step`-th position from `start`.
    Slice {
        dim: usize,
        start: usize,
        step: usize,
    },
    /// As many positions as the first dimension of `y` has.
    Prefix(usize),
    Cat(usize),
    /// Writes `y` from this position.
    Update(usize, usize),
    Sum(usize),
    /// The greatest of the elements and this number.
    Max(usize, i32),
    /// The least of the elements and this number.
    Min(usize, i32),
    Argmax(usize),
    Cumsum(usize),
    /// The letters of `x`, of `y` and of the result.
    Einsum([String; 3]),
    /// At the indices `y`, clamped to the dimension.
    Take(usize),
    /// Adds `z` at the indices `y`, clamped to the dimension.
    IndexAdd(usize),
    Shard(usize, String),
    Replicate(String),
}

/// `items`, with `new` in the place of the `count` from `at`.
pub fn spliced<T: Clone>(items: &[T], at: usize, count: usize, new: &[T]) -> Vec<T> {
    [&items[..at], new, &items[at + count..]].concat()
}

impl Op {
    pub fn trace(&self, operands: &[Tensor]) -> Tensor {
        let [x, y, z] = [0, 1, 2].map(|at: usize| operands[at.min(operands.len() - 1)]);
        let shape = x.shape();
        let indices = |dim: usize| y.cast(DType::I64).clamp(0, shape[dim] - 1);
        match *self {
            Op::Affine => 1 - x * 2,
            Op::Abs => x.abs(),
            Op::Clamp => x.clamp(-3, 3),
            Op::AddPosition(dim) => {
                let column = spliced(&vec![Dim::from(1); shape.len()], dim, 1, &[shape[dim]]);
                x + Tensor::arange(shape[dim]).reshape(column).cast(x.dtype())
            }
            Op::Add => x + y,
            Op::Subtract => x - y,
            Op::Multiply => x * y,
            Op::Maximum => x.maximum(y),
            Op::Pick => x.lt(y).select(x, -y),
            Op::Transpose(a, b) => x.transpose(a as isize, b as isize),
            Op::Merge(dim) => x.reshape(spliced(&shape, dim, 2, &[shape[dim] * shape[dim + 1]])),
            Op::Split(dim, size) => x.reshape(spliced(&shape, dim, 1, &[size.into(), shape[dim] / size])),
            Op::Regroup(dim) => x.reshape(spliced(&shape, dim, 2, &[shape[dim + 1], shape[dim]])),
            Op::Repeat(dim, size) => {
                x.unsqueeze(dim as isize).broadcast(spliced(&shape, dim, 0, &[size.into()]))
            }
            Op::Slice { dim, start, step } => x.slice(dim as isize, start, shape[dim], step),
            Op::Shift(dim, by) => x.shift(dim as isize, by),
            Op::Pad(dim, before) => x.pad(dim as isize, before, 1),
            Op::Prefix(dim) => x.narrow(dim as isize, 0, y.dim(0)),
            Op::Cat(dim) => Tensor::cat([x, y], dim as isize),
            Op::Update(dim, start) => x.update(dim as isize, start, y),
            Op::Sum(dim) => x.sum(dim as isize),
            Op::Max(dim, least) => x.max(dim as isize).maximum(least),
            Op::Min(dim, most) => x.min(dim as isize).minimum(most),
            Op::Argmax(dim) => x.argmax(dim as isize).cast(x.dtype()),
            Op::Cumsum(dim) => x.cumsum(dim as isize),
            Op::Einsum([ref left, ref right, ref out]) => {
                Tensor::einsum(&format!("{left},{right}->{out}"), x, y)
            }
            Op::Take(dim) => x.take(dim as isize, indices(dim)),
            Op::IndexAdd(dim) => x.index_add(dim as isize, indices(dim), z),
            Op::Shard(dim, ref axis) => x.shard(dim as isize, axis),
            Op::Replicate(ref axis) => x.replicate(axis),
        }
    }

    /// The result's shape. The second operand of an elementwise op broadcasts to the first.
    pub fn shape(&self, operands: &[&[usize]]) -> Vec<usize> {
        let (x, y) = (operands[0], *operands.get(1).unwrap_or(&operands[0]));
        match *self {
            Op::Transpose(a, b) => swapped(x, a, b),
            Op::Merge(dim) => spliced(x, dim, 2, &[x[dim] * x[dim + 1]]),
            Op::Split(dim, size) => spliced(x, dim, 1, &[size, x[dim] / size]),
            Op::Regroup(dim) => swapped(x, dim, dim + 1),
            Op::Repeat(dim, size) => spliced(x, dim, 0, &[size]),
            Op::Slice { dim, start, step } => spliced(x, dim, 1, &[(x[dim] - start).div_ceil(step)]),
            Op::Pad(dim, before) => spliced(x, dim, 1, &[before + x[dim] + 1]),
            Op::Prefix(dim) => spliced(x, dim, 1, &y[..1]),
            Op::Cat(dim) => spliced(x, dim, 1, &[x[dim] + y[dim]]),
            Op::Sum(dim) | Op::Max(dim, _) | Op::Min(dim, _) | Op::Argmax(dim) => spliced(x, dim, 1, &[]),
            Op::Einsum([ref left, ref right, ref out]) => pick(out, &[left, right], &[x, y]),
            Op::Take(dim) => spliced(x, dim, 1, y),
            _ => x.to_vec(),
        }
    }

    pub fn reference(&self, operands: &[&ArrayD<f64>]) -> ArrayD<f64> {
        let shape = self.shape(&operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>());
        if matches!(self, Op::Merge(_) | Op::Split(..) | Op::Regroup(_)) {
            return ArrayD::from_shape_vec(shape, operands[0].iter().copied().collect()).unwrap();
        }
        let operands = [0, 1, 2].map(|at: usize| operands[at.min(operands.len() - 1)]);
        ArrayD::from_shape_fn(shape, |at| self.element(operands, at.slice()))
    }

    fn element(&self, [x, y, z]: [&ArrayD<f64>; 3], at: &[usize]) -> f64 {
        let moved = |array: &ArrayD<f64>, dim, to| array[&*spliced(at, dim, 1, &[to])];
        let or_zero = |dim: usize, from| if from < x.shape()[dim] { moved(x, dim, from) } else { 0.0 };
        let line = |dim: usize| (0..x.shape()[dim]).map(move |i| x[&*spliced(at, dim, 0, &[i])]);
        let index = |dim: usize, at: &[usize]| (y[at] as usize).min(x.shape()[dim] - 1);
        let other = || y.broadcast(x.shape()).unwrap()[at];
        match *self {
            Op::Affine => 1.0 - 2.0 * x[at],
            Op::Abs => x[at].abs(),
            Op::Clamp => x[at].clamp(-3.0, 3.0),
            Op::AddPosition(dim) => x[at] + at[dim] as f64,
            Op::Add => x[at] + other(),
            Op::Subtract => x[at] - other(),
            Op::Multiply => x[at] * other(),
            Op::Maximum => x[at].max(other()),
            Op::Pick if x[at] < other() => x[at],
            Op::Pick => -other(),
            Op::Transpose(a, b) => x[&*swapped(at, a, b)],
            Op::Repeat(dim, _) => x[&*spliced(at, dim, 1, &[])],
            Op::Slice { dim, start, step } => moved(x, dim, start + at[dim] * step),
            Op::Shift(dim, by) => or_zero(dim, at[dim].wrapping_add_signed(-by)),
            Op::Pad(dim, before) => or_zero(dim, at[dim].wrapping_sub(before)),
            Op::Cat(dim) if at[dim] >= x.shape()[dim] => moved(y, dim, at[dim] - x.shape()[dim]),
            Op::Update(dim, start) if (start..start + y.shape()[dim]).contains(&at[dim]) => {
                moved(y, dim, at[dim] - start)
            }
            Op::Sum(dim) => line(dim).sum(),
            Op::Max(dim, least) => line(dim).fold(least.into(), f64::max),
            Op::Min(dim, most) => line(dim).fold(most.into(), f64::min),
            Op::Argmax(dim) => line(dim).position(|a| line(dim).all(|b| a >= b)).unwrap() as f64,
            Op::Cumsum(dim) => (0..=at[dim]).map(|i| moved(x, dim, i)).sum(),
            Op::Einsum(ref letters) => sum_of_products(letters, x, y, at),
            Op::Take(dim) => x[&*spliced(at, dim, y.ndim(), &[index(dim, &at[dim..dim + y.ndim()])])],
            Op::IndexAdd(dim) => {
                let added = (0..y.len()).filter(|&j| index(dim, &[j]) == at[dim]);
                x[at] + added.map(|j| moved(z, dim, j)).sum::<f64>()
            }
            _ => x[at],
        }
    }
}

fn swapped(items: &[usize], a: usize, b: usize) -> Vec<usize> {
    let mut items = items.to_vec();
    items.swap(a, b);
    items
}

/// For each letter of `wanted`, the item that lies under that letter of `names`.
fn pick(wanted: &str, names: &[&str], items: &[&[usize]]) -> Vec<usize> {
    let (names, items) = (names.concat(), items.concat());
    wanted.chars().map(|letter| items[names.find(letter).unwrap()]).collect()
}

fn sum_of_products([left, right, out]: &[String; 3], x: &ArrayD<f64>, y: &ArrayD<f64>, at: &[usize]) -> f64 {
    let summed: String = left.chars().filter(|&letter| !out.contains(letter)).collect();
    let terms = ArrayD::from_shape_fn(pick(&summed, &[left], &[x.shape()]), |term| {
        let position = |letters| pick(letters, &[out, &summed], &[at, term.slice()]);
        x[&*position(left)] * y[&*position(right)]
    });
    terms.sum()
}
