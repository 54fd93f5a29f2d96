//! Who drives a call forward, and how a thread waits.
//!
//! A team has two [`Lane`]s, one for collectives and one for messages. The thread that waits for a
//! [`Request`] drives its lane. When nobody waits, or the waiter's [`Patience`] has run out and it
//! has gone to sleep, the background thread does.

mod lane;
mod offload;
mod patience;
mod request;
mod task;

pub(crate) use lane::{Driver, Lane, Progress};
pub(crate) use offload::Offload;
pub(crate) use patience::Patience;
pub use request::Request;
pub(crate) use request::{Completion, in_forked_child};
pub(crate) use task::{Poller, Task, backoff, concurrently, pause, try_join, until};
