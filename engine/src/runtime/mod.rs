//! Everything between a user's `main` and the executors.
//!
//! Each folder uses only those before it: `pools`, `arrays`, `trees`, then `files` and `steps`, and last `jobs`.

pub(crate) mod arrays;
pub(crate) mod files;
pub(crate) mod jobs;
pub(crate) mod pools;
pub(crate) mod steps;
pub(crate) mod trees;
