//! Simulated processes, which run a [`Program`] and have a real [`Detector`] for each of their teams.
//!
//! This file stands in for `transport::monitor`, the progress thread and the lanes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::network::{MS, Network, Packet, Payload, Time};
use super::program::{Program, Step};
use crate::base::error::{Error, ErrorKind};
use crate::fault::control::{ControlMessage, PendingCall, Purpose, Status};
use crate::fault::detector::{Detector, FaultEvent};
use crate::fault::roster::CallName;
use crate::fault::timing::PROGRESS_TICK;
use crate::fault::verdict::{Awaited, Wait};

/// The programs start once the leaders have connected.
pub(super) const START: Time = 200 * MS;

/// What a process does once its program has ended, with an error or without.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Afterwards {
    Stay,
    /// Destroys the team of its last call, and goes on running.
    Destroy,
    /// Destroys all its teams, and exits.
    Exit,
    /// `os._exit`, but only after an error.
    Quit,
}

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) latency: Time,
    pub(super) timeout: Time,
    /// Each process picks one.
    pub(super) afterwards: &'static [Afterwards],
    /// A collective fails with an error of its own when a rank that it reads from has gone.
    pub(super) uses_libucc: bool,
}

pub(super) struct Ending {
    pub(super) at: Time,
    /// When the data of the last call last moved.
    pub(super) since: Time,
    pub(super) error: Option<Error>,
}

struct Member {
    detector: Detector,
    /// The ranks of other hosts that this team has connected to.
    connected: BTreeSet<usize>,
    posted: u64,
    last_call: Option<CallName>,
}

#[derive(Default)]
struct Process {
    /// By team. `None` if it is no member, or has destroyed the team.
    members: Vec<Option<Member>>,
    next_step: usize,
    busy_until: Time,
    /// The team of the current or last call.
    team: usize,
    call: Option<CallName>,
    since: Time,
    has_libucc_failed: bool,
    received: BTreeSet<usize>,
    /// The processes to which its connection has failed.
    lost: BTreeSet<usize>,
    connections: usize,
    next_wake: Time,
    /// What has come while it is stopped.
    backlog: Option<Vec<Packet>>,
    ending: Option<Ending>,
    afterwards: Option<Afterwards>,
}

pub(super) struct Job<'a> {
    program: &'a Program,
    settings: Settings,
    pub(super) network: Network,
    processes: Vec<Process>,
    /// How many processes live and have not ended their programs.
    pub(super) unfinished: usize,
    /// Whether some program has ended with no error.
    pub(super) has_any_succeeded: bool,
    pub(super) control_messages: usize,
    epoch: Instant,
}

impl<'a> Job<'a> {
    pub(super) fn new(program: &'a Program, settings: Settings, rng: Rng) -> Self {
        let size = program.steps.len();
        let network = Network::new(program.hosts.clone(), settings.latency, rng);
        let process = |index: usize| {
            let members = program.teams.iter().map(|team| {
                let rank = team.processes.binary_search(&index).ok()?;
                let (roster, hosts) = (team.rosters[rank].clone(), team.hosts.clone());
                let detector = Detector::new(roster, hosts, team.hosts.count() > 1);
                Some(Member { detector, connected: [].into(), posted: 0, last_call: None })
            });
            Process { members: members.collect(), busy_until: START, ..Process::default() }
        };
        let processes = (0..size).map(process).collect();
        let epoch = Instant::now();
        let mut job = Self {
            program,
            settings,
            network,
            processes,
            unfinished: size,
            has_any_succeeded: false,
            control_messages: 0,
            epoch,
        };
        for process in 0..size {
            job.handle_on_all_teams(process, |_| Some(FaultEvent::Bootstrapped));
            job.wake(process, START);
        }
        job
    }

    /// Runs until `limit`, or until no process is left in its program.
    pub(super) fn run(&mut self, limit: Time) {
        while self.unfinished > 0
            && let Some(packet) = self.network.next(limit)
        {
            self.receive(packet);
        }
    }

