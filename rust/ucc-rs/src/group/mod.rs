//! The safe interface: blocking calls on slices.

pub(crate) mod builder;
pub(crate) mod element;
pub(crate) mod file_store;

use std::fmt;

use self::builder::Builder;
use self::element::{Element, equal_parts, read, written};
use crate::base::error::{Error, ErrorKind};
use crate::call::origin::Caller;
use crate::call::{Collective, Step};
use crate::fault::timing::EXIT_GRACE;
use crate::memory::buffer::{Buffer, Buffers};
use crate::reduce::op::ReduceOp;
use crate::team::Team;

/// This process's membership of a group of processes. Dropping it leaves the group.
///
/// Every rank must call the same collectives in the same order, with the same element type,
/// lengths, root and op. A call returns when this rank's part is done. After a mismatch, a timeout
/// or the loss of a rank, every call fails, and the outputs of the failed call are unspecified.
///
/// On one host, a reduction adds in rank order and rounds 16-bit floats once.
pub struct Group {
    team: Team,
    rank: usize,
    size: usize,
}

impl Group {
    /// The way to join a group.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// This process's rank in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<(), Error> {
        self.run::<u8>("barrier", Collective::Barrier)
    }

    /// Copies the `data` of rank `root` into every other rank's.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<(), Error> {
        self.run::<T>("broadcast", Collective::Broadcast { data: written(data), root })
    }

    /// Replaces every rank's `data` with the reduction of all.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<(), Error> {
        let data = written(data);
        self.run::<T>("all_reduce", Collective::AllReduce { input: data, output: data, op })
    }

    /// Replaces the `data` of rank `root` with the reduction of all. The others' stay as they are.
    pub fn reduce<T: Element>(
        &self,
        data: &mut [T],
        op: ReduceOp,
        root: usize,
    ) -> Result<(), Error> {
        let data = written(data);
        self.run::<T>("reduce", Collective::Reduce { input: data, output: data, op, root })
    }

    /// Fills every rank's `output` with all inputs, in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        let outputs = self.parts::<T>("all_gather", written(output), input.len())?;
        self.run::<T>("all_gather", Collective::AllGather { input: read(input), outputs })
    }

    /// Fills the `output` of rank `root` with all inputs, in rank order. The others' are ignored.
    pub fn gather<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<(), Error> {
        let output = written(output);
        let parts = || self.parts::<T>("gather", output, input.len());
        let outputs = (self.rank == root).then(parts).transpose()?.unwrap_or_default();
        self.run::<T>("gather", Collective::Gather { input: read(input), outputs, root })
    }

    /// Gives rank `r` the `r`th part of the `input` of rank `root`. The others' are ignored.
    pub fn scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<(), Error> {
        let parts = || self.parts::<T>("scatter", read(input), output.len());
        let inputs = (self.rank == root).then(parts).transpose()?.unwrap_or_default();
        self.run::<T>("scatter", Collective::Scatter { inputs, output: written(output), root })
    }

    /// Gives rank `r` the `r`th part of the reduction of all inputs.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: ReduceOp,
    ) -> Result<(), Error> {
        let inputs = self.parts::<T>("reduce_scatter", read(input), output.len())?;
        let output = written(output);
        self.run::<T>("reduce_scatter", Collective::ReduceScatter { inputs, output, op })
    }

    /// Copies the `r`th part of rank `s`'s `input` into the `s`th part of rank `r`'s `output`.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        let len = input.len().div_ceil(self.size);
        let inputs = self.parts::<T>("all_to_all", read(input), len)?;
        let outputs = self.parts::<T>("all_to_all", written(output), len)?;
        self.run::<T>("all_to_all", Collective::AllToAll { inputs, outputs })
    }

    /// Sends `data` to `peer`. Messages with one peer and tag arrive in order.
    ///
    /// A message above 64 KiB, or after 256 KiB that are not received yet, waits for its receive.
    pub fn send<T: Element>(&self, data: &[T], peer: usize, tag: u32) -> Result<(), Error> {
        self.team.run_send(read(data), self.member("send", peer)?, tag)
    }

    /// Receives a message of exactly the size of `data` from `peer`.
    pub fn recv<T: Element>(&self, data: &mut [T], peer: usize, tag: u32) -> Result<(), Error> {
        self.team.run_recv(written(data), Some(self.member("recv", peer)?), tag).map(drop)
    }

    /// As [`recv`](Self::recv), from whichever rank has such a message. It returns that rank.
    pub fn recv_any<T: Element>(&self, data: &mut [T], tag: u32) -> Result<usize, Error> {
        self.team.run_recv(written(data), None, tag)
    }

    /// Fails the group on every rank. Calls that other threads are in end with an error.
    pub fn abort(&self) {
        self.team.abort();
    }

    /// Stands in for a collective whose arguments are wrong, so that no peer waits for it.
    #[doc(hidden)]
    pub fn refuse(&self, name: &'static str, reason: &str) -> Error {
        self.team.refuse(name, Caller::Program);
        Error::new(ErrorKind::Invalid, reason).at(name)
    }

    fn run<T: Element>(&self, name: &'static str, collective: Collective<'_>) -> Result<(), Error> {
        self.team.run(name, &Step::new(collective, T::DTYPE))
    }

    /// Cuts a buffer into a part of `len` elements for each rank.
    fn parts<'a, T>(
        &self,
        name: &'static str,
        whole: Buffer<'a>,
        len: usize,
    ) -> Result<Buffers<'a>, Error> {
        let (found, size) = (whole.len() / size_of::<T>(), self.size);
        if len.checked_mul(size) == Some(found) {
            return Ok(equal_parts(whole, size));
        }
        let reason =
            format!("a slice has {found} elements. Give it {len} for each of {size} ranks.");
        Err(self.refuse(name, &reason))
    }

    fn member(&self, name: &str, peer: usize) -> Result<usize, Error> {
        if peer < self.size {
            return Ok(peer);
        }
        let reason = format!("the peer is {peer}, but the ranks are 0 to {}.", self.size - 1);
        Err(Error::new(ErrorKind::Invalid, reason).at(name))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.team.drain(EXIT_GRACE, Caller::Program);
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size, .. } = self;
        f.debug_struct("Group").field("rank", rank).field("size", size).finish_non_exhaustive()
    }
}
