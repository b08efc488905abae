//! Products of any number of tensors, written with a letter for each dimension.

use std::collections::BTreeMap;

use super::matmul::contraction;
use crate::{
    error::{Error, Result},
    trace::{
        build::{op, show_size},
        handle::Tensor,
    },
};

/// The dimensions of an ellipsis get the labels just below this one, so that they match from the end. No letter has those.
const ELLIPSIS_END: usize = 32;

/// The product of `operands`, with a letter for each dimension, as in PyTorch: `"bi,ij,bj->b"`.
///
/// Letters that the result lacks are summed. Along the others, a size of 1 broadcasts. `...` stands for any further
/// dimensions, and a letter that an operand repeats takes its diagonal. Without `->`, the result has the ellipsis and
/// then the letters that occur once, in alphabetical order. The pair with the smallest product is multiplied first.
#[track_caller]
pub fn einsum(equation: &str, operands: impl AsRef<[Tensor]>) -> Tensor {
    let operands = operands.as_ref();
    op("einsum", operands, || {
        let equation = equation.replace(' ', "");
        let (words, result) =
            equation.split_once("->").map_or((&*equation, None), |(all, out)| (all, Some(out)));
        let words = Vec::from_iter(words.split(','));
        ensure!(
            words.len() == operands.len(),
            "{equation:?} takes {} operands, not {}",
            words.len(),
            operands.len()
        );
        let parse =
            |(&tensor, word): (&Tensor, &&str)| Ok((tensor, labels(word, Some(tensor.extents()?.len()))?));
        let factors = operands.iter().zip(&words).map(parse).collect::<Result<Vec<_>>>()?;
        let out = result_labels(result, &factors)?;
        let mut factors = factors.into_iter().map(diagonal).collect::<Result<Vec<_>>>()?;
        while factors.len() > 2 {
            multiply_cheapest(&mut factors, &out)?;
        }
        match (factors.remove(0), factors.pop()) {
            (left, Some(right)) => contraction(left, right, out),
            ((tensor, own), None) => {
                let (kept, summed): (Vec<_>, Vec<_>) =
                    (0..own.len()).partition(|&dim| out.contains(&own[dim]));
                let order = out.iter().filter_map(|&label| kept.iter().position(|&dim| own[dim] == label));
                tensor.sum(Vec::from_iter(summed.into_iter().map(|dim| dim as isize))).pick(order.collect())
            }
        }
    })
}

impl Tensor {
    /// The [`einsum`] of two tensors, such as `"btd,hed->bhte"`.
    #[track_caller]
    pub fn einsum(equation: &str, a: Tensor, b: Tensor) -> Tensor {
        einsum(equation, [a, b])
    }
}

/// A tensor, with a label for each dimension.
type Factor = (Tensor, Vec<usize>);

/// Those of a `word` for so many dimensions. Without that number, an ellipsis gets the one label at its end.
fn labels(word: &str, dims: Option<usize>) -> Result<Vec<usize>> {
    let letters = |text: &str| {
        let label = |letter: char| match letter.is_ascii_alphabetic() {
            true => Ok(letter as usize),
            false => Err(Error::new(format!("{letter:?} in {word:?} is not a letter"))),
        };
        text.chars().map(label).collect::<Result<Vec<_>>>()
    };
    let all = match word.split_once("...") {
        None => letters(word)?,
        Some((before, after)) => {
            let (before, after) = (letters(before)?, letters(after)?);
            let further = dims.map_or(1, |dims| dims.saturating_sub(before.len() + after.len()));
            [before, Vec::from_iter(ELLIPSIS_END - further..ELLIPSIS_END), after].concat()
        }
    };
    match dims.filter(|&dims| dims != all.len()) {
        Some(dims) => {
            Err(Error::new(format!("{word:?} does not have a letter for each of {dims} dimensions")))
        }
        None => Ok(all),
    }
}

fn result_labels(word: Option<&str>, factors: &[Factor]) -> Result<Vec<usize>> {
    let mut uses = BTreeMap::<usize, usize>::new();
    factors.iter().flat_map(|factor| &factor.1).for_each(|&label| *uses.entry(label).or_default() += 1);
    let Some(word) = word else {
        return Ok(uses
            .into_iter()
            .filter(|&(label, uses)| label < ELLIPSIS_END || uses == 1)
            .map(|pair| pair.0)
            .collect());
    };
    let mut out = Vec::new();
    for label in labels(word, None)? {
        if label < ELLIPSIS_END {
            out.extend(uses.range(..ELLIPSIS_END).map(|pair| pair.0));
            continue;
        }
        ensure!(uses.contains_key(&label), "the result {word:?} has a letter that no operand has");
        ensure!(!out.contains(&label), "the result {word:?} repeats {:?}", label as u8 as char);
        out.push(label);
    }
    Ok(out)
}

/// The factor without any label twice.
fn diagonal((mut tensor, mut labels): Factor) -> Result<Factor> {
    for dim in (0..labels.len()).rev() {
        let Some(first) = labels[..dim].iter().position(|&other| other == labels[dim]) else { continue };
        let shape = tensor.extents()?;
        let [a, b] = [first, dim].map(|dim| show_size(&shape[dim]));
        ensure!(shape[first] == shape[dim], "the sizes {a} and {b} of a diagonal must be equal");
        tensor = tensor.positions(first)?.eq(tensor.positions(dim)?).select(tensor, 0).sum(dim as isize);
        labels.remove(dim);
    }
    Ok((tensor, labels))
}

/// Replaces the two factors whose product is the smallest by that.
fn multiply_cheapest(factors: &mut Vec<Factor>, out: &[usize]) -> Result {
    let mut sizes = BTreeMap::<usize, usize>::new();
    for (tensor, labels) in factors.iter() {
        for (&label, extent) in labels.iter().zip(tensor.extents()?) {
            sizes.entry(label).and_modify(|size| *size = extent.bound().max(*size)).or_insert(extent.bound());
        }
    }
    let product = |(a, b): (usize, usize)| {
        let others = factors.iter().enumerate().filter(|&(at, _)| at != a && at != b);
        let needed = Vec::from_iter(others.flat_map(|(_, factor)| &factor.1).chain(out));
        let own =
            factors[a].1.iter().chain(factors[b].1.iter().filter(|label| !factors[a].1.contains(label)));
        (a, b, Vec::from_iter(own.filter(|label| needed.contains(label)).copied()))
    };
    let pairs = (1..factors.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
    let volume = |labels: &[usize]| labels.iter().map(|label| sizes[label]).fold(1, usize::saturating_mul);
    let Some((a, b, labels)) = pairs.map(product).min_by_key(|pair| volume(&pair.2)) else { return Ok(()) };
    let right = factors.remove(b);
    factors[a] = (contraction(factors[a].clone(), right, labels.clone())?, labels);
    Ok(())
}
