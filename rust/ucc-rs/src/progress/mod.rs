//! Who drives a call forward, and how a thread waits.
//!
//! A team has two lanes, one for collectives and one for messages. The thread that waits for a
//! request drives its lane. When nobody waits, or the waiter has spun long enough and
//! gone to sleep, the progress thread does. A peer on this host wakes the waiter itself.

pub(crate) mod lane;
pub(crate) mod offload;
pub(crate) mod preemptions;
pub(crate) mod reactor;
pub(crate) mod request;
pub(crate) mod sleep_word;
pub(crate) mod task;
pub(crate) mod wait_policy;
