//! The mask and the score function of an attention: scalar formulas, which its kernels evaluate for each query and key.

use super::scalar::{MapOp, Scalar};
use crate::dtype::DType;

/// The side of the tiles of scores for which a mask is known to show all, some or none.
pub(crate) const MASK_TILE: usize = 64;
/// The bits of such a tile in the *cover* of a mask, which is FlexAttention's block mask.
pub(crate) const SHOWS_SOME: i64 = 1;
pub(crate) const HIDES_SOME: i64 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Term {
    /// The scaled product of the query and the key.
    Score,
    /// The element of the function's operand at this position.
    Operand(usize),
    Const(Scalar),
    /// Of the earlier terms at these positions.
    Map(MapOp, Vec<usize>),
}

/// Terms with their types, of which the last is the result.
pub(crate) type Formula = Vec<(Term, DType)>;

/// Its operands have the leading dimensions of the queries, and then `[queries or 1, keys or 1]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ScoreFunction {
    /// Whether the query sees the key. It does not use the score.
    pub mask: Option<Formula>,
    /// What stands for the score, and the derivative of that by the score.
    pub change: Option<[Formula; 2]>,
}
