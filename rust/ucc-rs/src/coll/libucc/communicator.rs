//! Runs steps on a libucc team.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use futures_lite::future::yield_now;
use ucc_sys::ucc::*;

use super::OutOfBand;
use super::arguments::{Arguments, Chunk};
use super::library::{Library, check, failure};
use super::reduction::Reduction;
use super::team::{Handle, Team};
use crate::base::error::{Error, ErrorKind, Result};
use crate::call::lower::{Kind, Lowered};
use crate::memory::bounce::BounceBuffer;
use crate::progress::task::backoff;
use crate::reduce::in_default_float_mode;

/// The most bytes that UCX sends as one fragment on any transport, so that they arrive whole or not
/// at all.
const ONE_FRAGMENT: usize = 4096;

/// The bytes on either side of one libucc collective. More would hide more latency, and cost memory
/// and cache.
const CHUNK: usize = 2 << 20;

/// In a large team a chunk grows, up to `LARGEST_CHUNK`, so that each rank's part is worth a message.
const SMALLEST_PART: usize = 32 << 10;
const LARGEST_CHUNK: usize = 32 << 20;

/// A chunk takes a multiple of this, and so of every element's size, from each buffer.
const GRAIN: usize = 4096;

/// A group of ranks that run collectives through libucc, one at a time and in the same order.
pub(crate) struct Communicator {
    team: ManuallyDrop<Team>,
    /// One is copied in or out while the other is on the network.
    chunks: [Chunk; 2],
    /// The memory of a step that runs in place.
    workspace: Option<Arc<BounceBuffer>>,
    /// Set during a step, and for good after one that was dropped or failed.
    is_busy: bool,
}

impl Communicator {
    pub(crate) async fn create(library: Arc<Library>, oob: &impl OutOfBand) -> Result<Self> {
        let team = ManuallyDrop::new(Team::form(library, oob).await?);
        Ok(Self { team, chunks: Default::default(), workspace: None, is_busy: false })
    }

    /// Runs a checked step on which all ranks agree. For an all-to-all, `longest` is the size in
    /// bytes of the largest part of any pair of ranks.
    ///
    /// The step's buffers are touched only while this is being polled, unless they lie in one of
    /// `workspaces`. If the step fails, that one is never freed.
    pub(crate) async fn run(
        &mut self,
        step: &Lowered<'_>,
        longest: usize,
        workspaces: &[Arc<BounceBuffer>],
    ) -> Result<()> {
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
        let in_place = workspaces.iter().find_map(|memory| {
            Some((memory.clone(), Arguments::in_place(step, reduction, memory.buffer())?))
        });
        if let Some((memory, arguments)) = in_place {
            self.workspace = Some(memory);
            self.execute(arguments).await?;
        } else {
            self.run_staged(step, reduction, longest).await?;
        }
        // The messages of its all-to-all may have a header for each part.
        let header = if step.kind.gathers() { size_of::<u32>() } else { 0 };
        // libucc can report success after a receive that its sender's death cut short, and it can
        // finish with bytes still queued that nobody would then send. A barrier settles both: the
        // dead rank never joins it, and the others poll until all have their data.
        if step.kind == Kind::Barrier
            || (longest + header).saturating_mul(shape.parts) > ONE_FRAGMENT
        {
            self.execute(Arguments::barrier()).await?;
        }
        (self.workspace, self.is_busy) = (None, false);
        Ok(())
    }

    async fn run_staged(
        &mut self,
        step: &Lowered<'_>,
        reduction: Reduction,
        longest: usize,
    ) -> Result<()> {
        let len = part_len(step.shape().parts);
        let (count, mut previous) = (longest.div_ceil(len), None);
        for turn in 0..=count {
            let mut started = None;
            if turn < count {
                let arguments = self.chunks[turn % 2].fill(step, reduction, turn * len, len)?;
                started = Some(self.start(arguments)?);
            }
            if let Some(request) = std::mem::replace(&mut previous, started) {
                self.finish(request).await?;
                self.chunks[(turn - 1) % 2].drain(step);
            }
            if turn + 1 < count {
                yield_now().await;
            }
        }
        Ok(())
    }

    async fn execute(&mut self, arguments: Arguments) -> Result<()> {
        let request = self.start(arguments)?;
        self.finish(request).await
    }

    fn start(&mut self, mut arguments: Arguments) -> Result<Handle<ucc_coll_req_t>> {
        let (ucc, mut request) = (self.team.library.ucc, Handle(null_mut()));
        let _context = self.team.library.lock();
        // SAFETY: the team is live and locked. The arguments point into a chunk or the workspace,
        // which `is_busy` keeps in place until the request is finalised.
        let status = unsafe {
            (ucc.ucc_collective_init)(&mut arguments.0, &mut request.0, self.team.handle.0)
        };
        check(ucc, "set up a collective", status)?;
        // SAFETY: the request has just been made.
        let status = in_default_float_mode(|| unsafe { (ucc.ucc_collective_post)(request.0) });
        check(ucc, "start a collective", status).map(|()| request)
    }

    /// A request that fails is not finalised, as UCX may still call back into it.
    async fn finish(&mut self, request: Handle<ucc_coll_req_t>) -> Result<()> {
        let (library, since) = (self.team.library.clone(), Instant::now());
        let ucc = library.ucc;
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

/// How many bytes a chunk takes from each of a step's `parts`.
pub(super) fn part_len(parts: usize) -> usize {
    let chunk = (parts * SMALLEST_PART).clamp(CHUNK, LARGEST_CHUNK);
    (chunk / parts / GRAIN).max(1) * GRAIN
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_busy {
            // The request goes on whenever another team polls, and the team keeps the library.
            std::mem::forget((std::mem::take(&mut self.chunks), self.workspace.take()));
        } else {
            // SAFETY: the team is not used again.
            unsafe { ManuallyDrop::drop(&mut self.team) }
        }
    }
}
