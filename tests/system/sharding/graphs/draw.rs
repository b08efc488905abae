//! Draws random graphs in which every result is exact, in whatever order it is summed.

use fastrand::Rng;
use shardstep::DType;

use super::op::{Op, spliced};

/// A size, as its least value, its greatest, and its value at a far point that tells expressions apart.
pub type Extent = [usize; 3];

/// The unbacked sizes.
pub const SIZES: [Extent; 2] = [[0, 5, 1002], [1, 6, 10008]];
/// The magnitude of inputs, and of what `Op::Clamp` leaves.
pub const SMALL: i32 = 3;
const MOST_DIMS: usize = 4;
const MOST_ELEMENTS: usize = 600;

#[derive(Clone, Debug)]
pub struct Node {
    /// `None` for an input.
    pub op: Option<Op>,
    pub operands: Vec<usize>,
    pub shape: Vec<Extent>,
    /// No element, and no part of a sum that leads to one, is further from zero.
    magnitude: usize,
}

/// Its values are numbered: first the nodes, and then, if there is a loss, the gradient of each source.
#[derive(Clone, Debug)]
pub struct Graph {
    pub dtype: DType,
    /// The type holds all whole numbers up to this.
    pub limit: usize,
    pub nodes: Vec<Node>,
    /// The loss is the sum of all elements that these ops make of these nodes.
    pub scored: Vec<(usize, Op)>,
    /// The nodes that the loss is differentiated by: all inputs, and then some intermediates.
    pub sources: Vec<usize>,
    pub results: Vec<usize>,
    /// For each input, the value that it has after a call.
    pub updates: Vec<usize>,
}

pub fn draw(ops: usize, axes: &[String], rng: &mut Rng) -> Graph {
    let types = [
        (DType::F32, 24),
        (DType::F64, 24),
        (DType::BF16, 8),
        (DType::F16, 11),
        (DType::I32, 24),
        (DType::I64, 24),
    ];
    let (dtype, exact_bits) = types[rng.usize(..types.len() + 3) % types.len()];
    let mut draft = Draft { nodes: Vec::new(), axes, limit: 1 << exact_bits, rng };
    let first: Vec<_> = (0..draft.rng.usize(2..=3)).map(|_| draft.extent()).collect();
    draft.input(first);
    while draft.nodes.iter().filter(|node| node.op.is_some()).count() < ops {
        let before = draft.nodes.len();
        if draft.grow().is_none() {
            draft.nodes.truncate(before);
        }
    }
    let Draft { nodes, limit, rng, .. } = draft;
    let is_unused = |id| nodes.iter().all(|node| !node.operands.contains(&id));
    let mut results: Vec<_> = (0..nodes.len()).filter(|&id| is_unused(id) || rng.u8(..8) == 0).collect();
    let inputs: Vec<_> = (0..nodes.len()).filter(|&id| nodes[id].op.is_none()).collect();
    let update = |&input: &usize| {
        let alike: Vec<_> = (0..nodes.len()).filter(|&id| nodes[id].shape == nodes[input].shape).collect();
        alike[rng.usize(..alike.len())]
    };
    let (mut updates, mut scored): (Vec<_>, _) = (inputs.iter().map(update).collect(), Vec::new());
    let mut sources = inputs.clone();
    // A backward pass changes what the forward pass stores, so some graphs of floats go without.
    if dtype.is_float() && rng.u8(..8) > 0 {
        let score = |&id: &usize| (id, if rng.u8(..4) == 0 { Op::Affine } else { Op::Weigh(rng.usize(..5)) });
        scored.extend(results.iter().map(score));
        results.retain(|_| rng.u8(..4) > 0);
        for (gradient, update) in (nodes.len()..).zip(&mut updates) {
            if rng.u8(..4) == 0 { *update = gradient } else { results.push(gradient) }
        }
        let is_intermediate = |&id: &usize| nodes[id].op.is_some() && !may_be_view(&nodes, id);
        sources.extend((0..nodes.len()).filter(is_intermediate).filter(|_| rng.u8(..3) == 0));
        results.extend(nodes.len() + inputs.len()..nodes.len() + sources.len());
    }
    Graph { dtype, limit, nodes, scored, sources, results, updates }
}

