//! Layers with PyTorch's parameter names and initial values. The built-in models are made of these.
//!
//! A layer is a tree, which is made in a constructor and called in a step. Its weights start as `f32`, and it computes in
//! the type of its input, so to train in `bf16` only that has to be cast.

mod attention;
mod buffer;
mod conv;
mod delta_chunks;
mod delta_net;
mod delta_rule;
mod dispatch;
mod dropout;
mod embedding;
mod experts;
mod latent;
mod linear;
pub(crate) mod lora;
mod mlp;
mod norms;
mod quantized;
mod rotary;
mod router;

pub(crate) use self::norms::widened;
pub use self::{
    attention::{Attention, KvCache, Projections},
    buffer::Buffer,
    conv::Conv,
    delta_net::{DeltaNet, DeltaState},
    dispatch::Dispatch,
    dropout::Dropout,
    embedding::Embedding,
    experts::Experts,
    latent::{LatentAttention, LatentSizes},
    linear::Linear,
    lora::Lora,
    mlp::{Activation, GatedMlp},
    norms::{BatchNorm, LayerNorm, RmsNorm},
    quantized::Scheme,
    rotary::Rotary,
    router::{Router, Routing, Scoring},
};
