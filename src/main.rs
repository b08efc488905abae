//! The `shardstep` command line.

fn main() {}