/// Whether `grad` might refuse the node as a transpose or a broadcast. A slice of everything is its operand.
fn may_be_view(nodes: &[Node], id: usize) -> bool {
    match nodes[id].op {
        Some(Op::Transpose(..) | Op::Repeat(..) | Op::Merge(_) | Op::Split(..) | Op::Regroup(_)) => true,
        Some(
            Op::Slice { .. }
            | Op::Narrow { .. }
            | Op::Prefix(_)
            | Op::Shift(..)
            | Op::Cat(_)
            | Op::Update(..),
        ) => nodes[id].operands.iter().any(|&operand| may_be_view(nodes, operand)),
        _ => false,
    }
}

fn is_fixed(extent: Extent) -> bool {
    extent[0] == extent[2]
}

fn fits(shape: &[Extent]) -> bool {
    shape.len() <= MOST_DIMS
        && shape.iter().map(|extent| extent[1].max(1)).product::<usize>() <= MOST_ELEMENTS
}

/// A graph being drawn. Its methods give `None` where the dice ask for something impossible.
struct Draft<'a> {
    nodes: Vec<Node>,
    axes: &'a [String],
    limit: usize,
    rng: &'a mut Rng,
}

impl Draft<'_> {
    fn extent(&mut self) -> Extent {
        match self.rng.usize(..40) {
            0 => [0; 3],
            1..12 => SIZES[self.rng.usize(..SIZES.len())],
            _ => [self.rng.usize(1..=8); 3],
        }
    }

    fn input(&mut self, shape: Vec<Extent>) -> Option<usize> {
        let is_plain = shape.iter().all(|extent| is_fixed(*extent) || SIZES.contains(extent));
        (is_plain && fits(&shape)).then(|| {
            self.nodes.push(Node { op: None, operands: Vec::new(), shape, magnitude: SMALL as usize });
            self.nodes.len() - 1
        })
    }

    /// A node of `shape`, which is more often an old one than a new input.
    fn shaped(&mut self, shape: Vec<Extent>) -> Option<usize> {
        let old: Vec<_> = (0..self.nodes.len()).filter(|&id| self.nodes[id].shape == shape).collect();
        self.rng.choice(old).filter(|_| self.rng.u8(..3) > 0).or_else(|| self.input(shape))
    }

    fn grow(&mut self) -> Option<()> {
        let count = self.nodes.len();
        let x = if self.rng.bool() { count - 1 } else { self.rng.usize(..count) };
        let shape = self.nodes[x].shape.clone();
        let (op, others) = match self.rng.u8(..25) {
            0..4 => self.elementwise(&shape)?,
            4..8 => self.product(&shape)?,
            8..12 => self.indexing(&shape)?,
            12 => return self.layer(x, &shape),
            13 => return self.pieces(x, &shape),
            14..17 => return self.repeat(x).map(drop),
            _ => (self.unary(x, &shape)?, Vec::new()),
        };
        self.push(op, [vec![x], others].concat()).map(drop)
    }

    /// Computes `x` once more in the same way, and often its operands too.
    fn repeat(&mut self, x: usize) -> Option<usize> {
        let mut twin = self.nodes[x].clone();
        twin.op.as_ref()?;
        for operand in &mut twin.operands {
            *operand = self.rng.bool().then(|| self.repeat(*operand)).flatten().unwrap_or(*operand);
        }
        self.nodes.push(twin);
        Some(self.nodes.len() - 1)
    }

    /// A matrix product, and then a bias, a residual or both. Its widths are often those that libraries like.
    fn layer(&mut self, mut x: usize, shape: &[Extent]) -> Option<()> {
        let rows = &shape[..shape.len().checked_sub(1)?];
        let [aligned, width] = [(); 2]
            .map(|()| if self.rng.u8(..6) == 0 { self.extent() } else { [8 * self.rng.usize(1..=2); 3] });
        if self.rng.bool() {
            x = self.shaped([rows, &[aligned]].concat())?;
        }
        let (inner, letters) = (self.nodes[x].shape[rows.len()], &"abc"[..rows.len()]);
        let (right, matrix) = if self.rng.bool() { ("kz", [inner, width]) } else { ("zk", [width, inner]) };
        let product = Op::Einsum([format!("{letters}k"), right.into(), format!("{letters}z")]);
        let matrix = self.shaped(matrix.into())?;
        let mut sum = self.push(product, vec![x, matrix])?;
        for &is_bias in
            self.rng.choice([&[true, false][..], &[true, false], &[false, true], &[true], &[false]])?
        {
            let term = self.shaped(self.nodes[sum].shape[if is_bias { rows.len() } else { 0 }..].to_vec())?;
            let operands = if self.rng.bool() && !is_bias { vec![term, sum] } else { vec![sum, term] };
            sum = self.push(Op::Add, operands)?;
        }
        Some(())
    }

    /// Slices of `x` in any order. Most are neighbours, but some overlap or leave gaps, and some are multiplied.
    fn pieces(&mut self, x: usize, shape: &[Extent]) -> Option<()> {
        let (dim, count) = (self.rng.choice(0..shape.len())?, self.rng.usize(2..=3));
        let (room, mut pieces) = (shape[dim][0], Vec::new());
        if room < count {
            return None;
        }
        for piece in 0..count {
            let (start, end) = (piece * room / count, (piece + 1) * room / count);
            let start = if self.rng.u8(..5) == 0 { self.rng.usize(..=end) } else { start };
            pieces.push(Op::Narrow { dim, start, len: end - start });
        }
        self.rng.shuffle(&mut pieces);
        let pieces: Vec<_> = pieces.into_iter().map(|op| self.push(op, vec![x])).collect::<Option<_>>()?;
        if self.nodes[pieces[0]].shape == self.nodes[pieces[1]].shape && self.rng.bool() {
            self.push(Op::Multiply, pieces[..2].to_vec())?;
        }
        Some(())
    }

    fn unary(&mut self, x: usize, shape: &[Extent]) -> Option<Op> {
        let (dim, other) = (self.rng.choice(0..shape.len())?, self.rng.usize(..shape.len()));
        let (extent, has_next) = (shape[dim], dim + 1 < shape.len());
        let (magnitude, size) = (self.nodes[x].magnitude as i32, self.rng.usize(1..=3));
        let axis = self.rng.choice(self.axes)?.clone();
        Some(match self.rng.u8(..20) {
            0 => Op::Affine,
            1 => Op::Abs,
            2 => Op::AddPosition(dim),
            3 => Op::Transpose(dim, other),
            4 if has_next => Op::Merge(dim),
            5 if extent.iter().all(|value| value % size == 0) => Op::Split(dim, size),
            6 if has_next => Op::Regroup(dim),
            7 => Op::Repeat(dim, size),
            8 => Op::Slice {
                dim,
                start: self.rng.usize(..=extent[0] / 2),
                step: if is_fixed(extent) { size } else { 1 },
            },
            9 | 10 => Op::Sum(dim),
            11 => Op::Max(dim, -magnitude),
            12 => Op::Min(dim, magnitude),
            13 if extent[0] > 0 => Op::Argmax(dim),
            14 => Op::Cumsum(dim),
            15 | 16 => Op::Shard(dim, axis),
            17 => Op::Replicate(axis),
            18 => Op::Shift(dim, self.rng.isize(-3..=3)),
            19 => Op::Pad(dim, size),
            _ => return None,
        })
    }

    fn elementwise(&mut self, shape: &[Extent]) -> Option<(Op, Vec<usize>)> {
        let op = self.rng.choice([Op::Add, Op::Subtract, Op::Multiply, Op::Maximum, Op::Pick])?;
        let dropped = if self.rng.bool() { 0 } else { self.rng.usize(..=shape.len()) };
        let other =
            shape[dropped..].iter().map(|&extent| if self.rng.u8(..6) == 0 { [1; 3] } else { extent });
        let other = other.collect();
        Some((op, vec![self.shaped(other)?]))
    }

    /// Each dimension of `shape` is a batch, is summed, or is the left operand's alone.
    fn product(&mut self, shape: &[Extent]) -> Option<(Op, Vec<usize>)> {
        let left: Vec<_> = ('a'..).zip(shape.iter().copied()).collect();
        let (mut right, mut out) = (vec![('z', self.extent())], vec!['z']);
        for &(letter, extent) in &left {
            let (is_shared, is_kept) = [(true, true), (true, false), (false, true)][self.rng.usize(..3)];
            right.extend(is_shared.then_some((letter, extent)));
            out.extend(is_kept.then_some(letter));
        }
        self.rng.shuffle(&mut right);
        self.rng.shuffle(&mut out);
        let (right, other): (String, Vec<_>) = right.into_iter().unzip();
        let letters = [left.iter().map(|dim| dim.0).collect(), right, out.into_iter().collect()];
        Some((Op::Einsum(letters), vec![self.shaped(other)?]))
    }

    fn indexing(&mut self, shape: &[Extent]) -> Option<(Op, Vec<usize>)> {
        let (dim, len) = (self.rng.choice(0..shape.len())?, self.extent());
        let (part, room) = (spliced(shape, dim, 1, &[len]), shape[dim][0].checked_sub(len[1]));
        let (any, has_elements) = (self.rng.usize(..self.nodes.len()), shape[dim][0] > 0);
        Some(match self.rng.u8(..7) {
            0 => (Op::Cat(dim), vec![self.shaped(part)?]),
            1 | 2 => (Op::Update(dim, self.rng.usize(..=room?)), vec![self.shaped(part)?]),
            3 if room.is_some() => (Op::Prefix(dim), vec![self.shaped(vec![len])?]),
            4 if has_elements => (Op::Take(dim), vec![any]),
            5 if has_elements => (Op::IndexAdd(dim), vec![self.shaped(vec![len])?, self.shaped(part)?]),
            _ => return None,
        })
    }

    /// Adds the op, or, if its result might not be exact, clamps its first operand instead.
    fn push(&mut self, op: Op, operands: Vec<usize>) -> Option<usize> {
        let [least, greatest, far] = [0, 1, 2].map(|point| {
            let at_point = |&id: &usize| self.nodes[id].shape.iter().map(|extent| extent[point]).collect();
            let shapes: Vec<Vec<_>> = operands.iter().map(at_point).collect();
            op.shape(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())
        });
        let shape: Vec<_> = (0..far.len()).map(|dim| [least[dim], greatest[dim], far[dim]]).collect();
        let magnitude = self.magnitude(&op, &operands);
        if magnitude > self.limit {
            return self.push(Op::Clamp, vec![operands[0]]);
        }
        fits(&shape).then(|| {
            self.nodes.push(Node { op: Some(op), operands, shape, magnitude });
            self.nodes.len() - 1
        })
    }

    fn magnitude(&self, op: &Op, operands: &[usize]) -> usize {
        let (first, last) = (&self.nodes[operands[0]], &self.nodes[operands[operands.len() - 1]]);
        let (x, y, len) = (first.magnitude, last.magnitude, |dim: usize| first.shape[dim][1]);
        match *op {
            Op::Affine => 2 * x + 1,
            Op::Clamp => SMALL as usize,
            Op::AddPosition(dim) => x + len(dim),
            Op::Add | Op::Subtract => x + y,
            Op::Multiply => x * y,
            Op::Sum(dim) | Op::Cumsum(dim) => x * len(dim),
            Op::Argmax(dim) => len(dim),
            Op::Einsum([ref left, _, ref out]) => {
                let summed = left.char_indices().filter(|&(_, letter)| !out.contains(letter));
                x * y * summed.map(|(dim, _)| len(dim)).product::<usize>()
            }
            Op::IndexAdd(dim) => x + y * last.shape[dim][1],
            _ => x.max(y),
        }
    }
}
