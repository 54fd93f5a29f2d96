//! Gives every rank every signature, and with them all the data of a short call.
//!
//! Bruck's pattern: `ceil(log2(size))` steps. The messages pair up whatever the ranks have called,
//! so a mismatch is always seen, and a short call needs no other message.

use super::Fold;
use super::subgroup::Subgroup;
use crate::call::signature::Signature;
use crate::call::{Collective, Step};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::ucx::tagged::{Channel, Tagged};

/// What the ranks of an uneven call learn together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// The sum of the signatures' balances.
    pub(crate) balance: u64,
    /// The longest part of any rank, in bytes.
    pub(crate) longest: u64,
}

impl Totals {
    pub(crate) const BYTES: usize = 16;

    pub(crate) fn plus(self, other: Self) -> Self {
        let balance = self.balance.wrapping_add(other.balance);
        Self { balance, longest: self.longest.max(other.longest) }
    }

    pub(crate) fn write(self, target: Buffer<'_>) {
        target.write(&(u128::from(self.balance) << 64 | u128::from(self.longest)).to_le_bytes());
    }

    pub(crate) fn read(source: Buffer<'_>) -> Self {
        let both = u128::from_le_bytes(source.read());
        Self { balance: (both >> 64) as u64, longest: both as u64 }
    }
}

/// A rank's record: its signature, its totals, the length of its cargo, and the cargo. That is a
/// run of parts, each after its length.
const LENGTH: usize = 4;
const TOTALS_AT: usize = Signature::BYTES;
const CARGO_AT: usize = TOTALS_AT + Totals::BYTES + LENGTH;

/// The most cargo that a rank may bring. With one peer none of it is wasted. With more, it also
/// reaches ranks that have no use for it.
fn allowance(size: usize) -> usize {
    if size == 2 { 2 * LENGTH + (64 << 10) } else { (16 << 10) / (size - 1) }
}

fn read_length(source: Buffer<'_>) -> usize {
    u32::from_le_bytes(source.read()) as usize
}

fn cargo_of(record: Buffer<'_>) -> Buffer<'_> {
    record.part(CARGO_AT, read_length(record.part(CARGO_AT - LENGTH, LENGTH)))
}

fn nth_part(mut cargo: Buffer<'_>, nth: usize) -> Buffer<'_> {
    for _ in 0..nth {
        cargo = cargo.window(LENGTH + read_length(cargo), usize::MAX);
    }
    cargo.part(LENGTH, read_length(cargo))
}

/// What `rank` has for the others: one part for all, or one for each.
fn parts_for_others<'a>(step: &Step<'a>, rank: usize) -> Buffers<'a> {
    let collective = &step.collective;
    let is_root = collective.root() == Some(rank);
    let mut parts = collective.buffers().0.to_vec();
    match collective {
        Collective::Broadcast { .. } if !is_root => parts.clear(),
        Collective::Scatter { .. } if !is_root => parts.clear(),
        Collective::Reduce { .. } | Collective::Gather { .. } if is_root => parts.clear(),
        _ if is_personal(step) => parts[rank] = Buffer::EMPTY,
        _ => {}
    }
    // No cargo at all means that it did not fit.
    parts.resize(parts.len().max(1), Buffer::EMPTY);
    parts.into_iter().collect()
}

fn is_personal(step: &Step<'_>) -> bool {
    use Collective::{AllToAll, ReduceScatter, Scatter};
    matches!(step.collective, ReduceScatter { .. } | Scatter { .. } | AllToAll { .. })
}

pub(crate) struct Agreement {
    pub(crate) totals: Totals,
    /// Whether the step's data came with the signatures, and is now in its outputs.
    pub(crate) is_done: bool,
}

