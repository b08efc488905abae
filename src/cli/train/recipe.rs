//! The flags that say what a step does with a batch, and the step that follows from them.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};
use shardstep::models::{Config, Pretrained, Result};
use shardstep::{Job, Optimizer, Schedule};
use shardstep_training::{Layout, Training};

use crate::cli::arguments::Common;

const ADAM_EPSILON: f64 = 1e-8;
const MOST_RANK: i64 = 4096;

/// The flags that say what a step does with a batch.
#[derive(Args, Debug)]
#[command(next_help_heading = "The training step")]
pub struct Recipe {
    /// Train only a LoRA adapter of this rank, and keep the model frozen
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MOST_RANK))]
    pub(super) lora_rank: Option<u16>,
    /// LoRA's alpha: the adapter's output is scaled by X divided by its rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = super::positive)]
    pub(super) lora_alpha: Option<f64>,
    /// The layers that get an adapter, by the ends of their names; repeatable
    /// [default: all linear layers but the head, the routers and the routed experts]
    #[arg(long, value_name = "q_proj,v_proj", value_delimiter = ',')]
    pub(super) lora_target: Vec<String>,
    /// Accumulate gradients over this many parts of a batch, to save memory or to fill a pipeline
    /// [default: 1, or up to 4 for each pipeline stage]
    #[arg(long, value_name = "N")]
    micro_batches: Option<NonZeroUsize>,
    /// Give each pipeline stage this many separate chunks of the model, so that stages idle less
    #[arg(long, value_name = "N", default_value = "1")]
    interleave: NonZeroUsize,
    /// Compute each layer's activations again in the backward pass, instead of saving them
    #[arg(long)]
    recompute: bool,
    /// Move saved activations to host memory, as many as can be copied while the GPU computes
    #[arg(long)]
    offload: bool,
    /// The update rule
    #[arg(long, value_enum, default_value_t = Rule::Adamw)]
    pub(super) optimizer: Rule,
    /// The learning rate [default: 2e-5, 2e-4 for an adapter, or 3e-4 with --from-scratch]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    lr: Option<f64>,
    /// Raise the learning rate from 0 over this many steps
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) warmup_steps: u64,
    /// How the learning rate changes after the warm-up
    #[arg(long, value_enum, default_value_t = Shape::Constant)]
    pub(super) schedule: Shape,
    /// The learning rate at the end of a cosine or linear schedule [default: 0]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    pub(super) min_lr: Option<f64>,
    /// The betas of adamw [default: 0.9,0.95]
    #[arg(long, value_name = "A,B", value_parser = betas)]
    pub(super) betas: Option<(f64, f64)>,
    /// The momentum of sgd [default: 0]
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub(super) momentum: Option<f64>,
    /// The weight decay of all trained weights [default: 0, or 0.1 for adamw with --from-scratch]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    weight_decay: Option<f64>,
    /// Clip the global norm of the gradients to X; 0 turns that off
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = not_negative)]
    pub(super) clip: f64,
    /// The dropout rate of the embeddings, and of the output of each attention and MLP
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = fraction)]
    pub(super) dropout: f64,
    /// Do not train the weights whose names end with PATTERN, such as .bias or layers.0.*, where * matches
    /// any text; repeatable
    #[arg(long, value_name = "PATTERN")]
    pub(super) freeze: Vec<String>,
    /// Apply no weight decay to the weights whose names end with PATTERN, as for --freeze; repeatable
    #[arg(long, value_name = "PATTERN")]
    pub(super) no_decay: Vec<String>,
    /// The seed for random weights, dropout and shuffling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Rule {
    Adamw,
    Sgd,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Shape {
    Constant,
    /// Falls along half a cosine, to --min-lr at the end of the run
    Cosine,
    /// Falls along a straight line, to --min-lr at the end of the run
    Linear,
}

impl Recipe {
    /// Their number, if it is given.
    pub fn micro_batches(&self) -> Option<usize> {
        self.micro_batches.map(NonZeroUsize::get)
    }

