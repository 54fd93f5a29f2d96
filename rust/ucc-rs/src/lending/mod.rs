//! Collectives on shared tensors, which peers read and write where they lie.
//!
//! A rank whose input is [`SharedMemory`] *lends* it: its first round carries the input's place
//! instead of its bytes. If every rank that has something to send lends it, they work on each
//! other's memory and a second round ends the call. Otherwise all start again, and copy.

mod block;
mod borrowed;
mod fork;
mod heap;
mod loan;

use std::future::pending;
use std::sync::Arc;

pub(crate) use borrowed::BorrowedHeap;
pub use heap::SharedMemory;
pub(crate) use heap::Sweeper;
pub(crate) use loan::Loan;
use loan::Locator;
use smallvec::SmallVec;

use crate::algorithm::{self, Agreed, Rounds};
use crate::shm::{Board, Segment};
use crate::signature::Disagreement;
use crate::team::Meter;
use crate::{Buffer, Buffers, Error, Step};

/// Runs a signed step in which some rank lends. With no `loan`, this rank has just learnt so in
/// its first round. `meter` counts the step if nothing is staged.
pub(crate) async fn run(
    board: &mut Board,
    step: &Step,
    mut loan: Option<Loan>,
    meter: &Meter,
) -> Result<Agreed, Error> {
    if let Some(loan) = &mut loan {
        loan.offer(board).await?;
        match board.collect().await {
            Ok(_) | Err(Disagreement::Lending) => {}
            Err(disagreement) => {
                // Every rank sees this, so none goes near the memory.
                loan.settle()?;
                return Ok(Err(disagreement));
            }
        }
    }
    if !board.is_everything_lent() {
        loan.as_mut().map_or(Ok(()), Loan::settle)?;
        return Ok(algorithm::run(board, step).await);
    }

    let (mut mappings, mut lent) = (SmallVec::<[Arc<Segment>; 8]>::new(), Buffers::new());
    for rank in 0..board.size() {
        let locator = (rank != board.rank()).then(|| Locator::read(board, rank)).flatten();
        let (Some(locator), Some(peer)) = (locator, &board.host().neighbours[rank].peer) else {
            lent.push(Buffer::EMPTY);
            continue;
        };
        let mapping = peer.heap.map(locator.block, locator.block_len).await?;
        lent.push(mapping.buffer(locator.at, mapping.len() - locator.at));
        mappings.push(mapping);
    }
    algorithm::run_on_loans(step, board.rank(), &lent).await;
    if board.host().is_any_loan_revoked() {
        // What was read may be anything. The lender's notice, with its cause, ends this call.
        pending::<()>().await;
    }
    let agreed = algorithm::barrier(board).await;
    loan.as_mut().map_or(Ok(()), Loan::settle)?;
    meter.count(step.collective.bytes());
    Ok(agreed)
}