    pub(super) fn ending(&self, process: usize) -> Option<&Ending> {
        self.processes[process].ending.as_ref()
    }

    pub(super) fn has_succeeded(&self, process: usize) -> bool {
        self.ending(process).is_some_and(|ending| ending.error.is_none())
    }

    pub(super) fn has_left(&self, process: usize) -> bool {
        self.ending(process).is_some()
            && self.processes[process].afterwards != Some(Afterwards::Stay)
    }

    /// The most ranks of other hosts that any process has connected to, on the team of all.
    pub(super) fn most_connections(&self) -> usize {
        self.processes.iter().map(|process| process.connections).max().unwrap()
    }

    /// The lost ranks that a process knows of, on the team of all.
    pub(super) fn lost_ranks(&mut self, process: usize) -> Vec<usize> {
        self.with(process, 0, |detector, now| detector.lost_ranks(now)).unwrap()
    }

    pub(super) fn kill(&mut self, process: usize) {
        if !self.network.is_gone[process] {
            self.unfinished -= usize::from(self.ending(process).is_none());
            self.network.end(process);
        }
    }

    pub(super) fn stop(&mut self, process: usize) {
        self.processes[process].backlog = Some(Vec::new());
    }

    /// Its waiting thread may run before its progress thread has read anything.
    pub(super) fn resume(&mut self, process: usize) {
        let backlog = self.processes[process].backlog.take().unwrap_or_default();
        if self.network.rng.bool() && !self.network.is_gone[process] {
            self.poll(process);
        }
        backlog.into_iter().for_each(|packet| self.receive(packet));
    }

    pub(super) fn heal(&mut self) {
        self.network.heal().into_iter().for_each(|packet| self.receive(packet));
    }

    fn instant(&self, time: Time) -> Instant {
        self.epoch + Duration::from_nanos(time)
    }

    fn now(&self) -> Instant {
        self.instant(self.network.now)
    }

    fn member(&mut self, process: usize, team: usize) -> Option<&mut Member> {
        self.processes[process].members[team].as_mut()
    }

    fn wake(&mut self, process: usize, at: Time) {
        let next = &mut self.processes[process].next_wake;
        if *next == 0 || at < *next {
            *next = at;
            self.network.deliver_at(at, process, process, Payload::Wake);
        }
    }

    /// Lets a detector act, and sends its messages.
    fn with<T>(
        &mut self,
        process: usize,
        team: usize,
        action: impl FnOnce(&mut Detector, Instant) -> T,
    ) -> Option<T> {
        let now = self.now();
        let detector = &mut self.member(process, team)?.detector;
        let result = action(detector, now);
        for (rank, message) in detector.take_messages() {
            self.control_messages += 1;
            let to = self.connect(process, team, rank);
            if !matches!(message, ControlMessage::Subscribe) {
                self.network.send(process, to, Payload::Control(team, message));
            }
        }
        Some(result)
    }

    fn handle(&mut self, process: usize, team: usize, event: FaultEvent) {
        self.with(process, team, |detector, now| detector.handle(event, now));
    }

    fn handle_on_all_teams(&mut self, process: usize, event: impl Fn(usize) -> Option<FaultEvent>) {
        for team in 0..self.program.teams.len() {
            event(team).into_iter().for_each(|event| self.handle(process, team, event));
        }
    }

    /// Connects a team to a rank on first use, and gives that rank's process.
    fn connect(&mut self, process: usize, team: usize, rank: usize) -> usize {
        let to = self.program.teams[team].processes[rank];
        if self.network.is_remote(process, to)
            && self.member(process, team).is_some_and(|member| member.connected.insert(rank))
        {
            self.processes[process].connections += usize::from(team == 0);
            self.network.send(process, to, Payload::Control(team, ControlMessage::Subscribe));
            self.handle(process, team, FaultEvent::Connected(rank));
            if self.processes[process].lost.contains(&to) {
                self.handle(process, team, FaultEvent::ConnectionLost(rank, "reset".to_owned()));
            }
        }
        to
    }

