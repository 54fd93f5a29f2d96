//! This process's teams, and the delivery of control messages to them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use super::inspector::Inspector;
use crate::base::error::Error;
use crate::base::id::{ProcessId, TeamId};
use crate::fault::control::{ControlMessage, Purpose};
use crate::fault::roster::Roster;
use crate::memory::segment::Segment;
use crate::progress::lane::Lane;
use crate::status::report::{Call, Group, GroupId};
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::monitor::Monitor;

/// What a team's global ranks mean to the other teams of the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// It has numbered the processes anew, so older teams mean others by the same numbers.
    World,
    /// They are those of the latest world.
    Subgroup,
    /// Nothing.
    Standalone,
}

/// A formed team, as its context sees it.
pub(crate) trait TeamHandle: Send + Sync {
    /// The collectives' lane, and then the messages'.
    fn lanes(&self) -> [Arc<Lane>; 2];

    fn monitor(&self) -> &Monitor;

    fn roster(&self) -> &Roster;

    fn numbering(&self) -> Numbering;

    /// How long a wait on it lasts until a rank warns.
    fn stall_time(&self) -> Option<Duration>;

    /// The pending calls of its [`Self::report`].
    fn calls(&self, now: Instant) -> Vec<Call>;

    fn report(&self, now: Instant) -> Group;

    /// Acts on what has come, and on the passing of time.
    fn serve(&self, inbox: Vec<Delivery>);

    fn id(&self) -> TeamId {
        self.monitor().control.members[self.roster().rank].1
    }

    fn group_id(&self) -> GroupId {
        self.monitor().control.members[0]
    }

    /// By rank.
    fn processes(&self) -> Vec<ProcessId> {
        self.monitor().control.members.iter().map(|&(id, _)| id).collect()
    }
}

#[derive(Default)]
struct Entry {
    /// The bootstrap takes from it until there is a `team`, and then the progress thread does.
    inbox: Vec<Delivery>,
    team: Option<Arc<dyn TeamHandle>>,
}

#[derive(Default)]
pub(crate) struct TeamTable {
    next_id: AtomicU32,
    teams: Mutex<BTreeMap<TeamId, Entry>>,
    delivered: Condvar,
}

impl TeamTable {
    /// Starts to keep what comes for a team that is forming.
    pub(crate) fn register(&self) -> TeamId {
        let team_id = self.next_id.fetch_add(1, Relaxed);
        self.teams.lock().insert(team_id, Entry::default());
        team_id
    }

    /// Takes what has come for a team that is forming, after waiting up to `limit` for anything.
    pub(crate) fn take_inbox(&self, team_id: TeamId, limit: Duration) -> Vec<Delivery> {
        let mut teams = self.teams.lock();
        self.delivered.wait_while_for(&mut teams, |teams| teams[&team_id].inbox.is_empty(), limit);
        std::mem::take(&mut teams.entry(team_id).or_default().inbox)
    }

    /// `inbox` is what the bootstrap has taken, and has not acted on.
    pub(crate) fn attach(&self, team_id: TeamId, team: Arc<dyn TeamHandle>, inbox: Vec<Delivery>) {
        self.teams.lock().entry(team_id).and_modify(|entry| {
            entry.inbox.splice(..0, inbox);
            entry.team = Some(team);
        });
    }

    pub(super) fn remove(&self, team_id: TeamId) {
        self.teams.lock().remove(&team_id);
    }

    pub(crate) fn team(&self, team_id: TeamId) -> Option<Arc<dyn TeamHandle>> {
        self.teams.lock().get(&team_id)?.team.clone()
    }

    /// The formed teams, oldest first.
    pub(crate) fn all(&self) -> Vec<Arc<dyn TeamHandle>> {
        self.teams.lock().values().filter_map(|entry| entry.team.clone()).collect()
    }

    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.all().iter().flat_map(|team| team.lanes()).collect()
    }

    /// Asks another process for its stacks. Gives the team on which they will come, and its rank there.
    pub(crate) fn ask_for_stack(
        &self,
        id: ProcessId,
        purpose: Purpose,
    ) -> Option<(Arc<dyn TeamHandle>, usize)> {
        let mut teams = self.all();
        teams.sort_by_key(|team| team.monitor().failure().is_some());
        let rank_in = |team: &dyn TeamHandle| team.processes().iter().position(|&each| each == id);
        let (rank, team) = teams.into_iter().find_map(|team| Some((rank_in(&*team)?, team)))?;
        team.monitor().with(|detector, _| detector.ask_for_stack(rank, purpose));
        Some((team, rank))
    }

    pub(super) fn deliver(&self, team_id: TeamId, from: usize, bytes: &[u8], fd: Option<OwnedFd>) {
        let delivery = match postcard::from_bytes(bytes) {
            Ok(TeamMessage::Segment) => {
                // The kernel drops a passed descriptor when the receiver has no room for it.
                let fd = fd.ok_or_else(|| Error::os("receive shared memory", Errno::MFILE));
                Delivery::Segment(from, fd.and_then(Segment::map))
            }
            Ok(message) => Delivery::Message(from, message),
            Err(_) => return,
        };
        self.teams.lock().entry(team_id).and_modify(|entry| entry.inbox.push(delivery));
        self.delivered.notify_all();
    }

    pub(super) fn deliver_to_all(&self, delivery: impl Fn() -> Delivery) {
        self.teams.lock().values_mut().for_each(|entry| entry.inbox.push(delivery()));
        self.delivered.notify_all();
    }

    /// Hands each formed team its inbox. The table is not locked while a team acts.
    pub(super) fn serve(&self, inspector: &mut Inspector<'_>) {
        let take =
            |entry: &mut Entry| Some((entry.team.clone()?, std::mem::take(&mut entry.inbox)));
        let inboxes = Vec::from_iter(self.teams.lock().values_mut().filter_map(take));
        for (team, mut inbox) in inboxes {
            let queries = Vec::from_iter(inbox.extract_if(.., |delivery| {
                use ControlMessage::{StackQuery, StatusQuery};
                matches!(
                    delivery,
                    Delivery::Message(_, TeamMessage::Fault(StatusQuery(_) | StackQuery(_)))
                )
            }));
            team.serve(inbox);
            queries.into_iter().for_each(|query| inspector.answer_rank(&*team, query));
        }
    }
}
