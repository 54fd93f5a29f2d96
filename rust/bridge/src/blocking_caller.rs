//! The shim's blocking thread and PyTorch's intra-op threads, as the engine's traits.

use std::sync::OnceLock;

use ucc_rs::engine::{self, ThreadPool};

use crate::ffi::BlockingCaller;
use crate::panic::catch_panic;

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    panic: OnceLock<String>,
}

/// PyTorch's `ParallelFunc`.
extern "C" fn run_parts(begin: i64, end: i64, job: &Job<'_>) {
    if let Err(message) = catch_panic(|| (begin as usize..end as usize).for_each(job.work)) {
        job.panic.get_or_init(|| message);
    }
}

impl ThreadPool for BlockingCaller {
    fn threads(&self) -> usize {
        self.intra_op_threads().unwrap_or(1)
    }

    fn run(&self, parts: usize, work: &(dyn Fn(usize) + Sync)) {
        let job = Job { work, panic: OnceLock::new() };
        let (function, context) = (run_parts as *const (), &raw const job);
        // SAFETY: the function takes this context, which outlives the call.
        let ran = unsafe {
            self.parallel_for(parts, function.expose_provenance(), context.expose_provenance())
        };
        // Some parts may not have run. The lane catches this, and fails the team.
        if let Some(message) = ran.err().or(job.panic.into_inner()) {
            panic!("{message}");
        }
    }
}

impl engine::BlockingCaller for BlockingCaller {
    fn is_interrupted(&self) -> bool {
        self.has_stopped_waiting() == Ok(true)
    }
}
