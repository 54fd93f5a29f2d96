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

mod base;
mod call;
mod coll;
mod context;
mod fault;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod group;
mod memory;
mod order;
mod p2p;
mod progress;
mod reduce;
mod status;
mod team;
#[cfg(all(test, not(loom)))]
mod testing;
mod transport;

pub use half::{bf16, f16};

pub use crate::base::error::{Error, ErrorKind};
pub use crate::group::Group;
pub use crate::group::builder::Builder;
pub use crate::group::element::Element;
pub use crate::group::file_store::FileStore;
pub use crate::reduce::op::ReduceOp;
pub use crate::team::bootstrap::store::Store;

/// What the PyTorch backend is built on. It may change in any release.
///
/// The nouns are UCC's. A process has one *context*, which holds its connections and its
/// progress thread. A `Team` is an ordered group of processes, and each call posted on it gives
/// a `Request`.
#[doc(hidden)]
pub mod engine {
    pub use crate::base::dtype::DType;
    pub use crate::base::error::panic_error;
    pub use crate::base::interpreter::{Interpreter, set_interpreter};
    pub use crate::base::settings::{DeviceRouteSetting, Engine, Settings};
    pub use crate::call::origin::{CallbackId, Caller};
    pub use crate::call::overlap::{Operand, OverlapError, inputs_to_stage};
    pub use crate::call::owner::{Outcome, Owner, Plan};
    pub use crate::call::splits::{count_splits, split_buffer};
    pub use crate::call::{Collective, Step};
    pub use crate::memory::buffer::{Buffer, Buffers, MemoryKind, Scratch};
    pub use crate::memory::intra_op::ThreadPool;
    pub use crate::memory::shared_heap::SharedMemory;
    pub use crate::memory::stream::{Allocation, Stream};
    pub use crate::progress::lane::Mode;
    pub use crate::progress::request::Request;
    pub use crate::reduce::op::ReduceOp;
    pub use crate::reduce::vector_instructions;
    pub use crate::status::client::host_status;
    pub use crate::status::view::HostStatus;
    pub use crate::team::blocking::{BlockingCaller, Finished};
    pub use crate::team::describe::Description;
    pub use crate::team::open_teams::{close_after_grace, open_teams};
    pub use crate::team::reservation::{FutureRoot, Reservation};
    pub use crate::team::{Team, TeamOptions, TeamSpec};
    pub use crate::transport::cuda::driver::{
        create_stream, is_capturing, is_cuda_memory, relax_capture_mode, restore_capture_mode,
    };
    pub use crate::transport::ucx::config::add_fallback_library_folder;
    pub use crate::transport::ucx::report::{NetworkReport, network_report};
}
