//! The operands of attention, whose leading dimensions broadcast, or part into groups of heads (GQA).

use shardstep_sharding::Expr;

use crate::{
    error::Result,
    trace::{
        build::{is_one, show_shape},
        handle::Tensor,
        tensor::operand::common_shape,
    },
};

/// An operand, with its shape parted into the dimensions that broadcast and the rest.
#[derive(Clone)]
pub(super) struct Stack {
    pub tensor: Tensor,
    pub leading: Vec<Expr>,
    pub matrix: Vec<Expr>,
}

impl Stack {
    pub fn of(tensor: Tensor) -> Result<Stack> {
        let mut leading = tensor.extents()?;
        ensure!(leading.len() >= 2, "each operand needs at least two dimensions");
        let matrix = leading.split_off(leading.len() - 2);
        Ok(Stack { tensor, leading, matrix })
    }

    /// The integers `what`, whose dimensions are the first ones of `queries`, and then `own` further ones.
    pub fn of_each_row(what: &str, tensor: Tensor, own: usize, queries: &[Expr]) -> Result<Stack> {
        let mut leading = tensor.extents()?;
        let shape = show_shape(&leading);
        let matrix = leading.split_off(leading.len().saturating_sub(own));
        let fits = matrix.len() == own
            && leading.len() <= queries.len()
            && leading.iter().zip(queries).all(|(a, b)| a == b || is_one(a));
        ensure!(fits, "the {what} {shape} do not match the start of {}", show_shape(queries));
        leading.resize(queries.len(), 1.into());
        Stack::reshaped(tensor.indices()?, leading, matrix)
    }

    fn reshaped(tensor: Tensor, leading: Vec<Expr>, matrix: Vec<Expr>) -> Result<Stack> {
        Ok(Stack { tensor: tensor.regroup([&leading[..], &matrix].concat())?, leading, matrix })
    }
}

/// The results of `work` on `stacks` with equal leading dimensions. If the first has several heads for each of the
/// second's, the heads are parted into groups and the members of each, along which the second then broadcasts.
pub(super) fn over_heads(
    stacks: &[Stack],
    work: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let (heads, groups) = match (stacks[0].leading.last(), stacks[1].leading.last()) {
        (Some(heads), Some(groups)) if heads != groups && !is_one(heads) && !is_one(groups) => {
            (heads, groups)
        }
        _ => return work(&expanded(stacks)?),
    };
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
    let join = |result: Tensor| {
        let mut shape = result.extents()?;
        shape.splice(shape.len() - 4..shape.len() - 2, [heads.clone()]);
        result.regroup(shape)
    };
    work(&expanded(&stacks.iter().map(part).collect::<Result<Vec<_>>>()?)?)?.into_iter().map(join).collect()
}

/// The product of each row of the first of `stacks` with each of the second, in at least `f32`.
pub(super) fn dots(stacks: &[Stack]) -> Result<Tensor> {
    let wide = stacks[0].tensor.element()?.widened();
    Ok(over_heads(stacks, |x| Ok(vec![x[0].cast(wide).matmul(x[1].cast(wide).transpose(-1, -2))]))?[0])
}

fn expanded(stacks: &[Stack]) -> Result<Vec<Tensor>> {
    let leading = stacks.iter().try_fold(Vec::new(), |shape, stack| common_shape(&shape, &stack.leading))?;
    stacks.iter().map(|stack| stack.tensor.expand(&[&leading[..], &stack.matrix].concat())).collect()
}
