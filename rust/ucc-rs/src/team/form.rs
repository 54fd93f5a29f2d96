//! Forms a team. The ranks meet twice in the store: to learn who is there, and who shares a host.
//! A team of several hosts meets a third time, once each host has shared its memory.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::choice::Wish;
use super::contacts::Contacts;
use super::cores::Cores;
use super::crowding::{self, Room};
use super::health::Health;
use super::rendezvous::{Rendezvous, Store};
use super::roster::{Identity, Roster};
use super::route::Route;
use super::{Meter, TeamSpec, blame, segments};
use crate::cluster::{Cluster, Hosts, Libucc, Site};
use crate::context::{Address, Context, Mailbox, Peer, Port};
use crate::network::{Links, Target, settings_to_share};
use crate::order::Membership;
use crate::progress::Patience;
use crate::shm::{Board, Host, Layout};
use crate::{Engine, Error, ErrorKind, Settings};

/// What a rank first tells the others.
#[derive(Serialize, Deserialize)]
struct Card {
    address: Address,
    port: Port,
    cores: Cores,
    room: Room,
    wish: Wish,
    /// What the user has set of the UCX settings that must be the same everywhere.
    ucx_settings: String,
}

/// What a rank tells the others once it has tried their sockets.
#[derive(Serialize, Deserialize)]
struct Reach {
    /// The first rank that it can share memory with, which may be itself.
    leader: usize,
    /// Its UCX address, if it sees a need for one.
    address: Option<Vec<u8>>,
    without_libucc: Option<String>,
}

/// A team's place in its context, given up when this is dropped.
pub(super) struct Seat {
    pub(super) context: Arc<Context>,
    pub(super) port: Port,
    mailbox: Arc<Mailbox>,
}

impl Seat {
    fn take(context: Arc<Context>, size: usize) -> Self {
        let mailbox = Arc::new(Mailbox::new(size));
        Self { port: context.hub.open_port(mailbox.clone()), context, mailbox }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.context.hub.close_port(self.port);
    }
}

/// Whose algorithms a team runs, as `describe` reports it.
pub(super) struct Chosen {
    pub(super) is_deterministic: bool,
    /// `None` if libucc is in use.
    pub(super) reason_for_native: Option<String>,
    pub(super) libucc_meter: Arc<Meter>,
}

pub(super) struct Formed {
    pub(super) seat: Seat,
    pub(super) health: Health,
    pub(super) host: Arc<Host>,
    pub(super) route: Route,
    pub(super) chosen: Chosen,
    pub(super) patience: Patience,
    pub(super) membership: Membership,
}

