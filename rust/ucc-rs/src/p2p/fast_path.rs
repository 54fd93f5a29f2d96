//! Small messages on one host, for a caller that waits and has nothing else pending.
//!
//! Each function either does the whole call, or nothing and leaves it to the general path.

use std::sync::atomic::Ordering::Relaxed;

use super::Messages;
use super::frame::Frame;
use super::pair::EAGER_LIMIT;
use crate::fault::roster::CallName;
use crate::memory::buffer::Buffer;
use crate::progress::lane::Driver;
use crate::transport::LaneKind;
use crate::transport::shm::ring_buffer::Next;

impl Messages {
    /// The peer's local rank, if a call for `data` may bypass the queues.
    #[inline(always)]
    fn shortcut(&self, data: Buffer<'_>, peer: usize) -> Option<usize> {
        let is_plain = data.len() <= EAGER_LIMIT && peer < self.state.roster.size();
        let channels = self.channels.as_ref().filter(|_| is_plain)?;
        channels.local_rank(peer).filter(|_| self.state.monitor.is_healthy() && self.is_idle())
    }

    fn record(&mut self, call: impl FnOnce(u64) -> CallName, data: Buffer<'_>) {
        self.posted += 1;
        self.last_call = Some(call(self.posted));
        self.state.stats.was_last_call_a_message.store(true, Relaxed);
        self.state.stats.shm_messages.count_alone(data.len());
    }

    pub(crate) fn send_at_once(&mut self, data: Buffer<'_>, peer: usize, tag: u32) -> bool {
        let (Some(local), Some(channels)) = (self.shortcut(data, peer), &mut self.channels) else {
            return false;
        };
        let pair = self.matching.pair(peer);
        let is_sent = pair.has_credit_for(data.len())
            && channels.rings.write(local, Frame::Eager { tag }.to_bytes(), data, Next::Unknown)
                == Ok(true);
        if is_sent {
            pair.spend_credit(data.len());
            self.record(|sequence| CallName::Send { sequence, peer, tag }, data);
        }
        is_sent
    }

    /// Takes the message if it is the next frame from `peer`, and comes within `looks` at its flag.
    pub(crate) fn receive_at_once(
        &mut self,
        data: Buffer<'_>,
        peer: usize,
        tag: u32,
        looks: u32,
    ) -> bool {
        let local = self.shortcut(data, peer).filter(|_| !self.matching.has_arrivals());
        let (Some(local), Some(channels)) = (local, &mut self.channels) else { return false };
        let wanted = Frame::Eager { tag }.to_bytes();
        let take = |header, payload: Buffer| {
            (header == wanted && payload.len() == data.len()).then(|| data.copy_from(payload))
        };
        let pair = self.matching.pair(peer);
        let looks = if channels.rings.shm().is_cpu_shared(LaneKind::Messages) { 0 } else { looks };
        if channels.rings.read_if(local, looks, take).is_none() {
            return false;
        }
        pair.return_credit(data.len());
        // Only credit is due. With no room for it, the next call or the progress thread sends it.
        if let Some(&reply) = pair.replies.front()
            && channels.rings.write(local, reply.to_bytes(), Buffer::EMPTY, Next::Unknown)
                == Ok(true)
        {
            pair.replies.pop_front();
        }
        self.record(|sequence| CallName::Recv { sequence, peer: Some(peer), tag }, data);
        true
    }
}
