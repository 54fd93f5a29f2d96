//! A call of the shim and its plan, as the engine's traits.

use std::mem;
use std::sync::Arc;

use ucc_rs::engine::{Caller, MemoryKind, Outcome, Owner, Plan, Step, Stream};

use crate::convert;
use crate::ffi::{self, CallHandle, Failure};
use crate::stream::ShimStream;

/// Tells its call exactly once that it has ended.
pub struct ShimPlan {
    call: &'static ffi::Call,
    plan: &'static ffi::Plan,
    stream: Option<&'static ffi::DeviceStream>,
    caller: Caller,
    follows_gloo: bool,
}

// SAFETY: the shim lets any thread use a call and its plan, one thread at a time.
unsafe impl Send for ShimPlan {}

impl ShimPlan {
    /// # Safety
    ///
    /// The handle's call must not have ended, and must be posted only this once.
    pub unsafe fn new(handle: CallHandle) -> Box<Self> {
        // SAFETY: all three live until the call ends, and nothing here uses them after that.
        let (call, plan, stream) =
            unsafe { (&*handle.call, &*handle.plan, handle.stream.as_ref()) };
        let (caller, follows_gloo) = (convert::caller(handle.caller), handle.follows_gloo);
        Box::new(Self { call, plan, stream, caller, follows_gloo })
    }

    /// Where the call's spans are.
    pub fn kind(&self) -> MemoryKind {
        if self.stream.is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }
}

/// Keeps a call's plan, and with it all of the call's memory.
struct Retained(*mut ffi::RetainedPlan);

// SAFETY: it is only ever released, which any thread may do.
unsafe impl Send for Retained {}
// SAFETY: as above.
unsafe impl Sync for Retained {}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: the shim made it for this alone, and it is not used again.
        _ = unsafe { (*self.0).release_plan() };
    }
}

impl Owner for ShimPlan {
    fn stream(&self) -> Option<Arc<dyn Stream>> {
        self.stream.map(|stream| Arc::new(ShimStream::new(stream)) as _)
    }

    fn follows_gloo(&self) -> bool {
        self.follows_gloo
    }

    fn start(&mut self) -> Result<(), String> {
        self.plan.start()
    }

    fn has_long_work(&self) -> bool {
        self.plan.has_long_work() == Ok(true)
    }

    fn finish(&mut self) -> Result<(), String> {
        self.plan.finish()
    }

    fn retain(&mut self) -> Option<Arc<dyn Send + Sync>> {
        Some(Arc::new(Retained(self.call.retain_plan().ok()?)))
    }

    fn end(self: Box<Self>, outcome: &Outcome) {
        let (failure, message, sender) = match outcome {
            Ok(sender) => (Failure::None, String::new(), sender.map_or(-1, |rank| rank as i32)),
            Err(error) => (convert::failure(error), error.to_string(), -1),
        };
        // SAFETY: `self` is then forgotten, so nothing uses the call or its plan again.
        _ = unsafe { self.call.end(failure, &message, sender) };
        mem::forget(*self);
    }
}

impl Plan for ShimPlan {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn next_step(&mut self) -> Result<Step<'_>, String> {
        // SAFETY: the step is fresh, and its memory lasts until the call ends.
        unsafe { convert::step(&self.plan.next_step()?, self.kind()) }
    }
}

/// Reached only when a panic unwinds through the engine. Whoever waits must still be woken.
impl Drop for ShimPlan {
    fn drop(&mut self) {
        let message = "ucc_rs dropped this call after an internal error. Please report it.".into();
        // SAFETY: `end` forgets `self`, so the call has not ended.
        _ = unsafe { self.call.end(Failure::Other, &message, -1) };
    }
}
