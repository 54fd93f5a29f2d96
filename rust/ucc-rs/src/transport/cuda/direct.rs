//! Device memory handed to UCX, between hosts.
//!
//! UCX cannot always let go of a buffer, so it gets slots of the engine's own on the device, which
//! a failed call leaves behind. A slot is handed over once an event says that it is ready.

use std::collections::VecDeque;
use std::sync::Arc;

use ucc_sys::ucp::{UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_HOST, ucs_memory_type_t};

use super::channel::{DeviceChannel, SelfTest, swap_patterns};
use super::driver::Gpu;
use super::pattern::TestBuffers;
use super::report::DeviceRoute;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Event, Stream};
use crate::transport::LaneKind;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::ucx::device_link::DeviceLink;
use crate::transport::ucx::operation::Payload;
use crate::transport::ucx::request::UcxRequest;
use crate::transport::ucx::team::UcxTeam;

const SLOTS: usize = 2;

/// The memory of the collectives' channel to one peer.
pub(super) struct Slots {
    memory: Allocation,
    memory_type: ucs_memory_type_t,
    pub(super) bytes: usize,
}

impl Slots {
    pub(super) fn new(cuda: &CudaTeam, stream: &Arc<dyn Stream>) -> DeviceResult<Self> {
        // With four slots for each peer, these make 64 MiB for up to 256 peers.
        let bytes = ((16 << 20) / (cuda.roster.size() - 1)).clamp(64 << 10, 4 << 20) / 512 * 512;
        let memory = cuda.allocate(&**stream, MemoryKind::Device, 2 * SLOTS * bytes)?;
        let memory_type = memory_type(cuda, &stream.device(), memory.buffer())?;
        bind_context(cuda, Gpu::holding(memory.buffer()).ok())?;
        Ok(Self { memory, memory_type, bytes })
    }

    fn half(&self, nth: usize) -> VecDeque<Allocation> {
        (0..SLOTS)
            .map(|slot| self.memory.part((nth * SLOTS + slot) * self.bytes, self.bytes))
            .collect()
    }
}

fn ucx(cuda: &CudaTeam) -> &Arc<UcxTeam> {
    cuda.monitor.control.ucx.as_ref().expect("a team of several hosts uses UCX")
}

