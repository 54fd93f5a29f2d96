//! Bruck's all-to-all, for short parts. As a gather or a scatter it is a binomial tree.
//!
//! `ceil(log2(size))` steps. A part takes each step of its route, so up to half of the parts move
//! in each. The ranks between do not know its length, so that travels before it.

use std::ops::ControlFlow::Continue;

use super::exchanges::{Exchanges, Flow};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

const LENGTH: usize = size_of::<u32>();

/// Far more than short parts can add up to.
const LONGEST_MESSAGE: usize = 64 << 20;

/// Calls `deliver(s, part)` on rank `r` with each other rank `s`'s `send_to(r)`, and gives true. If
/// any rank's summary has a part longer than `limit`, all ranks deliver nothing and give false.
pub(crate) async fn all_to_all<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    limit: usize,
    send_to: impl Fn(usize) -> Buffer<'a>,
    mut deliver: impl FnMut(usize, Buffer<'_>),
) -> Flow<bool> {
    if exchanges.longest() > limit {
        return Continue(false);
    }
    let (pattern, rank, routes) =
        (exchanges.pattern, exchanges.group.rank, exchanges.pattern.routes());
    // A rank holds one part for each length of route. Once that has moved, it is in the message
    // of some step, at some offset.
    let (mut messages, mut moved) =
        (Vec::<BounceBuffer>::new(), vec![None::<(usize, usize)>; pattern.size]);
    for step in 0..pattern.steps {
        let moving = Vec::from_iter((1..pattern.size).filter(|&far| routes[far] >> step & 1 == 1));
        let part = |distance: usize| match moved[distance] {
            Some((step, at)) => prefixed(messages[step].buffer(), at),
            None => send_to(pattern.ahead(rank, distance)),
        };
        let outgoing = BounceBuffer::new(moving.iter().map(|&far| LENGTH + part(far).len()).sum());
        moving.iter().map(|&distance| part(distance)).fold(0, |at, part| {
            outgoing.buffer().part(at, LENGTH).write(&(part.len() as u32));
            prefixed(outgoing.buffer(), at).copy_from(part);
            at + LENGTH + part.len()
        });
        let message = exchanges.exchange_any(outgoing.buffer(), LONGEST_MESSAGE).await?;
        if exchanges.longest() > limit {
            return Continue(false);
        }
        moving.iter().fold(0, |at, &distance| {
            moved[distance] = Some((step, at));
            at + LENGTH + prefixed(message.buffer(), at).len()
        });
        messages.push(message);
    }
    for (distance, moved) in moved.into_iter().enumerate() {
        if let Some((step, at)) = moved {
            deliver(pattern.behind(rank, distance), prefixed(messages[step].buffer(), at));
        }
    }
    Continue(true)
}

/// The bytes that follow the length at `offset`.
fn prefixed(bytes: Buffer<'_>, offset: usize) -> Buffer<'_> {
    bytes.part(offset + LENGTH, bytes.part(offset, LENGTH).read::<u32>() as usize)
}