    fn receive(&mut self, packet: Packet) {
        let Packet { from, to: process, .. } = packet;
        if let Some(backlog) = &mut self.processes[process].backlog {
            return backlog.push(packet);
        }
        let is_lost = self.processes[process].lost.contains(&from) && !self.network.is_gone[from];
        if self.network.is_gone[process] || is_lost || !self.network.accept(&packet) {
            return;
        }
        let teams = &self.program.teams;
        let sender = |team: usize| teams[team].processes.binary_search(&from).ok();
        match packet.payload {
            Payload::Wake if self.processes[process].next_wake > self.network.now => return,
            Payload::Wake => return self.poll(process),
            Payload::Accept => {}
            Payload::Data(tag) => _ = self.processes[process].received.insert(tag),
            Payload::Control(team, ControlMessage::StatusQuery(_)) => {
                self.answer(process, team, sender(team).unwrap());
            }
            Payload::Control(team, message) => {
                self.handle(process, team, FaultEvent::Received(sender(team).unwrap(), message));
            }
            Payload::HungUp => {
                self.handle_on_all_teams(process, |t| sender(t).map(FaultEvent::HungUp))
            }
            Payload::SocketClosed => {
                self.handle_on_all_teams(process, |team| {
                    sender(team).map(FaultEvent::SocketClosed)
                });
            }
            Payload::ConnectionLost => {
                self.processes[process].lost.insert(from);
                for team in 0..teams.len() {
                    if let Some(rank) = sender(team)
                        && self.member(process, team).is_some_and(|m| m.connected.contains(&rank))
                    {
                        self.handle(
                            process,
                            team,
                            FaultEvent::ConnectionLost(rank, "reset".to_owned()),
                        );
                    }
                }
            }
        }
        let soon = self.network.now + self.network.rng.u64(1..MS / 2);
        self.wake(process, soon);
    }

    fn answer(&mut self, process: usize, team: usize, asker: usize) {
        let Process { members, call, team: busy_team, .. } = &self.processes[process];
        let Some(member) = &members[team] else { return };
        let roster = &self.program.teams[*busy_team].rosters[0];
        let waiting_in = call.map(|call| PendingCall {
            call: roster.call_on_group(call),
            peer: call.peer().map(|peer| roster.global(peer)),
        });
        let roster = &self.program.teams[team].rosters[0];
        let last_call = member.last_call.map(|call| roster.call_name(call));
        let status = Status { posted: member.posted, last_call, waiting_in, ..Status::default() };
        self.handle(process, team, FaultEvent::Asked(asker, Purpose::Timeout, status));
    }

    fn poll(&mut self, process: usize) {
        self.processes[process].next_wake = 0;
        self.handle_on_all_teams(process, |_| Some(FaultEvent::Tick));
        let is_free = |job: &Self| job.processes[process].busy_until <= job.network.now;
        while is_free(self) && self.ending(process).is_none() && self.step(process) {}
        if is_free(self) && self.ending(process).is_some() {
            self.clean_up(process);
        }
        let (now, busy_until) = (self.network.now, self.processes[process].busy_until);
        let tick = now + PROGRESS_TICK.as_nanos() as Time;
        self.wake(process, if busy_until > now { busy_until.min(tick) } else { tick });
    }

