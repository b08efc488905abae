//! Collectives over threads, MPI, NCCL and GPU peer memory for shardstep.
