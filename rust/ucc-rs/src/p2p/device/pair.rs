//! The matched messages in chunks between this rank and one peer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use zerocopy::FromBytes;

use super::receive::Sender;
use super::{Announced, DeviceReceive, DeviceSend, DeviceTransfer, Devices, Outbox};
use crate::base::error::Result;
use crate::fault::verdict::Awaited;
use crate::memory::buffer::{Buffer, Scratch};
use crate::p2p::channels::Channels;
use crate::p2p::frame::Frame;
use crate::p2p::transfer::Transfer;
use crate::progress::lane::Progress;
use crate::transport::cuda::ipc::messages::IpcChunk;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::shm::ring_buffer::Next;

#[derive(Default)]
pub(in crate::p2p) struct DevicePair {
    /// By id.
    sends: BTreeMap<u64, Transfer>,
    /// The id of each pulled chunk that has not left. They leave in this order.
    pulls: VecDeque<u64>,
    /// By the id of the offer. One whose message has come whole has an id that no offer has.
    receives: BTreeMap<u64, Transfer>,
    /// The chunks of offers that no receive has matched yet.
    early: BTreeMap<u64, VecDeque<Announced>>,
    /// How many chunks this rank has copied out of the peer's memory.
    copies: u32,
    pub(in crate::p2p) outbox: Outbox,
}

fn sending(send: &mut Transfer) -> (&mut DeviceSend, Buffer<'_>) {
    match send.device.as_deref_mut() {
        Some(DeviceTransfer::Send(device)) => (device, send.data.buffer()),
        _ => unreachable!("a claimed send has chunks"),
    }
}

/// Makes the receive one that takes chunks, if it is on the CPU.
fn receiving(receive: &mut Transfer) -> &mut DeviceReceive {
    // SAFETY: the data lives until the transfer ends, and with a device part that happens in a job.
    let on_host = || unsafe { DeviceReceive::new(receive.data.buffer(), None, false) };
    match &mut **receive.device.get_or_insert_with(|| DeviceTransfer::Receive(on_host()).into()) {
        DeviceTransfer::Receive(device) => device,
        DeviceTransfer::Send(_) => unreachable!("it is a receive"),
    }
}

fn remove_if(
    transfers: &mut BTreeMap<u64, Transfer>,
    is_done: impl Fn(&mut Transfer) -> bool,
) -> impl Iterator<Item = Transfer> {
    let done = transfers.iter_mut().filter_map(|(&id, transfer)| is_done(transfer).then_some(id));
    Vec::from_iter(done).into_iter().filter_map(|id| transfers.remove(&id))
}

impl DevicePair {
    pub(in crate::p2p) fn transfers(&self) -> impl Iterator<Item = &Transfer> + Clone {
        self.sends.values().chain(self.receives.values())
    }

    pub(in crate::p2p) fn into_transfers(self) -> impl Iterator<Item = Transfer> {
        self.sends.into_values().chain(self.receives.into_values())
    }

