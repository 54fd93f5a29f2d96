//! Which route the messages to each peer take.
//!
//! A send cannot wait to hear from its peer. So messages are staged, which always works, until a
//! self-test that travels with one of them has passed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::base::settings::DeviceRouteSetting;
use crate::memory::stream::DeviceResult;
use crate::transport::cuda::direct::bind_context;
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::report::{DeviceRoute, FORCED, NOT_ASKED_FOR};
use crate::transport::cuda::team::CudaTeam;

pub(super) const ELSEWHERE: &str =
    "one end of a message was on the CPU, or on a second device of its rank";

/// Lives while a self-test is under way.
pub(super) type Testing = Arc<()>;

pub(super) enum Choice {
    Take(DeviceRoute),
    /// Stage the message, and test this route with it.
    Test(DeviceRoute, Testing),
}

#[derive(Default)]
struct PeerRoute {
    /// For sends. A failure in either direction ends both.
    tested: Option<DeviceRoute>,
    testing: Weak<()>,
    /// Whether the peer's last receive could not have run a self-test.
    receives_elsewhere: bool,
}

pub(super) struct Routes {
    cuda: Arc<CudaTeam>,
    peers: Mutex<BTreeMap<usize, PeerRoute>>,
}

impl Routes {
    pub(super) fn new(cuda: Arc<CudaTeam>) -> Self {
        Self { cuda, peers: Mutex::default() }
    }

    /// The route for a send from the home device. It calls the driver.
    pub(super) fn choose(&self, peer: usize, stream: &MessageStream) -> Choice {
        let staged = Choice::Take(DeviceRoute::Staged);
        let testing = {
            let mut peers = self.peers.lock();
            let known = peers.entry(peer).or_default();
            if let Some(route) = known.tested {
                return Choice::Take(route);
            } else if known.receives_elsewhere || known.testing.strong_count() > 0 {
                return staged;
            }
            let testing = Testing::default();
            known.testing = Arc::downgrade(&testing);
            testing
        };
        let is_remote = self.cuda.monitor.control.ucx_to(peer).is_some();
        let reason = match self.cuda.setting {
            _ if peer == self.cuda.roster.rank => "the peer is this rank",
            DeviceRouteSetting::Auto if is_remote => {
                stream.memory_type().inspect(|_| self.suggest_direct(peer)).ok();
                NOT_ASKED_FOR
            }
            _ => {
                let route = if is_remote { DeviceRoute::Direct } else { DeviceRoute::CudaIpc };
                return match self.allow(route, stream) {
                    Ok(()) => Choice::Test(route, testing),
                    Err(reason) => {
                        self.record(peer, Err(&self.own(reason)), true);
                        staged
                    }
                };
            }
        };
        self.peers.lock().entry(peer).or_default().tested = Some(DeviceRoute::Staged);
        self.cuda.record_peer(peer, DeviceRoute::Staged, reason, true);
        staged
    }

    /// Fails unless this end can take the route. It calls the driver.
    pub(super) fn allow(&self, route: DeviceRoute, stream: &MessageStream) -> DeviceResult {
        match (self.cuda.setting, route) {
            (DeviceRouteSetting::Staged, _) => Err(FORCED.to_owned()),
            (DeviceRouteSetting::Auto, DeviceRoute::Direct) => Err(NOT_ASKED_FOR.to_owned()),
            (_, DeviceRoute::Direct) => {
                stream.memory_type()?;
                bind_context(&self.cuda, stream.gpu.clone().ok())
            }
            _ => stream.gpu.clone().map(drop),
        }
    }

    /// Says that a reason for staging is this rank's.
    pub(super) fn own(&self, reason: String) -> String {
        format!("on {}, {reason}", self.cuda.roster.label(self.cuda.roster.rank))
    }

    /// Records how a self-test has ended, on its sender or its receiver.
    pub(super) fn record(&self, peer: usize, found: Result<DeviceRoute, &str>, is_sender: bool) {
        let mut peers = self.peers.lock();
        let tested = &mut peers.entry(peer).or_default().tested;
        if *tested != Some(DeviceRoute::Staged) {
            if is_sender || found.is_err() {
                *tested = Some(found.unwrap_or(DeviceRoute::Staged));
            }
            self.cuda.record_self_test(peer, found);
        }
    }

    /// A receive of `peer` has matched a send, on its home device or not.
    pub(super) fn note_receive(&self, peer: usize, is_on_home: bool) {
        self.peers.lock().entry(peer).or_default().receives_elsewhere = !is_on_home;
        if !is_on_home {
            self.cuda.record_peer(peer, DeviceRoute::Staged, ELSEWHERE, false);
        }
    }

    fn suggest_direct(&self, peer: usize) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if !HAS_WARNED.swap(true, Relaxed) {
            log::warn!(
                "GPU tensors for {} are staged through pinned memory, although UCX could take device \
                 memory. Set UCC_RS_DEVICE_ROUTE=direct on all ranks to try that: it has never run \
                 on real CUDA memory. UCC_RS_DEVICE_ROUTE=staged ends this warning, and also turns \
                 CUDA IPC off.",
                self.cuda.roster.label(peer)
            );
        }
    }
}
