//! Joins the reports of a job into one graph: a process waits in a call, which lacks other processes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::rank_list::RankList;
use super::report::{Group, GroupId, Member, Wait};
use crate::fault::query::Standing;
use crate::fault::roster::{Identity, label_all};
use crate::progress::lane::Needs;

/// An index into [`Job::processes`].
pub(crate) type ProcessIndex = usize;

pub(super) struct Process<'a> {
    pub(super) rank: usize,
    /// `None` for a rank that only the lists of its groups show.
    pub(super) member: Option<&'a Member>,
    /// Whether the store says that it has not come to form a group.
    pub(super) is_absent: bool,
}

impl Process<'_> {
    pub(super) fn identity(&self) -> Option<&Identity> {
        self.member.map(|member| &member.identity)
    }

    pub(super) fn state(&self) -> State {
        match self.member.map(|member| &member.standing) {
            Some(Standing::Answered(_)) => State::Answers,
            Some(Standing::Silent) => State::Silent,
            Some(Standing::Died) => State::Died,
            Some(Standing::Left) => State::Left,
            None if self.is_absent => State::Absent,
            Some(Standing::NotAsked) | None => State::NotAsked,
        }
    }
}

/// The likeliest to be the first cause comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Died,
    Silent,
    Left,
    Answers,
    Absent,
    NotAsked,
}

pub(super) struct Team<'a> {
    pub(super) name: &'a str,
    /// By rank, each with its report on the team.
    pub(super) members: Vec<(ProcessIndex, Option<&'a Group>)>,
    /// Indices into [`Job::calls`].
    pub(super) calls: std::ops::Range<usize>,
    pub(super) is_forming: bool,
}

/// A collective, a message, or the forming of a team.
pub(super) struct Pending {
    pub(super) name: String,
    /// With its group, for a sentence.
    pub(super) title: String,
    pub(super) needs: Needs,
    pub(super) posters: Vec<Poster>,
    pub(super) missing: Vec<ProcessIndex>,
}

pub(super) struct Poster {
    pub(super) process: ProcessIndex,
    pub(super) age: Duration,
    pub(super) wait: Option<Wait>,
    /// Whether it is the collective that runs.
    pub(super) is_head: bool,
}

#[derive(Default)]
pub(crate) struct Job<'a> {
    pub(super) processes: Vec<Process<'a>>,
    pub(super) teams: Vec<Team<'a>>,
    pub(super) calls: Vec<Pending>,
    by_rank: HashMap<usize, ProcessIndex>,
}

impl<'a> Job<'a> {
    /// No process may be among `members` twice.
    pub(crate) fn new(members: &'a [Member]) -> Self {
        let mut job = Self::default();
        let mut groups = BTreeMap::<GroupId, Vec<(ProcessIndex, &Group)>>::new();
        for (index, member) in members.iter().enumerate() {
            let rank = member.identity.global_rank;
            job.processes.push(Process { rank, member: Some(member), is_absent: false });
            job.by_rank.entry(rank).or_insert(index);
            for group in member.report().iter().flat_map(|report| &report.groups) {
                groups.entry(group.id).or_default().push((index, group));
            }
        }
        groups.values().for_each(|reports| job.add_team(reports));
        job.add_forming(members);
        job
    }

    /// The process with this global rank, which is added if none is known.
    fn with_rank(&mut self, rank: usize) -> ProcessIndex {
        *self.by_rank.entry(rank).or_insert_with(|| {
            self.processes.push(Process { rank, member: None, is_absent: false });
            self.processes.len() - 1
        })
    }

