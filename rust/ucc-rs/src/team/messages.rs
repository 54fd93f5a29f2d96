//! Posting sends and receives.

use std::sync::Arc;

use super::Team;
use crate::call::owner::{Owner, SharedOwner};
use crate::fault::roster::CallName;
use crate::memory::buffer::Buffer;
use crate::memory::stream::DeviceResult;
use crate::p2p::device::DeviceTransfer;
use crate::p2p::transfer::Transfer;
use crate::progress::lane::Mode;
use crate::progress::request::{Completion, Request};

impl Team {
    /// Sends `data` to `peer`. Messages with one peer and tag arrive in the order of posting.
    ///
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub unsafe fn send(
        &self,
        data: Buffer<'_>,
        peer: usize,
        tag: u32,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        let call = |sequence| CallName::Send { sequence, peer, tag };
        // SAFETY: the caller's promise.
        unsafe { self.post_message("send", call, data, owner, mode) }
    }

    /// Receives a message of exactly the size of `data`, from `peer` or from any rank.
    ///
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub unsafe fn recv(
        &self,
        data: Buffer<'_>,
        peer: Option<usize>,
        tag: u32,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        let call = |sequence| CallName::Recv { sequence, peer, tag };
        // SAFETY: the caller's promise.
        unsafe { self.post_message("recv", call, data, owner, mode) }
    }

    unsafe fn post_message(
        &self,
        name: &str,
        call: impl Fn(u64) -> CallName,
        data: Buffer<'_>,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        let (state, lane) = (&self.core.state, &self.core.messages);
        let completion = Arc::<Completion>::default();
        let request = Request::new(lane.clone(), completion.clone());
        if let Err(error) = self.admit(name) {
            completion.end(owner, Err(error));
            return request;
        }
        // SAFETY: the caller's promise.
        let (owner, device) = match unsafe { self.prepare_message(call(0), data, owner) } {
            (owner, Ok(device)) => (owner, device),
            (owner, Err(reason)) => {
                completion.end(owner, Err(state.roster.system_error(reason).at(name)));
                return request;
            }
        };
        let is_lost = |peer| state.monitor.lost_ranks().contains(&peer);
        let may_return = device.is_some() && !call(0).peer().is_some_and(is_lost);
        let timeout = *self.timeout.lock();
        let end_call = lane.post(mode, |driver| {
            let call = call(driver.posted + 1);
            // SAFETY: the caller's promise.
            let mut transfer = unsafe { Transfer::new(call, data, timeout, owner, completion) };
            transfer.device = device;
            let end_call = may_return.then(|| transfer.release_caller(state)).flatten();
            driver.push(transfer);
            end_call
        });
        end_call.into_iter().for_each(|end_call| end_call());
        request
    }

    /// Does this thread's part for a message on a device, unless the lane is sure to fail it.
    unsafe fn prepare_message(
        &self,
        call: CallName,
        data: Buffer<'_>,
        mut owner: Box<dyn Owner>,
    ) -> (Box<dyn Owner>, DeviceResult<Option<Box<DeviceTransfer>>>) {
        let is_member = call.peer().is_none_or(|peer| peer < self.core.state.roster.size());
        let stream = owner.stream().filter(|_| is_member && !data.is_empty());
        let with_devices = |stream| Some((stream, self.core.messages.lock().devices()?));
        let Some((stream, devices)) = stream.and_then(with_devices) else {
            return (owner, Ok(None));
        };
        let prepared = if let CallName::Send { peer, .. } = call {
            devices.prepare_send(stream, data, peer, &mut *owner)
        } else {
            let shared = SharedOwner::new(owner);
            owner = Box::new(shared.clone());
            // SAFETY: the promise of `post_message`'s caller.
            unsafe { devices.prepare_receive(stream, data, shared) }
        };
        (owner, prepared.map(|device| Some(Box::new(device))))
    }
}
