//! What the teams of one process share: its connections and its background thread.
//!
//! The context lives from the first team's forming to the last team's closing.

mod background;
mod fork;
mod hub;
mod mailbox;
mod packet;
mod peer;
mod socket;

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

pub(crate) use background::block_signals;
pub(crate) use fork::{Generation, PrivateFd};
pub(crate) use hub::{Client, Hub};
pub(crate) use mailbox::{Mail, Mailbox};
pub(crate) use packet::{
    Absentee, Address, Departure, Going, Notice, Packet, Pending, Port, ProcessId, Status,
};
use parking_lot::Mutex;
pub(crate) use peer::Peer;

use crate::{Error, ErrorKind};

/// Owns the background thread, which shares the [`Hub`] but never this.
pub(crate) struct Context {
    pub(crate) hub: Arc<Hub>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Context {
    /// This process's context, started if need be.
    pub(crate) fn shared() -> Result<Arc<Self>, Error> {
        static CURRENT: Mutex<Weak<Context>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock();
        if let Some(context) = current.upgrade().filter(|c| c.generation.is_current()) {
            return Ok(context);
        }
        let context = Self::start()?;
        *current = Arc::downgrade(&context);
        Ok(context)
    }

    /// A context of its own, which its peers cannot tell from another process.
    pub(crate) fn start() -> Result<Arc<Self>, Error> {
        let hub = Arc::new(Hub::new().map_err(|errno| Error::os("open a socket", errno))?);
        let shared = hub.clone();
        let thread = thread::Builder::new()
            .name("ucc_rs".to_owned())
            .spawn(move || background::run(&shared))
            .map_err(|error| {
                let cure = "Raise `ulimit -u`, `ulimit -v` or the container's pids limit.";
                Error::new(ErrorKind::System, format!("cannot start a thread: {error}. {cure}"))
            })?;
        Ok(Arc::new(Self { hub, thread: Some(thread), generation: Generation::current() }))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.generation.is_current() {
            self.hub.stop();
            _ = thread.map(JoinHandle::join);
            self.hub.network().inspect(|network| network.shut_down());
        } else {
            // The thread did not survive the fork. Its reference keeps the hub from being dropped.
            std::mem::forget(thread);
        }
    }
}

/// Sixteen bytes from the kernel's generator.
pub(crate) fn random() -> rustix::io::Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_le_bytes(bytes))
}
