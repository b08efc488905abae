//! Which dimension of the weights and of the cache each mesh axis splits. The planner places the rest.

use shardstep::{Create, Data, Job};

use crate::{Config, Result, config::Family};

/// The axis that splits the prompts.
pub(crate) const DATA_AXIS: &str = "dp";
/// The axis that splits the weights.
const TENSOR_AXIS: &str = "tp";

/// A pattern of paths, and a dimension of the tensors that it matches.
type Split = (&'static str, usize);

const GPT2: &[Split] = &[
    ("*.wte.weight", 0),
    ("*.c_attn.weight", 2),
    ("*.c_attn.bias", 1),
    ("*.attn.c_proj.weight", 0),
    ("*.c_fc.weight", 1),
    ("*.c_fc.bias", 0),
    ("*.mlp.c_proj.weight", 0),
];
const LLAMA: &[Split] =
    &[("*.embed_tokens.weight", 0), ("*.gate_proj.*", 0), ("*.up_proj.*", 0), ("*.down_proj.weight", 1)];
const BY_KV_HEAD: &[Split] =
    &[("*.q_proj.*", 0), ("*.k_proj.*", 0), ("*.v_proj.*", 0), ("*.o_proj.weight", 1)];
const WITHIN_GROUPS: &[Split] = &[("*.q_proj.*", 1), ("*.o_proj.weight", 2)];

/// Refuses a mesh with an axis that splits nothing, as its ranks would only repeat each other's work.
pub fn check_mesh(job: &Job) -> Result {
    match job.axes().into_iter().find(|(name, _)| name != DATA_AXIS && name != TENSOR_AXIS) {
        Some((name, _)) => Err(format!(
            "the mesh has the axis `{name}`, but generating uses only {DATA_AXIS} and {TENSOR_AXIS}"
        )
        .into()),
        None => Ok(()),
    }
}

/// Splits the weights of a model.
pub(crate) fn weights<'a, D: Data>(job: &Job, config: &Config, model: Create<'a, D>) -> Create<'a, D> {
    let mut splits = match config.family {
        Family::Gpt2(_) => GPT2.to_vec(),
        Family::Llama(_) if splits_kv_heads(job, config) => [LLAMA, BY_KV_HEAD].concat(),
        Family::Llama(_) => [LLAMA, WITHIN_GROUPS].concat(),
    };
    splits.extend((!config.tied).then_some(("lm_head.weight", 0)));
    split(job, TENSOR_AXIS, splits, model)
}

/// Splits a tree that has a `cache`, and whose tensors all begin with the batch.
pub(crate) fn state<'a, D: Data>(job: &Job, config: &Config, state: Create<'a, D>) -> Create<'a, D> {
    let by_prompt = split(job, DATA_AXIS, [("*", 0)], state);
    split(job, TENSOR_AXIS, splits_kv_heads(job, config).then_some(("cache.*", 1)), by_prompt)
}

fn split<'a, D: Data>(
    job: &Job,
    axis: &str,
    splits: impl IntoIterator<Item = Split>,
    tree: Create<'a, D>,
) -> Create<'a, D> {
    if job.axis_size(axis).is_none() {
        return tree;
    }
    splits.into_iter().fold(tree, |tree, (pattern, dim)| tree.shard(pattern, dim, axis))
}

/// Whether attention is split by key-value head. Otherwise each part has all the keys and values, and some
/// queries of each group. The way that makes the largest part smaller wins.
fn splits_kv_heads(job: &Job, &Config { kv_heads, group, .. }: &Config) -> bool {
    let parts = job.axis_size(TENSOR_AXIS).unwrap_or(1);
    // A group's key and value weights are as large as one query head's query and output weights.
    kv_heads.div_ceil(parts) * (group + 1) <= kv_heads * (group.div_ceil(parts) + 1)
}
