//! Small messages on one host, for a caller that waits and has nothing else pending.
//!
//! Each function either does the whole call, or nothing and leaves it to the general path.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;

use super::Messages;
use super::frame::Frame;
use super::pair::EAGER_LIMIT;
use crate::fault::roster::CallName;
use crate::memory::buffer::Buffer;
use crate::progress::lane::Driver;

impl Messages {
    /// The peer's local rank, if a call for `data` may bypass the queues.
    fn shortcut(&self, data: Buffer<'_>, peer: usize) -> Option<usize> {
        let is_plain = data.len() <= EAGER_LIMIT && peer < self.state.roster.size();
        let channels = self.channels.as_ref().filter(|_| is_plain)?;
        channels.local_rank(peer).filter(|_| self.state.monitor.is_healthy() && self.is_idle())
    }

    fn record(&mut self, call: impl FnOnce(u64) -> CallName, data: Buffer<'_>) {
        self.posted += 1;
        self.last_call = Some(call(self.posted));
        self.state.stats.was_last_call_a_message.store(true, Relaxed);
        self.state.stats.shm.count(data.len());
    }

    pub(crate) fn send_at_once(&mut self, data: Buffer<'_>, peer: usize, tag: u32) -> bool {
        let (Some(local), Some(channels)) = (self.shortcut(data, peer), &mut self.channels) else {
            return false;
        };
        let pair = self.matching.pair(peer);
        let is_sent = pair.has_credit_for(data.len())
            && channels.rings.write(local, Frame::Eager { tag }.to_bytes(), data) == Ok(true);
        if is_sent {
            pair.spend_credit(data.len());
            self.record(|sequence| CallName::Send { sequence, peer, tag }, data);
        }
        is_sent
    }

    /// Looks at most `spins` times for the message to be the next frame from `peer`.
    pub(crate) fn receive_at_once(
        &mut self,
        data: Buffer<'_>,
        peer: usize,
        tag: u32,
        spins: u32,
    ) -> bool {
        let local = self.shortcut(data, peer).filter(|_| !self.matching.has_arrivals());
        let (Some(local), Some(channels)) = (local, &mut self.channels) else { return false };
        let wanted = Frame::Eager { tag }.to_bytes();
        let take = |header, payload: Buffer| {
            (header == wanted && payload.len() == data.len()).then(|| data.copy_from(payload))
        };
        for _ in 1..spins {
            if channels.rings.has_frame(local) {
                break;
            }
            spin_loop();
        }
        if channels.rings.read_if(local, take).is_none() {
            return false;
        }
        let pair = self.matching.pair(peer);
        pair.return_credit(data.len());
        // Only credit is due. With no room for it, the next call or the progress thread sends it.
        if let Some(&reply) = pair.replies.front()
            && channels.rings.write(local, reply.to_bytes(), Buffer::EMPTY) == Ok(true)
        {
            pair.replies.pop_front();
        }
        self.record(|sequence| CallName::Recv { sequence, peer: Some(peer), tag }, data);
        true
    }
}
