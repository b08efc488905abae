//! The CUDA executor.

mod codegen;
