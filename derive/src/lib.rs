//! The Tree derive of shardstep.
