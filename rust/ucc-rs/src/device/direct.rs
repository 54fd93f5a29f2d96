//! Device memory handed to UCX, between hosts.
//!
//! UCX cannot always let go of a buffer, so it gets slots of the engine's own on the device, which
//! a failed call leaves behind. A slot is handed over once an event says that it is ready.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use super::pipes::Verdict;
use super::{Done, Mark, Memory, Pipe, Place, Stream, Way, is_cuda_memory, pattern};
use crate::Buffer;
use crate::network::{DeviceLink, Flight, Lent, MemoryType};
use crate::progress::until;
use crate::shm::Topic;
use crate::team::Health;

pub(super) const NOT_ASKED_FOR: &str =
    "UCC_RS_DEVICE_ROUTE=direct is not set, so tensors for other hosts are staged";

const SLOTS: usize = 2;

/// A rank has four slots for each peer that it has used, so these make 64 MiB for up to 256 peers.
fn slot_bytes(ranks: usize) -> usize {
    ((16 << 20) / (ranks - 1)).clamp(64 << 10, 4 << 20) / 512 * 512
}

/// Runs the self-test with `peer`. Without `consent`, it only tells the peer why.
pub(super) async fn connect(
    health: Arc<Health>,
    topic: Topic,
    peer: usize,
    consent: Done,
    stream: Arc<dyn Stream>,
) -> Done<Verdict> {
    let links = health.contacts.links.clone().expect("a team of several hosts has links");
    let link = DeviceLink::new(links, topic, peer);
    let sent = pattern(health.roster.rank);
    let allocate = |place| Memory::new(&*stream, place, sent.len(), &health.devices);
    let prepared = consent.and_then(|()| {
        let (pinned, device) = (allocate(Place::Pinned)?, allocate(Place::Device)?);
        Ok((memory_type(&link, device.buffer())?, pinned, device))
    });
    let (memory_type, pinned, device) = match agree(&health, &link, peer, prepared).await {
        Ok(prepared) => prepared,
        Err(reason) => return Ok(Err(reason)),
    };
    let pipe = |slot_bytes| DirectPipe {
        health: health.clone(),
        link: link.clone(),
        memory_type,
        slot_bytes,
        outgoing: Half::default(),
        incoming: Half::default(),
    };

    let (mut probe, pinned, device) = (pipe(sent.len()), pinned.buffer(), device.buffer());
    pinned.write(&sent);
    stream.copy(device, pinned)?;
    until(|| probe.try_send(&stream, device)).await?;
    until(|| probe.flush().and_then(|_| probe.try_receive(&stream, device))).await?;
    stream.copy(pinned, device)?;
    let back = Mark::on(&stream)?;
    until(|| Done::Ok(probe.flush()? && back.has_passed()?)).await?;
    let wrong = || "the self-test of the direct route received wrong bytes".to_owned();
    let tested = (pinned.read() == pattern(peer)).then_some(()).ok_or_else(wrong);
    let agreed = agree(&health, &link, peer, tested).await;
    Ok(agreed.map(|()| Box::new(pipe(slot_bytes(health.roster.size()))) as _))
}

/// Gives `mine` if the peer has succeeded too, and else the reason of one of the two.
async fn agree<T>(health: &Health, link: &DeviceLink, peer: usize, mine: Done<T>) -> Done<T> {
    let theirs = link.exchange(mine.as_ref().err().map_or("", String::as_str)).await;
    let on = |rank, reason| format!("on {}, {reason}", health.roster.label(rank));
    match mine {
        Err(reason) => Err(on(health.roster.rank, reason)),
        Ok(_) if !theirs.is_empty() => Err(on(peer, theirs)),
        Ok(mine) => Ok(mine),
    }
}

/// What to tell UCX that the memory is. Told wrongly, it would crash.
fn memory_type(link: &DeviceLink, sample: Buffer) -> Done<MemoryType> {
    if is_cuda_memory(sample.as_ptr().addr()) {
        let lacking = || "UCX has no support for CUDA memory".to_owned();
        link.supports(MemoryType::Cuda).then_some(MemoryType::Cuda).ok_or_else(lacking)
    } else if is_addressable(sample) {
        Ok(MemoryType::Host)
    } else {
        Err("the device's memory is neither CUDA's nor addressable by the CPU".to_owned())
    }
}

