//! A collective in chunks, each of which goes through pinned memory and the CPU's route.
//!
//! While the CPU works on one chunk, the device fetches the next and stores the last.

use std::sync::Arc;

use super::{HostRoute, Stop};
use crate::call::{Collective, Step};
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::stream::{DeviceResult, Event, Stream};
use crate::progress::task::until;

/// Trades pinned memory, and the time before the pipeline is full, against the cost of a chunk.
const SLOT_BYTES: usize = 4 << 20;

fn slot_bytes(size: usize) -> usize {
    SLOT_BYTES.max(size * 4096)
}

/// The pinned memory for a team: two slots for inputs, and two for outputs.
pub(super) fn pinned_bytes(size: usize) -> usize {
    4 * slot_bytes(size)
}

/// How much of each part of the step goes into one chunk.
pub(super) fn chunk_bytes(collective: &Collective<'_>, size: usize) -> usize {
    use Collective::{AllReduce, Barrier, Broadcast, Reduce};
    let is_whole =
        matches!(collective, Barrier | Broadcast { .. } | AllReduce { .. } | Reduce { .. });
    slot_bytes(size) / if is_whole { 1 } else { size } / 64 * 64
}

/// The same operation on other buffers. Each function gets a buffer's index on its side.
pub(super) fn with_buffers<'a>(
    step: &Step<'a>,
    read: impl Fn(usize, Buffer<'a>) -> Buffer<'a>,
    written: impl Fn(usize, Buffer<'a>) -> Buffer<'a>,
) -> Step<'a> {
    use Collective::*;
    let mut step = step.clone();
    let all = |parts: &mut Buffers<'a>, change: &dyn Fn(usize, Buffer<'a>) -> Buffer<'a>| {
        parts.iter_mut().enumerate().for_each(|(index, part)| *part = change(index, *part));
    };
    match &mut step.collective {
        Barrier => {}
        Broadcast { data, .. } => *data = written(0, *data),
        AllReduce { input, output, .. } | Reduce { input, output, .. } => {
            (*input, *output) = (read(0, *input), written(0, *output));
        }
        AllGather { input, outputs } | Gather { input, outputs, .. } => {
            *input = read(0, *input);
            all(outputs, &written);
        }
        ReduceScatter { inputs, output, .. } | Scatter { inputs, output, .. } => {
            all(inputs, &read);
            *output = written(0, *output);
        }
        AllToAll { inputs, outputs } => {
            all(inputs, &read);
            all(outputs, &written);
        }
    }
    step
}

/// Chunk number `index` of every part.
fn chunk_of<'a>(step: &Step<'a>, index: usize, bytes: usize) -> Step<'a> {
    let window = |_, part: Buffer<'a>| part.window(index * bytes, bytes);
    with_buffers(step, window, window)
}

/// The buffers that `rank` really reads, and those that it really writes.
fn sides<'a>(step: &'a Step<'a>, rank: usize) -> (&'a [Buffer<'a>], &'a [Buffer<'a>]) {
    use Collective::{Broadcast, Gather, Reduce, Scatter};
    let (inputs, outputs) = step.collective.buffers();
    match step.collective {
        Broadcast { root, .. } if root == rank => (inputs, &[]),
        Broadcast { root, .. } | Scatter { root, .. } if root != rank => (&[], outputs),
        Reduce { root, .. } | Gather { root, .. } if root != rank => (inputs, &[]),
        _ => (inputs, outputs),
    }
}

/// The part of a rank whose buffers are on the host. `longest` is the longest part of any rank.
pub(super) async fn run_on_host(
    route: &mut impl HostRoute,
    step: &Step<'_>,
    longest: usize,
) -> Result<(), Stop> {
    let bytes = chunk_bytes(&step.collective, route.size());
    for index in 0..longest.div_ceil(bytes).max(1) {
        route.run(&chunk_of(step, index, bytes)).await?;
    }
    Ok(())
}

pub(super) async fn run(
    route: &mut impl HostRoute,
    stream: &Arc<dyn Stream>,
    pinned: Buffer<'_>,
    step: &Step<'_>,
    longest: usize,
) -> Result<(), Stop> {
    let (rank, bytes) = (route.rank(), chunk_bytes(&step.collective, route.size()));
    let is_broadcast = matches!(step.collective, Collective::Broadcast { .. });
    let chunks = longest.div_ceil(bytes).max(1);
    let slot = pinned.len() / 4;
    let fetch = |index: usize| -> DeviceResult<(Step, Step, Event)> {
        let on_device = chunk_of(step, index, bytes);
        let in_slot = |first: usize| {
            move |nth: usize, part: Buffer| {
                pinned.part((first + index % 2) * slot + nth * bytes, part.len())
            }
        };
        // A root's broadcast only reads its one buffer.
        let reads_only = is_broadcast && step.collective.root() == Some(rank);
        let on_host = with_buffers(&on_device, in_slot(0), in_slot(if reads_only { 0 } else { 2 }));
        let mut pairs = sides(&on_host, rank).0.iter().zip(sides(&on_device, rank).0);
        pairs.try_for_each(|(&to, &from)| stream.copy(to, from))?;
        // This also lies behind the store that last used the chunk's slot for outputs.
        Ok((on_device, on_host, Event::on(stream)?))
    };
    let mut next = Some(fetch(0)?);
    for index in 1..=chunks {
        let Some((on_device, on_host, fetched)) = next.take() else { break };
        next = (index < chunks).then(|| fetch(index)).transpose()?;
        until(|| fetched.is_complete()).await?;
        route.run(&on_host).await?;
        let mut pairs = sides(&on_device, rank).1.iter().zip(sides(&on_host, rank).1);
        pairs.try_for_each(|(&to, &from)| stream.copy(to, from))?;
    }
    Ok(())
}
