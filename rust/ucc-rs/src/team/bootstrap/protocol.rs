//! The protocol of forming a team, with no I/O and no clock of its own.
//!
//! The ranks meet in the store, and each links to its neighbours in the tree. The rest is rounds:
//! a row from each rank goes up the tree, and a table that rank 0 makes of them comes down.

use std::sync::Arc;

use super::cores::Cores;
use super::engine_choice::EngineConfig;
use super::io::{Io, Socket, Table};
use super::oversubscription::CpuBudget;
use super::rendezvous::{Rendezvous, Stage};
use super::store::{Card, Key, Terms, garbled};
use super::tables::{self, Agreed, Decision, Member, Processes, Report, one_process};
use super::tree;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::{ProcessId, TeamId};
use crate::base::settings::Engine;
use crate::context::directory::{Process, UcxAddress};
use crate::fault::blame::gone;
use crate::fault::roster::Roster;

/// What a rank brings to a team.
pub(super) struct Own {
    pub(super) terms: Terms,
    pub(super) process: Process,
    pub(super) team_id: TeamId,
    pub(super) cores: Cores,
    pub(super) budget: CpuBudget,
}

/// The neighbours of other hosts that may yet ask for this rank's UCX address, and the card that
/// has it. This rank knows theirs, so they know its own too, unless their last team failed to form.
type Unpublished = Option<(Vec<usize>, Card)>;

