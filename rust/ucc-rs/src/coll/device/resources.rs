//! The memory of a team's collectives on devices.
//!
//! Allocating waits until the device is idle, and meanwhile holds up every thread that launches.
//! So the thread that posts a call allocates, where its program expects that, and not the one that
//! happens to drive the call.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::staged;
use crate::base::settings::DeviceRouteSetting;
use crate::coll::select::staging_slot_bytes;
use crate::memory::buffer::MemoryKind;
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::transport::cuda::channel::DeviceChannels;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::shm::team::ShmTeam;

pub(crate) struct DeviceResources {
    pub(super) cuda: Arc<CudaTeam>,
    shm: Arc<ShmTeam>,
    /// The first device that was used. Device channels serve no other.
    home: OnceLock<String>,
    /// Until their self-tests begin.
    channels: OnceLock<Mutex<Option<DeviceChannels>>>,
    /// By stream.
    pinned: Mutex<BTreeMap<usize, Allocation>>,
}

impl DeviceResources {
    pub(crate) fn new(cuda: Arc<CudaTeam>, shm: Arc<ShmTeam>) -> Self {
        let (home, channels, pinned) = Default::default();
        Self { cuda, shm, home, channels, pinned }
    }

    /// Allocates what calls on `stream` may need, and tells whether they may reduce on the device.
    pub(crate) fn prepare(&self, stream: &Arc<dyn Stream>) -> DeviceResult<bool> {
        let may_use_channels = match self.cuda.setting {
            DeviceRouteSetting::Auto => self.cuda.monitor.control.hosts.count() == 1,
            setting => setting == DeviceRouteSetting::Direct,
        } && self.is_home(&**stream);
        if may_use_channels {
            self.channels(stream);
        }
        if self.cuda.roster.size() > 1 {
            self.pinned(&**stream)?;
        }
        Ok(may_use_channels)
    }

    pub(super) fn is_home(&self, stream: &dyn Stream) -> bool {
        let device = stream.device();
        *self.home.get_or_init(|| device.clone()) == device
    }

    fn channels(&self, stream: &Arc<dyn Stream>) -> &Mutex<Option<DeviceChannels>> {
        let create = || DeviceChannels::new(self.cuda.clone(), self.shm.clone(), stream);
        self.channels.get_or_init(|| Mutex::new(Some(create())))
    }

    pub(super) fn take_channels(&self, stream: &Arc<dyn Stream>) -> DeviceChannels {
        self.channels(stream).lock().take().expect("the channels are tested once")
    }

    /// Frees the channels' memory, if they have not been tested. They must never be needed.
    pub(super) fn discard_channels(&self) {
        self.channels.get().inspect(|channels| drop(channels.lock().take()));
    }

    /// The slots through which calls on `stream` are staged.
    pub(super) fn pinned(&self, stream: &dyn Stream) -> DeviceResult<Allocation> {
        if let Some(pinned) = self.pinned.lock().get(&stream.id()) {
            return Ok(pinned.clone());
        }
        let bytes = staged::SLOTS * staging_slot_bytes(self.cuda.roster.size());
        let pinned = self.cuda.allocate(stream, MemoryKind::Pinned, bytes)?;
        Ok(self.pinned.lock().entry(stream.id()).or_insert(pinned).clone())
    }
}
