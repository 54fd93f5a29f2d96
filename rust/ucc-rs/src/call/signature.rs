//! What ranks must agree on before a collective may succeed.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lower::{Kind, Lowered};
use super::origin::Origin;
use crate::base::dtype::DType;
use crate::reduce::op::ReduceOp;

/// The name of each [`Kind`], by its code.
const NAMES: [&str; 10] = [
    "",
    "barrier",
    "broadcast",
    "all_reduce",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
];

const NO_OP: u8 = u8::MAX;
const NO_ROOT: u32 = u32::MAX;

/// The flags. The bits from `ORIGIN_SHIFT` up are the code of the origin.
const ON_DEVICE: u8 = 1;
const UNEVEN: u8 = 2;
const ORIGIN_SHIFT: u8 = 2;

/// What all steps of one call have in their signatures.
#[derive(Clone, Copy)]
pub(crate) struct CallId {
    pub(crate) sequence: u64,
    pub(crate) origin: Origin,
}

/// One rank's description of one step, as its peers receive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Signature {
    kind: u8,
    dtype: u8,
    op: u8,
    flags: u8,
    root: u32,
    sequence: u32,
    remaining: u32,
    /// The elements of a part, or the [`Self::counts_checksum`] if the parts are uneven.
    count: u64,
    origin: u64,
}

impl Signature {
    /// The signature of a checked step.
    #[inline(always)]
    pub(crate) fn of(step: &Lowered, call: CallId) -> Self {
        let (shape, rank, (origin_code, origin)) = (step.shape(), step.rank, call.origin.pack());
        let add_peer = |sum: u64, peer| {
            let (sent, received) = (step.send_to(peer).len(), step.recv_from(peer).len());
            sum.wrapping_add(hash(rank, peer, sent)).wrapping_sub(hash(peer, rank, received))
        };
        let (flags, count) = match shape.is_uneven {
            true => (UNEVEN, (0..step.size).fold(0, add_peer)),
            false => (0, (shape.longest >> step.dtype.size().ilog2()) as u64),
        };
        Self {
            kind: step.kind as u8,
            dtype: if step.kind == Kind::Barrier { 0 } else { step.declared as u8 },
            op: step.op.map_or(NO_OP, |op| op as u8),
            flags: flags | origin_code << ORIGIN_SHIFT,
            root: step.root.map_or(NO_ROOT, |root| root as u32),
            sequence: call.sequence as u32,
            remaining: step.remaining,
            count,
            origin,
        }
    }

    /// Whether two ranks made the same call. Their kinds of memory and checksums may differ.
    pub(crate) fn matches(self, other: Self) -> bool {
        let call = |one: Self| Self { count: one.count - one.counts_checksum(), ..one.on_device() };
        call(self) == call(other)
    }

    pub(crate) fn origin(self) -> Origin {
        Origin::unpack(self.flags >> ORIGIN_SHIFT, self.origin)
    }

    /// Tells the peers that this rank's buffers are on a device. There is no other way to.
    pub(crate) fn on_device(self) -> Self {
        Self { flags: self.flags | ON_DEVICE, ..self }
    }

    pub(crate) fn is_on_device(self) -> bool {
        self.flags & ON_DEVICE != 0
    }

    /// A hash of each count that this rank sends, less a hash of each that it expects. Over all
    /// ranks these cancel when every pair agrees, so one word checks a whole matrix of counts.
    pub(crate) fn counts_checksum(self) -> u64 {
        if self.flags & UNEVEN != 0 { self.count } else { 0 }
    }

    /// What the rank did, to follow its name in a sentence. `global` renumbers the root.
    pub(crate) fn describe(self, global: impl Fn(usize) -> usize) -> String {
        let sequence = self.sequence;
        if self.kind == Kind::Refusal as u8 {
            return format!("refused the arguments of call #{sequence}");
        }
        let name = NAMES.get(usize::from(self.kind)).unwrap_or(&"an unknown operation");
        let mut text = format!("called {name} #{sequence}");
        if self.kind != Kind::Barrier as u8 {
            let dtype = DType::from_code(self.dtype).map_or("unknown", DType::name);
            text += &match self.flags & UNEVEN {
                0 => format!(" with {} {dtype} elements", self.count),
                _ => format!(" with {dtype} parts sized by rank"),
            };
        }
        if let Some(op) = ReduceOp::from_code(self.op) {
            text += &format!(", op {op}");
        }
        if self.root != NO_ROOT {
            text += &format!(", root {}", global(self.root as usize));
        }
        if self.remaining > 0 {
            text += &format!(", and {} more parts to follow", self.remaining);
        }
        text
    }
}

/// For one pair of ranks this is a bijection of `bytes`, so one wrong count never goes unseen.
fn hash(from: usize, to: usize, bytes: usize) -> u64 {
    // The finaliser of SplitMix64.
    let mix = |x: u64| {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    mix(mix(((from as u64) << 32 | to as u64).wrapping_add(1)) ^ bytes as u64)
}
