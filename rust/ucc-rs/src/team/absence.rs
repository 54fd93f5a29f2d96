//! The members that have gone, and why.

use std::time::Duration;

use super::blame;
use super::health::Health;
use crate::base::error::Error;
use crate::context::mailbox::Mail;
use crate::context::message::{Absentee, Departure, Going, Notice};

/// A broken connection, or word from a third rank, may overtake what the absent rank itself sent:
/// its last messages, or the notice that it left in good order. So it counts only after this long.
const HEARSAY_DELAY: Duration = Duration::from_millis(300);

/// For so long, a failure that a rank reported elsewhere explains its going.
pub(super) const TROUBLE_MEMORY: Duration = Duration::from_secs(60);

/// Only a team's first fault reaches every member. A rank of another host that left because of it,
/// before this one connected, says nothing. So a call that is blocked this long after a fault ends.
pub(crate) const STRANDED_TIME: Duration = Duration::from_secs(1);

impl Health {
    /// The members that have gone, the likeliest first cause first.
    ///
    /// All that they wrote is visible once this returns. So a call asks first, then reads, and
    /// blames a member only if it is still blocked.
    pub(crate) fn absentees(&self) -> Vec<Absentee> {
        if !self.mailbox.is_alarmed() {
            return Vec::new();
        }
        self.absentees_in(&self.mailbox.open())
    }

    pub(super) fn absentees_in(&self, mail: &Mail) -> Vec<Absentee> {
        let going = |rank: usize| {
            if let Some(departure) = mail.departures.get(&rank) {
                return Some(Going::Left(departure.clone()));
            } else if let Some(peer) = &self.contacts.peers[rank] {
                return peer.is_gone().then_some(Going::Died);
            }
            let ucx = self.contacts.ucx_to(rank)?;
            if let Some((since, hearsay)) =
                mail.hearsay.as_ref().filter(|(_, heard)| heard.rank == rank)
            {
                return (since.elapsed() >= HEARSAY_DELAY).then(|| hearsay.going.clone());
            }
            let (since, reason) = ucx.endpoint(rank)?.lost()?;
            (since.elapsed() >= HEARSAY_DELAY).then(|| Going::Unreachable(reason.clone()))
        };
        let absentee = |rank| Some(Absentee { rank, going: going(rank)? });
        let mut absentees = Vec::from_iter((0..self.roster.size()).filter_map(absentee));
        absentees.sort_by_key(|absentee| {
            let is_unheard = matches!(absentee.going, Going::Unreachable(_));
            let is_secondhand = mail.recent_trouble(absentee.rank).is_some();
            (absentee.is_blameless(), is_secondhand, is_unheard)
        });
        absentees
    }

    /// The first cause behind a member's going.
    pub(crate) fn explain(&self, absentee: &Absentee) -> Error {
        let mail = self.mailbox.open();
        // A connection also breaks when its rank exits after an earlier fault.
        let earlier = || {
            let heard = mail.hearsay.as_ref().map(|(_, heard)| heard.clone());
            heard.or_else(|| self.absentees_in(&mail).into_iter().find(|a| !a.is_blameless()))
        };
        let is_unexplained = matches!(absentee.going, Going::Unreachable(_))
            && mail.recent_trouble(absentee.rank).is_none();
        let earlier = is_unexplained.then(earlier).flatten();
        let absentee = earlier.as_ref().unwrap_or(absentee);
        let (roster, rank) = (&self.roster, absentee.rank);
        match (&absentee.going, mail.recent_trouble(rank)) {
            (Going::Left(Departure { cause: Some(cause), .. }), _) => cause.clone(),
            (_, Some(cause)) => blame::reported(roster, rank, cause),
            (Going::Left(_), None) => blame::left(roster, rank),
            (Going::Died, None) => blame::died(roster, rank),
            (Going::Unreachable(reason), None) => blame::unreachable(roster, rank, reason),
        }
    }

    /// The first cause behind a member's turning down a message as it leaves.
    ///
    /// A fault that it reported fails the team, since only a failed team passes its cause on.
    pub(crate) fn explain_declining(&self, rank: usize) -> Error {
        let trouble = self.mailbox.open().recent_trouble(rank).cloned();
        match trouble {
            Some(cause) => self.fail(blame::reported(&self.roster, rank, &cause)).clone(),
            None => blame::declined(&self.roster, rank),
        }
    }

    /// Whether `rank` is sure to tell this rank when it leaves.
    pub(crate) fn is_in_touch(&self, rank: usize) -> bool {
        self.contacts.ucx_to(rank).is_none() || self.mailbox.open().watchers.contains(&rank)
    }

    /// A leader passes the team's first fault on: along the watch ring, and to its own host.
    pub(super) fn relay(&self) {
        let contacts = &self.contacts;
        if contacts.hosts.count() == 1 || !contacts.is_leader() || !self.mailbox.is_alarmed() {
            return;
        }
        let mut mail = self.mailbox.open();
        if mail.has_relayed {
            return;
        }
        let heard = mail.hearsay.as_ref().map(|(_, heard)| heard.clone());
        let is_troubled = |absentee: &Absentee| mail.recent_trouble(absentee.rank).is_some();
        let is_fault = |absentee: &Absentee| !absentee.is_blameless() || is_troubled(absentee);
        let seen = || self.absentees_in(&mail).into_iter().find(is_fault);
        let Some(absentee) = heard.or_else(seen) else { return };
        let trouble = is_troubled(&absentee);
        mail.has_relayed = true;
        drop(mail);
        let departure = absentee.departure().cloned().unwrap_or_default();
        let going = match trouble {
            true => Going::Left(Departure { cause: Some(self.explain(&absentee)), ..departure }),
            false => absentee.going,
        };
        let notice = Notice::Hearsay(Absentee { rank: absentee.rank, going });
        let neighbours = contacts.hosts.local_ranks(contacts.rank).iter().copied();
        contacts.watch_ring().chain(neighbours).for_each(|rank| contacts.tell(rank, &notice));
    }
}

impl Mail {
    /// The failure that `rank` has lately had on another team.
    pub(super) fn recent_trouble(&self, rank: usize) -> Option<&Error> {
        let (at, cause) = self.troubles.get(&rank)?;
        (at.elapsed() < TROUBLE_MEMORY).then_some(cause)
    }

    pub(super) fn shows_a_formed_member(&self) -> bool {
        let relayed = self.hearsay.as_ref().and_then(|(_, heard)| heard.departure());
        self.departures.values().chain(relayed).any(|departure| departure.is_formed)
    }
}

impl Absentee {
    fn departure(&self) -> Option<&Departure> {
        match &self.going {
            Going::Left(departure) => Some(departure),
            _ => None,
        }
    }

    pub(crate) fn is_blameless(&self) -> bool {
        matches!(&self.going, Going::Left(departure) if departure.cause.is_none())
    }

    /// Call 0 is the barrier that ends the forming, which any rank that left in good order passed.
    pub(super) fn has_finished(&self, sequence: u64) -> bool {
        match &self.going {
            Going::Left(departure) if departure.finished > 0 => departure.finished >= sequence,
            _ => sequence == 0 && self.is_blameless(),
        }
    }
}
