//! What one rank lends for one step, and how it gets it back if the step fails.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::block::Block;
use super::heap;
use crate::algorithm::Rounds;
use crate::progress::backoff;
use crate::shm::{Board, Host};
use crate::{Buffer, Collective, Error, ErrorKind};

/// Lending takes a second round. Where ranks take turns on the cores, that costs as much as
/// copying this many bytes.
const SMALLEST_WHEN_CROWDED: usize = 64 << 10;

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

    fn write(self, target: Buffer) {
        let words = [self.block, self.block_len as u64, self.at as u64];
        target.write(words.map(u64::to_le_bytes).as_flattened());
    }

    /// What `owner` has lent to this rank in the round last collected.
    pub(super) fn read(board: &Board, owner: usize) -> Option<Self> {
        let inbox = board.inbox(owner);
        let nth = match inbox.len() {
            0 => return None,
            Self::BYTES => 0,
            _ => board.rank(),
        };
        let word = |at: usize| u64::from_le_bytes(inbox.part(nth * Self::BYTES + 8 * at, 8).read());
        let locator = Self { block: word(0), block_len: word(1) as usize, at: word(2) as usize };
        (locator.block_len > 0).then_some(locator)
    }
}

/// Dropped before it is settled, it makes sure that no peer's work on the memory counts or shows.
pub(crate) struct Loan {
    /// One for all readers, or one for each.
    locators: SmallVec<[Locator; 2]>,
    /// A block that is lent. If `written`, it is the only one.
    block: Arc<Block>,
    /// The place and length of what peers write into.
    written: Option<(usize, usize)>,
    /// Set while peers may be using the memory.
    host: Option<Arc<Host>>,
}

impl Loan {
    /// The loan of this rank's input, if that is shared and worth it.
    pub(crate) fn of(collective: &Collective, board: &Board) -> Option<Self> {
        let (inputs, _) = collective.buffers();
        let bytes: usize = inputs.iter().map(|input| input.len()).sum();
        let smallest = if board.is_crowded() { SMALLEST_WHEN_CROWDED } else { heap::SMALLEST };
        if bytes < smallest || board.size() == 1 {
            return None;
        }
        let is_written = match *collective {
            Collective::AllReduce { input, output, .. } if input.as_ptr() == output.as_ptr() => {
                true
            }
            Collective::AllReduce { .. } | Collective::Reduce { .. } => return None,
            Collective::Broadcast { root, .. } | Collective::Scatter { root, .. }
                if root != board.rank() =>
            {
                return None;
            }
            _ => false,
        };
        let (mut locators, mut last) = (SmallVec::<[Locator; 2]>::new(), None);
        for &input in inputs {
            let mut locator = Locator::default();
            if !input.is_empty() {
                let (block, at) = heap::find(input)?;
                locator = Locator { block: block.offset, block_len: block.len, at };
                last = Some(block);
            }
            locators.push(locator);
        }
        let written = is_written.then(|| (locators[0].at, bytes));
        Some(Self { locators, block: last?, written, host: None })
    }

    /// Takes this rank's first round.
    pub(super) async fn offer(&mut self, board: &mut Board) -> Result<(), Error> {
        for peer in board.host().neighbours.iter().filter_map(|other| other.peer.as_ref()) {
            let mut since = None;
            while !peer.share_heap(self.block.file())? {
                backoff(*since.get_or_insert_with(Instant::now)).await;
            }
        }
        let outbox = board.outbox(self.locators.len() * Locator::BYTES);
        for (nth, locator) in self.locators.iter().enumerate() {
            locator.write(outbox.part(nth * Locator::BYTES, Locator::BYTES));
        }
        self.host = Some(board.host().clone());
        board.publish_loan();
        Ok(())
    }

    /// No peer uses the memory any more. An error if what they wrote may not have reached it.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if self.written.is_some() && self.block.is_detached() {
            let message = "another call failed on the same shared tensor while this one ran, so \
                           its result is lost. Fill the tensor again, and use it on a new group.";
            return Err(Error::new(ErrorKind::System, message));
        }
        self.host = None;
        Ok(())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(host) = self.host.as_ref().filter(|_| self.block.generation.is_current()) else {
            return;
        };
        host.revoke_loan();
        if let Some((at, len)) = self.written {
            heap::detach(&self.block);
            self.block.shield(at, len);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::shm::{Layout, Segment};
    use crate::testing::{host_views, run_shuffled};
    use crate::{ReduceOp, SharedMemory};

    const LEN: usize = 3 * 4096 + 100;

    /// Offers `data` to a new team, and gives the loan and that team's other rank.
    fn lend(data: Buffer) -> (Loan, Arc<Host>) {
        let mut hosts = host_views(Layout::new(2, false), 2);
        let (peer, mut board) = (hosts.remove(1), Board::new(hosts.remove(0)));
        let call = Collective::AllReduce { input: data, output: data, op: ReduceOp::Sum };
        let mut loan = Loan::of(&call, &board).unwrap();
        assert_eq!(run_shuffled(vec![Box::pin(loan.offer(&mut board))], 0), [Ok(())]);
        (loan, peer)
    }

    #[test]
    fn a_peer_reaches_lent_memory_until_a_call_on_it_fails() {
        let memory = SharedMemory::allocate(2 * LEN, false).unwrap();
        // SAFETY: the memory outlives both buffers.
        let whole = unsafe { Buffer::host(memory.as_ptr(), 2 * LEN) };
        let (mine, beside) = (whole.part(0, LEN), whole.part(LEN, LEN));
        whole.write(&[1; 2 * LEN]);
        let ((failing, peer), (mut other, _)) = (lend(mine), lend(beside));
        let block = &failing.block;
        let mapping = Segment::map_range(block.file(), block.offset, block.len).unwrap();
        let theirs = mapping.buffer(0, LEN);

        theirs.write(&[2; LEN]);
        assert!(!peer.is_any_loan_revoked());
        drop(failing);
        theirs.write(&[3; LEN]);

        assert!(peer.is_any_loan_revoked());
        assert_eq!(whole.to_vec(), [[2; LEN], [1; LEN]].concat());
        assert!(other.settle().unwrap_err().to_string().contains("another call failed"));
        assert!(heap::find(mine).is_none());
    }
}
