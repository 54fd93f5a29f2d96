//! One simulated rank. It runs the real protocol, and only pretends to share memory.

use std::any::Any;
use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::yield_now;

use super::cluster::{Cluster, Message, Node};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::{ProcessId, TeamId};
use crate::base::settings::Engine;
use crate::context::directory::{Process, UcxAddress};
use crate::fault::blame::died;
use crate::fault::control::Purpose;
use crate::fuzz::damage;
use crate::team::TeamSpec;
use crate::team::bootstrap::cores::Cores;
use crate::team::bootstrap::engine_choice::EngineConfig;
use crate::team::bootstrap::io::{Evidence, Io, LinkError, Socket, Suspect, Table};
use crate::team::bootstrap::pieces;
use crate::team::bootstrap::protocol::Own;
use crate::team::bootstrap::rendezvous::Rendezvous;
use crate::team::bootstrap::store::{Store, Terms};
use crate::team::bootstrap::tables::{Agreed, Processes};
use crate::transport::local::listener::Address;
use crate::transport::local::socket::Domain;

/// How long a live team takes to hear of a death.
const RELAY_TIME: Duration = Duration::from_millis(700);

/// Ids are as long on the wire as random ones.
const ID_BASE: ProcessId = 1 << 127;

pub(super) fn host_name(host: usize) -> String {
    format!("node{host:04}")
}

pub(super) fn pid(process: usize) -> u32 {
    100_000 + process as u32
}

pub(super) fn ucx_address(process: usize, len: usize) -> Vec<u8> {
    let mut address = vec![7; len];
    address[..8].copy_from_slice(&(process as u64).to_le_bytes());
    address
}

fn process(cluster: &Cluster, index: usize) -> Process {
    let (host, id) = (cluster.nodes[index].host, ID_BASE + index as u128);
    let domain = Domain { machine: format!("{host:036}\n"), namespace: 4_026_531_840 };
    let address = Address { id, token: id };
    Process { address, domain, host: host_name(host), pid: pid(index), ucx: None }
}

struct Simulated<'a> {
    cluster: Rc<RefCell<Cluster>>,
    /// Each rank's process.
    members: &'a [usize],
    me: usize,
    began: Duration,
    /// By rank, whether the link is over UCX.
    links: BTreeMap<usize, bool>,
}

pub(super) async fn form(
    cluster: Rc<RefCell<Cluster>>,
    members: &[usize],
    spec: &TeamSpec,
) -> Result<Agreed> {
    let me = members[spec.rank];
    let (process, began) = (process(&cluster.borrow(), me), cluster.borrow().now);
    let nonce = cluster.borrow_mut().rng.u128(..);
    let io = Simulated { cluster, members, me, began, links: BTreeMap::new() };
    let identity = process.identity(spec.global(spec.rank));
    let config =
        EngineConfig { engine: spec.engine.unwrap_or(Engine::Native), is_deterministic: false };
    let ucx_settings = io.node().ucx_settings.clone();
    let first = (me % 8 * 28) as u16;
    let own = Own {
        terms: Terms { identity: identity.clone(), config, ucx_settings },
        process,
        team_id: me as TeamId % 5,
        cores: Cores {
            affinity: (first..first + 28).collect(),
            quota: None,
            level2: 1 << 20,
            threads: 1,
        },
        budget: Default::default(),
    };
    let mut rendezvous = Rendezvous::new(io, spec, identity);
    let agreed = rendezvous.agree(nonce, Ok(own)).await?;
    let finished = finish(&mut rendezvous, &agreed).await;
    finished.map(|()| agreed).map_err(|cause| rendezvous.give_up(cause))
}

/// Waits as `Bootstrap::build` does.
async fn finish(rendezvous: &mut Rendezvous<'_, Simulated<'_>>, agreed: &Agreed) -> Result<()> {
    let (hosts, me) = (&agreed.decision.hosts.map, rendezvous.spec.rank);
    let members = rendezvous.io.members;
    let mut awaited = Vec::from_iter(hosts.local_ranks(me).iter().copied().filter(|&r| r != me));
    awaited.iter().for_each(|&rank| rendezvous.io.post(rank, 0, Message::Segment));
    loop {
        awaited.retain(|&rank| !rendezvous.io.node().inbox.segments.contains(&members[rank]));
        let has_died = |&&rank: &&usize| rendezvous.io.node().inbox.closed.contains(&members[rank]);
        if let Some(&rank) = awaited.iter().find(has_died) {
            return Err(died(&rendezvous.label(rank)));
        }
        if awaited.is_empty() {
            return if hosts.count() > 1 { rendezvous.barrier().await } else { Ok(()) };
        }
        rendezvous.wait(&awaited, rendezvous.poll_interval()).await?;
    }
}

