//! Who is in a team, and how errors name them.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind};

/// Errors name this many ranks in full, and count the rest.
pub(crate) const MOST_NAMED: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) global_rank: usize,
    pub(crate) host: String,
    pub(crate) pid: u32,
}

/// Shows as `rank 3 (host n07, pid 5120)`.
impl Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (host {}, pid {})", self.global_rank, self.host, self.pid)
    }
}

#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) rank: usize,
    pub(crate) name: Mutex<String>,
    pub(crate) members: Arc<[Identity]>,
}

/// A call, as errors and `describe` name it.
#[derive(Clone, Copy)]
pub(crate) enum CallName {
    Collective { name: &'static str, sequence: u64 },
    Send { sequence: u64, peer: usize, tag: u32 },
    Recv { sequence: u64, peer: Option<usize>, tag: u32 },
}

impl CallName {
    pub(crate) fn sequence(self) -> u64 {
        let (Self::Collective { sequence, .. }
        | Self::Send { sequence, .. }
        | Self::Recv { sequence, .. }) = self;
        sequence
    }

    pub(crate) fn tag(self) -> u32 {
        if let Self::Send { tag, .. } | Self::Recv { tag, .. } = self { tag } else { 0 }
    }

    /// The other rank, if the call involves just one.
    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Send { peer, .. } => Some(peer),
            Self::Recv { peer, .. } => peer,
            Self::Collective { .. } => None,
        }
    }
}

impl Roster {
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Errors use global ranks throughout, since one group's error may be the cause of another's.
    pub(crate) fn global(&self, rank: usize) -> usize {
        self.members.get(rank).map_or(rank, |member| member.global_rank)
    }

    /// `rank 3 (host n07, pid 5120)`
    pub(crate) fn label(&self, rank: usize) -> String {
        self.members[rank].to_string()
    }

    /// An error that arose on this rank, with the rank in front for the others who will read it.
    pub(crate) fn own_error(&self, error: Error) -> Error {
        error.at(self.label(self.rank))
    }

    pub(crate) fn system_error(&self, reason: String) -> Error {
        self.own_error(Error::new(ErrorKind::System, reason))
    }

    /// See [`label_all`].
    pub(crate) fn label_all(&self, ranks: &[usize]) -> String {
        let members = ranks.iter().map(|&rank| (self.global(rank), self.members.get(rank)));
        label_all(&Vec::from_iter(members))
    }

    /// `all_reduce #412`
    pub(crate) fn call_name(&self, call: CallName) -> String {
        match call {
            CallName::Collective { name, sequence } => format!("{name} #{sequence}"),
            CallName::Send { sequence, peer, tag } => {
                format!("send #{sequence} (to rank {}, tag {tag})", self.global(peer))
            }
            CallName::Recv { sequence, peer, tag } => {
                let peer = peer.map_or("any rank".into(), |p| format!("rank {}", self.global(p)));
                format!("recv #{sequence} (from {peer}, tag {tag})")
            }
        }
    }

    /// `all_reduce #412 on group "dp"`
    pub(crate) fn call_on_group(&self, call: CallName) -> String {
        format!("{} on group {:?}", self.call_name(call), self.name.lock())
    }
}

/// One global rank in full, or several as `ranks 0-2, 5 (hosts n07, n08)`, as far as they are known.
pub(crate) fn label_all(members: &[(usize, Option<&Identity>)]) -> String {
    if let [(_, Some(identity))] = members {
        return identity.to_string();
    }
    let hosts = BTreeSet::from_iter(members.iter().filter_map(|member| Some(&*member.1?.host)));
    let mut named = Vec::from_iter(hosts.iter().copied().take(MOST_NAMED));
    named.extend((hosts.len() > MOST_NAMED).then_some("..."));
    let ranks = Ranks(members.iter().map(|member| member.0).collect());
    match hosts.len() {
        0 => ranks.to_string(),
        count => format!("{ranks} (host{} {})", if count > 1 { "s" } else { "" }, named.join(", ")),
    }
}

/// Shows as `rank 3` or `ranks 0-2, 5`.
pub(crate) struct Ranks(pub(crate) BTreeSet<usize>);

impl Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = Vec::from_iter(self.0.iter().copied());
        let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let plural = if ranks.len() == 1 { "" } else { "s" };
        write!(f, "rank{plural} {}", Vec::from_iter(runs).join(", "))
    }
}
