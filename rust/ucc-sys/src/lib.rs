//! Raw bindings to UCX, libucc and the CUDA driver, under their C names.
//!
//! None is needed to build: [`load`] finds the first two at run time. The bindings cover only
//! what ucc_rs calls, and the C headers are their documentation.

#[macro_use]
mod declare;
pub mod cuda;
#[cfg(test)]
mod headers;
mod search;
mod shared_object;
mod signals;
pub mod ucc;
pub mod ucp;

pub use search::{Libraries, load, prefixes_for_test};
