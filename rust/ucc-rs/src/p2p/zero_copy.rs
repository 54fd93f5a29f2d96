//! Long messages from a shared tensor on this host, which the receiver copies from where they lie.
//!
//! The offer says where that is. A receiver that cannot map it accepts the message as any other.

use std::sync::Arc;

use crate::memory::buffer::Buffer;
use crate::memory::segment::Segment;
use crate::memory::shared_heap::{self, CHUNK, Descriptor};
use crate::transport::team::TeamState;

/// Where `peer` finds `data`, if it can reach it.
pub(super) fn export(data: Buffer<'_>, peer: usize, state: &TeamState) -> Option<Descriptor> {
    let connection = state.monitor.control.sockets.get(peer)?.as_ref()?;
    let (block, at) = shared_heap::find(data)?;
    (connection.share_heap(block.file()) == Ok(true)).then(|| Descriptor::new(&block, at))
}

/// A sender's tensor, as its receiver has mapped it.
pub(super) struct Source {
    /// The offer's.
    pub(super) id: u64,
    mapping: Arc<Segment>,
    at: usize,
}

impl Source {
    pub(super) fn map(
        id: u64,
        found: Descriptor,
        sender: usize,
        state: &TeamState,
    ) -> Option<Self> {
        let connection = state.monitor.control.sockets.get(sender)?.as_ref()?;
        let mapping = connection.heap.try_map(found.block, found.block_len)?.ok()?;
        Some(Self { id, mapping, at: found.at })
    }

    /// Copies the next chunk after the `done` bytes that `target` has, and returns its length.
    pub(super) fn copy_chunk(&self, target: Buffer<'_>, done: usize) -> usize {
        let chunk = target.window(done, CHUNK);
        chunk.copy_from(self.mapping.buffer(self.at + done, chunk.len()));
        chunk.len()
    }
}
