//! What rank 0 finds out for all ranks.

use std::path::PathBuf;

use serde::{Serialize, de::DeserializeOwned};
use shardstep::Job;
use shardstep_models::{Result, Wanted, locate};

/// Does `work` on rank 0, and gives every rank its value or its error.
pub fn from_first_rank<T: Serialize + DeserializeOwned>(
    job: &Job,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let text = job.on_first_rank(|| -> Result<String> { Ok(serde_json::to_string(&work()?)?) })?;
    Ok(serde_json::from_str(&text)?)
}

/// The model's folder. Rank 0 downloads, and the others take the same commit from the cache.
pub fn find_model(job: &Job, model: &str, wanted: Wanted) -> Result<PathBuf> {
    match from_first_rank(job, || Ok(locate(model, None, wanted)?.commit))? {
        Some(commit) => Ok(job.slowly(|| locate(model, Some(&commit), wanted))?.folder),
        None => Ok(model.into()),
    }
}
