//! Runs steps on a libucc team.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use futures_lite::future::yield_now;
use rustix::io::Errno;
use ucc_sys::ucc::*;

use super::OutOfBand;
use super::library::{Library, check, failure};
use super::reduction::Reduction;
use super::staging::Staging;
use super::team::{Handle, Team};
use crate::base::error::{Error, ErrorKind, Result};
use crate::call::lower::{Kind, Lowered, Shape};
use crate::memory::buffer::Buffer;
use crate::progress::task::backoff;
use crate::reduce::in_default_float_mode;

/// The most bytes that UCX sends as one fragment on any transport, so that they arrive whole or not
/// at all.
const ONE_FRAGMENT: usize = 4096;

/// The bytes on either side of one libucc collective. More would hide more latency, and cost memory
/// and cache.
const CHUNK: usize = 4 << 20;

/// A chunk takes a multiple of this, and so of every element's size, from each buffer.
const GRAIN: usize = 4096;

/// A group of ranks that run collectives through libucc, one at a time and in the same order.
pub(crate) struct Communicator {
    team: ManuallyDrop<Team>,
    input: Staging,
    output: Staging,
    /// Set during a step, and for good after one that was dropped or failed.
    is_busy: bool,
}

impl Communicator {
    pub(crate) async fn create(library: Arc<Library>, oob: &impl OutOfBand) -> Result<Self> {
        let team = ManuallyDrop::new(Team::form(library, oob).await?);
        Ok(Self { team, input: Staging::default(), output: Staging::default(), is_busy: false })
    }

    /// Runs a checked step on which all ranks agree. For an all-to-all, `longest` is the size in
    /// bytes of the largest part of any pair of ranks.
    ///
    /// The step's buffers are touched only while this is being polled.
    pub(crate) async fn run(&mut self, step: &Lowered<'_>, longest: usize) -> Result<()> {
        let reduction = match step.op {
            None => Reduction::NONE,
            Some(op) => Reduction::of(op, step.dtype).ok_or_else(|| {
                let message = format!("libucc has no exact {op} on {}.", step.dtype);
                Error::new(ErrorKind::Invalid, message)
            })?,
        };
        if std::mem::replace(&mut self.is_busy, true) {
            return Err(failure("start a collective", "an earlier one did not finish"));
        }
        let shape = step.shape();
        let longest = if step.kind == Kind::AllToAll { longest } else { shape.longest };
        let len = (CHUNK / shape.parts / GRAIN).max(1) * GRAIN;
        for offset in (0..longest).step_by(len) {
            if offset > 0 {
                yield_now().await;
            }
            self.run_chunk(step, coll_type(shape), reduction, offset, len).await?;
        }
        // libucc can report success after a receive that its sender's death cut short, and it can
        // finish with bytes still queued that nobody would then send. A barrier settles both: the
        // dead rank never joins it, and the others poll until all have their data.
        if step.kind == Kind::Barrier || longest.saturating_mul(shape.parts) > ONE_FRAGMENT {
            let barrier =
                ucc_coll_args_t { coll_type: UCC_COLL_TYPE_BARRIER, ..Default::default() };
            self.execute(Arguments(barrier)).await?;
        }
        self.is_busy = false;
        Ok(())
    }

