//! The frames of the point-to-point protocol.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::transport::FrameHeader;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message, which is the frame's payload. It uses up credit.
    Eager { tag: u32 },
    /// A message of `len` bytes waits at the sender.
    Offer { tag: u32, id: u64, len: u64 },
    /// The same, from a device that the sender's device channels serve.
    DeviceOffer { tag: u32, id: u64, len: u64 },
    /// The same, from host memory to another host. Its data takes no frames, unless it is claimed.
    BulkOffer { tag: u32, id: u64, len: u64, has_head: bool },
    /// A receive on a device has matched the offer. The data goes by device channel, or is pulled.
    Claim { id: u64, can_use_channel: bool },
    /// There is room for `len` more bytes of a claimed message.
    Pull { id: u64, len: u64 },
    /// A receive has matched the offer: send the data.
    Accept { id: u64 },
    /// A receive of another size has matched the offer. The receiver reports that.
    Discard { id: u64 },
    /// The receiver is closing, and will never match the offer.
    Decline { id: u64 },
    /// The next bytes of the oldest accepted message.
    Data,
    /// Eager messages worth so much credit have been received.
    Credit { bytes: u64 },
}

/// The fields of every kind of frame, as they travel.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: u32,
    tag: u32,
    id: u64,
    len: u64,
}

impl Frame {
    pub(super) fn to_bytes(self) -> FrameHeader {
        let (kind, tag, id, len) = match self {
            Self::Eager { tag } => (1, tag, 0, 0),
            Self::Offer { tag, id, len } => (2, tag, id, len),
            Self::Accept { id } => (3, 0, id, 0),
            Self::Discard { id } => (4, 0, id, 0),
            Self::Decline { id } => (5, 0, id, 0),
            Self::Data => (6, 0, 0, 0),
            Self::Credit { bytes } => (7, 0, 0, bytes),
            Self::DeviceOffer { tag, id, len } => (8, tag, id, len),
            Self::Claim { id, can_use_channel } => (9, can_use_channel.into(), id, 0),
            Self::Pull { id, len } => (10, 0, id, len),
            Self::BulkOffer { tag, id, len, has_head } => (11 + u32::from(has_head), tag, id, len),
        };
        transmute!(Header { kind, tag, id, len })
    }

    pub(super) fn from_bytes(bytes: FrameHeader) -> Option<Self> {
        let Header { kind, tag, id, len } = transmute!(bytes);
        Some(match kind {
            1 => Self::Eager { tag },
            2 => Self::Offer { tag, id, len },
            3 => Self::Accept { id },
            4 => Self::Discard { id },
            5 => Self::Decline { id },
            6 => Self::Data,
            7 => Self::Credit { bytes: len },
            8 => Self::DeviceOffer { tag, id, len },
            9 => Self::Claim { id, can_use_channel: tag != 0 },
            10 => Self::Pull { id, len },
            11 | 12 => Self::BulkOffer { tag, id, len, has_head: kind == 12 },
            _ => return None,
        })
    }
}