impl Simulated<'_> {
    fn node(&self) -> RefMut<'_, Node> {
        RefMut::map(self.cluster.borrow_mut(), |cluster| &mut cluster.nodes[self.me])
    }

    fn post(&self, to: usize, bytes: usize, message: Message) {
        let mut cluster = self.cluster.borrow_mut();
        if cluster.acts(self.me) {
            cluster.transmit(self.me, self.members[to], bytes, message);
        }
    }

    fn maybe_damage(&self, bytes: Vec<u8>) -> Vec<u8> {
        let Cluster { damages, rng, .. } = &mut *self.cluster.borrow_mut();
        if *damages && rng.u8(..40) == 0 { damage(rng, bytes) } else { bytes }
    }

    fn touch(&self, key: &str, value: usize) {
        let counts = &mut self.node().counts;
        counts.largest_value = counts.largest_value.max(value);
        if !counts.keys.contains(key) {
            counts.keys.insert(key.to_owned());
        }
    }

    fn write(&self, key: &str, value: &[u8], appends: bool) -> Result<(), String> {
        self.touch(key, value.len());
        let mut cluster = self.cluster.borrow_mut();
        if cluster.acts(self.me) {
            let stored = cluster.store.entry(key.to_owned()).or_default();
            stored.truncate(if appends { usize::MAX } else { 0 });
            stored.extend(value);
        }
        let counts = &mut cluster.nodes[self.me].counts;
        counts.writes += 1;
        counts.bytes_written += key.len() + value.len();
        Ok(())
    }
}

impl Store for Simulated<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(key, value, false)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(key, value, true)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let value = self.cluster.borrow().store.get(key).cloned();
        let len = value.as_ref().map_or(0, Vec::len);
        self.touch(key, len);
        self.node().counts.reads += 1;
        self.node().counts.bytes_read += key.len() + len;
        Ok(value.map(|value| self.maybe_damage(value)))
    }
}

