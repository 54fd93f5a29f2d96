//! This process's teams, and the delivery of control messages to them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::mailbox::Mailbox;
use super::message::Notice;
use crate::base::error::Error;
use crate::base::id::TeamId;
use crate::progress::lane::{Lane, PendingCall};

/// A formed team, as its context sees it.
pub(crate) trait TeamHandle: Send + Sync {
    fn lanes(&self) -> [Arc<Lane>; 2];

    /// Lets the collectives go on after a change in their order.
    fn poll_collectives(&self);

    /// Tells rank `asker` where this rank stands.
    fn answer_roll_call(&self, asker: usize, waiting_in: Option<PendingCall>);

    /// Tells the members that another team of this process has failed.
    fn warn(&self, cause: &Error);

    /// Answers a notice that has just been filed, where it needs an answer.
    fn hear(&self, from: usize, notice: &Notice);

    /// Passes a fault on to other hosts, if one is due.
    fn relay(&self);
}

struct Entry {
    mailbox: Arc<Mailbox>,
    team: Option<Arc<dyn TeamHandle>>,
}

#[derive(Default)]
pub(crate) struct TeamTable {
    next_id: AtomicU32,
    teams: Mutex<BTreeMap<TeamId, Entry>>,
}

impl TeamTable {
    /// Starts to keep the mail of a team that is forming.
    pub(crate) fn register(&self, mailbox: Arc<Mailbox>) -> TeamId {
        let team_id = self.next_id.fetch_add(1, Relaxed);
        self.teams.lock().insert(team_id, Entry { mailbox, team: None });
        team_id
    }

    pub(crate) fn attach(&self, team_id: TeamId, team: Arc<dyn TeamHandle>) {
        self.teams.lock().entry(team_id).and_modify(|entry| entry.team = Some(team));
    }

    pub(super) fn remove(&self, team_id: TeamId) {
        self.teams.lock().remove(&team_id);
    }

    pub(crate) fn team(&self, team_id: TeamId) -> Option<Arc<dyn TeamHandle>> {
        self.teams.lock().get(&team_id)?.team.clone()
    }

    pub(crate) fn all(&self) -> Vec<Arc<dyn TeamHandle>> {
        self.teams.lock().values().filter_map(|entry| entry.team.clone()).collect()
    }

    pub(super) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.all().iter().flat_map(|team| team.lanes()).collect()
    }

    pub(super) fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        self.teams.lock().values().map(|entry| entry.mailbox.clone()).collect()
    }

    pub(super) fn deliver(
        &self,
        team_id: TeamId,
        from: usize,
        message: &[u8],
        fd: Option<OwnedFd>,
    ) {
        let entry = self.teams.lock().get(&team_id).map(|e| (e.mailbox.clone(), e.team.clone()));
        let decoded = postcard::from_bytes::<Notice>(message);
        let (Some((mailbox, team)), Ok(notice)) = (entry, decoded) else { return };
        if !mailbox.file(from, notice.clone(), fd) {
            return;
        }
        match (team, &notice) {
            (Some(team), Notice::RollCall) => {
                team.answer_roll_call(
                    from,
                    self.lanes().iter().find_map(|lane| lane.lock().oldest()),
                );
            }
            (Some(team), _) => team.hear(from, &notice),
            (None, _) => {}
        }
    }
}
