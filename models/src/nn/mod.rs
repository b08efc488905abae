//! Layers with PyTorch's parameter names and initial values. The built-in models are made of these.
//!
//! A layer is a tree, which is made in a constructor and called in a step. Its weights start as `f32`, and it computes in
//! the type of its input, so to train in `bf16` only that has to be cast.

mod attention;
mod conv;
mod dropout;
mod embedding;
mod linear;
mod lora;
mod mlp;
mod norms;
mod rotary;

pub use self::{
    attention::{Attention, KvCache},
    conv::Conv,
    dropout::Dropout,
    embedding::Embedding,
    linear::Linear,
    lora::Lora,
    mlp::{Activation, Experts, GatedMlp},
    norms::{BatchNorm, LayerNorm, RmsNorm},
    rotary::Rotary,
};
