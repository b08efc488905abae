//! Which dimension of the weights and of the cache each mesh axis splits. The planner places the rest.

use shardstep::{Create, DType, Data, Job, Pipeline};

use crate::{
    config::{Config, layer::Mixer},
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

/// Where an axis cuts a layer's matrix.
#[derive(Clone, Copy)]
enum Cut {
    /// This dimension of its outputs, or of its inputs.
    Outputs(usize),
    Inputs(usize),
    LastInput,
}

/// A layer's name, how many dimensions its outputs have, and where `tp` and `fsdp` cut it.
type Rule = (&'static str, usize, Option<Cut>, Option<Cut>);

const fn by_outputs(name: &'static str, outputs: usize, dim: usize) -> Rule {
    (name, outputs, Some(Cut::Outputs(dim)), Some(Cut::LastInput))
}

const fn by_inputs(name: &'static str, outputs: usize, dim: usize) -> Rule {
    (name, outputs, Some(Cut::Inputs(dim)), Some(Cut::Outputs(outputs - 1)))
}

const fn by_width(name: &'static str, outputs: usize) -> Rule {
    (name, outputs, None, Some(Cut::LastInput))
}

const RULES: &[Rule] = &[
    by_outputs("embed_tokens", 1, 0),
    by_outputs("embed_tokens_per_layer", 1, 0),
    by_outputs("lm_head", 1, 0),
    by_outputs("gate_proj", 1, 0),
    by_outputs("up_proj", 1, 0),
    by_inputs("down_proj", 1, 0),
    by_outputs("w1", 2, 1),
    by_outputs("w3", 2, 1),
    by_inputs("w2", 2, 0),
    by_outputs("in_proj_q", 2, 0),
    by_outputs("in_proj_k", 2, 0),
    by_outputs("in_proj_v", 3, 0),
    by_outputs("in_proj_z", 3, 0),
    by_inputs("out_proj", 1, 0),
    by_width("per_layer_model_projection", 1),
    by_width("q_a_proj", 1),
    by_width("kv_a_proj_with_mqa", 1),
    by_outputs("q_b_proj", 2, 0),
    by_outputs("kv_b_proj", 2, 0),
];
const BY_KEY_HEAD: &[Rule] = &[
    by_outputs("q_proj", 3, 0),
    by_outputs("k_proj", 2, 0),
    by_outputs("v_proj", 2, 0),
    by_inputs("o_proj", 1, 0),
];
const WITHIN_GROUPS: &[Rule] =
    &[by_outputs("q_proj", 3, 1), by_width("k_proj", 2), by_width("v_proj", 2), by_inputs("o_proj", 1, 1)];
const LATENT: &[Rule] = &[by_outputs("q_proj", 2, 0), by_inputs("o_proj", 1, 0)];

/// The end of a path of GPT-2, and the dimensions that `tp` and `fsdp` split.
const GPT2: &[(&str, [Option<usize>; 2])] = &[
    ("lm_head.weight", [Some(0), Some(1)]),
    (".wte.weight", [Some(0), Some(1)]),
    (".wpe.weight", [None, Some(1)]),
    (".c_attn.weight", [Some(2), Some(0)]),
    (".c_attn.bias", [Some(1), None]),
    (".attn.c_proj.weight", [Some(0), Some(2)]),
    (".c_fc.weight", [Some(1), Some(0)]),
    (".c_fc.bias", [Some(0), None]),
    (".mlp.c_proj.weight", [Some(0), Some(1)]),
];

pub(crate) fn stages(job: &Job) -> usize {
    job.axis_size(STAGE_AXIS).unwrap_or(1)
}

/// The pipeline of generation, if the mesh has stages.
pub(crate) fn pipeline(job: &Job) -> Option<Pipeline> {
    (stages(job) > 1).then(|| Pipeline::new(STAGE_AXIS).keep_results())
}

impl Config {
    /// Splits the weights of a [`Model`](crate::model::Model) of this config, and those of any copies of it in the same tree,
    /// such as an optimizer's, by the names of the job's mesh axes. `tp` splits heads, MLPs and the vocabulary, `fsdp` the
    /// width, and `ep` the experts. Other axes split nothing.
    pub fn shard<'a, D: Data>(&self, job: &Job, model: Create<'a, D>) -> Create<'a, D> {
        let parts = job.axis_size(TENSOR_AXIS).unwrap_or(1);
        let model = split(job, EXPERT_AXIS, model, |path, shape, _| {
            (path.contains(".experts.") && shape.len() > 1).then_some(0)
        });
        let model =
            split(job, TENSOR_AXIS, model, |path, shape, dtype| self.splits(parts, path, shape, dtype)[0]);
        split(job, FULL_AXIS, model, |path, shape, dtype| self.splits(parts, path, shape, dtype)[1])
    }

    /// For a pass of a model that lies so, whose ids have these dimensions split over these axes.
    pub fn dispatch(&self, job: &Job, tokens: &[(usize, &str)]) -> Dispatch {
        Dispatch::new(job, tokens, EXPERT_AXIS, TENSOR_AXIS)
    }

    /// The mixer of the layer whose number follows `stem` in `path`.
    fn mixer_at(&self, path: &str, stem: &str) -> Option<Mixer> {
        Some(self.layer(path.rsplit_once(stem)?.1.split('.').next()?.parse().ok()?).mixer)
    }

    /// The dimensions of a tensor that `tp`, which has so many `parts`, and `fsdp` split.
    fn splits(&self, parts: usize, path: &str, shape: &[usize], dtype: DType) -> [Option<usize>; 2] {
        if self.is_gpt2() {
            return GPT2.iter().find(|(end, _)| path.ends_with(end)).map_or([None; 2], |rule| rule.1);
        }
        let of_mixer = match self.mixer_at(path, "layers.") {
            Some(Mixer::Latent(_)) => LATENT,
            Some(mixer) if !splits_key_heads(parts, mixer) => WITHIN_GROUPS,
            _ => BY_KEY_HEAD,
        };
        let mut names = path.rsplit('.');
        let (kind, layer) = (names.next().unwrap_or_default(), names.next().unwrap_or_default());
        let Some(&(_, outputs, tensor, full)) = RULES.iter().chain(of_mixer).find(|rule| rule.0 == layer)
        else {
            return [None; 2];
        };
        // Quantised inputs are split by groups, unless a row has only one.
        let groups = shape.get(outputs).filter(|&&groups| groups > 1).map(|_| outputs);
        [tensor, full].map(|cut| match (cut?, kind) {
            (_, "weight_order") => None,
            (Cut::Outputs(dim), _) => {
                Some(dim).filter(|_| kind != "bias" || matches!(tensor, Some(Cut::Outputs(_))))
            }
            (_, "bias") => None,
            (_, "weight") if !dtype.is_float() => groups.or(Some(outputs + 1)),
            (Cut::Inputs(dim), "weight") => Some(outputs + dim),
            (Cut::LastInput, "weight") => shape.len().checked_sub(1),
            _ => groups,
        })
    }
}

