//! Looking inside a job.

mod debug;
mod timeline;
