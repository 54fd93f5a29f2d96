//! Raw bindings to UCX and libucc, under their C names.
//!
//! Neither library is needed to build: [`load`] finds them at run time. The bindings cover only
//! what ucc_rs calls, and the C headers are their documentation.

#[macro_use]
mod declare;
#[cfg(test)]
mod headers;
mod search;
mod shared_object;
mod signals;
pub mod ucc;
pub mod ucp;

pub use search::{Libraries, load, prefixes_for_test};
