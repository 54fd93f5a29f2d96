//! The 64 bits of a UCX tag: the kind of message, the receiver's team id, and the sender's rank.

use super::tagged::TagClass;
use crate::base::id::TeamId;
use crate::transport::LaneKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TagKind {
    /// Part of a collective, for which the receiver posts a receive.
    Expected(TagClass),
    /// These two are unexpected messages: they are probed for, and share one order.
    Control,
    Frame,
}

/// The bit that control messages and frames have.
pub(super) const UNEXPECTED: u64 = 1 << 63;

const RANK_BITS: u32 = 30;
pub(super) const TEAM_ID_MASK: u64 = (u32::MAX as u64) << RANK_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag {
    pub(super) kind: TagKind,
    pub(super) team_id: TeamId,
    pub(super) from: usize,
}

const KINDS: [TagKind; 4] = [
    TagKind::Expected(TagClass::Signatures),
    TagKind::Expected(TagClass::Data),
    TagKind::Control,
    TagKind::Frame,
];

impl Tag {
    /// The tag of a lane's device memory. It takes the top two bits of the rank, which no team needs.
    pub(super) fn of_device(lane: LaneKind, team_id: TeamId, from: usize) -> u64 {
        let from = from | (lane as usize + 1) << (RANK_BITS - 2);
        Self { kind: TagKind::Expected(TagClass::Data), team_id, from }.pack()
    }

    pub(super) fn pack(self) -> u64 {
        let kind = KINDS.iter().position(|&kind| kind == self.kind).unwrap_or(0) as u64;
        kind << 62 | u64::from(self.team_id) << RANK_BITS | self.from as u64
    }

    pub(super) fn unpack(tag: u64) -> Self {
        let from = (tag & ((1 << RANK_BITS) - 1)) as usize;
        Self { kind: KINDS[(tag >> 62) as usize], team_id: (tag >> RANK_BITS) as TeamId, from }
    }
}
