//! The 64 bits of a UCX tag: the kind of message, the receiver's team id, and the sender's rank.

use super::tagged::TagClass;
use crate::base::id::TeamId;
use crate::transport::LaneKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TagKind {
    /// The receiver posts a receive for these two.
    Expected(TagClass),
    Device(LaneKind),
    /// These three are unexpected messages: they are probed for, and share one order.
    Control,
    Frame,
    Credit(TagClass),
}

/// The bit that unexpected messages have.
pub(super) const UNEXPECTED: u64 = 1 << 63;

const RANK_BITS: u32 = 28;
const KIND_SHIFT: u32 = RANK_BITS + TeamId::BITS;
pub(super) const TEAM_ID_MASK: u64 = (TeamId::MAX as u64) << RANK_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag {
    pub(super) kind: TagKind,
    pub(super) team_id: TeamId,
    pub(super) from: usize,
}

const CLASSES: [TagClass; 4] =
    [TagClass::Signatures, TagClass::Data, TagClass::MessageHead, TagClass::MessageRest];

impl Tag {
    pub(super) fn pack(self) -> u64 {
        let kind = match self.kind {
            TagKind::Expected(class) => class as u64,
            TagKind::Device(lane) => 4 + lane as u64,
            TagKind::Control => 8,
            TagKind::Frame => 9,
            TagKind::Credit(class) => 12 + class as u64,
        };
        kind << KIND_SHIFT | u64::from(self.team_id) << RANK_BITS | self.from as u64
    }

    /// Reads the tag of an unexpected message.
    pub(super) fn unpack(tag: u64) -> Self {
        let kind = match (tag >> KIND_SHIFT) as usize {
            code @ 12.. => TagKind::Credit(CLASSES[code - 12]),
            9 => TagKind::Frame,
            _ => TagKind::Control,
        };
        let from = (tag & ((1 << RANK_BITS) - 1)) as usize;
        Self { kind, team_id: (tag >> RANK_BITS) as TeamId, from }
    }
}
