//! Arrays to and from safetensors files.

mod checkpoint;
mod load;
mod save;

pub use checkpoint::Checkpoint;
pub(super) use load::{Wanted, load};
use safetensors::Dtype;
pub(super) use save::save;

use crate::DType;

/// The metadata entry that holds the version of a saved file's format.
const VERSION_KEY: &str = "shardstep_format";
const VERSION: &str = "1";

const DTYPES: [(DType, Dtype); 7] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];
