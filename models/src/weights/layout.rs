//! Which of a model's tensors make up each stored one.

use std::collections::BTreeMap;

use shardstep::{Checkpoint, DType, Data, Job};

use super::names::{Candidate, EXPERT, HEAD, Root, is_embedding, numbers_of};
use crate::{Result, config::Config, families::Form, model::Model};

/// A matrix, or one for each expert. A vector has one column.
#[derive(Clone)]
pub(crate) struct Stored {
    /// If it has a place for an expert's number, each expert's matrix is a tensor of its own.
    pub name: String,
    pub experts: Option<usize>,
    pub rows: usize,
    pub columns: Option<usize>,
    pub is_transposed: bool,
    pub parts: Vec<Part>,
}

/// A tensor of the model, which has so many `rows` of a stored one, `step` apart from `start` on.
#[derive(Clone)]
pub(crate) struct Part {
    pub path: String,
    pub start: usize,
    pub step: usize,
    pub rows: usize,
}

impl Stored {
    /// The stored tensors of a model without quantised weights, named as in `checkpoint` where that has them.
    pub fn all(
        job: &Job,
        config: &Config,
        root: Root,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Vec<Stored>> {
        let model = job.create(|| Model::blank(&config.as_exported(), DType::F32)).shapes()?;
        let (mut all, mut places) = (Vec::<(Stored, Vec<usize>)>::new(), BTreeMap::new());
        for (path, array) in model.named_arrays() {
            let mut candidates = root.candidates(config, &path);
            // A tied embedding may be stored only as the head.
            candidates.extend(
                (config.tied && is_embedding(&path))
                    .then(|| root.candidates(config, HEAD))
                    .into_iter()
                    .flatten(),
            );
            let is_stored = |own: &&Candidate| {
                checkpoint.is_some_and(|checkpoint| numbers_of(checkpoint, &own.name).is_some())
            };
            let Candidate { name, form, place } =
                candidates.iter().find(is_stored).unwrap_or(&candidates[0]).clone();
            let (experts, rows, columns) = sides(&path, array.shape());
            let at = *places.entry(name.clone()).or_insert(all.len());
            if at == all.len() {
                let is_transposed = form == Form::Interleaved && columns.is_some();
                all.push((
                    Stored { name, experts, rows: 0, columns, is_transposed, parts: Vec::new() },
                    Vec::new(),
                ));
            }
            let (stored, order) = &mut all[at];
            let position = order.partition_point(|&other| other < place);
            order.insert(position, place);
            stored.parts.insert(position, Part { path, start: 0, step: 1, rows });
            let count = stored.parts.len();
            stored.rows = 0;
            for (number, part) in stored.parts.iter_mut().enumerate() {
                (part.start, part.step) =
                    if form == Form::Interleaved { (number, count) } else { (stored.rows, 1) };
                stored.rows += part.rows;
            }
        }
        Ok(all.into_iter().map(|(stored, _)| stored).collect())
    }

    /// The name of each of its tensors.
    pub fn names(&self) -> Vec<String> {
        let count = self.experts.filter(|_| self.name.contains(EXPERT)).unwrap_or(1);
        (0..count).map(|expert| self.name.replace(EXPERT, &expert.to_string())).collect()
    }

    /// How many matrices each of those has, if it has a dimension for them.
    pub fn stacked(&self) -> Option<usize> {
        self.experts.filter(|_| !self.name.contains(EXPERT))
    }

    /// The shape of each of those.
    pub fn shape(&self) -> Vec<usize> {
        let mut sides = Vec::from_iter([self.rows].into_iter().chain(self.columns));
        if self.is_transposed {
            sides.reverse();
        }
        if self.name.ends_with(".conv1d.weight") {
            sides.insert(1, 1);
        }
        self.stacked().into_iter().chain(sides).collect()
    }
}

/// The experts, the rows and the columns of a tensor. Heads merge into the rows or the columns.
fn sides(path: &str, shape: &[usize]) -> (Option<usize>, usize, Option<usize>) {
    let experts = shape.first().copied().filter(|_| path.contains(".experts."));
    let shape = &shape[usize::from(experts.is_some())..];
    let all = shape.iter().product();
    if shape.len() < 2 || !path.ends_with(".weight") || path.ends_with("norm.weight") {
        return (experts, all, None);
    }
    let has_one_row_dim =
        [".c_attn.weight", ".o_proj.weight", ".out_proj.weight"].iter().any(|end| path.ends_with(end));
    let rows = if has_one_row_dim { shape[0] } else { shape[..shape.len() - 1].iter().product() };
    (experts, rows, Some(all / rows))
}
