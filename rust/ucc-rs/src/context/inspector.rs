//! The progress thread's part in looking inside a job. It answers other ranks' queries, warns of
//! stalls, and serves `ucc-rs status`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use super::Context;
use super::coverage::Coverage;
use super::forming::FormingTeam;
use super::stacks::StackReader;
use super::team_table::TeamHandle;
use crate::base::id::{ProcessId, TeamId};
use crate::base::interpreter::{has_interpreter, note_hang};
use crate::fault::control::{ControlMessage, PendingCall, Purpose, Status};
use crate::fault::detector::FaultEvent;
use crate::fault::query::Standing;
use crate::fault::roster::Identity;
use crate::fault::timing::{ANSWER_TIME, QUERY_TIME, STACK_TIME, STALL_CHECK};
use crate::progress::lane::Needs;
use crate::status::protocol::{Request, Response, decode, encode};
use crate::status::report::{Member, Report, Wait};
use crate::status::stall::{Rounds, warning};
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::local::connection::Connection;

/// Who wants this process's stacks.
enum Asker {
    Rank(TeamId, usize, Purpose),
    Client(Arc<Connection>),
}

/// What waits for other ranks to answer.
enum Task {
    Stall(TeamId),
    Survey { client: Arc<Connection>, teams: Vec<TeamId>, members: Vec<Member>, began: Instant },
    Stack { client: Arc<Connection>, team: TeamId, rank: usize, began: Instant },
}

pub(super) struct Inspector<'a> {
    context: &'a Context,
    /// By the team that covers the waits.
    rounds: BTreeMap<TeamId, Rounds>,
    next_check: Instant,
    tasks: Vec<Task>,
    stacks: StackReader<Asker>,
    /// When it last printed its stacks for a timeout, which many ranks may have at once.
    last_timeout: Option<Instant>,
}

