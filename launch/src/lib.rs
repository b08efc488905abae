//! Starting and ending a shardstep job.
