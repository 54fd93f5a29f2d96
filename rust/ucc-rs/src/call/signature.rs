//! What ranks must agree on before a collective may succeed.

use super::origin::Origin;
use super::{Collective, Step};
use crate::base::dtype::DType;
use crate::memory::buffer::Buffer;
use crate::reduce::op::ReduceOp;

/// Operations by their code in a signature. Code 0 is a call whose arguments were refused.
const OPERATIONS: [&str; 10] = [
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

/// One rank's view of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    operation: u8,
    dtype: u8,
    op: u8,
    flags: u8,
    root: u32,
    sequence: u32,
    remaining: u32,
    /// The count of elements, or the balance if the parts may differ in size.
    size: u64,
    origin: u64,
}

/// Why the ranks of a call do not match.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Disagreement {
    /// The calls match, but some rank has device memory. Every rank learns this in the same round.
    Devices,
    /// Some of these differ.
    Signatures(Vec<(usize, Signature)>),
    /// Some pair disagrees on a count. Every rank learns this in the same round.
    Counts,
    /// The calls match, but some rank has lent its input instead of publishing it.
    ZeroCopy,
}

impl Signature {
    pub(crate) const BYTES: usize = 32;

    /// The signature of a call that this rank refused.
    pub(crate) fn refusal(sequence: u64) -> Self {
        Self {
            operation: 0,
            dtype: 0,
            op: NO_OP,
            flags: 0,
            root: NO_ROOT,
            sequence: sequence as u32,
            remaining: 0,
            size: 0,
            origin: 0,
        }
    }

    /// The signature of a checked step.
    pub(crate) fn of(step: &Step<'_>, sequence: u64, rank: usize) -> Self {
        let collective = &step.collective;
        let (inputs, outputs) = collective.buffers();
        let even = |parts: &[Buffer]| parts.iter().all(|part| part.len() == parts[0].len());
        let (operation, sized) = match collective {
            Collective::Barrier => (1, Some(Buffer::EMPTY)),
            Collective::Broadcast { data, .. } => (2, Some(*data)),
            Collective::AllReduce { input, .. } => (3, Some(*input)),
            Collective::Reduce { input, .. } => (4, Some(*input)),
            Collective::AllGather { input, .. } => (5, even(outputs).then_some(*input)),
            Collective::ReduceScatter { output, .. } => (6, even(inputs).then_some(*output)),
            Collective::Gather { input, .. } => (7, Some(*input)),
            Collective::Scatter { output, .. } => (8, Some(*output)),
            Collective::AllToAll { .. } => (9, None),
        };
        let balance = || {
            pair_sizes(collective).enumerate().fold(0u64, |sum, (peer, (sent, expected))| {
                sum.wrapping_add(hash(rank, peer, sent)).wrapping_sub(hash(peer, rank, expected))
            })
        };
        Self {
            operation,
            dtype: if operation == 1 { 0 } else { step.declared as u8 },
            op: collective.reduce_op().map_or(NO_OP, |op| op as u8),
            flags: if sized.is_some() { 0 } else { UNEVEN },
            root: collective.root().map_or(NO_ROOT, |root| root as u32),
            sequence: sequence as u32,
            remaining: step.remaining,
            size: sized.map_or_else(balance, |buffer| (buffer.len() / step.dtype.size()) as u64),
            origin: 0,
        }
    }

    /// Whether two ranks made the same call. Their kinds of memory and balances may differ.
    pub(crate) fn matches(self, other: Self) -> bool {
        self.unbalanced().on_device() == other.unbalanced().on_device()
    }

    /// The signature of the same call from `origin`, in place of the program.
    pub(crate) fn posted_by(self, origin: Origin) -> Self {
        let (code, origin) = origin.pack();
        Self { flags: self.flags | code << ORIGIN_SHIFT, origin, ..self }
    }

    pub(crate) fn origin(self) -> Origin {
        Origin::unpack(self.flags >> ORIGIN_SHIFT, self.origin)
    }

    pub(crate) fn on_device(self) -> Self {
        Self { flags: self.flags | ON_DEVICE, ..self }
    }

    pub(crate) fn is_on_device(self) -> bool {
        self.flags & ON_DEVICE != 0
    }

    /// Whether the call's parts may differ in size.
    pub(crate) fn is_uneven(self) -> bool {
        self.flags & UNEVEN != 0
    }

    /// A hash of each count that this rank sends, less a hash of each that it expects. Over all
    /// ranks these cancel when every pair agrees, so one word checks a whole matrix of counts.
    pub(crate) fn balance(self) -> u64 {
        if self.is_uneven() { self.size } else { 0 }
    }

    /// The signature for a comparison among only some ranks, whose balances need not cancel.
    pub(crate) fn unbalanced(self) -> Self {
        Self { size: self.size - self.balance(), ..self }
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&[self.operation, self.dtype, self.op, self.flags]);
        bytes[4..8].copy_from_slice(&self.root.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.remaining.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.size.to_le_bytes());
        bytes[24..].copy_from_slice(&self.origin.to_le_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let short = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let long = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        Self {
            operation: bytes[0],
            dtype: bytes[1],
            op: bytes[2],
            flags: bytes[3],
            root: short(4),
            sequence: short(8),
            remaining: short(12),
            size: long(16),
            origin: long(24),
        }
    }

    /// What the rank did, to follow its name in a sentence. `global` renumbers the root.
    pub(crate) fn describe(self, global: impl Fn(usize) -> usize) -> String {
        let sequence = self.sequence;
        let name = match OPERATIONS.get(usize::from(self.operation)) {
            Some(&"") => return format!("refused the arguments of call #{sequence}"),
            Some(name) => name,
            None => "an unknown operation",
        };
        let mut text = format!("called {name} #{sequence}");
        if self.operation != 1 {
            let dtype = DType::from_code(self.dtype).map_or("unknown", DType::name);
            text += &match self.is_uneven() {
                true => format!(" with {dtype} parts sized by rank"),
                false => format!(" with {} {dtype} elements", self.size),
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

/// For each rank of an uneven call, the bytes that this rank sends to it and expects from it.
pub(crate) fn pair_sizes(collective: &Collective<'_>) -> impl Iterator<Item = (usize, usize)> {
    let (inputs, outputs) = collective.buffers();
    let size = |parts: &[Buffer], peer: usize| parts[peer.min(parts.len() - 1)].len();
    (0..inputs.len().max(outputs.len())).map(move |peer| (size(inputs, peer), size(outputs, peer)))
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
