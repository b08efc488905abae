//! Loading a model's weights from a checkpoint.

use std::{cell::RefCell, collections::BTreeSet, path::Path};

use shardstep::{Array, Checkpoint, Create, DType, Job, Plan};

use crate::{
    Config, Model, Result, Workload, config::declared_dtype, export::by_expert, hub, placement, progress,
    trained, tying,
};

/// What older checkpoints store beside the weights: masks, frequencies, and a copy of a tied embedding.
const DERIVED: [&str; 4] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq", tying::HEAD];

/// A model with its weights, split over a job's mesh.
pub struct Loaded {
    /// What steps take.
    pub model: Model<Array>,
    /// The size of this rank's shards.
    pub bytes: u64,
    /// The plan that placed the weights, if one did.
    pub plan: Option<Plan>,
}

impl Model {
    /// Loads the checkpoint in `folder` as `dtype`, or else in the type that its config gives, or that of its largest tensor.
    /// The weights lie as the names of the mesh axes say or, with a memory limit or a pipeline, as the plan for `work` does.
    pub fn load(
        job: &Job,
        config: Config,
        folder: &Path,
        dtype: Option<DType>,
        work: Option<Workload>,
    ) -> Result<Loaded> {
        let weights = Weights::open(folder)?;
        let dtype = if dtype.is_some() { dtype } else { declared_dtype(folder)? };
        let dtype = dtype.or(weights.main_dtype()).unwrap_or(DType::F32);
        let plan =
            work.filter(|work| work.needs_plan(job)).map(|work| work.plan(job, config, dtype)).transpose()?;
        let model = job.create(|| Model::new(config, dtype));
        let model = match &plan {
            Some(plan) => model.follow(plan, "model"),
            None => placement::weights(job, &config, model),
        };
        let (model, bytes) = weights.fill(job, &config, model)?;
        Ok(Loaded { model, bytes, plan })
    }
}

/// The stored weights of a Hugging Face model.
pub(crate) struct Weights<'a> {
    folder: &'a Path,
    checkpoint: Checkpoint,
}

impl<'a> Weights<'a> {
    pub fn open(folder: &'a Path) -> Result<Self> {
        // This words a missing or damaged index in Hugging Face's terms.
        if !trained::is_checkpoint(folder) {
            hub::weight_files(folder)?;
        }
        Ok(Weights { folder, checkpoint: Checkpoint::open(folder)? })
    }

    /// The type of the largest weight, if that is a float.
    fn main_dtype(&self) -> Option<DType> {
        let size = |name: &&str| self.checkpoint.shape(name).map(|shape| shape.iter().product::<usize>());
        let largest = self.checkpoint.names().filter(|name| name.ends_with(".weight")).max_by_key(size)?;
        self.checkpoint.dtype(largest).filter(|dtype| dtype.is_float())
    }

    /// Fills `model`, which must have a place for every weight. Also gives the size of this rank's shards.
    pub fn fill(
        &self,
        job: &Job,
        config: &Config,
        model: Create<'static, Model<Array>>,
    ) -> Result<(Model<Array>, u64)> {
        let of_run = trained::weight_names(&self.checkpoint);
        let stored = of_run.clone().unwrap_or_else(|| self.checkpoint.names().collect());
        let unused = RefCell::new(stored.clone());
        let experts = config.routing().map_or(0, |routing| routing.experts);
        let rename = |path: &str| {
            let name = by_expert(tied_name(stored_name(path, &stored), config, &stored));
            let name = if of_run.is_some() { trained::stored_name(path) } else { name };
            let count = if name.contains("{}") { experts } else { 1 };
            for expert in 0..count {
                unused.borrow_mut().remove(&*name.replace("{}", &expert.to_string()));
            }
            name
        };
        let (mut bar, mut bytes) = (None, 0);
        let report = |done, total| {
            bytes = total;
            if job.rank() == 0 {
                bar.get_or_insert_with(|| progress::bytes("loading", total)).set_position(done);
            }
        };
        let model = model.rename(rename).progress(report).load(self.folder)?;
        match unused.take().into_iter().find(|name| !DERIVED.iter().any(|end| name.ends_with(end))) {
            Some(name) => {
                let folder = self.folder.display();
                Err(format!(
                    "the weights in {folder} do not match its config.json, which has no place for `{name}`"
                )
                .into())
            }
            None => Ok((model, bytes)),
        }
    }
}

/// A tied embedding may be stored only as the head.
fn tied_name<'a>(name: &'a str, config: &Config, stored: &BTreeSet<&str>) -> &'a str {
    let is_head = config.tied && tying::is_embedding(name) && !stored.contains(name);
    if is_head && stored.contains(tying::HEAD) { tying::HEAD } else { name }
}

/// A checkpoint that was saved without its head lacks the first part of each name.
fn stored_name<'a>(path: &'a str, stored: &BTreeSet<&str>) -> &'a str {
    let full = path.strip_prefix("decoder.").unwrap_or(path);
    let short = full.strip_prefix("transformer.").or_else(|| full.strip_prefix("model."));
    short.filter(|short| !stored.contains(full) && stored.contains(short)).unwrap_or(full)
}
