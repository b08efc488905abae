//! The matmuls that fusion leaves whole: those that a library may run, and those in groups.

use shardstep_sharding::Expr;

use super::{strided::Strided, tiled::TiledMatmul};
use crate::{
    dtype::DType,
    ir::{
        graph::{op::Share, scalar::MapOp},
        kernel::{Axis, Def, Nest, Value},
        local::index_along,
    },
};

/// `out = lhs * rhs`, summed over the last `summed` dimensions of `shape`; zeros if those are empty.
/// Each operand has a stride for every dimension of `shape`, which is 0 where it lacks that dimension.
/// `out` has the type of the factors, or the one that they are widened to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matmul {
    pub shape: Vec<Expr>,
    pub summed: usize,
    pub lhs: Strided,
    pub rhs: Strided,
    /// A whole buffer, so a library may write the padding between an extent and its bound.
    pub out: Strided,
    /// One aligned row, which is added to each of the result.
    pub bias: Option<Strided>,
    /// What is added to the result after that. It lies as `out` does.
    pub addend: Option<Strided>,
    pub groups: Option<Box<Groups>>,
}

/// Makes a [`Matmul`] of `[rows, columns, depth]` one for each group, over the positions of `dim` from its start to its end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Groups {
    /// The rows or the depth.
    pub dim: usize,
    pub count: Expr,
    /// How far the two operands and the result move from one group to the next.
    pub steps: [usize; 3],
    pub starts: Strided,
    pub ends: Strided,
    /// How much of that dimension they usually cover.
    pub usual: Share,
    /// A load slot that looks up the rows of the left operand, if there is one.
    pub slots: Vec<Nest>,
}

impl Groups {
    /// The positions of the three dimensions in the shape.
    pub const ROWS: usize = 0;
    pub const COLUMNS: usize = 1;
    pub const DEPTH: usize = 2;
}

impl Matmul {
    pub fn new(shape: Vec<Expr>, summed: usize, [lhs, rhs, out]: [Strided; 3]) -> Self {
        Matmul { shape, summed, lhs, rhs, out, bias: None, addend: None, groups: None }
    }

    /// The part of its work that is usually done.
    pub fn usual_share(&self) -> f64 {
        self.groups.as_ref().map_or(1.0, |groups| groups.usual.fraction())
    }

    /// All that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = &Strided> {
        let lists = self.groups.iter().flat_map(|groups| [&groups.starts, &groups.ends]);
        [&self.lhs, &self.rhs].into_iter().chain(&self.bias).chain(&self.addend).chain(lists)
    }

    /// The same work as a nest, whose dot has the left operand for its vector. `dtype` is that of the result.
    pub fn as_nest(&self, dtype: DType) -> Nest {
        self.nest(dtype, |outer, axes| {
            let [matrix, vector] = [&self.rhs, &self.lhs].map(|tensor| tensor.at(&[outer, &axes].concat()));
            Def::Dot { axes, matrix, vector }
        })
    }

    /// The nest that adds to the product and stores it. `product` gets the loops of the result, and the summed ones.
    pub fn nest(&self, dtype: DType, product: impl FnOnce(&[Axis], Vec<Axis>) -> Def) -> Nest {
        let mut outer = Axis::over(&self.shape);
        let summed = outer.split_off(outer.len() - self.summed);
        let mut defs = vec![product(&outer, summed)];
        for term in self.bias.iter().chain(&self.addend) {
            defs.extend([Def::Load(term.at(&outer)), Def::Map(MapOp::Add, vec![defs.len() - 1, defs.len()])]);
        }
        let stores = vec![(self.out.at(&outer), defs.len() - 1)];
        Nest {
            outer,
            inner: Vec::new(),
            values: defs.into_iter().map(|def| Value { dtype, def }).collect(),
            stores,
        }
    }

    /// The work of one of its `groups` as a nest, and its matrices, whose batch is the groups. The types are those of
    /// the operands and of the result.
    pub fn tiled(
        &self,
        groups: &Groups,
        [operands, result]: [DType; 2],
    ) -> Result<(Nest, TiledMatmul), &'static str> {
        let group = Axis { var: index_along(3, &groups.count), extent: groups.count.clone() };
        let mut own = self.clone();
        for (tensor, step) in [&mut own.lhs, &mut own.rhs, &mut own.out].into_iter().zip(groups.steps) {
            tensor.offset = &tensor.offset + Expr::from(group.var) * step;
        }
        let nest = own.as_nest(result);
        let shape = TiledMatmul::oriented(&nest, operands, false)?;
        // A group may start at any position, which is aligned only if it is a line of its own.
        let are_lines = match groups.dim {
            Groups::ROWS => shape.left.is_k_major,
            _ => !shape.left.is_k_major && !shape.rights[0].is_k_major,
        };
        match are_lines
            && Axis::points(&shape.batch) == 1
            && Axis::points(&shape.segments) == 1
            && !shape.rows.is_empty()
        {
            true => Ok((nest, TiledMatmul { batch: vec![group], ..shape })),
            false => Err("the rows of the groups are not contiguous"),
        }
    }
}