pub(super) fn form(
    spec: &TeamSpec,
    store: &dyn Store,
    context: Result<Arc<Context>, Error>,
) -> Result<Formed, Error> {
    spec.check()?;
    let seat = context.map(|context| Seat::take(context, spec.size));
    let mut rendezvous = Rendezvous::open(store, spec)?;
    // A rank that cannot take part says why in place of its card, so that nobody waits for it.
    let card = seat.as_ref().map_err(Error::clone).and_then(|seat| card(spec, seat));
    let (members, cards): (Vec<_>, Vec<_>) =
        rendezvous.all_gather(&(identity(spec), card))?.into_iter().unzip();
    let roster = Roster { rank: spec.rank, name: spec.name.clone().into(), members };
    let (cards, seat) = (all_or_first_error(&roster, cards)?, seat?);
    require_a_process_each(&roster, &cards)?;
    let wish = Wish::common(&roster, &Vec::from_iter(cards.iter().map(|card| card.wish)))?;
    crowding::warn_once(&roster, cards.iter().map(|card| (&card.cores, card.room)));

    let reaches = rendezvous.all_gather(&reach(&seat, &roster, &cards, wish));
    let reaches = reaches.map_err(|cause| rendezvous.give_up(cause))?;
    let reaches = all_or_first_error(&roster, reaches)?;
    let hosts = Arc::new(Hosts::new(reaches.iter().map(|reach| reach.leader)));
    let reasons = Vec::from_iter(reaches.iter().map(|reach| reach.without_libucc.as_deref()));
    let chosen = Chosen {
        is_deterministic: wish.is_deterministic,
        reason_for_native: match spec.size {
            1 => Some("a group of one rank has nothing for libucc to do".to_owned()),
            _ => wish.reason_for_native(&roster, &reasons)?,
        },
        libucc_meter: Arc::default(),
    };
    let needs_links = hosts.count() > 1 || chosen.reason_for_native.is_none();
    let give_up = |cause| rendezvous.give_up(cause);
    let contacts = Contacts {
        rank: spec.rank,
        ports: cards.iter().map(|card| card.port).collect(),
        peers: connect(&seat, &roster, &hosts, &cards, &rendezvous).map_err(give_up)?,
        links: needs_links
            .then(|| links(&seat, &roster, &hosts, &cards, reaches))
            .transpose()
            .map_err(give_up)?,
        hosts: hosts.clone(),
    };
    let hub = &seat.context.hub;
    let mut health = Health::new(roster, contacts, seat.mailbox.clone(), Arc::downgrade(hub));
    health.devices.setting = Settings::from_env()?.device_route;
    *health.devices.timeout.get_mut() = spec.timeout;

    let machine = &cards[spec.rank].cores;
    let cores =
        Vec::from_iter(cards.iter().map(|card| &card.cores).filter(|c| c.shares_cpus(machine)));
    // The layout is the whole host's, so it depends on the team alone. Patience is this rank's own.
    let is_crowded = Cores::patience(&cores, cores.len()) != Patience::ROOMY;
    let patience = Cores::patience(&cores, hub.processes().max(cores.len()));
    let layout = Layout::new(hosts.neighbours(spec.rank).len(), is_crowded);
    let routed = segments::share(&health, layout, &rendezvous)
        .map(Arc::new)
        .and_then(|host| Ok((route(&health.contacts, &host, &chosen)?, host)))
        .and_then(|routed| {
            // Other hosts have no connection yet through which to hear of a failure on this one.
            if hosts.count() > 1 {
                rendezvous.all_gather(&())?;
            }
            Ok(routed)
        });
    let members = cards.iter().map(|card| (card.address.id, card.port));
    let membership = Membership::new(spec.rank, members.collect());
    match routed {
        Ok((route, host)) => Ok(Formed { seat, health, host, route, chosen, patience, membership }),
        Err(cause) => Err(health.fail(rendezvous.give_up(cause)).clone()),
    }
}

fn identity(spec: &TeamSpec) -> Identity {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Identity { global_rank: spec.global(spec.rank), host, pid: std::process::id() }
}

fn card(spec: &TeamSpec, seat: &Seat) -> Result<Card, Error> {
    let settings = Settings::from_env()?;
    let wish = Wish {
        engine: spec.engine.unwrap_or(settings.engine),
        is_deterministic: spec.deterministic.unwrap_or(settings.deterministic),
    };
    Ok(Card {
        address: seat.context.hub.address,
        port: seat.port,
        cores: Cores::mine(),
        room: Room::mine(),
        wish,
        ucx_settings: settings_to_share(),
    })
}

fn all_or_first_error<T>(roster: &Roster, results: Vec<Result<T, Error>>) -> Result<Vec<T>, Error> {
    let named =
        |(rank, result): (usize, Result<T, Error>)| result.map_err(|e| e.at(roster.label(rank)));
    results.into_iter().enumerate().map(named).collect()
}

