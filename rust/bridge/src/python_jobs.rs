//! The shim as the engine's interpreter.

use std::sync::mpsc::Sender;

use ucc_rs::engine::{Interpreter, set_interpreter};

use crate::ffi::PythonJobs;

struct Shim(&'static PythonJobs);

// SAFETY: the object never changes, and its methods only hand a job to the shim's pool.
unsafe impl Sync for Shim {}

impl Interpreter for Shim {
    fn read_stacks(&self, reply: Sender<String>) {
        // With no memory for the job, the engine's wait for it runs out.
        _ = self.0.submit_stack_reading(Box::into_raw(Box::new(reply)) as usize);
    }

    fn dump_flight_recorder(&self) {
        _ = self.0.submit_dump();
    }
}

pub fn set_python_jobs(jobs: &'static PythonJobs) {
    set_interpreter(Box::leak(Box::new(Shim(jobs))));
}

/// # Safety
///
/// `reply` must have been given to `submit_stack_reading`, and come back only once.
pub unsafe fn deliver_stacks(reply: usize, stacks: String) {
    // SAFETY: the caller vouches that this is the box of `read_stacks`.
    _ = unsafe { Box::from_raw(reply as *mut Sender<String>) }.send(stacks);
}
