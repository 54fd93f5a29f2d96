//! Calls on the memory of an accelerator.
//!
//! The engine never touches that memory. It queues copies and reductions on a stream, and a
//! call ends once all of its work is queued.
//!
//! A pair of ranks moves chunks from device to device if that passes a self-test: by CUDA IPC on one
//! host, or through UCX between hosts. Anything else is staged through pinned memory. Collectives
//! use the slots of a [`channel`], and messages the blocks of a [`pool`].

pub(crate) mod channel;
pub(crate) mod direct;
pub(crate) mod driver;
pub(crate) mod fence;
pub(crate) mod ipc;
pub(crate) mod message_stream;
pub(crate) mod pattern;
pub(crate) mod pool;
mod release;
pub(crate) mod report;
pub(crate) mod team;
