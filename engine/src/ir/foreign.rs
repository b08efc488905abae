//! Kernels that the compiler does not generate: CUDA source, with a Rust function that does the same on the CPU.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use ndarray::{ArrayD, ArrayRef, Dimension};
use shardstep_sharding::Expr;

use crate::{
    convert::{convert, converts},
    dtype::DType,
    element::Element,
    error::{Error, Result},
};

/// Its name and its source stand for it in comparisons.
pub(crate) struct ForeignKernel {
    pub name: String,
    /// Defines `kernel`, which takes a `Shard` of `foreign.cuh` for each operand and each result.
    pub cuda: String,
    pub cpu: Box<dyn Fn(&mut Shards) -> Result + Send + Sync>,
}

/// One rank's part of an operand or of a result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ForeignShard {
    pub shape: Vec<Expr>,
    /// The global position of its first element.
    pub starts: Vec<Expr>,
    pub dtype: DType,
}

/// One use of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Foreign {
    pub kernel: Arc<ForeignKernel>,
    pub operands: Vec<ForeignShard>,
    pub results: Vec<ForeignShard>,
}

impl Foreign {
    pub fn shards(&self) -> impl Iterator<Item = &ForeignShard> {
        self.operands.iter().chain(&self.results)
    }
}

/// A [`ForeignShard`] in one call, with its elements in row-major order.
pub(crate) struct LiveShard {
    pub shape: Vec<usize>,
    pub starts: Vec<usize>,
    pub dtype: DType,
    /// A result has none until it is set.
    pub bytes: Option<Vec<u8>>,
}

/// What the Rust function of an [`Operation::kernel`](crate::Operation::kernel) works on: one rank's part of each operand
/// and of each result.
pub struct Shards {
    pub(crate) operands: Vec<LiveShard>,
    pub(crate) results: Vec<LiveShard>,
}

impl Shards {
    /// A copy of the operand at this position. Floats convert to any float type `T`.
    pub fn operand<T: Element>(&self, position: usize) -> Result<ArrayD<T>> {
        let LiveShard { shape, dtype, bytes, .. } = self.find(position)?;
        let bytes = converted(bytes.as_deref().unwrap_or_default(), *dtype, T::DTYPE)?;
        ArrayD::from_shape_vec(&shape[..], T::from_bytes(&bytes)).map_err(Error::internal)
    }

    /// The global position, along each of its dimensions, at which this part of that operand starts.
    pub fn start(&self, position: usize) -> Result<&[usize]> {
        Ok(&self.find(position)?.starts)
    }

    /// Gives the result at this position its `values`, which must have its shape. Floats convert to its type.
    pub fn set_result<T: Element, D: Dimension>(
        &mut self,
        position: usize,
        values: &ArrayRef<T, D>,
    ) -> Result {
        let missing = || Error::new(format!("there is no result {position}"));
        let result = self.results.get_mut(position).ok_or_else(missing)?;
        if values.shape() != result.shape {
            let (given, needed) = (values.shape(), &result.shape);
            return Err(Error::new(format!("result {position} has the shape {needed:?}, not {given:?}")));
        }
        let values = Vec::from_iter(values.iter().copied());
        result.bytes = Some(converted(T::as_bytes(&values), T::DTYPE, result.dtype)?);
        Ok(())
    }

    fn find(&self, position: usize) -> Result<&LiveShard> {
        self.operands.get(position).ok_or_else(|| Error::new(format!("there is no operand {position}")))
    }
}

fn converted(bytes: &[u8], from: DType, to: DType) -> Result<Vec<u8>> {
    if !converts(from, to) {
        return Err(Error::new(format!("{from} does not convert to {to}")));
    }
    let mut output = vec![0; bytes.len() / from.bytes() * to.bytes()];
    convert(from, bytes, to, &mut output);
    Ok(output)
}

impl PartialEq for ForeignKernel {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.cuda) == (&other.name, &other.cuda)
    }
}

impl Eq for ForeignKernel {}

impl Hash for ForeignKernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, &self.cuda).hash(state);
    }
}

impl fmt::Debug for ForeignKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
