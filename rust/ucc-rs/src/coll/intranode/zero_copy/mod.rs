//! Collectives on shared tensors, which peers read and write where they lie.
//!
//! A rank whose input is [`SharedMemory`] *lends* it: its first round carries the input's place
//! instead of its bytes. If every rank that has something to send lends it, they work on each
//! other's memory and a second round ends the call. Otherwise all start again, and copy.

pub(crate) mod export;
mod in_place;

use std::future::pending;
use std::sync::Arc;

use smallvec::SmallVec;

use self::export::{ExportedBuffer, Locator};
use self::in_place::run_in_place;
use crate::base::counter::TrafficCounter;
use crate::base::error::Error;
use crate::call::Step;
use crate::call::signature::Disagreement;
use crate::coll::intranode;
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::segment::Segment;
use crate::transport::shm::rounds::{Agreed, Rounds};
use crate::transport::shm::slots::Slots;

/// Runs a signed step in which some rank lends. With no `export`, this rank has just learnt so in
/// its first round. `traffic` counts the step if nothing is staged.
pub(crate) async fn run(
    slots: &mut Slots,
    step: &Step<'_>,
    mut export: Option<ExportedBuffer>,
    traffic: &TrafficCounter,
) -> Result<Agreed, Error> {
    if let Some(export) = &mut export {
        export.offer(slots).await?;
        match slots.collect().await {
            Ok(_) | Err(Disagreement::ZeroCopy) => {}
            Err(disagreement) => {
                // Every rank sees this, so none goes near the memory.
                export.settle()?;
                return Ok(Err(disagreement));
            }
        }
    }
    if !slots.is_everything_exported() {
        export.as_mut().map_or(Ok(()), ExportedBuffer::settle)?;
        return Ok(intranode::run(slots, step).await);
    }

    let mut mappings = SmallVec::<[Option<(Arc<Segment>, usize)>; 8]>::new();
    for rank in 0..slots.size() {
        let locator = (rank != slots.rank()).then(|| Locator::read(slots, rank)).flatten();
        mappings.push(match (locator, &slots.shm().members[rank].peer) {
            (Some(found), Some(peer)) => {
                Some((peer.heap.map(found.block, found.block_len).await?, found.at))
            }
            _ => None,
        });
    }
    let exported = Buffers::from_iter(mappings.iter().map(|mapped| match mapped {
        Some((mapping, at)) => mapping.buffer(*at, mapping.len() - at),
        None => Buffer::EMPTY,
    }));
    run_in_place(step, slots.rank(), &exported).await;
    if slots.shm().is_any_export_revoked() {
        // What was read may be anything. The lender's notice, with its cause, ends this call.
        pending::<()>().await;
    }
    let agreed = intranode::barrier(slots).await;
    export.as_mut().map_or(Ok(()), ExportedBuffer::settle)?;
    traffic.count(step.collective.bytes());
    Ok(agreed)
}
