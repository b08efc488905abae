//! A job that cannot go on ends promptly and says why, and one that can is left alone.

mod differences;
mod endurance;
mod faults;
#[cfg(feature = "mpi")]
mod network;
mod stopping;
mod suspending;
