//! Scaled dot-product attention.

use shardstep_sharding::Expr;

use super::operand::{common_shape, common_type, float};
use crate::{
    error::{Error, Result},
    ir::graph::op::{Attention, Op},
    trace::{
        build::{composite, is_one, show_shape},
        handle::Tensor,
        record::with,
    },
};

/// How [`Tensor::attention`] weighs and hides keys. By default every query sees every key.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    scale: Option<f64>,
    first_key: Option<Tensor>,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides later keys. The queries are the last of the sequence, as with a cache: query `i` sees the keys
    /// up to `i + keys - queries`.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// The factor on the scores, instead of one over the square root of the queries' width.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys before these positions, such as a batch's padding on the left. The dimensions of the
    /// integer tensor `first` are the queries' first ones: usually just `[batch]`.
    pub fn first_key(self, first: Tensor) -> Self {
        Self { first_key: Some(first), ..self }
    }
}

impl Tensor {
    /// `softmax(scale * q kᵀ) v`, for these queries `[.., queries, d]`, `keys [.., keys, d]` and
    /// `values [.., keys, dv]`. A query that sees no key gives zeros.
    ///
    /// Leading dimensions broadcast, so queries `[batch, groups, n, queries, d]` can share keys
    /// `[batch, groups, 1, keys, d]`. The queries may also have `n` times as many heads as the keys in the
    /// last leading dimension; then head `h` uses the keys and values of head `h / n`.
    #[track_caller]
    pub fn attention(self, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor {
        composite("attention", &[self, keys, values], || {
            let dtype = common_type(&[self, keys, values])?;
            ensure!(dtype.is_float(), "the operands must be floats");
            let (q, k, v) =
                (Stack::of(self.cast(dtype))?, Stack::of(keys.cast(dtype))?, Stack::of(values.cast(dtype))?);
            ensure!(q.matrix[1] == k.matrix[1], "the queries and the keys must have the same width");
            ensure!(k.matrix[0] == v.matrix[0], "there must be as many values as keys");
            let scale =
                options.scale.or(q.matrix[1].known().map(|width| (width.max(1) as f64).sqrt().recip()));
            let scale = scale.ok_or_else(|| Error::new("a width that varies needs an explicit scale"))?;
            let attention = Attention {
                causal: options.causal,
                scale: float(scale, dtype.widened())?,
                is_backward: false,
            };
            let first = options.first_key.map(|first| Stack::of_first_keys(first, &q.leading)).transpose()?;
            let stacks: Vec<_> = [q, k, v].into_iter().chain(first).collect();
            match (stacks[0].leading.last(), stacks[1].leading.last()) {
                (Some(heads), Some(groups)) if heads != groups && !is_one(heads) && !is_one(groups) => {
                    attend_in_groups(attention, &stacks, heads, groups)
                }
                _ => attend(attention, &stacks),
            }
        })
    }
}

/// An operand, with its shape parted into the dimensions that broadcast and the rest.
struct Stack {
    tensor: Tensor,
    leading: Vec<Expr>,
    matrix: Vec<Expr>,
}

impl Stack {
    fn of(tensor: Tensor) -> Result<Stack> {
        let mut leading = tensor.extents()?;
        ensure!(leading.len() >= 2, "each operand needs at least two dimensions");
        let matrix = leading.split_off(leading.len() - 2);
        Ok(Stack { tensor, leading, matrix })
    }

    fn of_first_keys(first: Tensor, queries: &[Expr]) -> Result<Stack> {
        let mut leading = first.extents()?;
        let fits =
            leading.len() <= queries.len() && leading.iter().zip(queries).all(|(a, b)| a == b || is_one(a));
        ensure!(
            fits,
            "the first keys {} do not match the start of {}",
            show_shape(&leading),
            show_shape(queries)
        );
        leading.resize(queries.len(), 1.into());
        Stack::reshaped(first.indices()?, leading, Vec::new())
    }

    fn reshaped(tensor: Tensor, leading: Vec<Expr>, matrix: Vec<Expr>) -> Result<Stack> {
        Ok(Stack { tensor: tensor.regroup([&leading[..], &matrix].concat())?, leading, matrix })
    }
}

/// The output of the primitive, on queries, keys, values and perhaps first keys.
fn attend(attention: Attention, stacks: &[Stack]) -> Result<Tensor> {
    let leading = stacks.iter().try_fold(Vec::new(), |shape, stack| common_shape(&shape, &stack.leading))?;
    let expand = |stack: &Stack| stack.tensor.expand(&[&leading[..], &stack.matrix].concat());
    let inputs = stacks.iter().map(expand).collect::<Result<Vec<_>>>()?;
    Ok(flash_attention(attention, &inputs)?[0])
}

/// The results of the primitive or of its backward op, on `inputs` whose leading dimensions are equal.
pub(crate) fn flash_attention(attention: Attention, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let [q, k, v] = [inputs[0].extents()?, inputs[1].extents()?, inputs[2].extents()?];
    let results = attention.results([&q, &k, &v], inputs[0].element()?);
    with(|tracer| tracer.add_producer(Op::Attention(attention), inputs, results))
}

/// Grouped-query attention (GQA). Parts the heads into `groups` and the members of each, along which the keys then
/// broadcast.
fn attend_in_groups(attention: Attention, stacks: &[Stack], heads: &Expr, groups: &Expr) -> Result<Tensor> {
    let members = heads.div_floor(groups);
    ensure!(&members * groups == *heads, "the queries' heads must be a multiple of the keys' heads");
    let part = |stack: &Stack| {
        let mut leading = stack.leading.clone();
        match leading.pop() {
            Some(extent) if extent == *heads => leading.extend([groups.clone(), members.clone()]),
            extent => leading.extend(extent.into_iter().chain([1.into()])),
        }
        Stack::reshaped(stack.tensor, leading, stack.matrix.clone())
    };
    let result = attend(attention, &stacks.iter().map(part).collect::<Result<Vec<_>>>()?)?;
    let mut shape = result.extents()?;
    shape.splice(shape.len() - 4..shape.len() - 2, [heads.clone()]);
    result.regroup(shape)
}
