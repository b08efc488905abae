//! Each family maps a `config.json` to the description of a decoder, and its own names to those of the decoder's weights.
//! Its defaults are those of transformers.

mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod mixtral;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

use crate::{
    Result,
    config::{Config, Fields},
};

pub(crate) const FAMILIES: [Family; 18] = [
    deepseek_v3::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gpt2::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    olmo3::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];

pub(crate) struct Family {
    /// Its `model_type`.
    pub name: &'static str,
    pub read: fn(&Fields) -> Result<Config>,
    /// Whether a multimodal model of the same name holds one.
    pub may_be_wrapped: bool,
    /// The first that a checkpoint has counts. Parts of one stored tensor are listed in their order.
    pub aliases: &'static [&'static [Alias]],
}

/// Another name under which a layer's weight and bias may be stored. `{}` stands for each expert's number.
pub(crate) struct Alias {
    pub own: &'static str,
    pub stored: &'static str,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Layer,
    /// The weight has the layer's own name, and the bias that with `_bias`.
    Bare,
    /// The same, but each matrix is transposed, and the rows of its parts take turns.
    Interleaved,
}

const fn family(name: &'static str, read: fn(&Fields) -> Result<Config>) -> Family {
    Family { name, read, may_be_wrapped: false, aliases: &[] }
}

const fn alias(own: &'static str, stored: &'static str, form: Form) -> Alias {
    Alias { own, stored, form }
}

pub(crate) const ROUTER: &str = "block_sparse_moe.gate";
const GATE: &str = "block_sparse_moe.experts.w1";
const DOWN: &str = "block_sparse_moe.experts.w2";
const UP: &str = "block_sparse_moe.experts.w3";

const EXPERTS_APART: &[Alias] = &[
    alias(GATE, "mlp.experts.{}.gate_proj", Form::Layer),
    alias(UP, "mlp.experts.{}.up_proj", Form::Layer),
    alias(DOWN, "mlp.experts.{}.down_proj", Form::Layer),
];

/// As transformers 5 holds them.
const EXPERTS_FUSED: &[Alias] = &[
    alias(ROUTER, "mlp.gate", Form::Layer),
    alias(GATE, "mlp.experts.gate_up_proj", Form::Bare),
    alias(UP, "mlp.experts.gate_up_proj", Form::Bare),
    alias(DOWN, "mlp.experts.down_proj", Form::Bare),
];
