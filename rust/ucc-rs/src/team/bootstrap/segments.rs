//! The ranks of a host give each other their segments.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ucc_rs_topology::process::keep_memory_near;

use super::rendezvous::Rendezvous;
use crate::base::error::Error;
use crate::context::message::Notice;
use crate::memory::segment::Segment;
use crate::team::health::Health;
use crate::transport::shm::team::{Layout, Member, ShmTeam};

/// Descriptors in flight count against `ulimit -n`, summed over all of a user's processes.
const DESCRIPTORS_IN_FLIGHT: usize = 4;

pub(crate) fn share(
    health: &Health,
    layout: Layout,
    rendezvous: &Rendezvous<'_>,
) -> Result<ShmTeam, Error> {
    let Health { roster, mailbox, contacts, .. } = health;
    let (ranks, place) =
        (contacts.hosts.local_ranks(roster.rank), contacts.hosts.local_rank(roster.rank));
    let mine = |error: Error| error.at(roster.label(roster.rank));
    let (own, fd) = Segment::create(layout.len()).map_err(mine)?;
    keep_memory_near(own.buffer(0, own.len()).as_ptr(), own.len());
    own.populate(0, layout.fixed_bytes()).map_err(mine)?;

    let mut segments = Vec::from_iter(ranks.iter().map(|_| None));
    segments[place] = Some(own);
    let mut offered = 0;
    loop {
        let mut mail = mailbox.open();
        for (from, segment) in std::mem::take(&mut mail.segments) {
            if let Some(nth) = ranks.iter().position(|&rank| rank == from) {
                segments[nth] = Some(segment.map_err(mine)?).filter(|s| s.len() == layout.len());
                contacts.tell(from, &Notice::Mapped);
            }
        }
        while offered + 1 < ranks.len()
            && offered < mail.mapped.len() + DESCRIPTORS_IN_FLIGHT
            && offer(health, ranks[(place + 1 + offered) % ranks.len()], &fd).map_err(mine)?
        {
            offered += 1;
        }
        let owes = |&nth: &usize| {
            nth != place && (segments[nth].is_none() || !mail.mapped.contains(&ranks[nth]))
        };
        let awaited = Vec::from_iter((0..ranks.len()).filter(owes).map(|nth| ranks[nth]));
        if awaited.is_empty() {
            break;
        }
        if let Some(absentee) =
            health.absentees_in(&mail).iter().find(|a| awaited.contains(&a.rank))
        {
            drop(mail);
            return Err(health.explain(absentee));
        }
        mailbox.wait(&mut mail, rendezvous.nap());
        drop(mail);
        if rendezvous.is_overdue()? {
            return Err(
                rendezvous.timed_out(&format!("{} stopped half-way", roster.label_all(&awaited)))
            );
        }
    }
    let neighbour = |(segment, &rank): (Segment, &usize)| Member {
        segment: Arc::new(segment),
        peer: contacts.peers[rank].clone(),
    };
    Ok(ShmTeam {
        rank: place,
        layout,
        members: segments.into_iter().flatten().zip(ranks).map(neighbour).collect(),
    })
}

/// Passes the descriptor to `rank`. False means that it must be tried again.
fn offer(health: &Health, rank: usize, fd: &OwnedFd) -> Result<bool, Error> {
    let peer = health.contacts.peers[rank].as_ref().expect("every neighbour is connected");
    peer.pass(&health.contacts.packet_for(rank, &Notice::Segment), fd.as_fd())
}
