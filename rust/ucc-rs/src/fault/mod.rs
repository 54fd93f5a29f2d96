//! The failure detector: when a blocked call gives up, and which rank it blames.
//!
//! Nothing here does I/O, reads a clock or starts a thread. Events and the time go in, and control
//! messages and verdicts come out. `transport::monitor` connects it to the sockets and the clock,
//! and the tests connect it to a simulated cluster.
//!
//! - A rank that leaves tells the ranks that are connected to it how far it got, and the first
//!   cause if the team has failed. So all name the same rank.
//! - The leaders of the hosts relay the first fault to every rank, in log2(hosts) hops.
//! - A rank whose call times out asks every member for its status. Their progress threads answer,
//!   which tells a late rank from a stopped one, and from one that is itself waiting.
//!   In a large team the leaders relay the query and its answers. `status` surveys a job with the
//!   same query.

pub(crate) mod blame;
pub(crate) mod control;
mod deaths;
pub(crate) mod detector;
pub(crate) mod query;
mod relay;
pub(crate) mod roster;
#[cfg(all(test, not(loom)))]
pub(crate) mod tests;
mod timeout;
pub(crate) mod timing;
pub(crate) mod verdict;
