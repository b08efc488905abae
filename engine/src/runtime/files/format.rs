//! What shardstep puts in a safetensors file besides the elements.

/// The metadata entry that holds the version of a saved file's format.
pub(super) const VERSION_KEY: &str = "shardstep_format";

pub(super) const VERSION: &str = "1";

/// The metadata entry with the job's random state as JSON. A job that has neither a seed nor draws leaves it out.
pub(super) const RANDOM_KEY: &str = "shardstep_random";

/// In a stored name, stands for each position of the first dimension.
pub(super) const POSITION: &str = "{}";
