//! Forms a team: the ranks meet in the store, connect, and map each other's segments.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::TeamSpec;
use super::cores::Cores;
use super::health::{Contact, Health};
use super::rendezvous::{Rendezvous, Store};
use super::roster::{Identity, Roster};
use crate::context::{Address, Context, Mailbox, Notice, Port};
use crate::progress::Patience;
use crate::shm::{Host, Layout, Neighbour, Segment};
use crate::{Error, ErrorKind, Settings};

/// Descriptors in flight count against `ulimit -n`, summed over all of a user's processes.
const DESCRIPTORS_IN_FLIGHT: usize = 4;

/// What a rank tells the others about itself.
#[derive(Serialize, Deserialize)]
struct Card {
    identity: Identity,
    /// A rank that cannot take part says why, so that nobody waits for it.
    offer: Result<Offer, Error>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    address: Address,
    port: Port,
    cores: Cores,
}

/// A team's place in its context, given up when this is dropped.
pub(super) struct Seat {
    pub(super) context: Arc<Context>,
    pub(super) port: Port,
    mailbox: Arc<Mailbox>,
}

impl Seat {
    fn take(context: Arc<Context>) -> Self {
        let mailbox = Arc::<Mailbox>::default();
        Self { port: context.hub.open_port(mailbox.clone()), context, mailbox }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.context.hub.close_port(self.port);
    }
}

pub(super) struct Formed {
    pub(super) seat: Seat,
    pub(super) health: Health,
    pub(super) host: Host,
    pub(super) patience: Patience,
}

pub(super) fn form(
    spec: &TeamSpec,
    store: &dyn Store,
    context: Result<Arc<Context>, Error>,
) -> Result<Formed, Error> {
    spec.check()?;
    let seat = Settings::from_env().and(context).map(Seat::take);
    let offer = seat.as_ref().map_err(Error::clone).map(|seat| Offer {
        address: seat.context.hub.address,
        port: seat.port,
        cores: Cores::mine(),
    });
    let identity = Identity {
        global_rank: spec.global(spec.rank),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
    };
    let mut rendezvous = Rendezvous::open(store, spec)?;
    let cards = rendezvous.all_gather(&Card { identity, offer })?;
    let members = cards.iter().map(|card| card.identity.clone()).collect();
    let roster = Roster { rank: spec.rank, name: spec.name.clone().into(), members };
    let offers = cards.into_iter().enumerate();
    let offers =
        offers.map(|(rank, card)| card.offer.map_err(|error| error.at(roster.label(rank))));
    let offers = offers.collect::<Result<Vec<Offer>, Error>>()?;
    let seat = seat?;

    let contacts = connect(&seat, &roster, &offers, &rendezvous)?;
    let hub = &seat.context.hub;
    let health = Health::new(roster, contacts, seat.mailbox.clone(), Arc::downgrade(hub));
    let cores = Vec::from_iter(offers.iter().map(|offer| &offer.cores));
    // The layout is everyone's, so it depends on the team alone. Patience is this rank's own.
    let layout = Layout::new(spec.size, Cores::patience(&cores, spec.size) != Patience::ROOMY);
    let patience = Cores::patience(&cores, hub.processes());
    match share_segments(&health, layout, &rendezvous) {
        Ok(host) => Ok(Formed { seat, health, host, patience }),
        Err(cause) => Err(health.fail(cause).clone()),
    }
}

