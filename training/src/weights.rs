//! What a run trains, and what it leaves frozen.

use shardstep::{DType, Tensor, Tree};
use shardstep_models::{OptimizerState, models::Model, nn::Lora};

use crate::Result;

/// The weights that change.
#[derive(Tree)]
#[expect(clippy::large_enum_variant, reason = "a run has only a few")]
pub(super) enum Trained<T = Tensor> {
    Whole {
        #[tree(name = "")]
        model: Model<T>,
    },
    Adapter {
        #[tree(name = "")]
        lora: Lora<T>,
    },
}

/// The model that an adapter is trained for.
pub(super) type Base<T = Tensor> = Option<Model<T>>;

/// What changes in training.
#[derive(Tree)]
pub(super) struct State<T = Tensor> {
    pub model: Trained<T>,
    pub optimizer: OptimizerState<Trained<T>, T>,
}

impl Trained {
    /// The model that computes in `dtype`.
    pub fn model(&self, base: &Base, dtype: DType) -> Result<Model> {
        Ok(match self {
            Trained::Whole { model } => model.cast(dtype),
            Trained::Adapter { lora } => {
                lora.apply(base.as_ref().ok_or("the adapter has no base")?)?.cast(dtype)
            }
        })
    }
}
