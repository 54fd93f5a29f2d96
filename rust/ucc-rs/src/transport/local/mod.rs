//! The Unix socket between two processes of one host. It carries control messages, descriptors
//! and wake-ups, and its closing reports a peer's death.

pub(crate) mod connection;
pub(crate) mod inspection;
pub(crate) mod listener;
mod peer_heap;
pub(crate) mod socket;
