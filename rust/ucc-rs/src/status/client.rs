//! The side of `ucc-rs status`: asks this user's processes on this host, and through them their jobs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use super::job::Job;
use super::protocol::{Request, Response, decode, encode};
use super::report::{GroupId, Member};
use super::view::{HostStatus, Unanswered, VERSION};
use crate::base::error::Error;
use crate::base::id::ProcessId;
use crate::fault::timing::{ANSWER_TIME, CHAIN_TIME, PROGRESS_TICK, STACK_TIME};
use crate::transport::local::inspection::{Inspected, await_any};

struct Contact {
    process: Inspected,
    /// How many responses are still to come, and until when.
    awaited: usize,
    deadline: Instant,
    has_answered: bool,
    is_unreadable: bool,
}

impl Contact {
    fn ask(&mut self, request: &Request, limit: std::time::Duration) {
        self.process.send(encode(request));
        (self.awaited, self.deadline) = (self.awaited + 1, Instant::now() + limit);
    }
}

/// The processes that are known to belong together.
#[derive(Default)]
struct Found {
    teams: BTreeSet<GroupId>,
    /// Each with the contact that has told of it.
    members: BTreeMap<ProcessId, (Member, usize)>,
}

impl Found {
    fn absorb(&mut self, other: Self) {
        self.teams.extend(other.teams);
        for (id, new) in other.members {
            if new.0.report().is_some() || !self.members.contains_key(&id) {
                self.members.insert(id, new);
            }
        }
    }
}

#[derive(Default)]
struct Client {
    contacts: Vec<Contact>,
    jobs: Vec<Found>,
    stacks: HashMap<ProcessId, String>,
}

/// Describes this user's jobs that have a rank on this host, if wanted with the late ranks' stacks.
pub fn host_status(with_stacks: bool) -> Result<HostStatus, Error> {
    let mut client = Client::default();
    for process in Inspected::all()? {
        let (deadline, has_answered, is_unreadable) = (Instant::now(), false, false);
        let mut contact = Contact { process, awaited: 0, deadline, has_answered, is_unreadable };
        contact.ask(&Request::Own, ANSWER_TIME);
        client.contacts.push(contact);
    }
    client.collect();

    let found = std::mem::take(&mut client.jobs);
    let members_of = |job: &Found| Vec::from_iter(job.members.values().map(|each| each.0.clone()));
    let mut members = Vec::from_iter(found.iter().map(members_of));
    members.iter_mut().for_each(|job| job.sort_by_key(|member| member.identity.global_rank));
    members.sort_by_key(|job| job.first().map(|member| member.identity.pid));
    let jobs = Vec::from_iter(members.iter().map(|members| Job::new(members)));
    let causes = Vec::from_iter(jobs.iter().map(Job::causes));
    let contact_of = |id| found.iter().find_map(|job| Some(job.members.get(&id)?.1));
    if with_stacks {
        for id in jobs.iter().zip(&causes).flat_map(|(job, causes)| job.culprits(causes)) {
            let contact = contact_of(id).expect("every member has one");
            client.contacts[contact].ask(&Request::Stack(id), STACK_TIME);
        }
        client.collect();
    }

    let is_unknown =
        |contact: &&Contact| !contact.has_answered && contact_of(contact.process.id).is_none();
    let unanswered = client.contacts.iter().filter(is_unknown).map(|contact| Unanswered {
        pid: contact.process.pid,
        reason: match contact.is_unreadable {
            true => "it has just ended, or runs another version of ucc_rs",
            false => "it is stopped",
        },
    });
    let jobs = jobs.iter().zip(&causes).map(|(job, causes)| job.view(causes, &client.stacks));
    Ok(HostStatus { version: VERSION, jobs: jobs.collect(), unanswered: unanswered.collect() })
}

impl Client {
    /// Takes responses until all have come, or their time is up.
    fn collect(&mut self) {
        loop {
            let now = Instant::now();
            let awaited = || self.contacts.iter().filter(|c| c.awaited > 0 && c.deadline > now);
            let Some(deadline) = awaited().map(|contact| contact.deadline).min() else { return };
            await_any(awaited().map(|contact| &contact.process), deadline - now);
            for index in 0..self.contacts.len() {
                while self.contacts[index].awaited > 0
                    && let Some(bytes) = self.contacts[index].process.receive()
                {
                    let contact = &mut self.contacts[index];
                    contact.awaited -= 1;
                    match decode(&bytes) {
                        Some(response) => self.take(index, response),
                        None => (contact.awaited, contact.is_unreadable) = (0, true),
                    }
                }
            }
        }
    }

    fn take(&mut self, index: usize, response: Response) {
        let contact = &mut self.contacts[index];
        contact.has_answered = true;
        let (members, teams) = match response {
            Response::Own(member, teams) => (Vec::from_iter(member), teams),
            Response::Survey(members) => (members, Vec::new()),
            Response::Stack(id, stack) => return drop(self.stacks.insert(id, stack)),
        };
        // The first to answer surveys for all that have the same teams.
        if teams.iter().any(|team| self.jobs.iter().all(|job| !job.teams.contains(team))) {
            contact.ask(&Request::Survey, CHAIN_TIME + 2 * PROGRESS_TICK);
        }
        let members = members.into_iter().map(|member| (member.id, (member, index))).collect();
        let new = Found { teams: teams.into_iter().collect(), members };
        let is_same = |job: &mut Found| {
            !job.teams.is_disjoint(&new.teams)
                || new.members.keys().any(|id| job.members.contains_key(id))
        };
        let mut job = Found::default();
        self.jobs.extract_if(.., is_same).for_each(|part| job.absorb(part));
        job.absorb(new);
        self.jobs.extend(Some(job).filter(|job| !job.members.is_empty()));
    }
}