impl<'a> Inspector<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        let (rounds, tasks, last_timeout) = Default::default();
        let (next_check, stacks) = (Instant::now(), StackReader::new());
        Self { context, rounds, next_check, tasks, stacks, last_timeout }
    }

    /// Whether it waits for something that does not wake the thread.
    pub(super) fn is_busy(&self) -> bool {
        !self.tasks.is_empty() || !self.stacks.is_idle()
    }

    pub(super) fn poll(&mut self, now: Instant) {
        if now >= self.next_check {
            self.check_for_stalls(now);
        }
        for task in std::mem::take(&mut self.tasks) {
            let unfinished = self.advance(task, now);
            self.tasks.extend(unfinished);
        }
        if let Some((askers, stack)) = self.stacks.poll(now) {
            askers.into_iter().for_each(|asker| self.deliver_stack(asker, &stack, now));
        }
    }

    /// Answers a status query or a stack query.
    pub(super) fn answer_rank(&mut self, team: &dyn TeamHandle, query: Delivery) {
        let Delivery::Message(from, TeamMessage::Fault(query)) = query else { return };
        match query {
            _ if from >= team.roster().size() => {}
            ControlMessage::StatusQuery(purpose) => self.answer_status_query(team, from, purpose),
            ControlMessage::StackQuery(purpose) => {
                self.stacks.ask(Asker::Rank(team.id(), from, purpose), Instant::now());
            }
            _ => {}
        }
    }

    fn answer_status_query(&mut self, team: &dyn TeamHandle, from: usize, purpose: Purpose) {
        if purpose != Purpose::Inspection {
            note_hang();
        }
        let (stalled, now) = ((purpose == Purpose::Stall).then(|| team.id()), Instant::now());
        stalled.inspect(|&id| self.rounds.entry(id).or_default().join(now));
        let report = self.report(stalled, now);
        let own = report.groups.iter().find(|group| group.id == team.group_id());
        let (posted, last_call) = own.map_or((0, None), |own| (own.posted, own.last_call.clone()));
        let calls = report.groups.iter().flat_map(|g| g.calls.iter().map(move |call| (g, call)));
        let waiting_in = calls.min_by_key(|(_, call)| call.wait.is_none()).map(|(group, call)| {
            let peer = if let Needs::Peer(peer) = call.needs {
                group.members.iter().nth(peer)
            } else {
                None
            };
            PendingCall { call: call.on_group(&group.name), peer }
        });
        let (report, has_stack) = (report.encode(), has_interpreter());
        let status = Status { posted, last_call, waiting_in, has_stack, report };
        team.monitor().handle(FaultEvent::Asked(from, purpose, status));
    }

    pub(super) fn answer_client(&mut self, client: Arc<Connection>, request: &[u8]) {
        let (coverage, began) = (Coverage::new(&self.context.teams), Instant::now());
        match decode(request) {
            None => client.respond(&[]),
            Some(Request::Own) => {
                let teams = coverage.teams().map(|team| team.group_id());
                let teams = teams.chain(self.uncovered().map(|forming| forming.id())).collect();
                client.respond(&encode(&Response::Own(self.own(began), teams)));
            }
            Some(Request::Survey) => {
                self.uncovered().for_each(|forming| forming.is_asked.store(true, Relaxed));
                for team in coverage.teams() {
                    team.monitor().with(|detector, now| detector.survey(Purpose::Inspection, now));
                }
                let teams = coverage.teams().map(|team| team.id()).collect();
                self.tasks.push(Task::Survey { client, teams, members: Vec::new(), began });
            }
            Some(Request::Stack(id)) if id == self.id() => {
                self.stacks.ask(Asker::Client(client), began);
            }
            Some(Request::Stack(id)) => {
                if let Some((team, rank)) =
                    self.context.teams.ask_for_stack(id, Purpose::Inspection)
                {
                    self.tasks.push(Task::Stack { client, team: team.id(), rank, began });
                }
            }
        }
    }

    fn id(&self) -> ProcessId {
        self.context.listener.address.id
    }

    /// The teams being formed that no survey covers.
    fn uncovered(&self) -> impl Iterator<Item = Arc<FormingTeam>> {
        self.context.forming().into_iter().filter(|forming| forming.processes.get().is_none())
    }

    fn identity(&self) -> Option<Identity> {
        let widest = Coverage::new(&self.context.teams).teams().next().cloned();
        let formed = widest.map(|team| team.roster().members[team.roster().rank].clone());
        formed.or_else(|| Some(self.context.forming().first()?.identity.clone()))
    }

    fn own(&mut self, now: Instant) -> Option<Member> {
        let standing = Standing::Answered(self.report(None, now));
        Some(Member { id: self.id(), identity: self.identity()?, standing })
    }

    /// For the survey of a stall on the team `stalled`, it marks the waits that this team covers.
    fn report(&mut self, stalled: Option<TeamId>, now: Instant) -> Report {
        let (teams, forming) = (self.context.teams.all(), self.context.forming());
        let mut report = Report {
            groups: teams.iter().map(|team| team.report(now)).collect(),
            forming: forming.iter().map(|team| team.report(now)).collect(),
            is_surveying: false,
        };
        let Some(stalled) = stalled else { return report };
        let (rounds, coverage) =
            (self.rounds.entry(stalled).or_default(), Coverage::new(&self.context.teams));
        report.is_surveying = rounds.is_surveying;
        for (team, group) in teams.iter().zip(&mut report.groups) {
            if !group.calls.is_empty() && coverage.of(&team.processes()) == Some(stalled) {
                let waits = group.calls.iter_mut().flat_map(|call| &mut call.wait);
                waits.for_each(|wait| rounds.mark(wait, now));
            }
        }
        for (team, own) in forming.iter().zip(&mut report.forming) {
            if team.processes.get().and_then(|processes| coverage.of(processes)) == Some(stalled) {
                rounds.mark(&mut own.wait, now);
            }
        }
        report
    }

    fn check_for_stalls(&mut self, now: Instant) {
        let Context { teams, .. } = self.context;
        let is_near =
            |wait: &Wait| wait.limit.is_some_and(|limit| wait.length + STALL_CHECK >= limit);
        let mut near = Vec::new();
        for team in teams.all() {
            let waits =
                Vec::from_iter(team.calls(now).iter().flat_map(|call| call.wait).filter(is_near));
            near.extend((!waits.is_empty()).then(|| (team.processes(), waits)));
        }
        for forming in self.context.forming() {
            let wait = Some(forming.report(now).wait).filter(is_near);
            near.extend(forming.processes.get().cloned().zip(wait.map(|wait| vec![wait])));
        }
        self.next_check = now + STALL_CHECK;
        self.rounds.retain(|&id, _| teams.team(id).is_some());
        let coverage = (!near.is_empty()).then(|| Coverage::new(teams));
        for (processes, waits) in near {
            let id = coverage.as_ref().and_then(|coverage| coverage.of(&processes));
            let Some(team) = id.and_then(|id| teams.team(id)) else { continue };
            let rounds = self.rounds.entry(team.id()).or_default();
            if waits.iter().any(|wait| wait.overdue().is_none() || rounds.is_unseen(wait, now)) {
                self.next_check = now + STALL_CHECK / 10;
            }
            let place = (team.roster().rank, team.roster().size());
            if waits.iter().any(|wait| rounds.is_turn(wait, place, now))
                && team.monitor().with(|detector, now| detector.survey(Purpose::Stall, now))
            {
                rounds.start(now);
                note_hang();
                self.tasks.push(Task::Stall(team.id()));
            }
        }
    }

    /// Gives the task back, unless it has ended.
    fn advance(&mut self, mut task: Task, now: Instant) -> Option<Task> {
        let table = &self.context.teams;
        match &mut task {
            &mut Task::Stall(id) => {
                let team = table.team(id)?;
                let Some(mut members) = surveyed(&*team) else { return Some(task) };
                let own = team.roster().rank;
                members[own].standing = Standing::Answered(self.report(Some(id), now));
                let warning = warning(&members, own)?;
                log::warn!("{}", warning.text);
                for culprit in warning.culprits {
                    match culprit == self.id() {
                        true => self.stacks.ask(Asker::Rank(id, own, Purpose::Stall), now),
                        false => _ = table.ask_for_stack(culprit, Purpose::Stall),
                    }
                }
            }
            Task::Survey { client, teams, members, began } => {
                // In order, so that the widest team names each process.
                while let Some(&id) = teams.first() {
                    match table.team(id).map_or(Some(Vec::new()), |team| surveyed(&*team)) {
                        Some(found) => members.extend(found),
                        None => return Some(task),
                    }
                    teams.remove(0);
                }
                if now - *began < ANSWER_TIME && self.uncovered().any(|f| f.is_asked.load(Acquire))
                {
                    return Some(task);
                }
                members.splice(..0, self.own(now));
                members.sort_by_key(|member| member.report().is_none());
                let mut seen = HashSet::new();
                members.retain(|member| seen.insert(member.id));
                client.respond(&encode(&Response::Survey(std::mem::take(members))));
            }
            Task::Stack { client, team, rank, began } => {
                let team = table.team(*team).filter(|_| now - *began < STACK_TIME)?;
                let stack = team.monitor().with(|detector, _| detector.stack_of(*rank).cloned());
                let Some(stack) = stack else { return Some(task) };
                client.respond(&encode(&Response::Stack(team.processes()[*rank], stack)));
            }
        }
        None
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
            Purpose::Stall if has_interpreter() => log::warn!("{who} holds up the job.\n{stack}"),
            Purpose::Timeout
                if has_interpreter()
                    && self.last_timeout.is_none_or(|at| now - at >= QUERY_TIME) =>
            {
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
    let standings = team
        .monitor()
        .with(|d, now| Some(Vec::from_iter(d.surveyed(now)?.into_iter().map(decode))))?;
    let members = team.processes().into_iter().zip(team.roster().members.iter().cloned());
    Some(
        members
            .zip(standings)
            .map(|((id, identity), standing)| Member { id, identity, standing })
            .collect(),
    )
}
