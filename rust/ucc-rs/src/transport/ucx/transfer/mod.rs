//! Transfers of any length, cut into fragments.

/// A long transfer is cut into messages of this size, which stay in L2 between being copied to a
/// bounce buffer and being sent.
pub(crate) const FRAGMENT: usize = 128 << 10;

/// The fragments in flight each way, which hide the round trip that each begins with on RDMA.
pub(crate) const WINDOW: usize = 2;
