//! A step in chunks, each of which goes through pinned memory and the CPU's algorithms.
//!
//! While the CPU works on one chunk, the device fetches the next and stores the one before.

use std::sync::Arc;

use super::{device_error, run_on_host_buffers};
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::coll::cpu::CpuCall;
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::stream::{Event, Stream};
use crate::progress::task::until;

/// The slots of pinned memory: two for inputs, then two for outputs.
pub(super) const SLOTS: usize = 4;

fn chunk<'a>(parts: &[Buffer<'a>], index: usize, len: usize) -> Buffers<'a> {
    parts.iter().map(|part| part.window(index * len, len)).collect()
}

/// The side of a rank whose buffers are on the host. `longest` is the longest buffer of any rank.
pub(super) async fn run_on_cpu(
    cpu: &mut CpuCall<'_>,
    step: &Lowered<'_>,
    longest: usize,
) -> Result<()> {
    let len = cpu.select(step).device.chunk_bytes;
    for index in 0..longest.div_ceil(len).max(1) {
        let (inputs, outputs) = (chunk(step.inputs, index, len), chunk(step.outputs, index, len));
        run_on_host_buffers(cpu, &step.with(&inputs, &outputs)).await?;
    }
    Ok(())
}

pub(super) async fn run(
    cpu: &mut CpuCall<'_>,
    stream: &Arc<dyn Stream>,
    pinned: Buffer<'_>,
    step: &Lowered<'_>,
    longest: usize,
) -> Result<()> {
    let (len, failed) = (cpu.select(step).device.chunk_bytes, device_error(cpu.roster));
    // Where the parts of a chunk lie in a slot.
    let in_slot = |slot: usize, parts: &[Buffer]| {
        let start = |nth| slot * (pinned.len() / SLOTS) + nth * len;
        Buffers::from_iter(
            parts.iter().enumerate().map(|(nth, part)| pinned.part(start(nth), part.len())),
        )
    };
    let copy = |to: &[Buffer], from: &[Buffer]| {
        to.iter().zip(from).try_for_each(|(&to, &from)| stream.copy(to, from)).map_err(failed)
    };
    let fetch = |index: usize| {
        let inputs = chunk(step.inputs, index, len);
        let staged = in_slot(index % 2, &inputs);
        copy(&staged, &inputs)?;
        // The event also follows the store that last read this chunk's slot for outputs.
        Ok((staged, Event::on(stream).map_err(failed)?))
    };
    let (mut index, mut next) = (0, Some(fetch(0)?));
    while let Some((inputs, fetched)) = next {
        next = ((index + 1) * len < longest).then(|| fetch(index + 1)).transpose()?;
        until(|| fetched.is_complete()).await.map_err(failed)?;
        let outputs = chunk(step.outputs, index, len);
        let staged = in_slot(2 + index % 2, &outputs);
        run_on_host_buffers(cpu, &step.with(&inputs, &staged)).await?;
        copy(&outputs, &staged)?;
        index += 1;
    }
    Ok(())
}
