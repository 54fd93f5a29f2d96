//! The memory and the copies that the algorithms between hosts need for themselves.

use futures_lite::future::yield_now;

use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, MemoryKind};

#[cfg(all(test, not(loom)))]
thread_local! {
    /// The simulator counts the messages of thousands of hosts, whose data it cannot hold. In its
    /// dry runs, buffers have lengths but no memory, and nothing is copied or added.
    pub(crate) static IS_DRY_RUN: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// A buffer of a dry run. It has no memory, so any access to it panics.
pub(crate) fn unbacked(len: usize) -> Buffer<'static> {
    // SAFETY: the CPU refuses to touch a device's buffer, and no stream sees this one.
    unsafe { Buffer::new(MemoryKind::Device, std::ptr::dangling_mut(), len) }
}

pub(crate) fn dry_buffer(len: usize) -> Option<Buffer<'static>> {
    is_dry_run().then(|| unbacked(len))
}

pub(crate) fn is_dry_run() -> bool {
    #[cfg(all(test, not(loom)))]
    if IS_DRY_RUN.get() {
        return true;
    }
    false
}

/// A bounce buffer, or in a dry run only its length.
pub(super) struct Workspace(BounceBuffer, usize);

impl Workspace {
    pub(super) fn new(len: usize) -> Self {
        Self(BounceBuffer::new(if is_dry_run() { 0 } else { len }), len)
    }

    pub(super) fn buffer(&self) -> Buffer<'_> {
        dry_buffer(self.1).unwrap_or(self.0.buffer())
    }
}

/// The bytes that one poll copies or adds, before other teams get their turn.
pub(super) const PER_POLL: usize = 256 << 10;

/// Fills `target` from the start of `source`.
pub(super) fn copy_now(target: Buffer<'_>, source: Buffer<'_>) {
    if !is_dry_run() {
        target.copy_from(source);
    }
}

/// Copies that end their poll now and then.
#[derive(Default)]
pub(super) struct Copier {
    in_this_poll: usize,
}

impl Copier {
    pub(super) async fn copy(&mut self, target: Buffer<'_>, source: Buffer<'_>) {
        if is_dry_run() || target.as_ptr() == source.as_ptr() {
            return;
        }
        for offset in (0..target.len()).step_by(PER_POLL) {
            let piece = target.window(offset, PER_POLL);
            self.count(piece.len()).await;
            piece.copy_from(source.window(offset, PER_POLL));
        }
    }

    /// Precedes work on this many bytes.
    pub(super) async fn count(&mut self, bytes: usize) {
        if self.in_this_poll >= PER_POLL {
            self.in_this_poll = 0;
            yield_now().await;
        }
        self.in_this_poll += bytes;
    }
}

pub(super) async fn copy(target: Buffer<'_>, source: Buffer<'_>) {
    Copier::default().copy(target, source).await;
}

/// Where each of consecutive parts of these lengths starts, and last where they end.
pub(super) fn starts(lens: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut starts = vec![0];
    lens.for_each(|len| starts.push(starts[starts.len() - 1] + len));
    starts
}

/// Cuts the `fragment` at `offset` of a run of parts. Gives each piece after the index of its part
/// and its offset in that.
pub(super) fn pieces<'a>(
    starts: &[usize],
    offset: usize,
    fragment: Buffer<'a>,
) -> impl Iterator<Item = (usize, usize, Buffer<'a>)> {
    let (first, end) = (starts.partition_point(|&at| at <= offset) - 1, offset + fragment.len());
    (first..starts.len() - 1).take_while(move |&nth| starts[nth] < end).map(move |nth| {
        let start = starts[nth].max(offset);
        (nth, start - starts[nth], fragment.window(start - offset, starts[nth + 1] - start))
    })
}
