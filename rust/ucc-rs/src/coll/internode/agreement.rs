//! The agreement between hosts: an all-gather of signatures, with a short step's data inline.
//!
//! Bruck's pattern: `ceil(log2(size))` steps. The messages pair up whatever the ranks have called,
//! so a mismatch is always seen, and a short step needs no other message.

use std::iter::successors;

use super::subgroup::{Subgroup, concat};
use crate::call::lower::{Kind, Lowered};
use crate::coll::agree::{Mismatch, Summary, Verdict};
use crate::coll::select::inline_limit;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// A rank's record is its summary, the length of its inline payload, and that payload. A payload
/// is a run of parts, each after its length, and is empty if the parts did not fit.
const LENGTH: usize = size_of::<u32>();
const HEADER: usize = size_of::<Summary>() + LENGTH;

/// Merges the ranks' summaries. If the verdict is `Run` and every rank's data fits inline, this also
/// completes the `inline` step, and says so.
pub(crate) async fn agree(
    group: Subgroup<'_, impl Tagged>,
    mine: Summary,
    inline: Option<&Lowered<'_>>,
) -> Result<(Summary, bool), Mismatch> {
    let (Subgroup { transport, members, rank, .. }, size) = (group, group.size());
    // Together these hold the records in rank order, rotated to start with this rank's.
    let mut messages = vec![pack(mine, inline)];
    for held in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        let count = held.min(size - held);
        let (to, from) = (members[group.before(held)], members[group.after(held)]);
        let sent = transport.send(TagClass::Signatures, to, concat(&records(&messages)[..count]));
        let most = count * (HEADER + inline_limit(size));
        messages.push(transport.receive(TagClass::Signatures, from, most).await);
        sent.await;
    }
    let mut records = records(&messages);
    let records = &mut records[..size];
    records.rotate_right(rank);
    let all = Summary::merge(size, |rank| records[rank].read())?;
    let is_complete = records.iter().all(|&record| !payload(record).is_empty());
    let step = inline.filter(|_| is_complete && all.verdict() == Verdict::Run);
    step.inspect(|step| unpack(step, records));
    Ok((all, step.is_some()))
}

/// The bytes that follow the length at `offset`.
fn prefixed(bytes: Buffer<'_>, offset: usize) -> Buffer<'_> {
    bytes.part(offset + LENGTH, bytes.part(offset, LENGTH).read::<u32>() as usize)
}

fn payload(record: Buffer<'_>) -> Buffer<'_> {
    prefixed(record, size_of::<Summary>())
}

fn records<'a>(messages: &'a [BounceBuffer]) -> Buffers<'a> {
    let len = |rest: Buffer| HEADER + payload(rest).len();
    let next = |rest: &Buffer<'a>| {
        Some(rest.window(len(*rest), usize::MAX)).filter(|rest| !rest.is_empty())
    };
    let starts = messages.iter().flat_map(|message| successors(Some(message.buffer()), next));
    starts.map(|rest| rest.part(0, len(rest))).collect()
}

/// What a rank sends to its peers, in at least one part. What only it receives stays out.
fn inline_parts<'a>(step: &Lowered<'a>) -> Buffers<'a> {
    let part = |to| if to == step.rank { Buffer::EMPTY } else { step.send_to(to) };
    match step.kind {
        kind if kind.scatters() && !step.inputs.is_empty() => (0..step.size).map(part).collect(),
        Kind::Reduce | Kind::Gather => step.root.map(part).into_iter().collect(),
        _ => Buffers::from_iter([step.input()]),
    }
}

fn pack(summary: Summary, inline: Option<&Lowered>) -> BounceBuffer {
    let bytes = |parts: &Buffers| parts.iter().map(|part| LENGTH + part.len()).sum::<usize>();
    let fits = |step: &Lowered, parts: &Buffers| bytes(parts) <= inline_limit(step.size);
    let parts = inline.and_then(|step| Some(inline_parts(step)).filter(|parts| fits(step, parts)));
    let parts = parts.unwrap_or_default();
    let (record, mut at) = (BounceBuffer::new(HEADER + bytes(&parts)), HEADER);
    let write_length = |at, len: usize| record.buffer().part(at, LENGTH).write(&(len as u32));
    record.buffer().write(&summary);
    write_length(HEADER - LENGTH, bytes(&parts));
    for &part in parts.iter() {
        write_length(at, part.len());
        prefixed(record.buffer(), at).copy_from(part);
        at += LENGTH + part.len();
    }
    record
}

/// Computes this rank's outputs from every rank's payload. Reductions add in rank order.
fn unpack(step: &Lowered, records: &[Buffer]) {
    let from = |peer: usize| {
        if peer == step.rank {
            return step.send_to(peer);
        }
        let (parts, nth) =
            (payload(records[peer]), if step.kind.scatters() { step.rank } else { 0 });
        prefixed(parts, (0..nth).fold(0, |at, _| at + LENGTH + prefixed(parts, at).len()))
    };
    if step.op.is_some() {
        return step.output().reduce(step.kernel(), None, (0..step.size).map(from));
    }
    for peer in (0..step.size).filter(|&peer| !step.recv_from(peer).is_empty()) {
        step.recv_from(peer).copy_from(from(peer));
    }
}
