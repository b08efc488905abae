//! What the names of the mesh axes mean to the command line.

use shardstep::Job;
use shardstep_models::models::Config;

use crate::Result;

/// The axes that split a batch, the outer one first.
const BATCH_AXES: [&str; 3] = ["dp", "fsdp", "ep"];
/// The axis that splits the weights alone.
pub(crate) const TENSOR_AXIS: &str = "tp";
/// The axis that splits the layers.
pub(crate) const STAGE_AXIS: &str = "pp";
/// The axis that splits the tokens of a training batch's rows.
pub(crate) const CONTEXT_AXIS: &str = "cp";

/// Refuses a mesh with an axis that splits nothing, as its ranks would only repeat each other's work.
/// Without the `config`, it finds only what no model could use.
pub fn check_mesh(job: &Job, config: Option<&Config>, trains: bool) -> Result {
    let has_meaning = |name: &str| match name {
        "dp" | "fsdp" | TENSOR_AXIS | STAGE_AXIS => true,
        CONTEXT_AXIS => trains,
        "ep" => config.is_none_or(|config| config.experts().is_some()),
        _ => false,
    };
    match job.axes().into_iter().find(|(name, _)| !has_meaning(name)) {
        Some((name, _)) => Err(format!(
            "the mesh has the axis `{name}`, but only dp, fsdp, tp, pp, in training cp and, for a model with experts, ep \
             have a meaning; with --memory-limit, the planner uses any"
        )
        .into()),
        None => Ok(()),
    }
}

/// Those of the mesh that split a batch.
pub(crate) fn batch_axes(job: &Job) -> Vec<&'static str> {
    BATCH_AXES.into_iter().filter(|axis| job.axis_size(axis).is_some()).collect()
}
