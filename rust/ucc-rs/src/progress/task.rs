//! Runs an algorithm's future without a runtime.
//!
//! Futures here are polled whether or not they were woken. Waking says only "I got somewhere",
//! which tells the caller to poll again at once and not to start counting towards sleep.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use std::time::{Duration, Instant};

use super::lane::Progress;

/// How long [`backoff`] keeps its core. Every rank is known to be in the call by then, so only a
/// slow network or a fault takes longer.
const EAGER_POLLING: Duration = Duration::from_millis(50);

thread_local! {
    /// Set by a task that waits for something that rings no doorbell.
    static IS_POLLING: Cell<bool> = const { Cell::new(false) };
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
    pub(crate) fn poll<T>(&self, task: &mut Task<T>) -> Result<T, Progress> {
        self.advanced.0.store(false, Relaxed);
        IS_POLLING.set(false);
        match task.as_mut().poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(value) => Ok(value),
            Poll::Pending if self.advanced.0.load(Relaxed) => Err(Progress::Advanced),
            Poll::Pending if IS_POLLING.get() => Err(Progress::Polling),
            Poll::Pending => Err(Progress::Blocked),
        }
    }
}

/// Ends this poll, though the task could go on.
pub(crate) async fn pause() {
    let mut paused = false;
    poll_fn(|context| {
        if std::mem::replace(&mut paused, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Goes between two polls of a library that has nothing to sleep on, and was entered at `since`.
///
/// At first the thread keeps polling. Later it may sleep, but only briefly.
pub(crate) async fn backoff(since: Instant) {
    let is_early = since.elapsed() < EAGER_POLLING;
    if is_early {
        std::thread::yield_now();
        return pause().await;
    }
    nap().await;
}

/// Waits for something that rings no doorbell and may take long, such as a device.
pub(crate) async fn until<E>(mut is_done: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    let mut has_waited = false;
    while !is_done()? {
        nap().await;
        has_waited = true;
    }
    if has_waited {
        // Tells the lane that the task got somewhere, so that it stays eager.
        poll_fn(|context| Poll::Ready(context.waker().clone())).await.wake();
    }
    Ok(())
}

/// Ends this poll, after which the thread may sleep, but only briefly.
async fn nap() {
    IS_POLLING.set(true);
    let mut waited = false;
    poll_fn(|_| if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

/// Runs two futures at once. The first error ends both.
pub(crate) async fn try_join<A, B, E>(
    a: impl Future<Output = Result<A, E>>,
    b: impl Future<Output = Result<B, E>>,
) -> Result<(A, B), E> {
    let (mut a, mut b, mut results) = (pin!(a), pin!(b), (None, None));
    poll_fn(|context| {
        if results.0.is_none()
            && let Poll::Ready(value) = a.as_mut().poll(context)?
        {
            results.0 = Some(value);
        }
        if results.1.is_none()
            && let Poll::Ready(value) = b.as_mut().poll(context)?
        {
            results.1 = Some(value);
        }
        match std::mem::take(&mut results) {
            (Some(a), Some(b)) => return Poll::Ready(Ok((a, b))),
            partial => results = partial,
        }
        Poll::Pending
    })
    .await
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
