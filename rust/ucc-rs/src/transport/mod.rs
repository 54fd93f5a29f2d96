//! What moves bytes between two ranks.

pub(crate) mod control;
pub(crate) mod cuda;
pub(crate) mod local;
pub(crate) mod monitor;
pub(crate) mod shm;
pub(crate) mod team;
pub(crate) mod ucx;

/// The bytes of a frame that its user fills, in front of the payload.
pub(crate) const FRAME_HEADER: usize = 24;
pub(crate) type FrameHeader = [u8; FRAME_HEADER];

/// One of a team's two lanes. Each has its own doorbell and its own GPU channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LaneKind {
    Collectives,
    Messages,
}
