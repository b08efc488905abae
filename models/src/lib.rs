//! Language models and Hugging Face files for shardstep.
