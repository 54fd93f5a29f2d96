//! Reads this process's Python stacks for those that ask, and never waits for the GIL itself.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use crate::base::interpreter::{has_interpreter, read_stacks};
use crate::fault::timing::GIL_TIME;

/// It must fit a packet.
const MOST_BYTES: usize = 32 << 10;

pub(super) struct StackReader<A> {
    /// It outlives its askers if the GIL is not to be had, so that no second thread joins the wait.
    reading: Option<Receiver<String>>,
    askers: Vec<(A, Instant)>,
}

impl<A> StackReader<A> {
    pub(super) fn new() -> Self {
        Self { reading: None, askers: Vec::new() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.askers.is_empty()
    }

    pub(super) fn ask(&mut self, asker: A, now: Instant) {
        if self.is_idle() {
            self.reading.take_if(|stale| stale.try_recv() != Err(TryRecvError::Empty));
        }
        self.reading.get_or_insert_with(read_stacks);
        self.askers.push((asker, now));
    }

    /// The askers that have their answer by now, and that answer.
    pub(super) fn poll(&mut self, now: Instant) -> Option<(Vec<A>, String)> {
        let first_asked = self.askers.first()?.1;
        let text = match self.reading.as_ref()?.try_recv() {
            Err(TryRecvError::Empty) if now - first_asked < GIL_TIME => return None,
            Err(TryRecvError::Empty) => format!(
                "No stack: it could not get the GIL within {} s. A thread holds that in \
                 native code, which `py-spy dump --native --pid {}` can show.",
                GIL_TIME.as_secs(),
                std::process::id()
            ),
            read => {
                self.reading = None;
                let reason =
                    if has_interpreter() { "reading it failed" } else { "it runs no Python" };
                let mut text = read.unwrap_or_else(|_| format!("No stack: {reason}."));
                text.truncate((0..=MOST_BYTES).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0));
                text
            }
        };
        Some((self.askers.drain(..).map(|(asker, _)| asker).collect(), text))
    }
}