fn require_a_process_each(roster: &Roster, cards: &[Card]) -> Result<(), Error> {
    let mut seen = HashMap::new();
    for (rank, card) in cards.iter().enumerate() {
        if let Some(twin) = seen.insert(card.address.id, rank) {
            let both = roster.label_all(&[twin, rank]);
            let message = format!("{both} are one process. Give each rank a process of its own.");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}

/// Tries every other rank's socket, and starts UCX only if the team cannot do without.
fn reach(seat: &Seat, roster: &Roster, cards: &[Card], wish: Wish) -> Result<Reach, Error> {
    let (hub, rank) = (&seat.context.hub, roster.rank);
    let is_near = |(other, card): (usize, &Card)| Ok(other == rank || hub.reach(card.address)?);
    let near = cards.iter().enumerate().map(is_near).collect::<Result<Vec<bool>, Error>>()?;
    let leader = near.iter().position(|&is_near| is_near).unwrap_or(rank);
    let asks_for_libucc = wish.engine == Engine::Ucc && !wish.is_deterministic && cards.len() > 1;
    if !near.contains(&false) && !asks_for_libucc {
        // A team of one rank has nothing for any engine to do.
        return Ok(Reach { leader, address: None, without_libucc: Some(String::new()) });
    }
    let network = hub.open_network(seat.port)?;
    let ruled_out = wish.rules_out_libucc(network.is_tcp_only).map(str::to_owned);
    let without_libucc = ruled_out
        .or_else(|| pid_clash(roster, cards))
        .or_else(|| network.libucc().err().map(|error| error.to_string()));
    Ok(Reach { leader, address: Some(network.address.clone()), without_libucc })
}

/// libucc knows a process by its kernel and its pid, which two containers may have in common.
fn pid_clash(roster: &Roster, cards: &[Card]) -> Option<String> {
    let me = roster.rank;
    let twin = (0..me).find(|&other| {
        roster.members[other].pid == roster.members[me].pid
            && cards[other].cores.shares_cpus(&cards[me].cores)
    })?;
    let twin = roster.label(twin);
    Some(format!("libucc would mistake it for {twin}. Give a machine's ranks one PID namespace."))
}

/// The sockets to this rank's neighbours, once each has called or been called.
fn connect(
    seat: &Seat,
    roster: &Roster,
    hosts: &Hosts,
    cards: &[Card],
    rendezvous: &Rendezvous<'_>,
) -> Result<Vec<Option<Arc<Peer>>>, Error> {
    let hub = &seat.context.hub;
    let mine = |error: Error| error.at(roster.label(roster.rank));
    let mut peers = vec![None; roster.size()];
    for &rank in hosts.neighbours(roster.rank).iter().filter(|&&rank| rank != roster.rank) {
        loop {
            let mut mail = seat.mailbox.open();
            peers[rank] = hub.peer(cards[rank].address.id).map_err(mine)?;
            if peers[rank].is_some() {
                break;
            }
            seat.mailbox.wait(&mut mail, rendezvous.nap());
            let cause = mail.departures.values().find_map(|departure| departure.cause.clone());
            drop(mail);
            if !hub.reach(cards[rank].address).map_err(mine)? {
                return Err(cause.unwrap_or_else(|| blame::died(roster, rank)));
            }
            if rendezvous.is_overdue()? {
                return Err(rendezvous.timed_out(&format!("{} never called", roster.label(rank))));
            }
        }
    }
    Ok(peers)
}

fn links(
    seat: &Seat,
    roster: &Roster,
    hosts: &Hosts,
    cards: &[Card],
    reaches: Vec<Reach>,
) -> Result<Arc<Links>, Error> {
    if let Some(odd) = cards.iter().position(|card| card.ucx_settings != cards[0].ucx_settings) {
        let side = |rank: usize| format!("{} has {}", roster.label(rank), cards[rank].ucx_settings);
        let message = format!("{}, but {}. Set them alike on every host.", side(0), side(odd));
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    // A rank that reached everyone has no address. If another then missed someone, that one died.
    let target = |(card, reach): (&Card, Reach)| {
        let missed = || blame::died(roster, hosts.leaders[0]);
        Ok(Target::new(card.address.id, card.port, reach.address.ok_or_else(missed)?))
    };
    let targets = cards.iter().zip(reaches).map(target).collect::<Result<_, Error>>()?;
    let network = seat.context.hub.open_network(seat.port);
    let network = network.map_err(|error| error.at(roster.label(roster.rank)))?;
    Ok(Arc::new(Links::new(network, roster.rank, targets)))
}

fn route(contacts: &Contacts, host: &Arc<Host>, chosen: &Chosen) -> Result<Route, Error> {
    let board = Board::new(host.clone());
    let Some(links) = contacts.links.clone() else { return Ok(Route::OneHost(board)) };
    // On one host, libucc gets the whole collective by treating each rank as a host.
    let hosts = match contacts.hosts.count() {
        1 => Arc::new(Hosts::new(0..contacts.ports.len())),
        _ => contacts.hosts.clone(),
    };
    let library = chosen.reason_for_native.is_none().then(|| links.network.libucc()).transpose()?;
    Ok(Route::Cluster(Box::new(Cluster {
        board: (!hosts.is_one_rank_each()).then_some(board),
        is_deterministic: chosen.is_deterministic,
        libucc: library.map(|library| {
            [(); 2].map(|()| Libucc::new(library.clone(), chosen.libucc_meter.clone()))
        }),
        stage: None,
        site: Site { wire: links, hosts, rank: contacts.rank },
    })))
}
