//! The frames of the point-to-point protocol.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::transport::FrameHeader;
use crate::transport::cuda::report::DeviceRoute;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message, which is the frame's payload. It uses up credit.
    Eager { tag: u32 },
    /// A message of `len` bytes waits at the sender.
    Offer { tag: u32, id: u64, len: u64 },
    /// The same, from a shared tensor on this host. The payload says where it lies.
    SharedOffer { tag: u32, id: u64, len: u64 },
    /// A receive has copied that message, which its sender may now change.
    Copied { id: u64 },
    /// An offer from a device. It always goes in chunks.
    DeviceOffer { tag: u32, id: u64, len: u64 },
    /// An offer from host memory to another host. Its data takes no frames.
    BulkOffer { tag: u32, id: u64, len: u64, has_head: bool },
    /// A receive has matched the offer, and one end is on a device: the data goes in chunks.
    Claim { id: u64, is_on_home: bool },
    /// The next chunk may be fetched. On CUDA IPC, the payload says where it is.
    Ready { id: u64, len: u64, route: DeviceRoute, is_self_test: bool },
    /// There is room for the oldest announced chunk.
    Pull { id: u64 },
    /// The next bytes of a pulled chunk, on one host.
    Chunk { id: u64 },
    /// The copy of the oldest announced chunk is queued, as this rank's copy `number` from the sender.
    Taken { id: u64, number: u32 },
    /// The message's self-test has ended. The payload says why it has failed, or is empty.
    Verdict { id: u64 },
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
    #[inline]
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
            Self::Claim { id, is_on_home } => (9, is_on_home.into(), id, 0),
            Self::Pull { id } => (10, 0, id, 0),
            Self::Ready { id, len, route, is_self_test } => {
                (13 + u32::from(is_self_test), route as u32, id, len)
            }
            Self::Chunk { id } => (15, 0, id, 0),
            Self::Taken { id, number } => (16, number, id, 0),
            Self::Verdict { id } => (17, 0, id, 0),
            Self::SharedOffer { tag, id, len } => (18, tag, id, len),
            Self::Copied { id } => (19, 0, id, 0),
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
            9 => Self::Claim { id, is_on_home: tag != 0 },
            10 => Self::Pull { id },
            11 | 12 => Self::BulkOffer { tag, id, len, has_head: kind == 12 },
            13 | 14 => {
                let route = *DeviceRoute::ALL.get(tag as usize)?;
                Self::Ready { id, len, route, is_self_test: kind == 14 }
            }
            15 => Self::Chunk { id },
            16 => Self::Taken { id, number: tag },
            17 => Self::Verdict { id },
            18 => Self::SharedOffer { tag, id, len },
            19 => Self::Copied { id },
            _ => return None,
        })
    }
}
