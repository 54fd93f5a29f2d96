//! Runs an algorithm's future without a runtime.
//!
//! Futures here are polled whether or not they were woken. Waking only reports progress, so that
//! the caller polls again at once instead of preparing to sleep. So `yield_now` ends a long poll.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

use super::lane::Progress;

/// How long [`backoff`] keeps its core. Every rank is known to be in the call by then, so only a
/// slow network or a fault takes longer.
const EAGER_POLLING: Duration = Duration::from_millis(50);

thread_local! {
    /// What a task that could not advance waits for.
    static WAITING: Cell<Progress> = const { Cell::new(Progress::Blocked) };
}

pub(crate) type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

#[derive(Default)]
struct Advanced(AtomicBool);

impl Wake for Advanced {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub(crate) struct Poller {
    advanced: Arc<Advanced>,
    waker: Waker,
}

impl Poller {
    pub(crate) fn new() -> Self {
        let advanced = Arc::<Advanced>::default();
        Self { waker: advanced.clone().into(), advanced }
    }

    /// The task's result, or else whether it advanced.
    pub(crate) fn poll<T>(&self, task: &mut Task<T>) -> ControlFlow<T, Progress> {
        self.advanced.0.store(false, Relaxed);
        WAITING.set(Progress::Blocked);
        match task.as_mut().poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(value) => Break(value),
            Poll::Pending if self.advanced.0.load(Relaxed) => Continue(Progress::Advanced),
            Poll::Pending => Continue(WAITING.get()),
        }
    }
}

/// Waits between two polls of a library that cannot wake a thread. The wait began at `since`.
///
/// At first the thread keeps polling. Later it may sleep, but only briefly.
pub(crate) async fn backoff(since: Instant) {
    if since.elapsed() < EAGER_POLLING {
        std::thread::yield_now();
        return yield_now().await;
    }
    wait_as(Progress::Polling).await;
}

/// Waits for this rank's device, or for a peer's.
pub(crate) async fn until<E>(mut is_done: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    let mut has_waited = false;
    while !is_done()? {
        wait_as(Progress::AwaitingDevice).await;
        has_waited = true;
    }
    if has_waited {
        // Reports progress, so that the lane is polled again at once.
        poll_fn(|context| Poll::Ready(context.waker().clone())).await.wake();
    }
    Ok(())
}

/// Ends this poll, which then reports `progress`.
async fn wait_as(progress: Progress) {
    WAITING.set(progress);
    let mut waited = false;
    poll_fn(|_| if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

/// Runs `count` futures, which `start` makes in order, with at most `limit` under way.
pub(crate) async fn concurrently<F: Future<Output = ()>>(
    limit: usize,
    count: usize,
    start: impl Fn(usize) -> F,
) {
    let (mut started, mut running) = (0, Vec::new());
    poll_fn(|context| {
        while started < count && running.len() < limit {
            running.push(Box::pin(start(started)));
            started += 1;
        }
        running.retain_mut(|future| future.as_mut().poll(context).is_pending());
        if started < count && running.len() < limit {
            context.waker().wake_by_ref();
        }
        if started == count && running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
