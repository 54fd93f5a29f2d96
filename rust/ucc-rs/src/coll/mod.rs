//! The collectives. Each module here imports only those that are listed before it.
//!
//! - `libucc`: steps that libucc runs between hosts.
//! - `select`: picks the algorithm.
//! - `agree`: compares the ranks' signatures, and says which route a step takes.
//! - `intranode`, `internode`: the algorithms within a host, and between hosts.
//! - `hier`: combines the two for a team that spans hosts.
//! - `cpu`: runs a step on host memory, with all of the above.
//! - `device`: runs a step in which some rank has device memory.

pub(crate) mod agree;
pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod hier;
pub(crate) mod internode;
mod intranode;
pub(crate) mod libucc;
pub(crate) mod select;
