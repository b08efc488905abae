//! Layers with PyTorch's parameter names and initial values. The built-in models are made of these.
//!
//! A layer is a tree, which is made in a constructor and called in a step. Its weights start as `f32`, and it computes in
//! the type of its input, so to train in `bf16` only that has to be cast.

mod attention;
mod conv;
mod dispatch;
mod dropout;
mod embedding;
mod experts;
mod linear;
mod lora;
mod mlp;
mod norms;
mod rotary;

pub use self::{
    attention::{Attention, KvCache},
    conv::Conv,
    dispatch::Dispatch,
    dropout::Dropout,
    embedding::Embedding,
    experts::Experts,
    linear::Linear,
    lora::Lora,
    mlp::{Activation, GatedMlp},
    norms::{BatchNorm, LayerNorm, RmsNorm},
    rotary::Rotary,
};
