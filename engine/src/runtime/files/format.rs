//! What shardstep puts in a safetensors file besides the elements.

use safetensors::Dtype;

use crate::dtype::DType;

/// The metadata entry that holds the version of a saved file's format.
pub(super) const VERSION_KEY: &str = "shardstep_format";

pub(super) const VERSION: &str = "1";

/// The metadata entry with the job's random state as JSON. A job that has neither a seed nor draws leaves it out.
pub(super) const RANDOM_KEY: &str = "shardstep_random";

/// In a stored name, stands for each position of the first dimension.
pub(super) const POSITION: &str = "{}";

pub(super) const DTYPES: [(DType, Dtype); 7] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];