    pub(in crate::p2p) fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty() && self.outbox.is_empty()
    }

    /// Starts to keep what is announced of an offer from a device.
    pub(in crate::p2p) fn expect(&mut self, id: u64) {
        self.early.insert(id, VecDeque::new());
    }

    /// No receive will take this offer.
    pub(in crate::p2p) fn forget(&mut self, id: u64) {
        self.early.remove(&id);
    }

    /// Has `receive` take the offer.
    pub(in crate::p2p) fn claim(&mut self, id: u64, mut receive: Transfer) {
        let (device, early) = (receiving(&mut receive), self.early.remove(&id));
        (device.is_from_device, device.announced) = (early.is_some(), early.unwrap_or_default());
        self.outbox
            .push_back((Frame::Claim { id, is_on_home: device.is_on_home() }, Scratch::zeroed(0)));
        self.receives.insert(id, receive);
    }

    /// Has a receive on a device take a message that has come whole.
    pub(in crate::p2p) fn upload(&mut self, message: Buffer<'_>, mut receive: Transfer) {
        let (route, len, bytes) = (DeviceRoute::Staged, message.len(), Some(message.to_vec()));
        let chunk = Announced { route, len, is_self_test: false, place: None, bytes };
        receiving(&mut receive).announced.push_back(chunk);
        receive.awaited = Awaited::Device;
        self.receives.insert(!receive.call.sequence(), receive);
    }

    /// A receive of the peer has claimed `send`.
    pub(in crate::p2p) fn start(&mut self, peer: usize, mut send: Transfer, is_on_home: bool) {
        send.device.get_or_insert_with(|| DeviceTransfer::Send(DeviceSend::from_host()).into());
        sending(&mut send).0.claim(peer, is_on_home);
        self.sends.insert(send.call.sequence(), send);
    }

    /// Acts on a frame about chunks. `None` means that it makes no sense.
    pub(in crate::p2p) fn handle(
        &mut self,
        peer: usize,
        frame: Frame,
        payload: Buffer<'_>,
    ) -> Option<()> {
        match frame {
            Frame::Ready { id, len, route, is_self_test } => {
                let place = match route {
                    DeviceRoute::CudaIpc => {
                        Some(IpcChunk::read_from_bytes(&payload.to_vec()).ok()?)
                    }
                    _ => None,
                };
                let chunk =
                    Announced { route, len: len as usize, is_self_test, place, bytes: None };
                let matched = self.receives.get_mut(&id).map(|r| &mut receiving(r).announced);
                // With neither, the offer has been turned down.
                if let Some(announced) = matched.or(self.early.get_mut(&id)) {
                    announced.push_back(chunk);
                }
                Some(())
            }
            Frame::Chunk { id } => receiving(self.receives.get_mut(&id)?).absorb(payload),
            Frame::Pull { id } => {
                sending(self.sends.get_mut(&id)?).0.answer(None).map(|()| self.pulls.push_back(id))
            }
            Frame::Taken { id, number } => sending(self.sends.get_mut(&id)?).0.answer(Some(number)),
            Frame::Verdict { id } => {
                let send = sending(self.sends.get_mut(&id)?).0;
                send.take_verdict(peer, &String::from_utf8_lossy(&payload.to_vec()))
            }
            _ => None,
        }
    }

    /// Advances all messages, and ends those that are done. Nothing new is begun with a lost peer.
    pub(in crate::p2p) fn advance(
        &mut self,
        devices: &Arc<Devices>,
        (peer, is_lost): (usize, bool),
        channels: &mut Channels,
    ) -> Result<Progress> {
        let state = &devices.state;
        let has_sent = !is_lost && self.send_pulled(devices, peer, channels)?;
        let mut progress = if has_sent { Progress::Advanced } else { Progress::Blocked };
        let mut note = |transfer: &mut Transfer, own: Progress| {
            if own == Progress::Advanced {
                transfer.since = Instant::now();
            }
            progress = progress.max(own);
        };
        let Self { sends, receives, copies, outbox, .. } = self;
        for (&id, send) in sends.iter_mut() {
            // The head of a long message from the CPU goes out whole, though its receiver drops it.
            let has_moved_head = send.advance_bulk(true) | send.end_bulk();
            let (device, tensor) = sending(send);
            // SAFETY: the caller gets the tensor back only in a later job.
            let own = unsafe { device.advance(devices, (peer, id), tensor, outbox) };
            note(send, if has_moved_head { Progress::Advanced } else { own });
            if let Some(caller) = send.release_caller(state) {
                state.device_jobs.submit_to_caller(caller);
            }
        }
        for (&id, receive) in receives.iter_mut() {
            let (is_awaited, mut from) =
                (receive.is_awaited(), Sender { devices, rank: peer, id, outbox, copies });
            let own = receiving(receive).advance(&mut from, !is_lost, is_awaited);
            note(receive, own.map_err(|reason| state.roster.system_error(reason))?);
        }
        let is_sent = |send: &mut Transfer| {
            let (has_head, (device, tensor)) = (send.bulk.is_some(), sending(send));
            !has_head && device.is_delivered(tensor.len())
                || is_lost && device.is_taken(tensor.len())
        };
        let sent = remove_if(sends, is_sent).map(|send| (send, None));
        let stored = remove_if(receives, |receive| receiving(receive).is_stored());
        for (transfer, sender) in sent.chain(stored.map(|receive| (receive, Some(peer)))) {
            transfer.succeed(state, sender);
            progress = Progress::Advanced;
        }
        Ok(progress)
    }

    /// Hands all pulled chunks to UCX, or on one host writes a frame of the first. True if it could.
    fn send_pulled(
        &mut self,
        devices: &Devices,
        peer: usize,
        channels: &mut Channels,
    ) -> Result<bool> {
        let (roster, mut has_sent) = (&devices.state.roster, false);
        while let Some(&id) = self.pulls.front() {
            let (send, tensor) = sending(self.sends.get_mut(&id).expect("it has a pulled chunk"));
            if let Some(link) = devices.link(peer) {
                send.start_sending(&link, tensor).map_err(|reason| roster.system_error(reason))?;
                self.pulls.pop_front();
                has_sent = true;
                continue;
            }
            let is_all = send.write_frame(tensor, |rest| {
                let fragment = rest.window(0, channels.fragment(peer));
                has_sent =
                    channels.write(peer, Frame::Chunk { id }, fragment, Next::Unknown)?.is_some();
                Ok(if has_sent { fragment.len() } else { 0 })
            });
            self.pulls.drain(..usize::from(is_all.map_err(|error| roster.own_error(error))?));
            break;
        }
        Ok(has_sent)
    }
}
