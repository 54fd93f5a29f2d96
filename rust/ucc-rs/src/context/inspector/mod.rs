//! The progress thread's part in looking inside a job. This file answers other ranks' queries.

mod chains;
mod clients;
mod stacks;
mod stalls;

use std::sync::Arc;
use std::time::Instant;

use self::chains::Chain;
use self::clients::ClientTask;
use self::stacks::StackReader;
use self::stalls::Stalls;
use super::Context;
use super::team_table::TeamHandle;
use crate::base::id::{ProcessId, TeamId};
use crate::base::interpreter::{has_interpreter, note_hang};
use crate::fault::control::{ControlMessage, PendingCall, Purpose, Status};
use crate::fault::detector::FaultEvent;
use crate::fault::query::Standing;
use crate::fault::timing::QUERY_TIME;
use crate::progress::lane::Needs;
use crate::status::protocol::{Response, encode};
use crate::status::report::{Member, Report};
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::local::connection::Connection;

/// Who wants this process's stacks.
enum Asker {
    Rank(TeamId, usize, Purpose),
    Client(Arc<Connection>),
}

pub(super) struct Inspector<'a> {
    context: &'a Context,
    stalls: Stalls,
    client_tasks: Vec<ClientTask>,
    stacks: StackReader<Asker>,
    /// When it last printed its stacks for a timeout, which many ranks may have at once.
    last_timeout: Option<Instant>,
    chain: Option<Chain>,
    last_chain: Option<Instant>,
}

impl<'a> Inspector<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        let (stalls, stacks) = (Stalls::new(), StackReader::new());
        let (client_tasks, last_timeout, chain, last_chain) = Default::default();
        Self { context, stalls, client_tasks, stacks, last_timeout, chain, last_chain }
    }

    /// Whether it waits for something that does not wake the thread.
    pub(super) fn is_busy(&self) -> bool {
        !(self.stalls.surveys.is_empty() && self.client_tasks.is_empty() && self.stacks.is_idle())
            || self.chain.is_some()
    }

    pub(super) fn poll(&mut self, now: Instant) {
        self.poll_stalls(now);
        self.poll_clients(now);
        self.poll_chain(now);
        if let Some((askers, stack)) = self.stacks.poll(now) {
            askers.into_iter().for_each(|asker| self.deliver_stack(asker, &stack, now));
        }
    }

    /// Answers a status query or a stack query.
    pub(super) fn answer_rank(&mut self, team: &dyn TeamHandle, query: Delivery) {
        let Delivery::Message(from, TeamMessage::Fault(query)) = query else { return };
        match query {
            _ if from >= team.roster().size() => {}
            ControlMessage::StatusQuery(purpose) => {
                let status = self.status(team, purpose, Instant::now());
                team.monitor().handle(FaultEvent::Asked(from, purpose, status));
            }
            ControlMessage::StackQuery(purpose) => {
                let (asker, now) = (Asker::Rank(team.id(), from, purpose), Instant::now());
                match purpose {
                    Purpose::Timeout => self.follow_chain(asker, now),
                    _ => self.stacks.ask(asker, now),
                }
            }
            _ => {}
        }
    }

    fn status(&mut self, team: &dyn TeamHandle, purpose: Purpose, now: Instant) -> Status {
        if purpose != Purpose::Inspection {
            note_hang();
        }
        let report = match purpose {
            Purpose::Stall => self.join_round(team.id(), now),
            _ => self.report(now),
        };
        let own = report.groups.iter().find(|group| group.id == team.group_id());
        let (posted, last_call) = own.map_or((0, None), |own| (own.posted, own.last_call.clone()));
        let calls = report.groups.iter().flat_map(|g| g.calls.iter().map(move |call| (g, call)));
        let waiting_in = calls.min_by_key(|(_, call)| call.wait.is_none()).map(|(group, call)| {
            let peer = if let Needs::Peer(peer) = call.needs { Some(peer) } else { None };
            let peer = peer.and_then(|peer| group.members.iter().nth(peer));
            PendingCall { call: call.on_group(&group.name), peer }
        });
        let (report, has_stack) = (report.encode(), has_interpreter());
        Status { posted, last_call, waiting_in, has_stack, report }
    }

    fn id(&self) -> ProcessId {
        self.context.listener.address.id
    }

    fn report(&self, now: Instant) -> Report {
        Report {
            groups: self.context.teams.all().iter().map(|team| team.report(now)).collect(),
            forming: self.context.forming().iter().map(|team| team.report(now)).collect(),
            is_surveying: false,
        }
    }

    fn deliver_stack(&mut self, asker: Asker, stack: &str, now: Instant) {
        let (team, rank, purpose) = match asker {
            Asker::Rank(team, rank, purpose) => (team, rank, purpose),
            Asker::Client(client) => {
                return client.respond(&encode(&Response::Stack(self.id(), stack.to_owned())));
            }
        };
        let Some(team) = self.context.teams.team(team) else { return };
        let who = team.roster().label(team.roster().rank);
        match purpose {
            _ if !has_interpreter() => {}
            Purpose::Stall => log::warn!("{who} holds up the job.\n{stack}"),
            Purpose::Timeout if self.last_timeout.is_none_or(|at| now - at >= QUERY_TIME) => {
                self.last_timeout = Some(now);
                log::warn!("{who} is missing from a call that has timed out.\n{stack}");
            }
            _ => {}
        }
        team.monitor().with(|detector, _| detector.send_stack(rank, stack.to_owned()));
    }
}

/// By rank, once the team's survey has ended.
fn surveyed(team: &dyn TeamHandle) -> Option<Vec<Member>> {
    let decode = |standing: Standing<&[u8]>| standing.map(|b| postcard::from_bytes(b).ok());
    let standings = team.monitor().with(|detector, now| {
        detector.surveyed(now).map(|standings| Vec::from_iter(standings.into_iter().map(decode)))
    })?;
    let members = team.processes().into_iter().zip(team.roster().members.iter().cloned());
    let member = |((id, identity), standing)| Member { id, identity, standing };
    Some(members.zip(standings).map(member).collect())
}
