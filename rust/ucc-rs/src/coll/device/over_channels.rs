//! Collectives among ranks that all have device channels to each other.
//!
//! In each round a rank sends one chunk to each peer and takes one from each. A reduction gathers
//! a chunk's terms on one rank and adds them there in rank order, so all ranks get the same bits.

use std::sync::Arc;

use crate::base::dtype::DType;
use crate::call::{Collective, Step};
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::progress::task::{pause, until};
use crate::reduce::op::ReduceOp;
use crate::transport::cuda::channel::{DeviceChannel, DeviceChannels};

/// Up to this size every rank sums everything, which saves the second exchange of a sliced sum.
const SHORT: usize = 256 << 10;

/// Whether the device has arithmetic for the step. PyTorch compares and divides no wide unsigned type.
pub(super) fn supports(step: &Step<'_>) -> bool {
    let is_wide_unsigned = matches!(step.dtype, DType::U16 | DType::U32 | DType::U64);
    let needs_order = |op| matches!(op, ReduceOp::Min | ReduceOp::Max | ReduceOp::Avg);
    !(is_wide_unsigned && step.collective.reduce_op().is_some_and(needs_order))
}

pub(super) struct OverChannels<'a> {
    pub(super) device_channels: &'a mut DeviceChannels,
    pub(super) stream: &'a Arc<dyn Stream>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// A size that all device channels of the team carry.
    pub(super) chunk: usize,
}

impl OverChannels<'_> {
    pub(super) async fn run(&mut self, step: &Step<'_>) -> DeviceResult {
        let (rank, size, dtype) = (self.rank, self.size, step.dtype);
        let when = |condition: bool, buffer| if condition { buffer } else { Buffer::EMPTY };
        let part = |parts, peer: usize| <[_]>::get(parts, peer).copied().unwrap_or(Buffer::EMPTY);
        match step.collective {
            Collective::Barrier => {}
            Collective::Broadcast { data, root } => {
                let source = |to| when(rank == root && to != rank, data);
                self.exchange(source, |from| when(from == root && from != rank, data)).await?;
            }
            Collective::AllReduce { input, output, op } if size <= 2 || input.len() <= SHORT => {
                self.reduce(|_| input, output, dtype, op).await?;
            }
            Collective::AllReduce { input, output, op } => {
                let len = input.len().div_ceil(size).next_multiple_of(512);
                let slice = |whole, owner: usize| Buffer::window(whole, owner * len, len);
                self.reduce(|to| slice(input, to), slice(output, rank), dtype, op).await?;
                self.exchange(|_| slice(output, rank), |from| slice(output, from)).await?;
            }
            Collective::Reduce { input, output, op, root } => {
                let output = when(rank == root, output);
                self.reduce(|to| when(to == root, input), output, dtype, op).await?;
            }
            Collective::AllGather { input, ref outputs } => {
                self.exchange(|_| input, |from| outputs[from]).await?;
            }
            Collective::ReduceScatter { ref inputs, output, op } => {
                self.reduce(|to| inputs[to], output, dtype, op).await?;
            }
            Collective::Gather { input, ref outputs, root } => {
                let sink = |from| when(rank == root, part(outputs, from));
                self.exchange(|to| when(to == root, input), sink).await?;
            }
            Collective::Scatter { ref inputs, output, root } => {
                let source = |to| when(rank == root, part(inputs, to));
                self.exchange(source, |from| when(from == root, output)).await?;
            }
            Collective::AllToAll { ref inputs, ref outputs } => {
                self.exchange(|to| inputs[to], |from| outputs[from]).await?;
            }
        }
        until(|| self.flush()).await
    }

    /// The other ranks, starting with the next, so that senders spread over the receivers.
    fn peers(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    fn channel(&mut self, peer: usize) -> &mut Box<dyn DeviceChannel> {
        self.device_channels.to(peer).expect("every pair has passed its self-test")
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        self.peers().try_fold(true, |all, peer| Ok(self.channel(peer).flush()? && all))
    }

    /// Tries `attempt` until it succeeds. Chunks for other peers keep moving meanwhile.
    async fn persist(
        &mut self,
        peer: usize,
        attempt: impl Fn(&mut dyn DeviceChannel, &Arc<dyn Stream>) -> DeviceResult<bool>,
    ) -> DeviceResult {
        let stream = self.stream;
        until(|| Ok(attempt(&mut **self.channel(peer), stream)? || self.flush().map(|_| false)?))
            .await
    }

    async fn send_round<'a>(
        &mut self,
        source: &impl Fn(usize) -> Buffer<'a>,
        offset: usize,
    ) -> DeviceResult {
        if offset > 0 {
            pause().await;
        }
        for peer in self.peers() {
            let chunk = source(peer).window(offset, self.chunk);
            if !chunk.is_empty() {
                self.persist(peer, |channel, stream| channel.try_send(stream, chunk)).await?;
            }
        }
        Ok(())
    }

    /// Copies each rank's `source(r)` into rank `r`'s `sink` for that rank.
    async fn exchange<'a>(
        &mut self,
        source: impl Fn(usize) -> Buffer<'a>,
        sink: impl Fn(usize) -> Buffer<'a>,
    ) -> DeviceResult {
        let longest = self.peers().map(|peer| source(peer).len().max(sink(peer).len())).max();
        for offset in (0..longest.unwrap_or(0)).step_by(self.chunk) {
            self.send_round(&source, offset).await?;
            for peer in self.peers().rev() {
                let target = sink(peer).window(offset, self.chunk);
                if !target.is_empty() {
                    self.persist(peer, |channel, stream| channel.try_receive(stream, target))
                        .await?;
                }
            }
        }
        self.stream.copy(sink(self.rank), source(self.rank))
    }

    /// Reduces every rank's `source(r)` into rank `r`'s `output`.
    async fn reduce<'a>(
        &mut self,
        source: impl Fn(usize) -> Buffer<'a>,
        output: Buffer<'a>,
        dtype: DType,
        op: ReduceOp,
    ) -> DeviceResult {
        let (stream, rank) = (self.stream, self.rank);
        let longest = (0..self.size).map(|peer| source(peer).len()).max();
        for offset in (0..longest.unwrap_or(0)).step_by(self.chunk) {
            self.send_round(&source, offset).await?;
            let target = output.window(offset, self.chunk);
            if target.is_empty() {
                continue;
            }
            for peer in self.peers().rev() {
                self.persist(peer, |channel, stream| channel.has_arrived(stream, target.len()))
                    .await?;
            }
            let take = |peer| {
                let channel = self.device_channels.to(peer).filter(|_| peer != rank);
                channel.map(|channel| channel.take(stream, target.len())).transpose()
            };
            let chunks = (0..self.size).map(take).collect::<DeviceResult<Vec<_>>>()?;
            let own = source(rank).window(offset, target.len());
            let terms = Buffers::from_iter(
                chunks.iter().map(|chunk| chunk.as_ref().map_or(own, Allocation::buffer)),
            );
            stream.reduce(target, &terms, dtype, op)?;
            self.peers().try_for_each(|peer| self.channel(peer).release(stream))?;
        }
        Ok(())
    }
}
