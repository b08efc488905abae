//! Sharded tensors, placed by cost and replayed from CUDA graphs in lockstep.
