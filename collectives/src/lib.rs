//! Collectives over any group of ranks: threads, MPI, NCCL and GPU peer memory.
//!
//! A [`Collective`] says what moves. A [`HostGroup`] runs it on host memory, and a [`DeviceGroup`] on GPU
//! memory. Both rest on the rank's [`Endpoint`], which keeps the deadline and tells the others when it fails.

mod backoff;
mod collective;
mod device;
mod element;
mod ending;
mod endpoint;
mod error;
mod group;
mod host;
mod mailbox;
#[cfg(feature = "mpi")]
pub mod mpi;
mod pulse;
pub mod threads;

pub use collective::{Collective, Piece};
pub use device::{DeviceEndpoint, DeviceGroup, DeviceSlice, PeerBoard, find_nccl};
pub use element::{Element, Reduce};
pub use ending::{Ending, Failure};
pub use endpoint::{Endpoint, Patience, Watch};
pub use error::{Error, Result};
pub use host::HostGroup;
pub use mailbox::Mailbox;
