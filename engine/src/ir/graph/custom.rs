//! What the compiler knows of an op that a user has defined.

use std::{
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::Arc,
};

use shardstep_sharding::{Expr, Rule, Run};

use crate::{
    dtype::DType,
    error::Result,
    ir::{dag::Dag, results::ResultType, size::Symbol},
};

/// A factor rule, and a function of shards that is written in the primitives `O`.
pub(crate) trait Definition<O>: Debug + Send + Sync {
    fn name(&self) -> &str;

    /// The rule for operands of these shapes.
    fn rule(&self, shapes: &[&[Expr]]) -> Result<Rule>;

    /// The function's graph for these shards, and the global shape of each result.
    fn on_shards(&self, operands: &[ShardType], symbols: &[Symbol]) -> Result<(Dag<O>, Vec<Vec<Expr>>)>;
}

/// The part of an operand that a rank has.
pub(crate) struct ShardType<'a> {
    /// The global shape.
    pub shape: &'a [Expr],
    /// For each dimension.
    pub runs: Vec<Run>,
    pub dtype: DType,
}

/// One use of a [`Definition`].
#[derive(Debug)]
pub(crate) struct Custom<O> {
    pub definition: Arc<dyn Definition<O>>,
    /// Covers the rule and the traced function, and is the same on all ranks.
    pub digest: u64,
    /// The addresses of the user's function, and of that for the gradient.
    pub functions: [usize; 2],
    pub results: Vec<ResultType>,
}

impl<O> Custom<O> {
    /// Its own definition, and then those of `extra` that have its name.
    pub fn definitions<'a>(
        &'a self,
        extra: &'a [Arc<dyn Definition<O>>],
    ) -> impl Iterator<Item = &'a dyn Definition<O>> {
        let namesakes = extra.iter().filter(|other| other.name() == self.definition.name());
        [&self.definition].into_iter().chain(namesakes).map(|definition| &**definition)
    }
}

impl<O> PartialEq for Custom<O> {
    fn eq(&self, other: &Self) -> bool {
        (self.digest, self.functions) == (other.digest, other.functions)
    }
}

impl<O> Eq for Custom<O> {}

impl<O> Hash for Custom<O> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}
