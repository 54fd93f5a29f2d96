//! Shared memory between the ranks of one host.
//!
//! For each team a rank owns one segment, which the host's other ranks map. Collectives use the
//! segment's two [`slots`], and messages use a [`ring_buffer`] to each peer.

mod flag;
pub(crate) mod ring_buffer;
pub(crate) mod rounds;
pub(crate) mod slots;
pub(crate) mod team;