/// Connects to every other member.
fn connect(
    seat: &Seat,
    roster: &Roster,
    offers: &[Offer],
    rendezvous: &Rendezvous<'_>,
) -> Result<Vec<Contact>, Error> {
    let hub = &seat.context.hub;
    let mine = |error: Error| error.at(roster.label(roster.rank));
    let others = || offers.iter().enumerate().filter(|&(rank, _)| rank != roster.rank);
    let unreachable = |rank| {
        let message = format!(
            "{} has died, or cannot share memory with this rank because it is on another host, in \
             another network namespace or run by another user. Only one host is supported so far.",
            roster.label(rank)
        );
        Error::new(ErrorKind::PeerLost, message)
    };
    for (rank, offer) in others() {
        if !hub.reach(offer.address).map_err(mine)? {
            return Err(unreachable(rank));
        }
    }
    let mut contacts = Vec::from_iter(offers.iter().map(|o| Contact { port: o.port, peer: None }));
    for (rank, offer) in others() {
        loop {
            let mut mail = seat.mailbox.open();
            contacts[rank].peer = hub.peer(offer.address.id).map_err(mine)?;
            if contacts[rank].peer.is_some() {
                break;
            }
            seat.mailbox.wait(&mut mail, rendezvous.nap());
            drop(mail);
            if !hub.reach(offer.address).map_err(mine)? {
                return Err(unreachable(rank));
            }
            if rendezvous.is_overdue()? {
                return Err(rendezvous.timed_out(&format!("{} never called", roster.label(rank))));
            }
        }
    }
    Ok(contacts)
}

/// Gives this rank's segment to every other, and maps theirs.
fn share_segments(
    health: &Health,
    layout: Layout,
    rendezvous: &Rendezvous<'_>,
) -> Result<Host, Error> {
    let Health { roster, mailbox, .. } = health;
    let (rank, size) = (roster.rank, roster.size());
    let mine = |error: Error| error.at(roster.label(rank));
    let (own, fd) = Segment::create(layout.len()).map_err(mine)?;
    own.populate(0, layout.fixed_bytes()).map_err(mine)?;

    let mut segments = Vec::from_iter((0..size).map(|_| None));
    segments[rank] = Some(own);
    let mut offered = 0;
    loop {
        let mut mail = mailbox.open();
        for (from, segment) in std::mem::take(&mut mail.segments) {
            if let Some(place @ None) = segments.get_mut(from) {
                *place = Some(segment.map_err(mine)?).filter(|s| s.len() == layout.len());
                health.tell(from, Notice::Mapped);
            }
        }
        while offered + 1 < size && offered < mail.mapped.len() + DESCRIPTORS_IN_FLIGHT {
            if !offer(health, (rank + 1 + offered) % size, &fd).map_err(mine)? {
                break;
            }
            offered += 1;
        }
        let owes = |peer: &usize| {
            *peer != rank && (segments[*peer].is_none() || !mail.mapped.contains(peer))
        };
        let waited_for = Vec::from_iter((0..size).filter(owes));
        if waited_for.is_empty() {
            break;
        }
        if let Some(absentee) = health.absentees_in(&mail).iter().find(|a| owes(&a.rank)) {
            drop(mail);
            return Err(health.explain(absentee));
        }
        mailbox.wait(&mut mail, rendezvous.nap());
        drop(mail);
        if rendezvous.is_overdue()? {
            let finding = format!("{} stopped half-way", roster.label_all(&waited_for));
            return Err(rendezvous.timed_out(&finding));
        }
    }
    let neighbours =
        segments.into_iter().flatten().zip(&health.contacts).map(|(segment, contact)| Neighbour {
            segment: Arc::new(segment),
            peer: contact.peer.clone(),
        });
    Ok(Host { rank, layout, neighbours: neighbours.collect() })
}

/// Passes the descriptor to `rank`. False means that it must be tried again.
fn offer(health: &Health, rank: usize, fd: &OwnedFd) -> Result<bool, Error> {
    let peer = health.contacts[rank].peer.as_ref().expect("every other rank is connected");
    match peer.send_now(&health.packet_for(rank, Notice::Segment), Some(fd.as_fd())) {
        // A peer that has died is noticed by the wait for its answer.
        Ok(()) | Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(true),
        Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(false),
        Err(errno) => Err(Error::os("pass shared memory", errno)),
    }
}
