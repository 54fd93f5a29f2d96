//! What ranks must agree on before a collective may succeed.

use crate::buffer::MemoryKind;
use crate::{Buffer, Collective, DType, ReduceOp, Step};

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

/// The count of a call whose parts may differ in size. Those are compared through the balance.
const UNEVEN: u64 = u64::MAX;

/// One rank's view of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    operation: u8,
    dtype: u8,
    op: u8,
    kind: u8,
    root: u32,
    sequence: u32,
    remaining: u32,
    count: u64,
    /// A hash of each count that this rank sends, less a hash of each that it expects. Over all
    /// ranks these cancel when every pair agrees, so one word checks a whole matrix of counts.
    pub(crate) balance: u64,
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
    Lending,
}

impl Signature {
    pub(crate) const BYTES: usize = 32;

    /// The signature of a call that this rank refused.
    pub(crate) fn refusal(sequence: u64) -> Self {
        Self {
            operation: 0,
            dtype: 0,
            op: NO_OP,
            kind: 0,
            root: NO_ROOT,
            sequence: sequence as u32,
            remaining: 0,
            count: 0,
            balance: 0,
        }
    }

    /// The signature of a checked step.
    pub(crate) fn of(step: &Step, sequence: u64, rank: usize) -> Self {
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
            kind: MemoryKind::Host as u8,
            root: collective.root().map_or(NO_ROOT, |root| root as u32),
            sequence: sequence as u32,
            remaining: step.remaining,
            count: sized.map_or(UNEVEN, |buffer| (buffer.len() / step.dtype.size()) as u64),
            balance: if sized.is_some() { 0 } else { balance() },
        }
    }

    /// Whether two ranks made the same call. Their kinds of memory and balances may differ.
    pub(crate) fn matches(self, other: Self) -> bool {
        self == Self { kind: self.kind, balance: self.balance, ..other }
    }

    pub(crate) fn on_device(self) -> Self {
        Self { kind: MemoryKind::Device as u8, ..self }
    }

    pub(crate) fn is_on_device(self) -> bool {
        self.kind == MemoryKind::Device as u8
    }

    /// Whether the call's parts may differ in size.
    pub(crate) fn is_uneven(self) -> bool {
        self.count == UNEVEN
    }

    /// The signature for a comparison among only some ranks, whose balances need not cancel.
    pub(crate) fn unbalanced(self) -> Self {
        Self { balance: 0, ..self }
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&[self.operation, self.dtype, self.op, self.kind]);
        bytes[4..8].copy_from_slice(&self.root.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.remaining.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.count.to_le_bytes());
        bytes[24..].copy_from_slice(&self.balance.to_le_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let short = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let long = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        Self {
            operation: bytes[0],
            dtype: bytes[1],
            op: bytes[2],
            kind: bytes[3],
            root: short(4),
            sequence: short(8),
            remaining: short(12),
            count: long(16),
            balance: long(24),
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
            text += &match self.count {
                UNEVEN => format!(" with {dtype} parts sized by rank"),
                count => format!(" with {count} {dtype} elements"),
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
pub(crate) fn pair_sizes(collective: &Collective) -> impl Iterator<Item = (usize, usize)> {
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
