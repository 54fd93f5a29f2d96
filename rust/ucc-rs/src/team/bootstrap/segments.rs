//! The ranks of a host give each other their segments.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucc_rs_topology::process::keep_memory_near;

use super::block_on;
use super::rendezvous::Rendezvous;
use super::system::System;
use crate::base::error::Result;
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::segment::Segment;
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::shm::team::{Layout, Member, ShmTeam};
use crate::transport::team::TeamState;

/// Descriptors in flight count against `ulimit -n`, summed over all of a user's processes.
const DESCRIPTORS_IN_FLIGHT: usize = 4;

pub(super) fn share(
    TeamState { roster, monitor, .. }: &TeamState,
    layout: Layout,
    rendezvous: &mut Rendezvous<'_, System<'_>>,
) -> Result<ShmTeam> {
    let (control, me) = (&monitor.control, roster.rank);
    let (ranks, local_rank) = (control.hosts.local_ranks(me), control.hosts.local_rank(me));
    let mine = |error| roster.own_error(error);
    // Until this rank has offered its segment, no other can have formed the team.
    let unusable = |error| rendezvous.or_gloo(mine(error));
    let (own, fd) = Segment::create(layout.len()).map_err(unusable)?;
    keep_memory_near(own.buffer(0, own.len()).as_ptr(), own.len());
    own.populate(0, layout.fixed_bytes()).map_err(unusable)?;

    let (mut segments, mut mapped) = (BTreeMap::from([(me, own)]), BTreeSet::from([me]));
    let mut offered = 1;
    loop {
        for delivery in rendezvous.io.inbox.drain(..) {
            match delivery {
                Delivery::Segment(from, segment) if ranks.contains(&from) => {
                    let segment = Some(segment.map_err(mine)?).filter(|s| s.len() == layout.len());
                    segments.extend(segment.map(|segment| (from, segment)));
                    control.send(from, &TeamMessage::Mapped);
                }
                Delivery::Message(from, TeamMessage::Mapped) => _ = mapped.insert(from),
                other => monitor.receive(other),
            }
        }
        while offered < ranks.len().min(mapped.len() + DESCRIPTORS_IN_FLIGHT)
            && let rank = ranks[(local_rank + offered) % ranks.len()]
            && let Some(socket) = &control.sockets[rank]
            && let packet = control.packet_for(rank, &TeamMessage::Segment)
            && socket.pass(&packet, fd.as_fd()).map_err(mine)?
        {
            offered += 1;
        }
        let is_awaited = |rank: &usize| !(segments.contains_key(rank) && mapped.contains(rank));
        let awaited = Vec::from_iter(ranks.iter().copied().filter(is_awaited));
        if awaited.is_empty() {
            break;
        }
        // The rendezvous keeps the time, since a rank that is forming answers no status query.
        let (since, timeout) = (Instant::now(), Duration::MAX);
        let wait = |&rank| Wait { on: Awaited::Peer(Some(rank)), since, timeout };
        monitor.check(awaited.iter().map(wait), &monitor.lost_ranks(), since)?;
        block_on(rendezvous.wait(&awaited, rendezvous.poll_interval()))?;
    }
    let member = |(rank, segment): (usize, Segment)| Member {
        segment: Arc::new(segment),
        peer: control.sockets[rank].clone(),
    };
    Ok(ShmTeam { rank: local_rank, layout, members: segments.into_iter().map(member).collect() })
}
