//! Arrays to and from safetensors files.

pub(crate) mod checkpoint;
mod header;
pub(crate) mod load;
mod manifest;
pub(crate) mod save;
pub(crate) mod sharded;

use safetensors::Dtype;

use super::{
    argument::{Argument, Value},
    array::Array,
    lockstep::{Stance, digest},
    pool::Pool,
    tree::{Data, walker::Walker},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
};

/// The metadata entry that holds the version of a saved file's format.
const VERSION_KEY: &str = "shardstep_format";
const VERSION: &str = "1";
/// The metadata entry with the job's random state as JSON. A job that has neither a seed nor draws leaves it out.
const RANDOM_KEY: &str = "shardstep_random";

/// In a stored name, stands for each position of the first dimension.
const POSITION: &str = "{}";

const DTYPES: [(DType, Dtype); 7] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// An array with its path.
type Named<'a> = (String, &'a Array);

pub(super) fn named(data: &impl Data) -> Vec<Named<'_>> {
    let mut walker = Walker::with_paths();
    data.arguments(&mut walker);
    let array = |(path, leaf)| match leaf {
        Argument::Tensor(_, Value::Array(array)) => Some((path, array)),
        _ => None,
    };
    walker.paths.into_iter().zip(walker.leaves).filter_map(array).collect()
}

/// Checks that all ranks are at `action` with like arrays, and that those hold data.
fn agree_on_arrays(pool: &Pool, action: &str, arrays: &[Named]) -> Result {
    let contents: Vec<_> = arrays.iter().map(|(name, array)| format!("`{name}`: {array:?}")).collect();
    let claims: Vec<_> = (0..arrays.len()).filter_map(|at| Some((at, arrays[at].1.claim.get()?))).collect();
    let (details, name) = (|| contents.clone(), |at: usize| format!("`{}`", arrays[at].0));
    pool.agree_on(
        action,
        &Stance { claims: &claims, name: &name, ..Stance::new(digest(&contents), &details) },
    )?;
    arrays.iter().try_for_each(|(_, array)| array.block().map(drop))
}

/// Fails unless each shard is a box of its array's values.
fn require_values(arrays: &[Named]) -> Result {
    match arrays.iter().find(|(_, array)| array.form.layout.pending().is_some()) {
        Some((name, _)) => {
            Err(Error::new(format!("`{name}` has a reduction pending: complete it in a step first")))
        }
        None => Ok(()),
    }
}
