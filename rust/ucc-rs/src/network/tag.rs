//! The 64 bits of a UCX tag: the kind of message, the receiver's port, and the sender's rank.

use crate::across::Channel;
use crate::context::Port;
use crate::shm::Topic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Part of a collective, for which the receiver posts a receive.
    Expected(Channel),
    /// These two are taken as they come, and keep one order between them.
    Notice,
    Frame,
}

/// The bit that notices and frames have.
pub(super) const UNEXPECTED: u64 = 1 << 63;

const RANK_BITS: u32 = 30;
pub(super) const PORT_MASK: u64 = (u32::MAX as u64) << RANK_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag {
    pub(super) kind: Kind,
    pub(super) port: Port,
    pub(super) from: usize,
}

const KINDS: [Kind; 4] =
    [Kind::Expected(Channel::Signatures), Kind::Expected(Channel::Data), Kind::Notice, Kind::Frame];

impl Tag {
    /// The tag of a lane's device memory. It takes the top two bits of the rank, which no team needs.
    pub(super) fn of_device(topic: Topic, port: Port, from: usize) -> u64 {
        let from = from | (topic as usize + 1) << (RANK_BITS - 2);
        Self { kind: Kind::Expected(Channel::Data), port, from }.pack()
    }

    pub(super) fn pack(self) -> u64 {
        let kind = KINDS.iter().position(|&kind| kind == self.kind).unwrap_or(0) as u64;
        kind << 62 | u64::from(self.port) << RANK_BITS | self.from as u64
    }

    pub(super) fn unpack(tag: u64) -> Self {
        let from = (tag & ((1 << RANK_BITS) - 1)) as usize;
        Self { kind: KINDS[(tag >> 62) as usize], port: (tag >> RANK_BITS) as Port, from }
    }
}
