//! CUDA IPC between the GPUs of one host.
//!
//! Ranks open memory that their peers have exported, and their streams signal each other through
//! counters in shared memory.
//!
//! A wait is queued only after the peer has queued the write that satisfies it. So all that a
//! stream waits for was queued before, and our streams cannot deadlock even on one hardware queue.

mod endpoint;
pub(super) mod handshake;
pub(crate) mod messages;
pub(super) mod ring;
pub(crate) mod signal_pad;
mod watchdog;
