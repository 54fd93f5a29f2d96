//! Runs an algorithm's future without a runtime.
//!
//! Futures here are polled whether or not they were woken. Waking says only "I got somewhere",
//! which tells the caller to poll again at once and not to start counting towards sleep.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use super::Progress;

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
        match task.as_mut().poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(value) => Ok(value),
            Poll::Pending if self.advanced.0.load(Relaxed) => Err(Progress::Advanced),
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
