//! The messages that come with no receive posted for them: control messages, frames and credits.

use std::collections::{HashMap, VecDeque};
use std::task::Poll;

use super::operation::Operation;
use super::tag::{self, Tag, TagKind};
use super::transfer::flow::Flows;
use super::worker::Worker;
use crate::base::id::TeamId;
use crate::memory::bounce::BounceBuffer;

#[derive(Default)]
pub(super) struct Inbox {
    /// Those that are still being received, oldest first.
    arriving: VecDeque<(Tag, Operation)>,
    teams: HashMap<TeamId, Team>,
}

#[derive(Default)]
struct Team {
    /// The frames that have come, with their senders.
    frames: VecDeque<(usize, BounceBuffer)>,
    flows: Flows,
}

impl Inbox {
    pub(super) fn add_team(&mut self, team_id: TeamId) {
        self.teams.entry(team_id).or_default();
    }

    pub(super) fn remove_team(&mut self, worker: &mut Worker, team_id: TeamId) {
        self.teams.remove(&team_id);
        let pattern = Tag { kind: TagKind::Control, team_id, from: 0 }.pack();
        while let Some((_, operation)) = worker.probe(pattern, tag::TEAM_ID_MASK) {
            worker.abandon(operation);
        }
    }

    pub(super) fn close(self, worker: &mut Worker) {
        self.arriving.into_iter().for_each(|(_, operation)| worker.abandon(operation));
    }

    pub(super) fn next_frame(&mut self, team_id: TeamId) -> Option<(usize, BounceBuffer)> {
        self.teams.get_mut(&team_id)?.frames.pop_front()
    }

    pub(super) fn flows(&mut self, team_id: TeamId) -> Option<&mut Flows> {
        Some(&mut self.teams.get_mut(&team_id)?.flows)
    }

    /// Takes what has come from `worker`, and adds the control messages to `control`.
    pub(super) fn receive(
        &mut self,
        worker: &mut Worker,
        control: &mut Vec<(TeamId, usize, Vec<u8>)>,
    ) {
        while let Some((tag, operation)) = worker.probe(tag::UNEXPECTED, tag::UNEXPECTED) {
            self.arriving.push_back((Tag::unpack(tag), operation));
        }
        // A message that is only half here holds up its own sender's later ones, and no others.
        let mut incomplete = Vec::new();
        for _ in 0..self.arriving.len() {
            let Some((tag, mut operation)) = self.arriving.pop_front() else { break };
            let Tag { kind, team_id, from } = tag;
            let is_next = !incomplete.contains(&(team_id, from));
            let (kind, message) =
                match if is_next { worker.test(&mut operation) } else { Poll::Pending } {
                    Poll::Ready(true) => (kind, operation.into_bounce()),
                    // The sender was lost. An empty frame tells the reader to ignore its later ones.
                    Poll::Ready(false) => (TagKind::Frame, BounceBuffer::new(0)),
                    Poll::Pending => {
                        incomplete.push((team_id, from));
                        self.arriving.push_back((tag, operation));
                        continue;
                    }
                };
            match (kind, self.teams.get_mut(&team_id)) {
                (TagKind::Control, _) => control.push((team_id, from, message.buffer().to_vec())),
                (TagKind::Frame, Some(team)) => team.frames.push_back((from, message)),
                (TagKind::Credit(class), Some(team))
                    if message.buffer().len() == size_of::<u64>() =>
                {
                    let flow = team.flows.outgoing.entry((class, from)).or_default();
                    flow.limit = u64::from_le_bytes(message.buffer().read());
                }
                _ => {}
            }
        }
    }
}
