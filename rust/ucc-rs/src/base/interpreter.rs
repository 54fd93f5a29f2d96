//! What the engine asks of Python, in a process that runs it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::time::{ClockId, clock_gettime};

/// Neither method blocks. The work is done on a thread that may take the GIL.
pub trait Interpreter: Sync {
    /// Sends the stacks of the program's threads, as text.
    fn read_stacks(&self, reply: Sender<String>);

    /// The job hangs, so this is the time to save what PyTorch has recorded.
    fn dump_flight_recorder(&self);
}

static INTERPRETER: OnceLock<&dyn Interpreter> = OnceLock::new();

/// Many ranks ask about one hang. Trades repeated dumps against a dump that lacks the latest calls.
const SECONDS_BETWEEN_DUMPS: i64 = 4;

/// Only the first call counts.
pub fn set_interpreter(interpreter: &'static dyn Interpreter) {
    INTERPRETER.get_or_init(|| interpreter);
}

pub(crate) fn has_interpreter() -> bool {
    INTERPRETER.get().is_some()
}

/// With no interpreter, the sender is gone at once.
pub(crate) fn read_stacks() -> Receiver<String> {
    let (reply, stacks) = channel();
    INTERPRETER.get().inspect(|interpreter| interpreter.read_stacks(reply));
    stacks
}

/// A call has stalled or timed out, on this rank or another.
pub(crate) fn note_hang() {
    static NEXT_DUMP: AtomicI64 = AtomicI64::new(0);
    let now = clock_gettime(ClockId::Monotonic).tv_sec;
    let postpone = |next| (now >= next).then_some(now + SECONDS_BETWEEN_DUMPS);
    if NEXT_DUMP.fetch_update(Relaxed, Relaxed, postpone).is_ok() {
        INTERPRETER.get().inspect(|interpreter| interpreter.dump_flight_recorder());
    }
}
