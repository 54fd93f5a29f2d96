//! What one lane needs for CUDA IPC: its page mapped into the GPU, and a watchdog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::Thread;

use parking_lot::Mutex;

use super::signal_pad::{SignalPad, Word};
use super::watchdog::{self, IpcResources};
use crate::memory::stream::{DeviceResult, Stream};
use crate::transport::cuda::driver::Gpu;
use crate::transport::cuda::team::CudaTeam;

/// Once it is dropped, its watchdog gives everything back after its last use.
pub(super) struct IpcEndpoint {
    pub(super) resources: Arc<IpcResources>,
    /// The GPU's address for this rank's page.
    page: u64,
    watchdog: Thread,
    /// The streams that have work on it: at most one that sends and one that receives.
    streams: Mutex<BTreeMap<usize, usize>>,
}

fn at(rank: usize, word: Word) -> u64 {
    SignalPad::offset(rank, word as usize) as u64
}

impl IpcEndpoint {
    pub(super) fn open(cuda: &Arc<CudaTeam>, pad: Arc<SignalPad>, gpu: Gpu) -> DeviceResult<Self> {
        let resources = Arc::new(IpcResources::new(gpu, pad));
        let page = resources.page(resources.pad.me())?;
        let watchdog = watchdog::start(Arc::downgrade(cuda), resources.clone())
            .inspect_err(|_| resources.unmap_peers())?;
        cuda.watch(&resources.pad);
        Ok(Self { resources, page, watchdog, streams: Mutex::default() })
    }

    pub(super) fn pad(&self) -> &SignalPad {
        &self.resources.pad
    }

    fn native(&self, stream: &Arc<dyn Stream>) -> DeviceResult<usize> {
        let mut streams = self.streams.lock();
        if let Some(&native) = streams.get(&stream.id()) {
            return Ok(native);
        }
        Ok(*streams.entry(stream.id()).or_insert(stream.native_handle()?))
    }

    /// # Safety
    ///
    /// As for [`Gpu::copy`].
    pub(super) unsafe fn copy(
        &self,
        stream: &Arc<dyn Stream>,
        to: u64,
        from: u64,
        len: usize,
    ) -> DeviceResult {
        // SAFETY: the caller's promise.
        unsafe { self.resources.gpu.copy(self.native(stream)?, to, from, len) }
    }

    /// Holds the stream until the peer's GPU has brought `counter` to `value`. The peer must have
    /// queued that.
    pub(super) fn wait(
        &self,
        stream: &Arc<dyn Stream>,
        peer: usize,
        counter: Word,
        value: u32,
    ) -> DeviceResult {
        self.pad().note_wait(peer, counter, value);
        self.resources.gpu.wait(self.native(stream)?, self.page + at(peer, counter), value)
    }

    /// Queues the store of `value` in the peer's `counter`, and tells the peer so.
    pub(super) fn signal(
        &self,
        stream: &Arc<dyn Stream>,
        peer: usize,
        counter: Word,
        value: u32,
    ) -> DeviceResult {
        let address = self.resources.page(peer)? + at(self.pad().me(), counter);
        self.resources.gpu.write(self.native(stream)?, address, value)?;
        self.pad().write_remote(peer, counter.queued(), value);
        Ok(())
    }
}

impl Drop for IpcEndpoint {
    fn drop(&mut self) {
        let IpcResources { gpu, pad, .. } = &*self.resources;
        let mut words = [Word::FirstDrained, Word::SecondDrained].into_iter();
        for (&stream, word) in self.streams.get_mut().values().zip(&mut words) {
            // If this fails, the context is lost and its streams with it.
            if gpu.write(stream, self.page + at(pad.me(), word), 1).is_err() {
                pad.write_local(pad.me(), word, 1);
            }
        }
        words.for_each(|unused| pad.write_local(pad.me(), unused, 1));
        self.resources.retire();
        self.watchdog.unpark();
    }
}