impl Io for Simulated<'_> {
    fn store(&self) -> &dyn Store {
        self
    }

    fn now(&self) -> Duration {
        self.cluster.borrow().now - self.began
    }

    async fn pause(&mut self, limit: Duration) -> bool {
        if !self.node().inbox.has_news {
            let at = self.cluster.borrow().now + limit;
            self.node().wakes_at = at;
            self.cluster.borrow_mut().schedule(at, self.me, None);
            yield_now().await;
        }
        std::mem::take(&mut self.node().inbox.has_news)
    }

    /// As with the real listener, only the lower id keeps its socket.
    fn try_socket(&mut self, address: Address) -> Result<Socket> {
        let (mut cluster, me) = (self.cluster.borrow_mut(), self.me);
        let other = usize::try_from(address.id.wrapping_sub(ID_BASE)).unwrap_or(usize::MAX);
        let place = |index: usize| cluster.nodes.get(index).map(|node| (node.host, node.user));
        let is_near = place(other) == place(me);
        let is_open = cluster.nodes[me].sockets.contains(&other);
        if is_open {
            return Ok(if cluster.is_dead(other) { Socket::Closed } else { Socket::Open });
        }
        cluster.nodes[me].counts.sockets_tried.insert(other);
        if !is_near || cluster.is_dead(other) {
            return Ok(Socket::Absent);
        }
        if me > other || !cluster.acts(me) {
            return Ok(Socket::Pending);
        }
        for (one, another) in [(me, other), (other, me)] {
            cluster.nodes[one].sockets.insert(another);
            cluster.nodes[one].watchers.insert(another);
        }
        cluster.transmit(me, other, 0, Message::Connected);
        Ok(Socket::Open)
    }

    fn open_network(&mut self) -> Result<UcxAddress> {
        self.node().counts.has_opened_ucx = true;
        if self.node().lacks_ucx {
            return Err(Error::new(ErrorKind::System, "UCX is needed."));
        }
        Ok(UcxAddress(ucx_address(self.me, self.cluster.borrow().address_bytes).into()))
    }

    fn link(&mut self, rank: usize, _: (ProcessId, TeamId), ucx: Option<UcxAddress>) -> Result<()> {
        let (mut cluster, other) = (self.cluster.borrow_mut(), self.members[rank]);
        self.links.insert(rank, ucx.is_some());
        if let Some(UcxAddress(address)) = ucx {
            assert!(cluster.damages || *address == ucx_address(other, cluster.address_bytes));
            cluster.nodes[self.me].counts.ucx_links += 1;
            cluster.nodes[other].watchers.insert(self.me);
        }
        if cluster.is_dead(other) {
            cluster.transmit(other, self.me, 0, Message::Closed);
        }
        Ok(())
    }

    fn send<T: Table>(&mut self, to: usize, table: &Arc<T>) {
        assert!(self.links.contains_key(&to));
        if self.cluster.borrow().encodes {
            return pieces::cut(&**table, |mut piece| {
                piece.bytes = self.maybe_damage(piece.bytes);
                self.post(to, piece.bytes.len(), Message::Piece(piece));
            });
        }
        let shared: Arc<dyn Any + Send + Sync> = table.clone();
        let measure = || {
            let size = postcard::ser_flavors::Size::default();
            (Arc::downgrade(&shared), postcard::serialize_with_flavor(&**table, size).unwrap())
        };
        let key = Arc::as_ptr(table) as usize;
        let bytes = self.cluster.borrow_mut().sizes.entry(key).or_insert_with(measure).1;
        self.post(to, bytes, Message::Shared(shared));
    }

    fn receive<T: Table>(&mut self, from: usize) -> Result<Option<Arc<T>>, LinkError> {
        let (inbox, sender) = (&mut self.node().inbox, self.members[from]);
        if let Some(table) = inbox.shared.entry(sender).or_default().pop_front() {
            return Ok(Some(table.downcast().expect("the ranks are in one round")));
        }
        match inbox.pieces.entry(sender).or_default().take() {
            Some(table) => table.map(|table| Some(Arc::new(table))).map_err(LinkError::Unreadable),
            None if !inbox.closed.contains(&sender) => Ok(None),
            None if self.links[&from] => Err(LinkError::Lost("reset".to_owned())),
            None => Err(LinkError::SocketClosed),
        }
    }

    fn send_failure(&mut self, cause: &Error) {
        self.links.keys().for_each(|&rank| self.post(rank, 0, Message::GaveUp(cause.clone())));
    }

    fn received_failure(&self) -> Option<Error> {
        self.node().inbox.failure.clone()
    }

    fn known(&self, id: ProcessId) -> Option<Arc<Process>> {
        let Node { learnt, directory, .. } = &mut *self.node();
        learnt.take().inspect(|processes| directory.extend(&processes.list));
        directory.get(id)
    }

    fn remember(&mut self, processes: &Arc<Processes>) {
        self.node().learnt = Some(processes.clone());
    }

    fn without_libucc(&mut self, _: EngineConfig, _: &Processes) -> Option<String> {
        Some("the native engine was asked for".to_owned())
    }

    fn shares_a_live_team(&mut self) -> bool {
        self.cluster.borrow().has_live_team
    }

    fn find_death(&mut self, _: Option<Suspect>) -> Option<(Suspect, Error)> {
        let cluster = self.cluster.borrow();
        let is_known = |&index: &usize| {
            let since = |(at, _): (Duration, _)| cluster.now - at >= RELAY_TIME;
            cluster.is_dead(index) && cluster.nodes[index].halted.is_some_and(since)
        };
        let rank = self.members.iter().position(is_known)?;
        let dead = process(&cluster, self.members[rank]);
        Some(((Evidence::Died, dead.address.id), died(&dead.identity(rank).to_string())))
    }

    fn stall_time(&mut self) -> Option<Duration> {
        self.cluster.borrow().stall_time
    }

    fn warn(&mut self, warning: &str) {
        self.cluster.borrow_mut().warnings.push(warning.to_owned());
    }

    fn show_stacks(&mut self, ranks: &[usize], _: Purpose) {
        self.cluster.borrow_mut().stacks_shown.push(ranks.to_vec());
    }

    fn is_asked_who_is_absent(&mut self, _: Option<&str>) -> bool {
        false
    }

    fn tell_who_is_absent(&mut self, _: Vec<usize>) {}
}