    fn add_team(&mut self, reports: &[(ProcessIndex, &'a Group)]) {
        let (first, start) = (reports[0].1, self.calls.len());
        let by_rank = HashMap::<_, _>::from_iter(reports.iter().map(|each| (each.1.rank, *each)));
        let members = Vec::from_iter(first.members.iter().enumerate().map(|(rank, global)| {
            let reported = by_rank.get(&rank).map(|&(process, group)| (process, Some(group)));
            reported.unwrap_or_else(|| (self.with_rank(global), None))
        }));
        let mut numbered = HashMap::new();
        for &(process, group) in reports {
            for (nth, call) in group.calls.iter().enumerate() {
                let mut add = || {
                    let lacks =
                        |&(rank, (_, report)): &(usize, &(_, Option<&Group>))| match call.needs {
                            Needs::Everyone(number) => report.is_none_or(|own| own.posted < number),
                            Needs::Peer(peer) => rank == peer,
                            Needs::AnyPeer | Needs::ThisRank => false,
                        };
                    let missing = members.iter().enumerate().filter(lacks).map(|(_, each)| each.0);
                    let title = call.on_group(&group.name);
                    let (name, needs) = (format!("{}{}", call.name, call.note), call.needs);
                    let (posters, missing) = (Vec::new(), missing.collect());
                    self.calls.push(Pending { name, title, needs, posters, missing });
                    self.calls.len() - 1
                };
                let (index, is_head) = match call.needs {
                    Needs::Everyone(number) => {
                        (*numbered.entry((number, &call.name)).or_insert_with(add), nth == 0)
                    }
                    _ => (add(), false),
                };
                let Pending { title, posters, .. } = &mut self.calls[index];
                if group.is_closing && !title.ends_with(CLOSING) {
                    *title += CLOSING;
                }
                posters.push(Poster { process, age: call.age, wait: call.wait, is_head });
            }
        }
        let calls = start..self.calls.len();
        self.teams.push(Team { name: &first.name, members, calls, is_forming: false });
    }

    fn add_forming(&mut self, members: &'a [Member]) {
        let mut teams = BTreeMap::<(&str, &RankList), Vec<_>>::new();
        for (process, member) in members.iter().enumerate() {
            for own in member.report().iter().flat_map(|report| &report.forming) {
                teams.entry((&own.name, &own.members)).or_default().push((process, own));
            }
        }
        for ((name, ranks), reports) in teams {
            let present = HashMap::<_, _>::from_iter(reports.iter().map(|(p, own)| (own.rank, *p)));
            let members = Vec::from_iter(ranks.iter().enumerate().map(|(rank, global)| {
                (present.get(&rank).copied().unwrap_or_else(|| self.with_rank(global)), None)
            }));
            let mut missing = BTreeSet::from_iter(0..members.len());
            if reports.iter().any(|(_, own)| own.absent.is_some()) {
                let absent = reports.iter().flat_map(|(_, own)| &own.absent);
                missing = &missing & &absent.flat_map(RankList::iter).collect();
            }
            missing.retain(|rank| !present.contains_key(rank));
            let missing = Vec::from_iter(missing.into_iter().map(|rank| members[rank].0));
            missing.iter().for_each(|&process| self.processes[process].is_absent = true);
            let posters = reports.iter().map(|&(process, own)| Poster {
                process,
                age: own.wait.length,
                wait: Some(own.wait),
                is_head: true,
            });
            let calls = self.calls.len()..self.calls.len() + 1;
            self.teams.push(Team { name, members, calls, is_forming: true });
            self.calls.push(Pending {
                name: "forming".to_owned(),
                title: format!("forming group {name:?}"),
                needs: Needs::Everyone(0),
                posters: posters.collect(),
                missing,
            });
        }
    }

    /// Their global ranks, ascending.
    pub(super) fn ranks(&self, processes: impl IntoIterator<Item = ProcessIndex>) -> Vec<usize> {
        let ranks = processes.into_iter().map(|process| self.processes[process].rank);
        BTreeSet::from_iter(ranks).into_iter().collect()
    }

    /// As errors name them.
    pub(super) fn label(&self, processes: &[ProcessIndex]) -> String {
        let each = processes.iter().map(|&process| &self.processes[process]);
        label_all(&Vec::from_iter(each.map(|process| (process.rank, process.identity()))))
    }
}

const CLOSING: &str = " (awaited in destroy_process_group)";