/// The axes whose ranks have requests of their own. That of the experts is one only where its ranks get equally many experts.
pub(crate) fn lane_axes(job: &Job, config: &Config) -> Vec<&'static str> {
    let ranks = |axis| job.axis_size(axis).unwrap_or(1);
    let shares = ranks(FULL_AXIS) == 1
        && config.experts().is_some_and(|count| count.is_multiple_of(ranks(EXPERT_AXIS)));
    [DATA_AXIS, FULL_AXIS]
        .into_iter()
        .chain(shares.then_some(EXPERT_AXIS))
        .filter(|axis| ranks(axis) > 1)
        .collect()
}

pub(crate) fn lanes(job: &Job, config: &Config) -> usize {
    lane_axes(job, config).into_iter().filter_map(|axis| job.axis_size(axis)).product()
}

/// How experts take the lanes' tokens. Under `fsdp` a few tokens go to the weights, so the planner places those.
pub(crate) fn lane_dispatch(job: &Job, config: &Config) -> Dispatch {
    let axes = lane_axes(job, config).into_iter().filter(|_| job.axis_size(FULL_AXIS).unwrap_or(1) == 1);
    config.dispatch(job, &Vec::from_iter(axes.map(|axis| (0, axis))))
}

/// Splits a tree that has a paged `cache`, and whose tensors all begin with the lanes.
pub(crate) fn state<'a, D: Data>(job: &Job, config: &Config, state: Create<'a, D>) -> Create<'a, D> {
    let by_lane = lane_axes(job, config)
        .into_iter()
        .fold(state, |state, axis| split(job, axis, state, |_, _, _| Some(0)));
    let parts = job.axis_size(TENSOR_AXIS).unwrap_or(1);
    split(job, TENSOR_AXIS, by_lane, |path, _, _| match config.mixer_at(path, "cache.")? {
        Mixer::Latent(_) => None,
        Mixer::Delta(_) => Some(2),
        mixer => splits_key_heads(parts, mixer).then_some(1),
    })
}

fn split<'a, D: Data>(
    job: &Job,
    axis: &str,
    tree: Create<'a, D>,
    choose: impl Fn(&str, &[usize], DType) -> Option<usize>,
) -> Create<'a, D> {
    if job.axis_size(axis).is_some() { tree.shard_by(axis, choose) } else { tree }
}

/// Whether so many `parts` split a mixer by key head. Otherwise each part has all the keys and values, and some
/// queries of each group. The way that makes the largest part smaller wins.
fn splits_key_heads(parts: usize, mixer: Mixer) -> bool {
    let [heads, group] = mixer.heads();
    // A group's key and value weights are as large as one query head's query and output weights.
    matches!(mixer, Mixer::Delta(_))
        || heads.div_ceil(parts) * (group + 1) <= heads * (group.div_ceil(parts) + 1)
}
