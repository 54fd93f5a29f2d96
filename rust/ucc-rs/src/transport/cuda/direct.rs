//! Device memory handed to UCX, between hosts.
//!
//! UCX cannot always let go of a buffer, so it gets slots of the engine's own on the device, which
//! a failed call leaves behind. A slot is handed over once an event says that it is ready.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use ucc_sys::ucp::{UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_HOST, ucs_memory_type_t};

use super::channel::{DeviceChannel, SelfTest};
use super::driver::is_cuda_memory;
use super::pattern;
use super::report::DeviceRoute;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Event, Stream};
use crate::progress::task::until;
use crate::transport::LaneKind;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::ucx::device_link::DeviceLink;
use crate::transport::ucx::operation::Payload;
use crate::transport::ucx::request::UcxRequest;

const SLOTS: usize = 2;

/// A rank has four slots for each peer that it has used, so these make 64 MiB for up to 256 peers.
fn slot_bytes(ranks: usize) -> usize {
    ((16 << 20) / (ranks - 1)).clamp(64 << 10, 4 << 20) / 512 * 512
}

/// Runs the self-test with `peer`. Without `enabled`, it only tells the peer why.
pub(super) async fn connect(
    cuda: Arc<CudaTeam>,
    lane: LaneKind,
    peer: usize,
    enabled: DeviceResult,
    stream: Arc<dyn Stream>,
) -> DeviceResult<SelfTest> {
    let ucx = cuda.monitor.control.ucx.clone().expect("a team of several hosts uses UCX");
    let link = DeviceLink::new(ucx, lane, peer);
    let sent = pattern(cuda.roster.rank);
    let allocate = |kind| cuda.allocate(&*stream, kind, sent.len());
    let prepared = enabled.and_then(|()| {
        let (pinned, device) = (allocate(MemoryKind::Pinned)?, allocate(MemoryKind::Device)?);
        Ok((memory_type(&link, device.buffer())?, pinned, device))
    });
    let (memory_type, pinned, device) = match exchange_result(&cuda, &link, peer, prepared).await {
        Ok(prepared) => prepared,
        Err(reason) => return Ok(Err(reason)),
    };
    let channel = |slot_bytes| DirectChannel {
        cuda: cuda.clone(),
        link: link.clone(),
        memory_type,
        slot_bytes,
        outgoing: Half::default(),
        incoming: Half::default(),
    };

    let (mut probe, pinned, device) = (channel(sent.len()), pinned.buffer(), device.buffer());
    pinned.write(&sent);
    stream.copy(device, pinned)?;
    until(|| probe.try_send(&stream, device)).await?;
    until(|| probe.flush().and_then(|_| probe.try_receive(&stream, device))).await?;
    stream.copy(pinned, device)?;
    let back = Event::on(&stream)?;
    until(|| DeviceResult::Ok(probe.flush()? && back.is_complete()?)).await?;
    let wrong = || "the self-test of the direct route received wrong bytes".to_owned();
    let tested = (pinned.read::<[u8; 256]>() == pattern(peer)).then_some(()).ok_or_else(wrong);
    let agreed = exchange_result(&cuda, &link, peer, tested).await;
    Ok(agreed.map(|()| Box::new(channel(slot_bytes(cuda.roster.size()))) as _))
}

/// Gives `mine` if the peer has succeeded too, and else the reason of one of the two.
async fn exchange_result<T>(
    cuda: &CudaTeam,
    link: &DeviceLink,
    peer: usize,
    mine: DeviceResult<T>,
) -> DeviceResult<T> {
    let theirs = link.exchange(mine.as_ref().err().map_or("", String::as_str)).await;
    let on = |rank, reason| format!("on {}, {reason}", cuda.roster.label(rank));
    match mine {
        Err(reason) => Err(on(cuda.roster.rank, reason)),
        Ok(_) if !theirs.is_empty() => Err(on(peer, theirs)),
        Ok(mine) => Ok(mine),
    }
}