/// Whether the device shares its memory with the CPU. The kernel tries, as it does not crash.
fn is_addressable(memory: Buffer) -> bool {
    use std::os::fd::AsRawFd;
    let Ok((_reader, writer)) = std::io::pipe() else { return false };
    // SAFETY: the kernel checks the address, and a new pipe has room for a byte.
    unsafe { libc::write(writer.as_raw_fd(), memory.as_ptr().cast(), 1) == 1 }
}

enum State {
    /// The stream is not done with the slot before this point.
    Busy(Mark),
    Flying(Flight),
    Arrived,
}

/// The slots of one direction, which are used in turn and by one stream.
#[derive(Default)]
struct Half {
    memory: Option<Arc<Memory>>,
    /// How many chunks have been given a slot.
    count: usize,
    /// Oldest first.
    slots: VecDeque<(Buffer, State)>,
}

struct DirectPipe {
    health: Arc<Health>,
    link: DeviceLink,
    memory_type: MemoryType,
    slot_bytes: usize,
    outgoing: Half,
    incoming: Half,
}

impl Half {
    fn next_slot(&mut self, stream: &dyn Stream, bytes: usize, health: &Health) -> Done<Buffer> {
        let memory = match &self.memory {
            Some(memory) => memory,
            None => self.memory.insert(Arc::new(Memory::new(
                stream,
                Place::Device,
                SLOTS * bytes,
                &health.devices,
            )?)),
        };
        self.count += 1;
        Ok(memory.buffer().part(self.count % SLOTS * bytes, bytes))
    }
}

fn has_landed(flight: &mut Flight) -> bool {
    Pin::new(flight).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

impl Pipe for DirectPipe {
    fn way(&self) -> Way {
        Way::Direct
    }

    fn capacity(&self) -> usize {
        self.slot_bytes
    }

    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer) -> Done<bool> {
        self.flush()?;
        if self.outgoing.slots.len() == SLOTS {
            return Ok(false);
        }
        let slot = self.outgoing.next_slot(&**stream, self.slot_bytes, &self.health)?;
        let slot = slot.part(0, chunk.len());
        stream.copy(slot, chunk)?;
        self.outgoing.slots.push_back((slot, State::Busy(Mark::on(stream)?)));
        Ok(true)
    }

    fn flush(&mut self) -> Done<bool> {
        let Half { memory, slots, .. } = &mut self.outgoing;
        for (data, state) in slots.iter_mut() {
            if let State::Busy(mark) = state {
                if !mark.has_passed()? {
                    break;
                }
                let lent = Lent {
                    data: *data,
                    memory_type: self.memory_type,
                    owner: Box::new(memory.clone()),
                };
                *state = State::Flying(self.link.send(lent));
            }
        }
        while let Some((_, State::Flying(flight))) = slots.front_mut()
            && has_landed(flight)
        {
            slots.pop_front();
        }
        Ok(slots.is_empty())
    }

    fn has_arrived(&mut self, stream: &Arc<dyn Stream>, len: usize) -> Done<bool> {
        // New memory may be what earlier work on the stream still uses.
        while self.incoming.count < SLOTS {
            let slot = self.incoming.next_slot(&**stream, self.slot_bytes, &self.health)?;
            self.incoming.slots.push_back((slot, State::Busy(Mark::on(stream)?)));
        }
        let Half { memory, slots, .. } = &mut self.incoming;
        let (slot, state) = &mut slots[0];
        if let State::Busy(mark) = state
            && mark.has_passed()?
        {
            let (data, owner) = (slot.part(0, len), Box::new(memory.clone()));
            *state = State::Flying(self.link.receive(Lent {
                data,
                memory_type: self.memory_type,
                owner,
            }));
        }
        if let State::Flying(flight) = state
            && has_landed(flight)
        {
            *state = State::Arrived;
        }
        Ok(matches!(state, State::Arrived))
    }

    fn take(&mut self, _: &Arc<dyn Stream>, len: usize) -> Done<Buffer> {
        Ok(self.incoming.slots[0].0.part(0, len))
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> Done {
        self.incoming.slots[0].1 = State::Busy(Mark::on(stream)?);
        self.incoming.slots.rotate_left(1);
        Ok(())
    }
}
