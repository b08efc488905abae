//! Owning wrappers over CUDA for shardstep.
