//! Calls on the memory of an accelerator.
//!
//! The engine never touches that memory. It queues copies and reductions on a stream, and a
//! call ends once all of its work is queued.
//!
//! A pair of ranks moves chunks through a device channel if one passes its self-test: CUDA IPC on
//! one host, or UCX between hosts. Anything else is staged through pinned memory and the CPU.

pub(crate) mod channel;
mod direct;
pub(crate) mod driver;
mod ipc;
pub(crate) mod report;
pub(crate) mod team;

/// What a self-test sends from `rank`. No byte is zero, and neighbouring ranks differ in all.
fn pattern(rank: usize) -> [u8; 256] {
    std::array::from_fn(|index| ((index * 7 + rank) % 255 + 1) as u8)
}
