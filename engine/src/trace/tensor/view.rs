//! Ops that present the same elements in another shape.

use shardstep_sharding::Expr;

use crate::{
    error::Result,
    ir::graph::op::Op,
    trace::{
        build::{distinct_positions, is_one, node, op, position, show_shape, show_size},
        dim::Shape,
        handle::Tensor,
        record::with,
    },
};

impl Tensor {
    /// The same elements, in row-major order, in another shape.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into();
        op("reshape", &[self], || self.regroup(shape.exprs()?))
    }

    /// The dimensions in another order: dimension `i` of the result is this one's `dims[i]`.
    #[track_caller]
    pub fn permute(self, dims: impl AsRef<[isize]>) -> Tensor {
        let dims = dims.as_ref();
        op("permute", &[self], || {
            let count = self.extents()?.len();
            ensure!(dims.len() == count, "{dims:?} does not name all {count} dimensions");
            self.pick(distinct_positions(dims, count)?)
        })
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Tensor {
        op("transpose", &[self], || {
            let mut dims: Vec<_> = (0..self.extents()?.len()).collect();
            dims.swap(self.locate(a)?.0, self.locate(b)?.0);
            self.pick(dims)
        })
    }

    /// Adds a dimension of size 1, which is `dim` of the result.
    #[track_caller]
    pub fn unsqueeze(self, dim: isize) -> Tensor {
        op("unsqueeze", &[self], || self.with_units(&[position(dim, self.extents()?.len() + 1)?]))
    }

    /// Removes `dim`, whose size must be 1.
    #[track_caller]
    pub fn squeeze(self, dim: isize) -> Tensor {
        op("squeeze", &[self], || {
            let (dim, extent) = self.locate(dim)?;
            ensure!(is_one(&extent), "dimension {dim} has size {}, not 1", show_size(&extent));
            self.pick((0..self.extents()?.len()).filter(|&d| d != dim).collect())
        })
    }

    /// Repeats the tensor along dimensions of size 1 and along new leading ones, to fill `shape`.
    #[track_caller]
    pub fn broadcast(self, shape: impl Into<Shape>) -> Tensor {
        let shape = shape.into();
        op("broadcast", &[self], || self.expand(&shape.exprs()?))
    }

    pub(crate) fn expand(self, shape: &[Expr]) -> Result<Tensor> {
        let own = self.extents()?;
        let fits = own.iter().rev().zip(shape.iter().rev()).all(|(from, to)| from == to || is_one(from));
        ensure!(
            fits && own.len() <= shape.len(),
            "{} does not broadcast to {}",
            show_shape(&own),
            show_shape(shape)
        );
        let source =
            |d: usize| (d + own.len()).checked_sub(shape.len()).filter(|&from| own[from] == shape[d]);
        self.arrange((0..shape.len()).map(source).collect(), shape.to_vec())
    }

    pub(crate) fn regroup(self, shape: Vec<Expr>) -> Result<Tensor> {
        let own = self.extents()?;
        let same_count = own.iter().product::<Expr>() == shape.iter().product();
        ensure!(same_count, "the shape {} has another number of elements", show_shape(&shape));
        if !own.iter().filter(|e| !is_one(e)).eq(shape.iter().filter(|e| !is_one(e))) {
            return self.derive(Op::Reshape, shape);
        }
        let mut sources = (0..own.len()).filter(|&d| !is_one(&own[d]));
        self.arrange(shape.iter().map(|e| if is_one(e) { None } else { sources.next() }).collect(), shape)
    }

    /// The dimensions `dims`, in that order. The others must have size 1.
    pub(super) fn pick(self, dims: Vec<usize>) -> Result<Tensor> {
        let own = self.extents()?;
        let shape = dims.iter().map(|&d| own[d].clone()).collect();
        self.arrange(dims.into_iter().map(Some).collect(), shape)
    }

    /// Adds dimensions of size 1, which are the sorted `dims` of the result.
    pub(crate) fn with_units(self, dims: &[usize]) -> Result<Tensor> {
        let mut shape = self.extents()?;
        let mut sources: Vec<_> = (0..shape.len()).map(Some).collect();
        for &dim in dims {
            shape.insert(dim, 1.into());
            sources.insert(dim, None);
        }
        self.arrange(sources, shape)
    }

    /// [`Op::Arrange`], merged with the op before it where that saves a node.
    pub(crate) fn arrange(self, sources: Vec<Option<usize>>, shape: Vec<Expr>) -> Result<Tensor> {
        let unmoved = sources.iter().enumerate().all(|(d, &source)| source == Some(d) || is_one(&shape[d]));
        if unmoved && shape == self.extents()? {
            return Ok(self);
        }
        match with(|tracer| tracer.origin(self))? {
            (constant @ Op::Const(_), _) => node(constant, &[], shape, self.element()?),
            (Op::Arrange(inner), Some(input)) => {
                input.arrange(sources.into_iter().map(|source| inner[source?]).collect(), shape)
            }
            _ => self.derive(Op::Arrange(sources), shape),
        }
    }
}