/// Compares the ranks' signatures, and carries out `step` if every rank's data is short enough.
/// The error is every rank's signature.
pub(crate) async fn agree(
    subgroup: Subgroup<'_, impl Tagged>,
    signature: Signature,
    totals: Totals,
    step: Option<(&Step<'_>, Option<Fold>)>,
) -> Result<Agreement, Vec<Signature>> {
    let (rank, size) = (subgroup.rank, subgroup.size());
    let parts = step.map(|(step, _)| parts_for_others(step, rank));
    // Each message, with the number of records in it. They start with this rank's own.
    let mut messages = vec![(pack(signature, totals, parts, size), 1)];
    for held in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        let (records, count) = (records_of(&messages), held.min(size - held));
        let (to, from) =
            (subgroup.members[subgroup.before(held)], subgroup.members[subgroup.after(held)]);
        let outgoing = BounceBuffer::new(records[..count].iter().map(|record| record.len()).sum());
        let places = outgoing.buffer().split(records[..count].iter().map(|record| record.len()));
        places.iter().zip(&*records).for_each(|(place, &record)| place.copy_from(record));
        let sent = subgroup.transport.send(Channel::Signatures, to, outgoing);
        let longest = count * (CARGO_AT + allowance(size));
        messages
            .push((subgroup.transport.receive(Channel::Signatures, from, longest).await, count));
        sent.await;
    }
    let mut records = records_of(&messages);
    records.rotate_right(rank);

    let signatures = records.iter().map(|record| Signature::from_bytes(record.read()));
    if !signatures.clone().all(|other| signature.matches(other)) {
        return Err(signatures.collect());
    }
    let totals = records.iter().map(|record| Totals::read(record.part(TOTALS_AT, Totals::BYTES)));
    let totals = totals.fold(Totals::default(), Totals::plus);
    let is_all_here =
        totals.balance == 0 && records.iter().all(|&record| !cargo_of(record).is_empty());
    let step = step.filter(|_| is_all_here);
    step.inspect(|&(step, fold)| unload(step, fold, rank, &records));
    Ok(Agreement { totals, is_done: step.is_some() })
}

fn records_of(messages: &[(BounceBuffer, usize)]) -> Buffers<'_> {
    let records = messages.iter().flat_map(|(message, count)| {
        (0..*count).scan(message.buffer(), |rest, _| {
            let record = rest.part(0, CARGO_AT + cargo_of(*rest).len());
            *rest = rest.window(record.len(), usize::MAX);
            Some(record)
        })
    });
    records.collect()
}

fn pack(
    signature: Signature,
    totals: Totals,
    parts: Option<Buffers<'_>>,
    size: usize,
) -> BounceBuffer {
    let bytes = |parts: &Buffers| parts.iter().map(|part| LENGTH + part.len()).sum::<usize>();
    let parts = parts.filter(|parts| bytes(parts) <= allowance(size)).unwrap_or_default();
    let bounce = BounceBuffer::new(CARGO_AT + bytes(&parts));
    let record = bounce.buffer();
    record.write(&signature.to_bytes());
    totals.write(record.part(TOTALS_AT, Totals::BYTES));
    record.part(CARGO_AT - LENGTH, LENGTH).write(&(bytes(&parts) as u32).to_le_bytes());
    for (place, &part) in
        cargo_of(record).split(parts.iter().map(|part| LENGTH + part.len())).iter().zip(&*parts)
    {
        place.write(&(part.len() as u32).to_le_bytes());
        place.part(LENGTH, part.len()).copy_from(part);
    }
    bounce
}

/// Computes this rank's outputs from every rank's cargo. Reductions add in rank order.
fn unload(step: &Step<'_>, fold: Option<Fold>, rank: usize, records: &[Buffer<'_>]) {
    let (inputs, outputs) = step.collective.buffers();
    let nth = if is_personal(step) { rank } else { 0 };
    let from = |peer: usize| {
        if peer == rank { inputs[nth] } else { nth_part(cargo_of(records[peer]), nth) }
    };
    match (&step.collective, fold) {
        (&Collective::Broadcast { root, .. } | &Collective::Scatter { root, .. }, _) => {
            outputs[0].copy_from(from(root));
        }
        (collective, _) if collective.root().is_some_and(|root| root != rank) => {}
        (_, Some(fold)) => outputs[0].reduce(fold.kernel(true), None, (0..records.len()).map(from)),
        (_, None) => {
            outputs.iter().enumerate().for_each(|(peer, output)| output.copy_from(from(peer)))
        }
    }
}
