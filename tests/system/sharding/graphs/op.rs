//! The ops of random graphs: as tensors, and element by element as a reference.

use shardstep::{
    DType, Dim, Tensor,
    ndarray::{ArrayD, Dimension, indices},
};

use super::tape::{Number, Tape};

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
    /// Multiplies by a number from -2 to 2, which follows from the element's position and from this number.
    Weigh(usize),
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
    /// The `len` positions from `start`.
    Narrow {
        dim: usize,
        start: usize,
        len: usize,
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
        let positions = |dim: usize| {
            Tensor::arange(shape[dim]).reshape(spliced(
                &vec![Dim::from(1); shape.len()],
                dim,
                1,
                &[shape[dim]],
            ))
        };
        match *self {
            Op::Affine => 1 - x * 2,
            Op::Abs => x.abs(),
            Op::Clamp => x.clamp(-3, 3),
            Op::AddPosition(dim) => x + positions(dim).cast(x.dtype()),
            Op::Weigh(first) => {
                let first = Tensor::full((), first, DType::I64);
                let key = (0..shape.len()).fold(first, |key, dim| key + positions(dim) * (dim + 1));
                x * (key - key / 5 * 5 - 2).cast(x.dtype())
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
            Op::Narrow { dim, start, len } => x.narrow(dim as isize, start, len),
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
            Op::Narrow { dim, len, .. } => spliced(x, dim, 1, &[len]),
            Op::Pad(dim, before) => spliced(x, dim, 1, &[before + x[dim] + 1]),
            Op::Prefix(dim) => spliced(x, dim, 1, &y[..1]),
            Op::Cat(dim) => spliced(x, dim, 1, &[x[dim] + y[dim]]),
            Op::Sum(dim) | Op::Max(dim, _) | Op::Min(dim, _) | Op::Argmax(dim) => spliced(x, dim, 1, &[]),
            Op::Einsum([ref left, ref right, ref out]) => pick(out, &[left, right], &[x, y]),
            Op::Take(dim) => spliced(x, dim, 1, y),
            _ => x.to_vec(),
        }
    }

    pub fn reference(&self, operands: &[ArrayD<Number>], tape: &Tape) -> ArrayD<Number> {
        let shape = self.shape(&operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>());
        let operands @ [x, y, _] = [0, 1, 2].map(|at: usize| &operands[at.min(operands.len() - 1)]);
        let numbers = match self {
            Op::Merge(_) | Op::Split(..) | Op::Regroup(_) => {
                ArrayD::from_shape_vec(shape, x.iter().copied().collect()).unwrap()
            }
            Op::Einsum(letters) => return einsum(letters, [x, y], shape, tape),
            _ => ArrayD::from_shape_fn(shape, |at| self.element(operands, at.slice(), tape)),
        };
        // An element that only moves is a new number too, as the gradient of each node may be rounded.
        numbers.mapv(|number| tape.affine(number, 1.0, 0.0))
    }

    fn element(&self, [x, y, z]: [&ArrayD<Number>; 3], at: &[usize], tape: &Tape) -> Number {
        let moved = |array: &ArrayD<Number>, dim, to| array[&*spliced(at, dim, 1, &[to])];
        let constant = |value: i32| tape.constant(value.into());
        let or_zero =
            |dim: usize, from| if from < x.shape()[dim] { moved(x, dim, from) } else { constant(0) };
        let line = |dim: usize| Vec::from_iter((0..x.shape()[dim]).map(|i| x[&*spliced(at, dim, 0, &[i])]));
        let index = |dim: usize, at: &[usize]| (y[at].value as usize).min(x.shape()[dim] - 1);
        let other = || y.broadcast(x.shape()).unwrap()[at];
        match *self {
            Op::Affine => tape.affine(x[at], -2.0, 1.0),
            Op::Abs => tape.affine(x[at], (x[at].value as i64).signum() as f64, 0.0),
            Op::Clamp => tape.least(&[tape.greatest(&[x[at], constant(-3)]), constant(3)]),
            Op::AddPosition(dim) => tape.affine(x[at], 1.0, at[dim] as f64),
            Op::Weigh(first) => {
                let key = first + at.iter().zip(1..).map(|(position, step)| position * step).sum::<usize>();
                tape.affine(x[at], (key % 5) as f64 - 2.0, 0.0)
            }
            Op::Add => tape.sum(&[x[at], other()]),
            Op::Subtract => tape.sum(&[x[at], tape.affine(other(), -1.0, 0.0)]),
            Op::Multiply => tape.sum_of_products(&[[x[at], other()]]),
            Op::Maximum => tape.greatest(&[x[at], other()]),
            Op::Pick if x[at].value < other().value => x[at],
            Op::Pick => tape.affine(other(), -1.0, 0.0),
            Op::Transpose(a, b) => x[&*swapped(at, a, b)],
            Op::Repeat(dim, _) => x[&*spliced(at, dim, 1, &[])],
            Op::Slice { dim, start, step } => moved(x, dim, start + at[dim] * step),
            Op::Narrow { dim, start, .. } => moved(x, dim, start + at[dim]),
            Op::Shift(dim, by) => or_zero(dim, at[dim].wrapping_add_signed(-by)),
            Op::Pad(dim, before) => or_zero(dim, at[dim].wrapping_sub(before)),
            Op::Cat(dim) if at[dim] >= x.shape()[dim] => moved(y, dim, at[dim] - x.shape()[dim]),
            Op::Update(dim, start) if (start..start + y.shape()[dim]).contains(&at[dim]) => {
                moved(y, dim, at[dim] - start)
            }
            Op::Sum(dim) => tape.sum(&line(dim)),
            Op::Max(dim, least) => tape.greatest(&[tape.greatest(&line(dim)), constant(least)]),
            Op::Min(dim, most) => tape.least(&[tape.least(&line(dim)), constant(most)]),
            Op::Argmax(dim) => {
                let line = line(dim);
                constant(line.iter().position(|a| line.iter().all(|b| a.value >= b.value)).unwrap() as i32)
            }
            Op::Cumsum(dim) => tape.sum(&Vec::from_iter((0..=at[dim]).map(|i| moved(x, dim, i)))),
            Op::Take(dim) => x[&*spliced(at, dim, y.ndim(), &[index(dim, &at[dim..dim + y.ndim()])])],
            Op::IndexAdd(dim) => {
                let added = (0..y.len()).filter(|&j| index(dim, &[j]) == at[dim]);
                tape.sum(&Vec::from_iter(added.map(|j| moved(z, dim, j)).chain([x[at]])))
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

fn einsum(
    [left, right, out]: &[String; 3],
    [x, y]: [&ArrayD<Number>; 2],
    shape: Vec<usize>,
    tape: &Tape,
) -> ArrayD<Number> {
    let summed: String = left.chars().filter(|&letter| !out.contains(letter)).collect();
    // For each position along `letters`, how far it lies into each operand in row-major order.
    let offsets = |letters: &str| {
        let offset = |own: &str, shape: &[usize], at: &[usize]| {
            let position = |letter| letters.find(letter).map_or(0, |dim| at[dim]);
            own.chars().zip(shape).fold(0, |offset, (letter, size)| offset * size + position(letter))
        };
        let positions = indices(pick(letters, &[left, right], &[x.shape(), y.shape()])).into_iter();
        Vec::from_iter(
            positions.map(|at| (offset(left, x.shape(), at.slice()), offset(right, y.shape(), at.slice()))),
        )
    };
    let (terms, [x, y]) = (offsets(&summed), [x, y].map(|operand| Vec::from_iter(operand.iter().copied())));
    let element = |(i, j): (usize, usize)| {
        tape.sum_of_products(&Vec::from_iter(terms.iter().map(|(k, l)| [x[i + k], y[j + l]])))
    };
    ArrayD::from_shape_vec(shape, offsets(out).into_iter().map(element).collect()).unwrap()
}