    /// Takes the same window of every buffer, so an output may be its own input.
    async fn run_chunk<'a>(
        &mut self,
        &Lowered { inputs, outputs, root, size, .. }: &Lowered<'a>,
        coll_type: ucc_coll_type_t,
        reduction: Reduction,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let window = |buffer: &Buffer<'a>| buffer.window(offset, len);
        // A broadcast has one buffer, which libucc calls its source. An uneven reduce-scatter
        // describes every rank's part as its destination, and writes its own at the start.
        let (sent, received) = match coll_type {
            UCC_COLL_TYPE_BCAST if inputs.is_empty() => (outputs, inputs),
            UCC_COLL_TYPE_REDUCE_SCATTERV => (inputs, inputs),
            _ => (inputs, outputs),
        };
        for (staging, buffers) in [(&mut self.input, sent), (&mut self.output, received)] {
            let lens = buffers.iter().map(|buffer| window(buffer).len());
            let arranged = staging.arrange(lens, reduction);
            arranged.map_err(|_| Error::os("allocate a buffer for libucc", Errno::NOMEM))?;
        }
        self.input.fill(inputs.iter().map(window));
        let is_all_to_all = coll_type == UCC_COLL_TYPE_ALLTOALLV;
        if is_all_to_all && inputs.len() == 1 {
            self.input.repeat(size);
        }
        let arguments = Arguments(ucc_coll_args_t {
            mask: UCC_COLL_ARGS_FIELD_FLAGS,
            flags: UCC_COLL_ARGS_FLAG_COUNT_64BIT
                | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT
                | UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER,
            coll_type,
            src: self.input.describe(is_all_to_all || coll_type == UCC_COLL_TYPE_SCATTERV),
            dst: self.output.describe(is_all_to_all || coll_type == UCC_COLL_TYPE_REDUCE_SCATTERV),
            op: reduction.op,
            root: root.unwrap_or(0) as u64,
            ..Default::default()
        });
        self.execute(arguments).await?;
        let is_broadcast = coll_type == UCC_COLL_TYPE_BCAST;
        let result = if is_broadcast { &mut self.input } else { &mut self.output };
        result.drain(outputs.iter().map(window));
        Ok(())
    }

    /// A request that fails is not finalised, as UCX may still call back into it.
    async fn execute(&mut self, mut arguments: Arguments) -> Result<()> {
        let (library, since) = (self.team.library.clone(), Instant::now());
        let (ucc, mut request) = (library.ucc, Handle(null_mut()));
        {
            let _context = library.lock();
            // SAFETY: the team is live and locked. The arguments point into the staging, which
            // `is_busy` keeps in place until the request is finalised.
            let status = unsafe {
                (ucc.ucc_collective_init)(&mut arguments.0, &mut request.0, self.team.handle.0)
            };
            check(ucc, "set up a collective", status)?;
            // SAFETY: the request has just been made.
            let status = in_default_float_mode(|| unsafe { (ucc.ucc_collective_post)(request.0) });
            check(ucc, "start a collective", status)?;
        }
        loop {
            {
                let context = library.lock();
                // SAFETY: the context and the request are live and locked. What progress returns
                // may be about another team's request, so only the status of ours counts.
                let status = in_default_float_mode(|| unsafe {
                    (ucc.ucc_context_progress)(context.handle);
                    (*request.0).status
                });
                check(ucc, "finish a collective", status)?;
                if status == UCC_OK {
                    // SAFETY: the request has ended and is not used again.
                    let status = unsafe { (ucc.ucc_collective_finalize)(request.0) };
                    return check(ucc, "release a collective", status);
                }
            }
            backoff(since).await;
        }
    }
}

fn coll_type(shape: Shape) -> ucc_coll_type_t {
    match shape.kind {
        Kind::Refusal | Kind::Barrier => UCC_COLL_TYPE_BARRIER,
        Kind::Broadcast => UCC_COLL_TYPE_BCAST,
        Kind::AllReduce => UCC_COLL_TYPE_ALLREDUCE,
        Kind::Reduce => UCC_COLL_TYPE_REDUCE,
        // libucc 1.8's all-gather-v crashes in a context that has no topology.
        Kind::AllGather if shape.is_uneven => UCC_COLL_TYPE_ALLTOALLV,
        Kind::AllGather => UCC_COLL_TYPE_ALLGATHER,
        Kind::ReduceScatter if shape.is_uneven => UCC_COLL_TYPE_REDUCE_SCATTERV,
        Kind::ReduceScatter => UCC_COLL_TYPE_REDUCE_SCATTER,
        Kind::Gather => UCC_COLL_TYPE_GATHER,
        // libucc's UCX transport has no plain scatter.
        Kind::Scatter => UCC_COLL_TYPE_SCATTERV,
        // No rank can tell whether the other pairs' parts are even.
        Kind::AllToAll => UCC_COLL_TYPE_ALLTOALLV,
    }
}

struct Arguments(ucc_coll_args_t);

// SAFETY: its pointers are into the staging of the communicator that it travels with.
unsafe impl Send for Arguments {}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_busy {
            // The request goes on whenever another team polls, and the team keeps the library.
            std::mem::forget((std::mem::take(&mut self.input), std::mem::take(&mut self.output)));
        } else {
            // SAFETY: the team is not used again.
            unsafe { ManuallyDrop::drop(&mut self.team) }
        }
    }
}
