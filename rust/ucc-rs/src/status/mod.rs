//! What a running job can be asked: who waits for whom, and who is slow.
//!
//! Each process describes itself in a report. A *survey* collects the reports of a team, by the
//! failure detector's status query, and one analysis serves both the stall warning and
//! `ucc-rs status`. Only `client` does I/O. `context::inspector` runs the rest.

pub(crate) mod causes;
pub(crate) mod client;
pub(crate) mod job;
pub(crate) mod protocol;
pub(crate) mod rank_list;
pub(crate) mod report;
pub(crate) mod stall;
pub(crate) mod stragglers;
#[cfg(all(test, not(loom)))]
mod tests;
pub(crate) mod view;