impl<I: Io> Rendezvous<'_, I> {
    /// Everything up to the sharing of memory. `nonce` is random.
    pub(super) async fn agree(&mut self, nonce: u128, own: Result<Own>) -> Result<Agreed> {
        let member = own.as_ref().ok().map(|own| (own.process.clone(), own.team_id));
        let mut card = Card { is_complete: false, member, asks: Vec::new() };
        // Until all have met, a rank that gives up may try again, and the others go on waiting.
        let terms = self.meet(nonce, own.as_ref().map(|own| &own.terms), &mut card).await?;
        self.exchange(own?, &terms).await.map_err(|cause| self.give_up(cause))
    }

    async fn exchange(&mut self, mut own: Own, terms: &Terms) -> Result<Agreed> {
        let (spec, config) = (self.spec, terms.config);
        let mut unpublished = self.link(&mut own, terms).await?;
        let member = Member {
            id: own.process.address.id,
            team_id: own.team_id,
            global_rank: self.identity.global_rank,
            has_remote_neighbour: !self.remote.is_empty(),
        };
        let members = self.round(member, &mut unpublished, Ok).await?;
        self.require(members.len() == spec.size)?;

        let spans_hosts = members.iter().any(|member| member.has_remote_neighbour);
        let needs_ucx = spans_hosts || wants_libucc(config) && spec.size > 1;
        if needs_ucx {
            self.open_network(&mut own, terms)?;
        }
        let processes = self.learn_processes(&own, &members, needs_ucx).await?;

        let report = Report {
            leader: if spans_hosts { self.find_leader(&processes)? } else { 0 },
            without_libucc: match needs_ucx {
                true => self.io.without_libucc(config, &processes),
                false => Some(String::new()),
            },
            cores: own.cores,
            budget: own.budget,
        };
        let decide = |reports: Vec<Report>| {
            let roster = tables::roster(spec, &members, &processes);
            Decision::new(&roster, &members, &processes, config, &reports)
        };
        let decision = self.round(report, &mut None, decide).await.map_err(|error| {
            // Only two ranks in one process are invalid here.
            if error.kind() == ErrorKind::Invalid { self.or_gloo(error) } else { error }
        })?;
        self.require(decision.fits(spec.size))?;

        let host = decision.hosts.map.local_ranks(spec.rank).iter().filter(|&&r| r != spec.rank);
        self.connect(host.map(|&rank| (rank, &*processes.list[rank])).collect()).await?;
        self.enter(Stage::Finishing);
        Ok(Agreed { members, processes, decision })
    }

    /// Returns when every rank has called it.
    pub(super) async fn barrier(&mut self) -> Result<()> {
        self.round(true, &mut None, |_| Ok(true)).await.map(drop)
    }

    fn own_error(&self, error: Error) -> Error {
        error.at(&self.identity)
    }

    /// For what is true of any table that has come down whole.
    fn require(&self, holds: bool) -> Result<()> {
        holds.then_some(()).ok_or_else(|| self.unreadable(0, "its size is wrong"))
    }

    fn member_at(&self, rank: usize) -> Result<(Process, TeamId)> {
        let card: Option<Card> = self.get(Key::Card(rank))?;
        card.and_then(|card| card.member).ok_or_else(|| garbled("a card is missing"))
    }

    fn try_socket(&mut self, rank: usize, process: &Process) -> Result<Socket> {
        match self.io.try_socket(process.address).map_err(|error| self.own_error(error))? {
            Socket::Closed => Err(gone(&process.identity(self.spec.global(rank)).to_string())),
            socket => Ok(socket),
        }
    }

    /// Waits until the sockets to these ranks, which have been found on this host, are open.
    async fn connect(&mut self, mut peers: Vec<(usize, &Process)>) -> Result<()> {
        let mut has_tried_all = false;
        loop {
            for (rank, process) in std::mem::take(&mut peers) {
                if has_tried_all && !peers.is_empty() {
                    peers.push((rank, process));
                    continue;
                }
                match self.try_socket(rank, process)? {
                    Socket::Open => {}
                    Socket::Pending => peers.push((rank, process)),
                    _ => return Err(gone(&self.label(rank))),
                }
            }
            if peers.is_empty() {
                return Ok(());
            }
            has_tried_all = true;
            self.wait(&[peers[0].0], self.tick()).await?;
        }
    }

    /// UCX does not survive a peer with other settings, so they are compared before it starts.
    fn open_network(&mut self, own: &mut Own, root: &Terms) -> Result<()> {
        if own.terms.ucx_settings != root.ucx_settings {
            let side = |terms: &Terms| format!("{} has {}", terms.identity, terms.ucx_settings);
            let (theirs, mine) = (side(root), side(&own.terms));
            let message = format!("{theirs}, but {mine}. Set them alike on every host.");
            return Err(self.or_gloo(Error::new(ErrorKind::Mismatch, message)));
        }
        if own.process.ucx.is_none() {
            let address = self.io.open_network();
            own.process.ucx = Some(address.map_err(|error| self.or_gloo(self.own_error(error)))?);
        }
        Ok(())
    }

    /// Links to each neighbour: over its socket if that connects, and else over UCX.
    async fn link(&mut self, own: &mut Own, terms: &Terms) -> Result<Unpublished> {
        let (me, mut local, mut remote) = (self.spec.rank, Vec::new(), Vec::new());
        for rank in tree::neighbours(me, self.spec.size) {
            let (process, team_id) = self.member_at(rank)?;
            if process.address.id == own.process.address.id {
                let members = [self.identity.clone(), process.identity(self.spec.global(rank))];
                let pair = Roster { members: members.into(), ..Roster::default() };
                return Err(self.or_gloo(one_process(&pair, &[0, 1])));
            }
            if process.domain == own.process.domain
                && self.try_socket(rank, &process)? != Socket::Absent
            {
                local.push((rank, process, team_id));
            } else {
                remote.push((rank, (process.address.id, team_id)));
            }
        }

        let (mut asks, mut unpublished) = (Vec::new(), None);
        if !remote.is_empty() {
            self.open_network(own, terms)?;
            for &(rank, member) in &remote {
                match self.io.known(member.0).and_then(|process| process.ucx.clone()) {
                    Some(address) => self.link_over_ucx(rank, member, address)?,
                    None => asks.push(rank),
                }
            }
            let member = Some((own.process.clone(), own.team_id));
            let card = Card { is_complete: true, member, asks: asks.clone() };
            match asks.is_empty() {
                true => unpublished = Some((self.remote.clone(), card)),
                false => self.set(Key::Card(me), &card)?,
            }
        }
        self.connect(local.iter().map(|(rank, process, _)| (*rank, process)).collect()).await?;
        for (rank, process, team_id) in local {
            let linked = self.io.link(rank, (process.address.id, team_id), None);
            linked.map_err(|error| self.own_error(error))?;
        }
        while let Some(&rank) = asks.last() {
            match self.member_at(rank)? {
                (Process { address, ucx: Some(ucx), .. }, team_id) => {
                    self.link_over_ucx(rank, (address.id, team_id), ucx)?;
                    asks.pop();
                }
                _ => self.wait(&[rank], self.poll_interval()).await?,
            }
        }
        Ok(unpublished)
    }

    fn link_over_ucx(
        &mut self,
        rank: usize,
        member: (ProcessId, TeamId),
        address: UcxAddress,
    ) -> Result<()> {
        self.remote.push(rank);
        self.io.link(rank, member, Some(address)).map_err(|error| self.own_error(error))
    }

    /// The processes travel only if some rank does not know them all.
    async fn learn_processes(
        &mut self,
        own: &Own,
        members: &[Member],
        needs_ucx: bool,
    ) -> Result<Arc<Processes>> {
        let suffices = |process: &Arc<Process>| process.ucx.is_some() || !needs_ucx;
        let known: Option<Vec<_>> =
            members.iter().map(|member| self.io.known(member.id).filter(suffices)).collect();
        let all = |rows: Vec<bool>| Ok(!rows.contains(&false));
        let is_known_to_all = *self.round(known.is_some(), &mut None, all).await?;
        if let Some(known) = known.filter(|_| is_known_to_all) {
            return Ok(Arc::new(Processes::new(known)));
        }
        let table =
            |rows: Vec<Process>| Ok(Processes::new(rows.into_iter().map(Arc::new).collect()));
        let processes = self.round(own.process.clone(), &mut None, table).await?;
        self.require(processes.list.len() == members.len())?;
        self.io.remember(&processes);
        Ok(processes)
    }

    fn find_leader(&mut self, processes: &Processes) -> Result<usize> {
        let me = self.spec.rank;
        for &rank in processes.domains.local_ranks(me).iter().take_while(|&&rank| rank != me) {
            if self.try_socket(rank, &processes.list[rank])? != Socket::Absent {
                return Ok(rank);
            }
        }
        Ok(me)
    }

    /// Gives rank 0 every rank's row, in order, and every rank the table that `decide` makes there.
    async fn round<R, T>(
        &mut self,
        row: R,
        unpublished: &mut Unpublished,
        decide: impl FnOnce(Vec<R>) -> Result<T>,
    ) -> Result<Arc<T>>
    where
        R: Clone + Table,
        T: Table,
    {
        let (me, size) = (self.spec.rank, self.spec.size);
        let (children, mut row, mut rows) = (tree::children(me, size), Some(row), Vec::new());
        for &child in &children {
            rows.extend(row.take_if(|_| child > me));
            rows.extend(Arc::<Vec<R>>::unwrap_or_clone(self.receive(child, unpublished).await?));
        }
        rows.extend(row);
        let table = match tree::parent(me, size) {
            Some(parent) => {
                self.io.send(parent, &Arc::new(rows));
                self.receive(parent, unpublished).await?
            }
            None if rows.len() == size => Arc::new(decide(rows)?),
            None => return Err(self.unreadable(children[0], "its size is wrong")),
        };
        children.into_iter().for_each(|child| self.io.send(child, &table));
        Ok(table)
    }

    async fn receive<T: Table>(
        &mut self,
        from: usize,
        unpublished: &mut Unpublished,
    ) -> Result<Arc<T>> {
        let mut looked = self.io.now();
        loop {
            match self.io.receive(from) {
                Ok(Some(table)) => return Ok(table),
                Ok(None) => self.wait(&[from], self.tick()).await?,
                Err(error) => return Err(self.explain_loss(from, error).await),
            }
            if self.io.now() - looked >= self.tick() {
                looked = self.io.now();
                self.publish_if_asked(unpublished)?;
            }
        }
    }

    fn publish_if_asked(&self, unpublished: &mut Unpublished) -> Result<()> {
        let (me, Some((neighbours, card))) = (self.spec.rank, &*unpublished) else { return Ok(()) };
        for &rank in neighbours {
            if self.get(Key::Card(rank))?.is_some_and(|theirs: Card| theirs.asks.contains(&me)) {
                self.set(Key::Card(me), card)?;
                *unpublished = None;
                break;
            }
        }
        Ok(())
    }
}

fn wants_libucc(config: EngineConfig) -> bool {
    config.engine == Engine::Ucc && !config.is_deterministic
}
