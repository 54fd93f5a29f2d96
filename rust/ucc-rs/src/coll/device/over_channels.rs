//! Collectives among ranks that all have device channels to each other.
//!
//! In each round a rank sends one chunk to each peer and takes one from each. A reduction gathers
//! a chunk's terms on one rank and adds them there in rank order, so all ranks get the same bits.

use std::sync::Arc;

use futures_lite::future::yield_now;

use crate::call::lower::Lowered;
use crate::coll::intranode::peers;
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::progress::task::until;
use crate::reduce::op::ReduceOp;
use crate::transport::cuda::channel::{DeviceChannel, DeviceChannels};

pub(super) struct OverChannels<'a> {
    pub(super) channels: &'a mut DeviceChannels,
    pub(super) stream: &'a Arc<dyn Stream>,
    pub(super) step: &'a Lowered<'a>,
    /// A size that all device channels of the team carry.
    pub(super) chunk_bytes: usize,
}

impl<'a> OverChannels<'a> {
    pub(super) async fn run(&mut self, is_two_shot: bool) -> DeviceResult {
        let step = self.step;
        match step.op {
            None => self.exchange(|to| step.send_to(to), |from| step.recv_from(from)).await?,
            Some(op) if is_two_shot => {
                let len = step.input().len().div_ceil(step.size).next_multiple_of(512);
                let sum = |rank: usize| step.output().window(rank * len, len);
                self.reduce(|to| step.input().window(to * len, len), sum(step.rank), op).await?;
                self.exchange(|_| sum(step.rank), sum).await?;
            }
            Some(op) => self.reduce(|to| step.send_to(to), step.output(), op).await?,
        }
        until(|| self.flush()).await
    }

    fn peers(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        peers(self.step.rank, self.step.size)
    }

    fn channel(&mut self, peer: usize) -> &mut dyn DeviceChannel {
        &mut **self.channels.to(peer).expect("every pair has passed its self-test")
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        self.peers().try_fold(true, |all, peer| Ok(self.channel(peer).flush()? && all))
    }

    /// Repeats `attempt` until it succeeds. Chunks for other peers keep moving meanwhile.
    async fn retry(
        &mut self,
        peer: usize,
        attempt: impl Fn(&mut dyn DeviceChannel) -> DeviceResult<bool>,
    ) -> DeviceResult {
        until(|| Ok(attempt(self.channel(peer))? || self.flush().map(|_| false)?)).await
    }

    async fn send(&mut self, send_to: impl Fn(usize) -> Buffer<'a>, offset: usize) -> DeviceResult {
        if offset > 0 {
            yield_now().await;
        }
        for peer in self.peers() {
            let (stream, chunk) = (self.stream, send_to(peer).window(offset, self.chunk_bytes));
            if !chunk.is_empty() {
                self.retry(peer, |channel| channel.try_send(stream, chunk)).await?;
            }
        }
        Ok(())
    }

    /// Copies rank `s`'s `send_to(r)` into rank `r`'s `recv_from(s)`.
    async fn exchange(
        &mut self,
        send_to: impl Fn(usize) -> Buffer<'a>,
        recv_from: impl Fn(usize) -> Buffer<'a>,
    ) -> DeviceResult {
        let (stream, rank) = (self.stream, self.step.rank);
        let longest = self.peers().map(|peer| send_to(peer).len().max(recv_from(peer).len())).max();
        for offset in (0..longest.unwrap_or(0)).step_by(self.chunk_bytes) {
            self.send(&send_to, offset).await?;
            for peer in self.peers().rev() {
                let target = recv_from(peer).window(offset, self.chunk_bytes);
                if !target.is_empty() {
                    self.retry(peer, |channel| channel.try_receive(stream, target)).await?;
                }
            }
        }
        stream.copy(recv_from(rank), send_to(rank))
    }

    /// Reduces every rank's `send_to(r)` into rank `r`'s `output`.
    async fn reduce(
        &mut self,
        send_to: impl Fn(usize) -> Buffer<'a>,
        output: Buffer<'_>,
        op: ReduceOp,
    ) -> DeviceResult {
        let (stream, Lowered { rank, size, dtype, .. }) = (self.stream, *self.step);
        let longest = (0..size).map(|peer| send_to(peer).len()).max();
        for offset in (0..longest.unwrap_or(0)).step_by(self.chunk_bytes) {
            self.send(&send_to, offset).await?;
            let target = output.window(offset, self.chunk_bytes);
            if target.is_empty() {
                continue;
            }
            for peer in self.peers().rev() {
                self.retry(peer, |channel| channel.has_arrived()).await?;
            }
            let take = |peer| (peer != rank).then(|| self.channel(peer).take(stream, target.len()));
            let taken =
                (0..size).map(take).map(Option::transpose).collect::<DeviceResult<Vec<_>>>()?;
            let own = send_to(rank).window(offset, target.len());
            let terms = taken.iter().map(|chunk| chunk.as_ref().map_or(own, Allocation::buffer));
            stream.reduce(target, &Buffers::from_iter(terms), dtype, op)?;
            self.peers().try_for_each(|peer| self.channel(peer).release(stream))?;
        }
        Ok(())
    }
}