/// Runs the self-test with `peer`. If nothing is `prepared`, it only tells the peer why.
pub(super) async fn connect(
    cuda: Arc<CudaTeam>,
    peer: usize,
    prepared: DeviceResult<(Slots, TestBuffers)>,
    stream: Arc<dyn Stream>,
) -> DeviceResult<SelfTest> {
    let link = DeviceLink::new(ucx(&cuda).clone(), LaneKind::Collectives, peer);
    let (slots, buffers) = match exchange_result(&cuda, &link, peer, prepared).await {
        Ok(prepared) => prepared,
        Err(reason) => return Ok(Err(reason)),
    };
    // New memory may be what earlier work on the stream still uses.
    let busy = |slot| Ok((slot, State::Busy(Event::on(&stream)?)));
    let mut channel = DirectChannel {
        link: link.clone(),
        memory_type: slots.memory_type,
        slot_bytes: slots.bytes,
        free: slots.half(0),
        outgoing: VecDeque::new(),
        incoming: slots.half(1).into_iter().map(busy).collect::<DeviceResult<_>>()?,
        // A second receive would take the peer's result for a chunk.
        receives: 1,
    };
    let checked = swap_patterns(&mut channel, &stream, &buffers, peer, || false).await?;
    let agreed = exchange_result(&cuda, &link, peer, checked).await;
    Ok(agreed.map(|()| Box::new(DirectChannel { receives: SLOTS, ..channel }) as _))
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

/// What to tell UCX that the memory of `device` is. Told wrongly, it would crash.
pub(super) fn memory_type(
    cuda: &CudaTeam,
    device: &str,
    sample: Buffer<'_>,
) -> DeviceResult<ucs_memory_type_t> {
    let is_nvidia = super::driver::is_cuda_memory(sample.as_ptr().addr());
    if is_nvidia && ucx(cuda).supports(UCS_MEMORY_TYPE_CUDA) {
        Ok(UCS_MEMORY_TYPE_CUDA)
    } else if !is_nvidia && is_behind_a_bar(device) {
        Err("the direct route takes no memory of AMD's or Intel's GPUs".to_owned())
    } else if is_addressable(sample) {
        Ok(UCS_MEMORY_TYPE_HOST)
    } else if is_nvidia {
        Err("UCX has no support for CUDA memory".to_owned())
    } else {
        Err("the device's memory is neither CUDA's nor addressable by the CPU".to_owned())
    }
}

/// Has UCX called with the context of `gpu`, without which it cannot copy that GPU's memory.
pub(crate) fn bind_context(cuda: &CudaTeam, gpu: Option<Gpu>) -> DeviceResult {
    let Some(gpu) = gpu else { return Ok(()) };
    let enter = move |body: &mut dyn FnMut()| {
        // Without the context, the CPU's calls must still go on. A body runs only once.
        if gpu.enter(|_| Ok::<_, String>(()).inspect(|()| body())).is_err() {
            body();
        }
    };
    let is_bound = ucx(cuda).network.bind((gpu.context(), Box::new(enter)));
    is_bound
        .then_some(())
        .ok_or_else(|| "UCX already serves another GPU of this process".to_owned())
}

/// For a device that is not NVIDIA's: whether the CPU may reach its memory only through a PCI
/// window, which is neither coherent nor fit for a network card. ROCm calls its devices `cuda`.
fn is_behind_a_bar(device: &str) -> bool {
    ["cuda", "hip", "xpu"].iter().any(|kind| device.starts_with(kind))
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

struct DirectChannel {
    link: DeviceLink,
    memory_type: ucs_memory_type_t,
    slot_bytes: usize,
    /// The slots to send from: those that are unused, and those that have a chunk, oldest first.
    free: VecDeque<Allocation>,
    outgoing: VecDeque<(Allocation, usize, State)>,
    /// The slots to receive into, in the order of their next use.
    incoming: VecDeque<(Allocation, State)>,
    /// How many of those may have a receive posted.
    receives: usize,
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
        let Some(slot) = self.free.pop_front() else { return Ok(false) };
        stream.copy(slot.buffer().part(0, chunk.len()), chunk)?;
        self.outgoing.push_back((slot, chunk.len(), State::Busy(Event::on(stream)?)));
        Ok(true)
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        for (slot, len, state) in &mut self.outgoing {
            if let State::Busy(event) = state {
                if !event.is_complete()? {
                    break;
                }
                let payload = Payload::Device(slot.part(0, *len), self.memory_type);
                *state = State::InFlight(self.link.send(payload));
            }
        }
        while let Some((.., State::InFlight(request))) = self.outgoing.front_mut()
            && request.test().is_some()
        {
            self.free.extend(self.outgoing.pop_front().map(|(slot, ..)| slot));
        }
        Ok(self.outgoing.is_empty())
    }

    fn has_arrived(&mut self) -> DeviceResult<bool> {
        for (slot, state) in self.incoming.iter_mut().take(self.receives) {
            if let State::Busy(event) = state {
                if !event.is_complete()? {
                    break;
                }
                let payload = Payload::Device(slot.clone(), self.memory_type);
                *state = State::InFlight(self.link.receive(payload));
            }
        }
        let (_, state) = &mut self.incoming[0];
        if let State::InFlight(request) = state
            && request.test().is_some()
        {
            *state = State::Arrived;
        }
        Ok(matches!(state, State::Arrived))
    }

    fn take(&mut self, _: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation> {
        Ok(self.incoming[0].0.part(0, len))
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult {
        self.incoming[0].1 = State::Busy(Event::on(stream)?);
        self.incoming.rotate_left(1);
        Ok(())
    }
}
