//! Collective communication between processes.
//!
//! The nouns are UCC's. A process has one *context*, which holds its connections and its
//! background thread. A [`Team`] is an ordered group of processes, formed through a [`Store`].
//! Each call posted on a team gives a [`Request`], which always ends: with the exact result, or
//! with an [`Error`] that names the rank at fault.

mod across;
mod algorithm;
mod buffer;
mod call;
mod cluster;
mod context;
mod copy;
mod device;
mod dtype;
mod error;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod lending;
mod libucc;
mod message;
mod network;
mod parcel;
mod progress;
mod reduce;
mod settings;
mod shm;
mod signature;
mod team;
#[cfg(all(test, not(loom)))]
mod testing;

pub use buffer::{Buffer, Buffers};
pub use call::{Collective, Mode, Outcome, Owner, Plan, Step};
pub use device::{Allocation, Place, Stream, is_capturing, is_cuda_memory};
pub use dtype::DType;
pub use error::{Error, ErrorKind};
pub use lending::SharedMemory;
pub use network::{NetworkReport, add_fallback_library_folder, network_report};
pub use progress::Request;
pub use reduce::{ReduceOp, vector_instructions};
pub use settings::{DeviceRoute, Engine, Settings};
pub use team::{Description, Store, Team, TeamSpec};
