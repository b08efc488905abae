//! Language models against transformers' logits and tokens.

mod batching;
mod calling;
mod checkpoints;
mod configs;
mod experts;
pub mod families;
mod generation;
mod plan;
mod quantized;
pub mod reference;
mod sampling;
mod stages;
pub mod training;

use std::{
    fs,
    path::{Path, PathBuf},
};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use shardstep::models::{Generator, Model, Pretrained, Request};
use shardstep::{
    Array, DType, Data, Job, Tensor,
    ndarray::{Array2, ArrayD},
};

use crate::support::{Outcome, oracle};

/// The folder of one of the oracle's tiny models.
pub fn tiny(name: &str) -> PathBuf {
    oracle().join("models").join(name)
}

pub fn json(path: impl AsRef<Path>) -> Value {
    let path = path.as_ref();
    serde_json::from_slice(&fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())))
        .unwrap()
}

/// The prompts of a tiny model, and the greedy tokens after each.
pub fn greedy_cases(folder: &Path) -> (Vec<Vec<u32>>, Vec<Vec<u32>>) {
    let expected = json(folder.join("expected.json"));
    (ids(&expected["prompts"]), ids(&expected["greedy"]))
}

/// Token ids, or lists of them.
pub fn ids<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

/// A checkpoint that `bench/peers/make_checkpoint.py` wrote.
pub fn made_checkpoint(kind: &str) -> PathBuf {
    let folder = std::env::var_os("SHARDSTEP_CHECKPOINTS");
    Path::new(&folder.expect("set SHARDSTEP_CHECKPOINTS to the folder that holds `trained` and `llama-1b`"))
        .join(kind)
}

/// A tensor of a folder's `expected.safetensors`. Token ids are exact in `f32`.
pub fn expected(folder: &Path, name: &str) -> ArrayD<f32> {
    stored(&folder.join("expected.safetensors"), name)
}

fn stored(file: &Path, name: &str) -> ArrayD<f32> {
    let bytes = fs::read(file).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    let values = match tensor.dtype() {
        Dtype::F32 => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        Dtype::I64 => {
            tensor.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect()
        }
        other => panic!("{name} has the type {other}"),
    };
    ArrayD::from_shape_vec(tensor.shape(), values).unwrap()
}

fn load(job: &Job, folder: &Path, dtype: DType) -> Outcome<Model<Array>> {
    Pretrained::open(job, folder)?.load(job, dtype)
}

/// The size of this rank's shards.
fn bytes(model: &Model<Array>) -> usize {
    let arrays = model.named_arrays().into_iter();
    arrays.map(|(_, array)| array.local_bytes()).sum()
}

/// The logits after each of `prompts`, from one pass without a cache.
fn next_logits(job: &Job, model: &Model<Array>, prompts: &[Vec<u32>]) -> Outcome<ArrayD<f32>> {
    // Padding on the right changes nothing before it.
    let length = prompts.iter().map(Vec::len).max().unwrap();
    let id = |(row, position): (usize, usize)| prompts[row].get(position).map_or(0, |&id| i64::from(id));
    let ids = Array2::from_shape_fn((prompts.len(), length), id);
    let mut step = job.step(|model: &Model, ids: Tensor| model.logits(ids));
    let all = step.run(model, &ids)?.gather::<f32>()?;
    let last = |(row, token): (usize, usize)| all[[row, prompts[row].len() - 1, token]];
    Ok(Array2::from_shape_fn((prompts.len(), all.shape()[2]), last).into_dyn())
}

fn greedy(prompts: &[Vec<u32>], max_new_tokens: usize) -> Request {
    Request::new(prompts.to_vec(), max_new_tokens)
}

/// The new tokens of each prompt.
fn generate(job: &Job, model: &Model<Array>, request: &Request) -> Outcome<Vec<Vec<u32>>> {
    Generator::new(job).run(model, request)
}

#[track_caller]
fn assert_close(found: &ArrayD<f32>, expected: &ArrayD<f32>, tolerance: f32, what: &Path) {
    assert_eq!(found.shape(), expected.shape());
    let error = (found - expected).iter().map(|difference| difference.abs()).max_by(f32::total_cmp).unwrap();
    assert!(error <= tolerance, "{}: values differ by {error}, more than {tolerance}", what.display());
}
