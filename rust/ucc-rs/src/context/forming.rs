//! What the thread that forms a team lets the progress thread see.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::id::{ProcessId, TeamId};
use crate::fault::roster::Identity;
use crate::status::rank_list::RankList;
use crate::status::report::{Forming, GroupId, Wait};

pub(crate) struct FormingTeam {
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) identity: Identity,
    /// Their global ranks, as the live teams have them.
    pub(crate) members: RankList,
    pub(crate) began: Instant,
    pub(crate) stall_time: Option<Duration>,
    /// Set if one live team has all of them, which a survey can then cover.
    pub(crate) processes: OnceLock<Vec<ProcessId>>,
    /// Otherwise only the store knows who has not arrived. Setting `is_asked` has that looked up.
    pub(crate) absent: Mutex<RankList>,
    pub(crate) is_asked: AtomicBool,
    pub(crate) epoch: Mutex<Option<String>>,
}

impl FormingTeam {
    pub(super) fn report(&self, now: Instant) -> Forming {
        Forming {
            name: self.name.clone(),
            members: self.members.clone(),
            rank: self.rank,
            absent: self.processes.get().is_none().then(|| self.absent.lock().clone()),
            wait: Wait { length: now - self.began, limit: self.stall_time, stall: None },
        }
    }

    /// The same on the members of one host. Until rank 0 has come, they have only their launcher in
    /// common.
    pub(super) fn id(&self) -> GroupId {
        let (epoch, mut hasher) = (self.epoch.lock(), DefaultHasher::new());
        let launcher = epoch.is_none().then(std::os::unix::process::parent_id);
        (&self.name, &self.members, &*epoch, launcher).hash(&mut hasher);
        (hasher.finish().into(), TeamId::MAX)
    }
}
