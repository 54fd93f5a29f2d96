//! Random programs for a simulated job. They cannot deadlock, since all ranks share one order of
//! phases.

use std::sync::Arc;

use fastrand::Rng;

use super::network::{MS, Time};
use super::rosters;
use crate::base::host_map::HostMap;
use crate::fault::roster::{CallName, Roster};

/// Peers are ranks in the team of the current call.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Compute(Time),
    /// Begins a call on the team with this index.
    Begin(usize, CallName),
    Put {
        to: usize,
        tag: usize,
    },
    Get {
        from: usize,
        tag: usize,
    },
    End,
}

pub(super) struct Team {
    /// Each rank's process, which is its global rank.
    pub(super) processes: Vec<usize>,
    pub(super) hosts: Arc<HostMap>,
    pub(super) rosters: Vec<Arc<Roster>>,
}

pub(super) struct Program {
    /// Each process's host.
    pub(super) hosts: Vec<usize>,
    /// The first has all processes.
    pub(super) teams: Vec<Team>,
    pub(super) steps: Vec<Vec<Step>>,
    tags: usize,
}

impl Program {
    pub(super) fn random(size: usize, rng: &mut Rng) -> Self {
        let per_host = match size {
            ..=16 => rng.usize(1..=size.min(5)),
            _ => rng.choice([1, 4, 8, 8, 16]).unwrap(),
        };
        let mut hosts = Vec::from_iter((0..size).map(|process| process / per_host));
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut hosts);
        }
        let mut program = Self { hosts, teams: Vec::new(), steps: vec![Vec::new(); size], tags: 0 };
        program.add_team((0..size).collect());
        for _ in 0..rng.choice([0, 0, 0, 1, 2]).unwrap() {
            let mut processes = rng.choose_multiple(0..size, rng.clone().usize(2..=size));
            processes.sort_unstable();
            program.add_team(processes);
        }
        let mut sequences = vec![0; program.teams.len()];
        for phase in (0..rng.usize(1..=4)).rev() {
            program.compute(rng);
            // The job ends with a collective of all ranks, after which they exit.
            let team = if phase == 0 { 0 } else { rng.usize(..program.teams.len()) };
            if phase == 0 || rng.bool() {
                sequences[team] += 1;
                program.collective(team, sequences[team]);
            } else {
                program.messages(team, rng);
            }
        }
        program
    }

    /// Hosts of one size, whose ranks compute for `time` and then make one collective.
    pub(super) fn one_collective(hosts: usize, per_host: usize, time: Time) -> Self {
        let size = hosts * per_host;
        let hosts = Vec::from_iter((0..size).map(|process| process / per_host));
        let steps = vec![vec![Step::Compute(time)]; size];
        let mut program = Self { hosts, teams: Vec::new(), steps, tags: 0 };
        program.add_team((0..size).collect());
        program.collective(0, 1);
        program
    }

    fn add_team(&mut self, processes: Vec<usize>) {
        let hosts = Arc::new(HostMap::new(processes.iter().map(|&process| self.hosts[process])));
        self.teams.push(Team { rosters: rosters(&processes), processes, hosts });
    }

    /// All ranks compute for a moment, and sometimes one for longer than the detector's short timers.
    fn compute(&mut self, rng: &mut Rng) {
        let straggler = rng.usize(..8 * self.steps.len());
        for (process, steps) in self.steps.iter_mut().enumerate() {
            let most = if process == straggler { 2000 * MS } else { 20 * MS };
            steps.push(Step::Compute(rng.u64(..most)));
        }
    }

    fn push(&mut self, team: usize, rank: usize, steps: impl IntoIterator<Item = Step>) {
        self.steps[self.teams[team].processes[rank]].extend(steps);
    }

    /// A put on one rank and its get on another.
    fn transfer(&mut self, from: usize, to: usize) -> (Step, Step) {
        self.tags += 1;
        (Step::Put { to, tag: self.tags }, Step::Get { from, tag: self.tags })
    }

    /// Up to each host's leader, by dissemination between the leaders, and down again.
    fn collective(&mut self, team: usize, sequence: u64) {
        let hosts = self.teams[team].hosts.clone();
        let (ranks, leaders) = (0..self.teams[team].processes.len(), &hosts.leaders);
        let up = ranks.clone().map(|rank| (rank, leaders[hosts.host_of(rank)]));
        let up = Vec::from_iter(up.filter(|(rank, leader)| rank != leader));
        let down = Vec::from_iter(up.iter().map(|&(rank, leader)| (leader, rank)));
        let distances = (0..).map(|round| 1 << round).take_while(|&far| far < leaders.len());
        let across = distances.map(|far| {
            let pair = |host: usize| (leaders[host], leaders[(host + far) % leaders.len()]);
            Vec::from_iter((0..leaders.len()).map(pair))
        });
        let call = CallName::Collective { name: "all_reduce", sequence };
        ranks.clone().for_each(|rank| self.push(team, rank, [Step::Begin(team, call)]));
        for round in [up].into_iter().chain(across).chain([down]) {
            let steps = Vec::from_iter(round.iter().map(|&(from, to)| self.transfer(from, to)));
            let pairs = || round.iter().zip(&steps);
            pairs().for_each(|(&(from, _), &(put, _))| self.push(team, from, [put]));
            pairs().for_each(|(&(_, to), &(_, get))| self.push(team, to, [get]));
        }
        ranks.for_each(|rank| self.push(team, rank, [Step::End]));
    }

    /// Messages down a random tree, which may be a chain. Some receives take any rank.
    fn messages(&mut self, team: usize, rng: &mut Rng) {
        let mut ranks = Vec::from_iter(0..self.teams[team].processes.len());
        rng.shuffle(&mut ranks);
        let is_chain = ranks.len() <= 64 && rng.bool();
        for (nth, &to) in ranks.iter().enumerate().skip(1) {
            let from = ranks[if is_chain { nth - 1 } else { rng.usize(..nth) }];
            let (put, get) = self.transfer(from, to);
            let send = CallName::Send { sequence: 1, peer: to, tag: 0 };
            let recv =
                CallName::Recv { sequence: 1, peer: (rng.u8(..8) > 0).then_some(from), tag: 0 };
            self.push(team, from, [Step::Begin(team, send), put, Step::End]);
            self.push(team, to, [Step::Begin(team, recv), get, Step::End]);
        }
    }
}
