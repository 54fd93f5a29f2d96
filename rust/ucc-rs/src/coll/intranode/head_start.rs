//! A step's first round with no future, for a caller that waits.
//!
//! A short step has no other round, and making and polling its futures would take as long as that
//! round does. If it is not over at once, the step's future takes over from the published slot.

use std::ops::ControlFlow::Continue;

use super::{all_gather, all_reduce_one_shot, all_to_all, broadcast};
use crate::call::lower::Lowered;
use crate::coll::agree::judge;
use crate::coll::select::Intranode;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;

/// Publishes the first round, unless the algorithm always has a second.
#[inline(always)]
pub(crate) fn publish(slots: &mut Slots, algorithm: Intranode, step: &Lowered<'_>) -> bool {
    let (own, send_to) = (|| step.recv_from(step.rank), |to| step.send_to(to));
    match algorithm {
        Intranode::TwoShot => return false,
        Intranode::Barrier => slots.publish(false),
        Intranode::Broadcast { chunk_bytes } => broadcast::publish(slots, step, chunk_bytes, 0),
        Intranode::OneShot => all_reduce_one_shot::publish(slots, step, 0),
        Intranode::AllGather => all_gather::publish(slots, step.input(), own(), 0),
        Intranode::ReduceScatter => all_to_all::publish(slots, send_to, 0),
        Intranode::AllToAll => all_to_all::publish_and_keep(slots, send_to, own(), 0),
    }
    slots.give_head_start();
    true
}

/// Completes the step, if all ranks publish within `spins`, agree, and have no more to send.
#[inline(always)]
pub(crate) fn finish(
    slots: &mut Slots,
    algorithm: Intranode,
    step: &Lowered<'_>,
    spins: u32,
) -> bool {
    let kernel = step.op.map(|_| step.kernel());
    let Some(round) =
        slots.spin(spins).filter(|&round| matches!(judge(slots, round), Continue(false)))
    else {
        return false;
    };
    let (send_to, recv_from) = (|to| step.send_to(to), |from| step.recv_from(from));
    match (algorithm, kernel) {
        (Intranode::Broadcast { chunk_bytes }, _) => broadcast::read(slots, step, chunk_bytes, 0),
        (Intranode::OneShot, Some(kernel)) => all_reduce_one_shot::read(slots, step, kernel, 0),
        (Intranode::AllGather, _) => all_gather::read(slots, recv_from, 0),
        (Intranode::ReduceScatter, Some(kernel)) => {
            all_to_all::reduce(slots, send_to, step.output(), kernel, 0);
        }
        (Intranode::AllToAll, _) => all_to_all::read(slots, recv_from, 0),
        _ => {}
    }
    slots.end_round(round);
    true
}
