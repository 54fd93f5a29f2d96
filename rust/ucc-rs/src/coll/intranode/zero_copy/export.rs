//! What one rank lends for one step, and how it gets it back if the step fails.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use crate::base::error::{Error, ErrorKind};
use crate::call::Collective;
use crate::memory::buffer::Buffer;
use crate::memory::shared_heap;
use crate::memory::shared_heap::block::Block;
use crate::progress::task::backoff;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::ShmTeam;

/// Lending takes a second round. Where ranks take turns on the cores, that costs as much as
/// copying this many bytes.
const SMALLEST_WHEN_OVERSUBSCRIBED: usize = 64 << 10;

/// Where in its owner's heap a buffer starts.
#[derive(Clone, Copy, Default)]
pub(super) struct Locator {
    pub(super) block: u64,
    /// Zero for an empty buffer.
    pub(super) block_len: usize,
    pub(super) at: usize,
}

impl Locator {
    /// One of these fits beside the flag and the signature.
    const BYTES: usize = 24;

    fn write(self, target: Buffer<'_>) {
        let words = [self.block, self.block_len as u64, self.at as u64];
        target.write(words.map(u64::to_le_bytes).as_flattened());
    }

    /// What `owner` has lent to this rank in the round last collected.
    pub(super) fn read(slots: &Slots, owner: usize) -> Option<Self> {
        let peer_slot = slots.peer_slot(owner);
        let nth = match peer_slot.len() {
            0 => return None,
            Self::BYTES => 0,
            _ => slots.rank(),
        };
        let word =
            |at: usize| u64::from_le_bytes(peer_slot.part(nth * Self::BYTES + 8 * at, 8).read());
        let locator = Self { block: word(0), block_len: word(1) as usize, at: word(2) as usize };
        (locator.block_len > 0).then_some(locator)
    }
}

/// Dropped before it is settled, it makes sure that no peer's work on the memory counts or shows.
pub(crate) struct ExportedBuffer {
    /// One for all readers, or one for each.
    locators: SmallVec<[Locator; 2]>,
    /// A block that is lent. If `written`, it is the only one.
    block: Arc<Block>,
    /// The place and length of what peers write into.
    written: Option<(usize, usize)>,
    /// Set while peers may be using the memory.
    shm: Option<Arc<ShmTeam>>,
}

impl ExportedBuffer {
    /// The loan of this rank's input, if that is shared and worth it.
    pub(crate) fn of(collective: &Collective<'_>, slots: &Slots) -> Option<Self> {
        let (inputs, _) = collective.buffers();
        let bytes: usize = inputs.iter().map(|input| input.len()).sum();
        let smallest = if slots.is_oversubscribed() {
            SMALLEST_WHEN_OVERSUBSCRIBED
        } else {
            shared_heap::SMALLEST
        };
        if bytes < smallest || slots.size() == 1 {
            return None;
        }
        let is_written = match *collective {
            Collective::AllReduce { input, output, .. } if input.as_ptr() == output.as_ptr() => {
                true
            }
            Collective::AllReduce { .. } | Collective::Reduce { .. } => return None,
            Collective::Broadcast { root, .. } | Collective::Scatter { root, .. }
                if root != slots.rank() =>
            {
                return None;
            }
            _ => false,
        };
        let (mut locators, mut last) = (SmallVec::<[Locator; 2]>::new(), None);
        for &input in inputs {
            let mut locator = Locator::default();
            if !input.is_empty() {
                let (block, at) = shared_heap::find(input)?;
                locator = Locator { block: block.offset, block_len: block.len, at };
                last = Some(block);
            }
            locators.push(locator);
        }
        let written = is_written.then(|| (locators[0].at, bytes));
        Some(Self { locators, block: last?, written, shm: None })
    }

    /// Takes this rank's first round.
    pub(super) async fn offer(&mut self, slots: &mut Slots) -> Result<(), Error> {
        for peer in slots.shm().members.iter().filter_map(|other| other.peer.as_ref()) {
            let mut since = None;
            while !peer.share_heap(self.block.file())? {
                backoff(*since.get_or_insert_with(Instant::now)).await;
            }
        }
        let send_slot = slots.send_slot(self.locators.len() * Locator::BYTES);
        for (nth, locator) in self.locators.iter().enumerate() {
            locator.write(send_slot.part(nth * Locator::BYTES, Locator::BYTES));
        }
        self.shm = Some(slots.shm().clone());
        slots.publish_export();
        Ok(())
    }

    /// No peer uses the memory any more. An error if what they wrote may not have reached it.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if self.written.is_some() && self.block.is_detached() {
            let message = "another call failed on the same shared tensor while this one ran, so \
                           its result is lost. Fill the tensor again, and use it on a new group.";
            return Err(Error::new(ErrorKind::System, message));
        }
        self.shm = None;
        Ok(())
    }
}

impl Drop for ExportedBuffer {
    fn drop(&mut self) {
        let Some(shm) = self.shm.as_ref().filter(|_| self.block.fork_guard.is_current()) else {
            return;
        };
        shm.revoke_export();
        if let Some((at, len)) = self.written {
            shared_heap::detach(&self.block);
            self.block.shield(at, len);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::memory::buffer::MemoryKind;
    use crate::memory::segment::Segment;
    use crate::memory::shared_heap::SharedMemory;
    use crate::reduce::op::ReduceOp;
    use crate::testing::{host_views, run_shuffled};
    use crate::transport::shm::team::Layout;

    const LEN: usize = 3 * 4096 + 100;

    /// Offers `data` to a new team, and gives the loan and that team's other rank.
    fn lend(data: Buffer<'_>) -> (ExportedBuffer, Arc<ShmTeam>) {
        let mut hosts = host_views(Layout::new(2, false), 2);
        let (peer, mut slots) = (hosts.remove(1), Slots::new(hosts.remove(0)));
        let call = Collective::AllReduce { input: data, output: data, op: ReduceOp::Sum };
        let mut export = ExportedBuffer::of(&call, &slots).unwrap();
        assert_eq!(run_shuffled(vec![Box::pin(export.offer(&mut slots))], 0), [Ok(())]);
        (export, peer)
    }

    #[test]
    fn a_peer_reaches_lent_memory_until_a_call_on_it_fails() {
        let memory = SharedMemory::allocate(2 * LEN, false).unwrap();
        // SAFETY: the memory outlives both buffers.
        let whole = unsafe { Buffer::new(MemoryKind::Host, memory.as_ptr(), 2 * LEN) };
        let (mine, beside) = (whole.part(0, LEN), whole.part(LEN, LEN));
        whole.write(&[1; 2 * LEN]);
        let ((failing, peer), (mut other, _)) = (lend(mine), lend(beside));
        let block = &failing.block;
        let mapping = Segment::map_range(block.file(), block.offset, block.len).unwrap();
        let theirs = mapping.buffer(0, LEN);

        theirs.write(&[2; LEN]);
        assert!(!peer.is_any_export_revoked());
        drop(failing);
        theirs.write(&[3; LEN]);

        assert!(peer.is_any_export_revoked());
        assert_eq!(whole.to_vec(), [[2; LEN], [1; LEN]].concat());
        assert!(other.settle().unwrap_err().to_string().contains("another call failed"));
        assert!(shared_heap::find(mine).is_none());
    }
}
