//! A team's part of its process's report.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Core;
use crate::context::team_table::TeamHandle;
use crate::progress::lane::Pending;
use crate::status::report::{Call, Group, Timing, Wait};

impl Core {
    /// The first `count` pending calls of each lane.
    pub(super) fn pending_calls(&self, count: usize, now: Instant) -> Vec<Call> {
        let call = |Pending { name, note, needs, posted, blocked_since, waited_since }| {
            let waited_since =
                waited_since.into_iter().chain(self.drain_began.get().copied()).min();
            let wait = blocked_since.zip(waited_since).map(|(blocked, waited): (Instant, _)| {
                Wait { length: now - blocked.max(waited), limit: self.stall_time, stall: None }
            });
            Call { name, note, needs, age: now - posted, wait }
        };
        self.lanes().iter().flat_map(|lane| lane.lock().pending(count)).map(call).collect()
    }

    pub(super) fn group_report(&self, now: Instant) -> Group {
        let (roster, stats) = (&self.state.roster, &self.state.stats);
        let collectives = self.collectives.lock();
        let (posted, mut last_call) = (collectives.entered(), collectives.queue.last_numbered);
        let counted = collectives.stragglers();
        let (came_last, delay_seconds) = counted.ranks[roster.rank];
        let (collective_seconds, stragglers) = (counted.waited, counted.named());
        drop(collectives);
        if stats.was_last_call_a_message.load(Relaxed) {
            last_call = self.messages.lock().last_call;
        }
        let (name, message_seconds) = (roster.name.lock().clone(), stats.message_seconds());
        Group {
            id: self.group_id(),
            name,
            rank: roster.rank,
            members: roster.members.iter().map(|member| member.global_rank).collect(),
            posted,
            last_call: last_call.map(|call| roster.call_name(call)),
            calls: self.calls(now),
            is_closing: self.drain_began.get().is_some(),
            error: self.monitor().failure().map(ToString::to_string),
            timing: Timing { collective_seconds, message_seconds, came_last, delay_seconds },
            stragglers,
        }
    }
}
