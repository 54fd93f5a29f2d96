//! What keeps a call's memory alive, supplies its steps and hears how it ended.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Step;
use super::origin::Caller;
use crate::base::error::Result;
use crate::memory::stream::Stream;

/// How a call ended. A receive that succeeded gives the sender's rank.
pub type Outcome = Result<Option<usize>>;

/// Keeps a call's memory alive, and hears how the call ended.
///
/// The methods run under an engine lock, on whichever thread drives progress, unless the owner
/// [has long work](Owner::has_long_work) or is that of a message on a device. They must not use the
/// team, nor block under that lock.
pub trait Owner: Send {
    /// The stream to work on, if the call's memory is on a device. The call then ends once all of
    /// its work is queued there.
    fn stream(&self) -> Option<Arc<dyn Stream>> {
        None
    }

    /// Whether this message, in host memory, follows Gloo's rules: a receive takes a shorter message
    /// too, one from any rank outlasts the loss of some, and the timeout counts from
    /// [`Request::start_timeout`].
    ///
    /// [`Request::start_timeout`]: crate::engine::Request::start_timeout
    fn follows_gloo(&self) -> bool {
        false
    }

    /// The copies of a message on a device are about to be queued. Or a send that has long work is
    /// to fill its buffer.
    fn start(&mut self) -> Result<(), String> {
        Ok(())
    }

    /// Whether [`Plan::next_step`], a send's [`Owner::start`] or [`Owner::finish`], whichever is due,
    /// would take more than about a millisecond. It then runs on a thread of its own, under no lock.
    fn has_long_work(&self) -> bool {
        false
    }

    /// All data has arrived. Runs before the team's next collective starts.
    fn finish(&mut self) -> Result<(), String> {
        Ok(())
    }

    /// The call is about to fail while the network may still read its [retained] buffers. Gives what
    /// keeps those alive beyond [`Owner::end`]. Nothing that is read from them then is delivered.
    ///
    /// [retained]: crate::engine::Buffer::retained
    fn retain(&mut self) -> Option<Arc<dyn Send + Sync>> {
        None
    }

    /// The engine is done with the buffers. Runs once per call, before any wait for it returns.
    fn end(self: Box<Self>, outcome: &Outcome);
}

/// An [`Owner`] that says which collectives its call consists of.
pub trait Plan: Owner {
    /// Who posts the call.
    fn caller(&self) -> Caller {
        Caller::Program
    }

    /// The next step. First asked when all earlier calls of the team have ended, and again after
    /// each step that has more [`remaining`](Step::remaining). An error fails the team.
    fn next_step(&mut self) -> Result<Step<'_>, String>;
}

/// The owner of a receive on a device, which a job starts while the lane holds the call.
#[derive(Clone)]
pub(crate) struct SharedOwner(Arc<Mutex<Option<Box<dyn Owner>>>>);

impl SharedOwner {
    pub(crate) fn new(owner: Box<dyn Owner>) -> Self {
        Self(Arc::new(Mutex::new(Some(owner))))
    }
}

impl Owner for SharedOwner {
    fn start(&mut self) -> Result<(), String> {
        self.0.lock().as_mut().map_or(Ok(()), |owner| owner.start())
    }

    fn finish(&mut self) -> Result<(), String> {
        self.0.lock().as_mut().map_or(Ok(()), |owner| owner.finish())
    }

    fn end(self: Box<Self>, outcome: &Outcome) {
        self.0.lock().take().into_iter().for_each(|owner| owner.end(outcome));
    }
}

/// The plan of a call whose caller keeps the memory, and has given its step, if it has one.
pub(crate) struct NoOwner(pub(crate) Option<Step<'static>>);

impl Owner for NoOwner {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for NoOwner {
    fn next_step(&mut self) -> Result<Step<'_>, String> {
        self.0.take().ok_or_else(|| "a blocking call has one step.".to_owned())
    }
}