/// What to tell UCX that the memory is. Told wrongly, it would crash.
fn memory_type(link: &DeviceLink, sample: Buffer<'_>) -> DeviceResult<ucs_memory_type_t> {
    if is_cuda_memory(sample.as_ptr().addr()) {
        let lacking = || "UCX has no support for CUDA memory".to_owned();
        link.supports(UCS_MEMORY_TYPE_CUDA).then_some(UCS_MEMORY_TYPE_CUDA).ok_or_else(lacking)
    } else if is_addressable(sample) {
        Ok(UCS_MEMORY_TYPE_HOST)
    } else {
        Err("the device's memory is neither CUDA's nor addressable by the CPU".to_owned())
    }
}

/// Whether the device shares its memory with the CPU. The kernel tries, as it does not crash.
fn is_addressable(memory: Buffer<'_>) -> bool {
    use std::os::fd::AsRawFd;
    let Ok((_reader, writer)) = std::io::pipe() else { return false };
    // SAFETY: the kernel checks the address, and a new pipe has room for a byte.
    unsafe { libc::write(writer.as_raw_fd(), memory.as_ptr().cast(), 1) == 1 }
}

enum State {
    /// The stream is not done with the slot before this point.
    Busy(Event),
    InFlight(UcxRequest),
    Arrived,
}

/// The slots of one direction, which are used in turn and by one stream.
#[derive(Default)]
struct Half {
    memory: Option<Allocation>,
    /// How many chunks have been given a slot.
    count: usize,
    /// Oldest first.
    slots: VecDeque<(Allocation, State)>,
}

struct DirectChannel {
    cuda: Arc<CudaTeam>,
    link: DeviceLink,
    memory_type: ucs_memory_type_t,
    slot_bytes: usize,
    outgoing: Half,
    incoming: Half,
}

impl Half {
    fn next_slot(
        &mut self,
        stream: &dyn Stream,
        bytes: usize,
        cuda: &CudaTeam,
    ) -> DeviceResult<Allocation> {
        let memory = match &self.memory {
            Some(memory) => memory,
            None => self.memory.insert(cuda.allocate(stream, MemoryKind::Device, SLOTS * bytes)?),
        };
        self.count += 1;
        Ok(memory.part(self.count % SLOTS * bytes, bytes))
    }
}

fn is_complete(request: &mut UcxRequest) -> bool {
    Pin::new(request).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

impl DeviceChannel for DirectChannel {
    fn route(&self) -> DeviceRoute {
        DeviceRoute::Direct
    }

    fn capacity(&self) -> usize {
        self.slot_bytes
    }

    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer<'_>) -> DeviceResult<bool> {
        self.flush()?;
        if self.outgoing.slots.len() == SLOTS {
            return Ok(false);
        }
        let slot = self.outgoing.next_slot(&**stream, self.slot_bytes, &self.cuda)?;
        let slot = slot.part(0, chunk.len());
        stream.copy(slot.buffer(), chunk)?;
        self.outgoing.slots.push_back((slot, State::Busy(Event::on(stream)?)));
        Ok(true)
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        let slots = &mut self.outgoing.slots;
        for (data, state) in slots.iter_mut() {
            if let State::Busy(event) = state {
                if !event.is_complete()? {
                    break;
                }
                let payload = Payload::Device(data.clone(), self.memory_type);
                *state = State::InFlight(self.link.send(payload));
            }
        }
        while let Some((_, State::InFlight(request))) = slots.front_mut()
            && is_complete(request)
        {
            slots.pop_front();
        }
        Ok(slots.is_empty())
    }

    fn has_arrived(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<bool> {
        // New memory may be what earlier work on the stream still uses.
        while self.incoming.count < SLOTS {
            let slot = self.incoming.next_slot(&**stream, self.slot_bytes, &self.cuda)?;
            self.incoming.slots.push_back((slot, State::Busy(Event::on(stream)?)));
        }
        let (slot, state) = &mut self.incoming.slots[0];
        if let State::Busy(event) = state
            && event.is_complete()?
        {
            let payload = Payload::Device(slot.part(0, len), self.memory_type);
            *state = State::InFlight(self.link.receive(payload));
        }
        if let State::InFlight(request) = state
            && is_complete(request)
        {
            *state = State::Arrived;
        }
        Ok(matches!(state, State::Arrived))
    }

    fn take(&mut self, _: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation> {
        Ok(self.incoming.slots[0].0.part(0, len))
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult {
        self.incoming.slots[0].1 = State::Busy(Event::on(stream)?);
        self.incoming.slots.rotate_left(1);
        Ok(())
    }
}
