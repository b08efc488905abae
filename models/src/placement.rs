//! Which dimension of the weights and of the cache each mesh axis splits. The planner places the rest.

use shardstep::{Create, Data, Job, Pipeline};

use crate::{
    config::{Config, Family},
    nn::Dispatch,
};

/// The axis that splits the prompts.
const DATA_AXIS: &str = "dp";
/// The axis that splits the prompts, and the weights along their width.
const FULL_AXIS: &str = "fsdp";
/// The axis that splits the weights.
const TENSOR_AXIS: &str = "tp";
/// The axis that splits the experts.
const EXPERT_AXIS: &str = "ep";

/// The axis that splits the layers.
const STAGE_AXIS: &str = "pp";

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
const LLAMA: &[Split] = &[("*.embed_tokens.weight", 0)];
const MLP: &[Split] = &[("*.gate_proj.*", 0), ("*.up_proj.*", 0), ("*.down_proj.weight", 1)];
const EXPERTS: &[Split] =
    &[("*.experts.w1.weight", 1), ("*.experts.w2.weight", 2), ("*.experts.w3.weight", 1)];
const BY_KV_HEAD: &[Split] =
    &[("*.q_proj.*", 0), ("*.k_proj.*", 0), ("*.v_proj.*", 0), ("*.o_proj.weight", 1)];
const WITHIN_GROUPS: &[Split] = &[("*.q_proj.*", 1), ("*.o_proj.weight", 2)];
const GPT2_WIDTHS: &[Split] = &[
    ("*.wte.weight", 1),
    ("*.wpe.weight", 1),
    ("*.c_attn.weight", 0),
    ("*.attn.c_proj.weight", 2),
    ("*.c_fc.weight", 0),
    ("*.mlp.c_proj.weight", 1),
];
const LLAMA_WIDTHS: &[Split] = &[
    ("*.embed_tokens.weight", 1),
    ("*.q_proj.weight", 3),
    ("*.k_proj.weight", 2),
    ("*.v_proj.weight", 2),
    ("*.o_proj.weight", 0),
];
const MLP_WIDTHS: &[Split] = &[("*.gate_proj.weight", 1), ("*.up_proj.weight", 1), ("*.down_proj.weight", 0)];
const EXPERT_WIDTHS: &[Split] =
    &[("*.experts.w1.weight", 2), ("*.experts.w2.weight", 1), ("*.experts.w3.weight", 2)];

/// The pipeline, if the mesh has its axis.
pub(crate) fn pipeline(job: &Job) -> Option<Pipeline> {
    job.axis_size(STAGE_AXIS).map(|_| Pipeline::new(STAGE_AXIS))
}

impl Config {
    /// Splits the weights of a [`Model`](crate::model::Model) of this config, and those of any copies of it in the same tree,
    /// such as an optimizer's, by the names of the job's mesh axes. `tp` splits heads, MLPs and the vocabulary, `fsdp` the
    /// width, and `ep` the experts. Other axes split nothing.
    pub fn shard<'a, D: Data>(&self, job: &Job, model: Create<'a, D>) -> Create<'a, D> {
        weights(job, self, model)
    }

    /// For a pass of a model that lies so, whose ids have these dimensions split over these axes.
    pub fn dispatch(&self, job: &Job, tokens: &[(usize, &str)]) -> Dispatch {
        Dispatch::new(job, tokens, EXPERT_AXIS, TENSOR_AXIS)
    }
}

fn weights<'a, D: Data>(job: &Job, config: &Config, model: Create<'a, D>) -> Create<'a, D> {
    let (mlp, mlp_widths) =
        if config.routing().is_some() { (EXPERTS, EXPERT_WIDTHS) } else { (MLP, MLP_WIDTHS) };
    let heads = if splits_kv_heads(job, config) { BY_KV_HEAD } else { WITHIN_GROUPS };
    let (mut splits, mut widths) = match config.family {
        Family::Gpt2(_) => (GPT2.to_vec(), GPT2_WIDTHS.to_vec()),
        Family::Llama(_) => ([LLAMA, mlp, heads].concat(), [LLAMA_WIDTHS, mlp_widths].concat()),
    };
    splits.extend((!config.tied).then_some(("*lm_head.weight", 0)));
    widths.extend((!config.tied).then_some(("*lm_head.weight", 1)));
    let model = split(job, EXPERT_AXIS, config.routing().map(|_| ("*.experts.*.weight", 0)), model);
    split(job, FULL_AXIS, widths, split(job, TENSOR_AXIS, splits, model))
}

/// The axes that split so many `rows` of prompts. That of the experts does so only where its ranks get equal shares.
fn prompt_axes(job: &Job, config: &Config, rows: usize) -> Vec<&'static str> {
    let ranks = |axis| job.axis_size(axis).unwrap_or(1);
    let divides = |count: usize| count.is_multiple_of(ranks(EXPERT_AXIS));
    let shares_rows = ranks(FULL_AXIS) == 1
        && config.experts().is_some_and(divides)
        && divides(rows.div_ceil(ranks(DATA_AXIS)));
    [DATA_AXIS, FULL_AXIS].into_iter().chain(shares_rows.then_some(EXPERT_AXIS)).collect()
}

/// How experts take so many `rows` of prompts. Under `fsdp` a few tokens go to the weights, so the planner places those.
pub(crate) fn prompt_dispatch(job: &Job, config: &Config, rows: usize) -> Dispatch {
    let axes =
        prompt_axes(job, config, rows).into_iter().filter(|_| job.axis_size(FULL_AXIS).unwrap_or(1) == 1);
    config.dispatch(job, &Vec::from_iter(axes.map(|axis| (0, axis))))
}

/// Splits a tree that has a `cache`, and whose tensors all begin with so many `rows`.
pub(crate) fn state<'a, D: Data>(
    job: &Job,
    config: &Config,
    rows: usize,
    state: Create<'a, D>,
) -> Create<'a, D> {
    let by_prompt = prompt_axes(job, config, rows)
        .into_iter()
        .fold(state, |state, axis| split(job, axis, [("*", 0)], state));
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
