//! The messages that come with no receive posted for them: control messages and frames.

use std::collections::{HashMap, VecDeque};
use std::task::Poll;

use super::operation::Operation;
use super::tag::{self, Tag, TagKind};
use super::worker::Worker;
use crate::base::id::TeamId;
use crate::memory::bounce::BounceBuffer;

#[derive(Default)]
pub(super) struct Inbox {
    /// Those that are still being received, oldest first.
    arriving: VecDeque<(Tag, Operation)>,
    /// The frames that have come for each team, with their senders.
    frames: HashMap<TeamId, VecDeque<(usize, BounceBuffer)>>,
}

impl Inbox {
    pub(super) fn add_team(&mut self, team_id: TeamId) {
        self.frames.entry(team_id).or_default();
    }

    pub(super) fn remove_team(&mut self, worker: &mut Worker, team_id: TeamId) {
        self.frames.remove(&team_id);
        let pattern = Tag { kind: TagKind::Control, team_id, from: 0 }.pack();
        while let Some((_, operation)) = worker.probe(pattern, tag::TEAM_ID_MASK) {
            worker.abandon(operation);
        }
    }

    pub(super) fn close(self, worker: &mut Worker) {
        self.arriving.into_iter().for_each(|(_, operation)| worker.abandon(operation));
    }

    pub(super) fn next_frame(&mut self, team_id: TeamId) -> Option<(usize, BounceBuffer)> {
        self.frames.get_mut(&team_id)?.pop_front()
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
            let frame = match if is_next { worker.test(&mut operation) } else { Poll::Pending } {
                Poll::Ready(true) if kind == TagKind::Control => {
                    control.push((team_id, from, operation.into_bounce().buffer().to_vec()));
                    continue;
                }
                Poll::Ready(true) => operation.into_bounce(),
                // The sender was lost. An empty frame tells the reader to ignore its later ones.
                Poll::Ready(false) => BounceBuffer::new(0),
                Poll::Pending => {
                    incomplete.push((team_id, from));
                    self.arriving.push_back((tag, operation));
                    continue;
                }
            };
            self.frames.entry(team_id).and_modify(|frames| frames.push_back((from, frame)));
        }
    }
}
