//! The equation of an op of the user's, for given operands.

use shardstep_sharding::Expr;

use crate::{
    error::{Error, Result},
    trace::build::{show_shape, show_size},
};

/// Each word is a list of positions among the letters.
pub(crate) struct Equation {
    /// Each with its size.
    pub letters: Vec<(char, Expr)>,
    pub operands: Vec<Vec<usize>>,
    pub results: Vec<Vec<usize>>,
    /// The letters that may be cut.
    pub cut: Vec<usize>,
}

impl Equation {
    /// `text` for operands of these `shapes`, where the letters in `whole` are never cut.
    pub fn read(text: &str, whole: &str, shapes: &[&[Expr]]) -> Result<Self> {
        let (operands, results) = text.split_once("->").ok_or_else(|| Error::new("it has no `->`"))?;
        let operands: Vec<_> = operands.split(',').collect();
        ensure!(operands.len() == shapes.len(), "it takes {} operands, not {}", operands.len(), shapes.len());
        let mut letters: Vec<(char, Expr)> = Vec::new();
        for (word, shape) in operands.iter().zip(shapes) {
            ensure!(word.chars().count() == shape.len(), "{word:?} does not fit {}", show_shape(shape));
            for (letter, size) in word.chars().zip(*shape) {
                ensure!(letter.is_ascii_alphabetic(), "{letter:?} is not a letter");
                match letters.iter().find(|known| known.0 == letter) {
                    Some((_, known)) => ensure!(
                        known == size,
                        "{letter:?} is both {} and {}",
                        show_size(known),
                        show_size(size)
                    ),
                    None => letters.push((letter, size.clone())),
                }
            }
        }
        let find = |letter: char| {
            let missing = || Error::new(format!("no operand has {letter:?}"));
            letters.iter().position(|known| known.0 == letter).ok_or_else(missing)
        };
        let positions = |word: &str| {
            let repeats = word.char_indices().any(|(at, letter)| word[..at].contains(letter));
            ensure!(!repeats, "{word:?} repeats a letter");
            word.chars().map(find).collect::<Result<Vec<_>>>()
        };
        let whole = whole.chars().map(find).collect::<Result<Vec<_>>>()?;
        Ok(Equation {
            operands: operands.into_iter().map(positions).collect::<Result<_>>()?,
            results: results.split(',').map(positions).collect::<Result<_>>()?,
            cut: (0..letters.len()).filter(|letter| !whole.contains(letter)).collect(),
            letters,
        })
    }
}