    /// `model` as it is trained: with any new adapter, or else with all its weights as floats.
    pub fn trained(&self, job: &Job, common: &Common, mut model: Pretrained) -> Result<Pretrained> {
        match self.lora_rank {
            Some(_) if model.config.has_adapter() => {
                Err("the model has an adapter already; train that without --lora-rank, or merge it with `shardstep export`".into())
            }
            Some(rank) => {
                let targets = Vec::from_iter(self.lora_target.iter().map(|target| target.trim().to_owned()));
                model.with_new_adapter(job, rank.into(), self.lora_alpha.unwrap_or(2.0 * f64::from(rank)), &targets)
            }
            None if self.lora_alpha.is_some() || !self.lora_target.is_empty() => {
                Err("--lora-alpha and --lora-target need --lora-rank".into())
            }
            None if model.config.has_adapter() => Ok(model),
            None if common.quantizes() => Err("--quantize needs --lora-rank, as quantised weights cannot be trained".into()),
            None => {
                model.config = model.config.dequantized();
                Ok(model)
            }
        }
    }

    /// A pretrained model loses what it knows at the rate that suits random weights.
    pub(super) fn rate(&self, config: &Config, from_scratch: bool) -> f64 {
        self.lr.unwrap_or(match () {
            () if config.has_adapter() => 2e-4,
            () if from_scratch => 3e-4,
            () => 2e-5,
        })
    }

    pub(super) fn decay(&self, from_scratch: bool) -> f64 {
        self.weight_decay.unwrap_or(if from_scratch && self.optimizer == Rule::Adamw { 0.1 } else { 0.0 })
    }

    /// The step for batches of `rows` by `length`, in a run of `steps`.
    pub fn training(
        &self,
        job: &Job,
        common: &Common,
        model: &Pretrained,
        (rows, length): (usize, usize),
        steps: u64,
        from_scratch: bool,
    ) -> Result<Training> {
        let rising = Schedule::new(self.rate(&model.config, from_scratch)).warm_up(self.warmup_steps);
        let dtype = common.training_dtype(job)?;
        // The scales of quantised weights may be finer than the type that their config gives.
        let has_own_type = model.config.has_adapter() && !from_scratch && !model.config.is_quantized();
        Ok(Training {
            rows,
            length,
            layout: Layout::Padded,
            micro_batches: self.micro_batches().unwrap_or_else(|| Training::usual_micro_batches(job, rows)),
            interleave: self.interleave.get(),
            recompute: self.recompute,
            offload: self.offload,
            dtype,
            base_dtype: if has_own_type { model.dtype()? } else { dtype },
            dropout: self.dropout,
            seed: self.seed,
            optimizer: self.optimizer(self.decay(from_scratch))?,
            schedule: match (self.schedule, self.min_lr) {
                (Shape::Constant, None) => rising,
                (Shape::Constant, Some(_)) => return Err("--min-lr needs --schedule cosine or linear".into()),
                (Shape::Cosine, last) => rising.cosine(steps, last.unwrap_or(0.0)),
                (Shape::Linear, last) => rising.linear(steps, last.unwrap_or(0.0)),
            },
            memory_limit: common.memory_limit,
            is_of_version_1: false,
        })
    }

    fn optimizer(&self, decay: f64) -> Result<Optimizer> {
        let optimizer = match (self.optimizer, self.betas, self.momentum) {
            (Rule::Adamw, betas, None) => {
                let (first, second) = betas.unwrap_or((0.9, 0.95));
                Optimizer::adamw(first, second, ADAM_EPSILON)
            }
            (Rule::Sgd, None, momentum) => Optimizer::sgd(momentum.unwrap_or(0.0)),
            (Rule::Adamw, ..) => return Err("--momentum needs --optimizer sgd".into()),
            (Rule::Sgd, ..) => return Err("--betas needs --optimizer adamw".into()),
        };
        let mut optimizer = optimizer.weight_decay(decay);
        if self.clip > 0.0 {
            optimizer = optimizer.clip(self.clip);
        }
        let optimizer = self.freeze.iter().fold(optimizer, |all, end| all.freeze(&format!("*{end}")));
        Ok(self.no_decay.iter().fold(optimizer, |all, end| all.no_decay(&format!("*{end}"))))
    }
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    let is_usable = |value: &f64| (0.0..f32::MAX.into()).contains(value);
    text.parse().ok().filter(is_usable).ok_or("expected a number, 0 or more")
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|value| (0.0..1.0).contains(value))
        .ok_or("expected a number from 0 to below 1")
}

fn betas(text: &str) -> Result<(f64, f64), &'static str> {
    let (first, second) = text.split_once(',').ok_or("expected two numbers, such as 0.9,0.95")?;
    Ok((fraction(first)?, fraction(second)?))
}
