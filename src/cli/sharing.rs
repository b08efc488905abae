//! What rank 0 finds out for all ranks.

use serde::{Serialize, de::DeserializeOwned};
use shardstep::Job;
use shardstep::models::Result;

/// Does `work` on rank 0, and gives every rank its value or its error.
pub fn from_first_rank<T: Serialize + DeserializeOwned>(
    job: &Job,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let text = job.on_first_rank(|| -> Result<String> { Ok(serde_json::to_string(&work()?)?) })?;
    Ok(serde_json::from_str(&text)?)
}