    /// Takes the program's next step. False if that is blocked.
    fn step(&mut self, index: usize) -> bool {
        let now = self.network.now;
        let process = &mut self.processes[index];
        let (team, has_libucc_failed) = (process.team, process.has_libucc_failed);
        match self.program.steps[index].get(process.next_step).copied() {
            None => self.end(index, None),
            Some(Step::Compute(time)) => process.busy_until = now + time,
            Some(Step::Begin(team, call)) => {
                (process.team, process.call) = (team, Some(call));
                let member = process.members[team].as_mut().unwrap();
                member.last_call = Some(call);
                member.posted += u64::from(matches!(call, CallName::Collective { .. }));
            }
            Some(Step::Put { to, tag }) => {
                let to = self.connect(index, team, to);
                if !self.network.is_established(index, to) {
                    return self.block(index);
                } else if self.network.is_remote(index, to) {
                    self.network.send(index, to, Payload::Data(tag));
                } else {
                    self.processes[to].received.insert(tag);
                    self.network.send(index, to, Payload::Accept);
                }
            }
            Some(Step::Get { from, tag }) => {
                let call = process.call.unwrap();
                if !matches!(call, CallName::Recv { peer: None, .. }) {
                    self.connect(index, team, from);
                }
                let from = self.program.teams[team].processes[from];
                let has_sent_all = self.has_succeeded(from);
                let process = &mut self.processes[index];
                if has_libucc_failed || !process.received.remove(&tag) {
                    if self.settings.uses_libucc
                        && !has_libucc_failed
                        && matches!(call, CallName::Collective { .. })
                        && process.lost.contains(&from)
                        && !has_sent_all
                    {
                        (process.has_libucc_failed, process.since) = (true, now);
                    }
                    return self.block(index);
                }
            }
            Some(Step::End) => {
                if let Some(call @ CallName::Collective { .. }) = process.call.take() {
                    process.members[team].as_mut().unwrap().detector.last_completed = Some(call);
                }
            }
        }
        let process = &mut self.processes[index];
        (process.next_step, process.since) = (process.next_step + 1, now);
        true
    }

    /// Asks the detector about a blocked call, and gives false.
    fn block(&mut self, process: usize) -> bool {
        let Process { team, call, since, has_libucc_failed, .. } = self.processes[process];
        let error = has_libucc_failed.then(|| Error::new(ErrorKind::System, "libucc could not"));
        let on = match (call.unwrap(), &error) {
            (call, Some(error)) => Awaited::DeferredError(call.sequence(), error),
            (CallName::Collective { sequence, .. }, _) => Awaited::Collective(sequence),
            (call, _) => Awaited::Peer(call.peer()),
        };
        let timeout = Duration::from_nanos(self.settings.timeout);
        let wait = Wait { on, since: self.instant(since), timeout };
        let verdict = self.with(process, team, |detector, now| {
            let cause = detector.verdict([wait].into_iter(), &detector.lost_ranks(now), now)?;
            detector.leave(Some(cause.clone()), now);
            Some(cause)
        });
        if let Some(cause) = verdict.flatten() {
            self.handle_on_all_teams(process, |_| Some(FaultEvent::OtherTeamFailed(cause.clone())));
            self.end(process, Some(cause));
        }
        false
    }

    fn end(&mut self, process: usize, error: Option<Error>) {
        self.has_any_succeeded |= error.is_none();
        let (at, rng) = (self.network.now, &mut self.network.rng);
        let process = &mut self.processes[process];
        process.afterwards = rng.choice(self.settings.afterwards).copied();
        if error.is_none() && process.afterwards == Some(Afterwards::Quit) {
            process.afterwards = Some(Afterwards::Exit);
        }
        process.busy_until = at + rng.choice([0, MS, 50 * MS, 700 * MS]).unwrap();
        (process.call, process.ending) = (None, Some(Ending { at, since: process.since, error }));
        self.unfinished -= 1;
    }

    fn clean_up(&mut self, process: usize) {
        let Process { team, afterwards, .. } = self.processes[process];
        let mut teams = 0..self.program.teams.len();
        match afterwards {
            Some(Afterwards::Destroy) => _ = self.destroy(process, team),
            Some(Afterwards::Exit) if teams.all(|team| self.destroy(process, team)) => {
                self.kill(process);
            }
            Some(Afterwards::Quit) => self.kill(process),
            _ => {}
        }
    }

    /// False while the team lingers.
    fn destroy(&mut self, process: usize, team: usize) -> bool {
        let lingers = self.with(process, team, |detector, now| {
            detector.leave(None, now);
            detector.time_to_linger(now).is_some()
        }) == Some(true);
        self.processes[process].members[team].take_if(|_| !lingers);
        !lingers
    }
}
