//! Fast collective communication between processes, over shared memory, UCX and UCC.
//!
//! Each process joins a [`Group`] and makes the same calls in the same order. Every call ends:
//! with the exact result, or with an [`Error`] that names the rank at fault.
//!
//! ```
//! use ucc_rs::{FileStore, Group, ReduceOp};
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! // The rank and the size come from torchrun, srun or mpirun. Alone, this is rank 0 of 1.
//! let group = Group::builder().join(&FileStore::open(folder)?)?;
//! let mut values = [1.0_f32, 2.0];
//! group.all_reduce(&mut values, ReduceOp::Sum)?;
//! assert_eq!(values[0], group.size() as f32);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
mod group;
mod lending;
mod libucc;
mod message;
mod network;
mod order;
mod parcel;
mod progress;
mod reduce;
mod settings;
mod shm;
mod signature;
mod team;
#[cfg(all(test, not(loom)))]
mod testing;

use engine::*;
pub use error::{Error, ErrorKind};
pub use group::{Builder, Element, FileStore, Group};
pub use half::{bf16, f16};
pub use reduce::ReduceOp;
pub use team::Store;

/// What the PyTorch backend is built on. It may change in any release.
///
/// The nouns are UCC's. A process has one *context*, which holds its connections and its
/// background thread. A `Team` is an ordered group of processes, and each call posted on it gives
/// a `Request`.
#[doc(hidden)]
pub mod engine {
    pub use crate::buffer::{Buffer, Buffers};
    pub use crate::call::{Collective, Mode, Outcome, Owner, Plan, Step};
    pub use crate::device::{Allocation, Place, Stream, is_capturing, is_cuda_memory};
    pub use crate::dtype::DType;
    pub use crate::lending::SharedMemory;
    pub use crate::network::{NetworkReport, add_fallback_library_folder, network_report};
    pub use crate::order::{CallbackId, Caller};
    pub use crate::progress::Request;
    pub use crate::reduce::vector_instructions;
    pub use crate::settings::{DeviceRoute, Engine, Settings};
    pub use crate::team::{Description, FutureRoot, Reservation, Team, TeamSpec};
}
