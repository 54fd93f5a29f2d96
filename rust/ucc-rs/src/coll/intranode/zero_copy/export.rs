//! The shared inputs that one rank exports for one step, and how it revokes them if that fails.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use crate::base::error::{Error, ErrorKind, Result};
use crate::call::lower::{Kind, Lowered};
use crate::memory::shared_heap::block::Block;
use crate::memory::shared_heap::{self, Descriptor};
use crate::progress::task::backoff;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::ShmTeam;

/// What `owner` has exported to this rank in the last round.
pub(super) fn descriptor_from(slots: &Slots, owner: usize) -> Option<Descriptor> {
    let (slot, len) = (slots.peer_slot(owner), size_of::<Descriptor>());
    let nth = if slot.len() > len { slots.rank() } else { 0 };
    let descriptor = (!slot.is_empty()).then(|| slot.part(nth * len, len).read::<Descriptor>());
    descriptor.filter(|descriptor| descriptor.block_len > 0)
}

/// If dropped before it is released, it makes sure that no peer's work on the memory counts or shows.
pub(crate) struct Export {
    /// One for all readers, or one for each.
    descriptors: SmallVec<[Descriptor; 2]>,
    /// An exported block. If peers write, it is the only one.
    block: Arc<Block>,
    /// The offset and length of what peers write into.
    written: Option<(usize, usize)>,
    /// Set while peers may be using the memory.
    shm: Option<Arc<ShmTeam>>,
}

impl Export {
    /// `None` unless this rank's inputs are shared, and have at least `min_bytes`.
    #[inline(always)]
    pub(crate) fn of(step: &Lowered, min_bytes: usize) -> Option<Self> {
        let bytes: usize = step.inputs.iter().map(|input| input.len()).sum();
        if bytes < min_bytes { None } else { Self::find(step, bytes) }
    }

    fn find(step: &Lowered, bytes: usize) -> Option<Self> {
        // Peers write their sums over the input, so an all-reduce must be in place.
        let is_written = step.kind == Kind::AllReduce;
        if is_written && step.input().as_ptr() != step.output().as_ptr() {
            return None;
        }
        let (mut descriptors, mut last) = (SmallVec::<[Descriptor; 2]>::new(), None);
        for &input in step.inputs {
            let mut descriptor = Descriptor::default();
            if !input.is_empty() {
                let (block, at) = shared_heap::find(input)?;
                descriptor = Descriptor::new(&block, at);
                last = Some(block);
            }
            descriptors.push(descriptor);
        }
        let written = is_written.then(|| (descriptors[0].at, bytes));
        Some(Self { descriptors, block: last?, written, shm: None })
    }

    /// Publishes the step's first round, with descriptors in place of data.
    pub(crate) async fn publish(&mut self, slots: &mut Slots) -> Result<()> {
        for peer in slots.shm().members.iter().filter_map(|other| other.peer.as_ref()) {
            let mut since = None;
            while !peer.share_heap(self.block.file())? {
                backoff(*since.get_or_insert_with(Instant::now)).await;
            }
        }
        slots.send_slot(size_of_val(&self.descriptors[..])).write(&self.descriptors[..]);
        self.shm = Some(slots.shm().clone());
        slots.publish_export();
        Ok(())
    }

    /// No peer uses the memory any more. An error if what they wrote may not have reached it.
    pub(crate) fn release(&mut self) -> Result<()> {
        if self.written.is_some() && self.block.is_private() {
            let message = "another call failed on the same shared tensor while this one ran, so \
                           its result is lost. Fill the tensor again, and use it on a new group.";
            return Err(Error::new(ErrorKind::System, message));
        }
        self.shm = None;
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let Some(shm) = self.shm.as_ref().filter(|_| self.block.fork_guard.is_current()) else {
            return;
        };
        shm.revoke_export();
        if let Some((at, len)) = self.written {
            shared_heap::make_private(&self.block);
            self.block.shield(at, len);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::base::dtype::DType;
    use crate::call::{Collective, Step};
    use crate::memory::buffer::Buffer;
    use crate::memory::buffer::MemoryKind;
    use crate::memory::segment::Segment;
    use crate::memory::shared_heap::SharedMemory;
    use crate::reduce::op::ReduceOp;
    use crate::testing::{host_views, run_shuffled};
    use crate::transport::shm::team::{HostConfig, Layout};

    const LEN: usize = 3 * 4096 + 100;

    /// Exports `data` to a new team, and gives the export and that team's other rank.
    fn export(data: Buffer<'_>) -> (Export, Arc<ShmTeam>) {
        let mut hosts = host_views(Layout::new(2, HostConfig::for_tests(false)), 2);
        let (peer, mut slots) = (hosts.remove(1), Slots::new(hosts.remove(0)));
        let call = Collective::AllReduce { input: data, output: data, op: ReduceOp::Sum };
        let mut export = Export::of(&Step::new(call, DType::U8).lower(0, 2), LEN).unwrap();
        assert_eq!(run_shuffled(vec![Box::pin(export.publish(&mut slots))], 0), [Ok(())]);
        (export, peer)
    }

    #[test]
    fn a_peer_reaches_exported_memory_until_a_call_on_it_fails() {
        let memory = SharedMemory::allocate(2 * LEN, false).unwrap();
        // SAFETY: the memory outlives both buffers.
        let whole = unsafe { Buffer::new(MemoryKind::Host, memory.as_ptr(), 2 * LEN) };
        let (mine, beside) = (whole.part(0, LEN), whole.part(LEN, LEN));
        whole.write(&[1u8; 2 * LEN]);
        let ((failing, peer), (mut other, _)) = (export(mine), export(beside));
        let block = &failing.block;
        let mapping = Segment::map_range(block.file(), block.offset, block.len).unwrap();
        let theirs = mapping.buffer(0, LEN);

        theirs.write(&[2u8; LEN]);
        assert!(!peer.is_any_export_revoked());
        drop(failing);
        theirs.write(&[3u8; LEN]);

        assert!(peer.is_any_export_revoked());
        assert_eq!(whole.to_vec(), [[2; LEN], [1; LEN]].concat());
        assert!(other.release().unwrap_err().to_string().contains("another call failed"));
        assert!(shared_heap::find(mine).is_none());
    }
}
