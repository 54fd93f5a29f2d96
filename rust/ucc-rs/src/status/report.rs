//! What one process says about itself. Times are lengths, since hosts share no clock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::rank_list::RankList;
use crate::base::id::{ProcessId, TeamId};
use crate::fault::query::Standing;
use crate::fault::roster::Identity;
use crate::progress::lane::Needs;

/// The same on every member: the process of rank 0, and its number for the team.
pub(crate) type GroupId = (ProcessId, TeamId);

/// A report lists so many pending calls of a lane.
pub(crate) const MOST_CALLS: usize = 64;

/// A report must fit one packet, beside the rest of a status. This is about 300 idle teams.
const MOST_BYTES: usize = 24 << 10;

/// A process, and what a survey has found of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) id: ProcessId,
    pub(crate) identity: Identity,
    pub(crate) standing: Standing<Report>,
}

impl Member {
    pub(crate) fn report(&self) -> Option<&Report> {
        if let Standing::Answered(report) = &self.standing { Some(report) } else { None }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) groups: Vec<Group>,
    pub(crate) forming: Vec<Forming>,
    /// Whether it has started a survey of the same stall as the rank that asks.
    pub(crate) is_surveying: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) id: GroupId,
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) members: RankList,
    /// How many collectives it has posted.
    pub(crate) posted: u64,
    pub(crate) last_call: Option<String>,
    /// The collectives in their order, and then the messages.
    pub(crate) calls: Vec<Call>,
    pub(crate) is_closing: bool,
    pub(crate) error: Option<String>,
    pub(crate) timing: Timing,
    /// By rank in the team.
    pub(crate) stragglers: Vec<usize>,
}

/// One rank's part of what `describe` gives as `waiting`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(crate) collective_seconds: f64,
    pub(crate) message_seconds: f64,
    pub(crate) came_last: u64,
    pub(crate) delay_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) name: String,
    /// What it does or waits behind, to follow its name and its group.
    pub(crate) note: String,
    pub(crate) needs: Needs,
    pub(crate) age: Duration,
    /// `None` unless the program waits for it, and its data does not move.
    pub(crate) wait: Option<Wait>,
}

impl Call {
    pub(crate) fn on_group(&self, name: &str) -> String {
        format!("{} on group {name:?}{}", self.name, self.note)
    }
}

/// A team that the process is forming.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Forming {
    pub(crate) name: String,
    pub(crate) members: RankList,
    pub(crate) rank: usize,
    /// If no live team has all the members: the ones that have not arrived, as far as the store has
    /// been asked.
    pub(crate) absent: Option<RankList>,
    pub(crate) wait: Wait,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub(crate) length: Duration,
    /// The length at which it stalls.
    pub(crate) limit: Option<Duration>,
    /// Set only in the answer to a survey of a stall.
    pub(crate) stall: Option<Stall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stall {
    New,
    /// An earlier survey has found it stalled.
    Known,
}

impl Wait {
    /// For how long it has been stalled.
    pub(crate) fn overdue(&self) -> Option<Duration> {
        self.length.checked_sub(self.limit?)
    }
}

impl Report {
    /// Leaves out the teams that do not fit, the idle ones first.
    pub(crate) fn encode(mut self) -> Vec<u8> {
        self.groups.sort_by_key(|group| group.calls.is_empty());
        let mut room = MOST_BYTES;
        let mut fits = |bytes: Vec<u8>| room.checked_sub(bytes.len()).map(|r| room = r).is_some();
        self.forming.retain(|forming| fits(encode(forming)));
        self.groups.retain(|group| fits(encode(group)));
        encode(&self)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("reports hold only plain data")
}
