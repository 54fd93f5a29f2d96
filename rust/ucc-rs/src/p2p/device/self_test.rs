//! The receiver's side of a self-test: it fetches a chunk of known bytes by the route in question,
//! and tells the sender what it found.

use std::sync::Arc;

use super::Pending;
use super::receive::{Announced, Sender, Target};
use crate::memory::buffer::Scratch;
use crate::memory::stream::DeviceResult;
use crate::p2p::frame::Frame;
use crate::progress::lane::Progress;
use crate::transport::cuda::fence::Fence;
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pattern::TestBuffers;
use crate::transport::cuda::report::DeviceRoute;

/// An inner error is a reason for staging, and does not fail the team.
enum Stage {
    Preparing(Pending<DeviceResult<TestBuffers>>),
    /// With whether the chunk has been requested.
    Fetching(TestBuffers, Box<Target>, bool),
    ReadingBack(TestBuffers, Pending<Fence>),
    Comparing(Pending<DeviceResult>),
}

pub(super) struct SelfTest {
    stream: Arc<MessageStream>,
    chunk: Announced,
    stage: Stage,
}

impl SelfTest {
    pub(super) fn start(from: &Sender<'_>, stream: &Arc<MessageStream>, chunk: Announced) -> Self {
        let (on, Announced { route, len, place, .. }) = (stream.clone(), &chunk);
        let (route, len, place, peer) = (*route, *len, *place, from.devices.local_rank(from.rank));
        let prepared = from.devices.submit(move |devices| {
            let prepare = || {
                devices.routes.allow(route, &on)?;
                match (place, peer) {
                    (Some(place), Some(peer)) => devices.ipc.open(&on, peer, &place).map(drop)?,
                    _ => on.allocate_slots(route)?,
                }
                TestBuffers::new(&devices.state.cuda, &**on.stream(), len.min(route.chunk_bytes()))
            };
            Ok(prepare())
        });
        Self { stream: stream.clone(), chunk, stage: Stage::Preparing(prepared) }
    }

    /// `None` once the verdict is out. The chunk is fetched only while the sender `is_present`.
    pub(super) fn advance(
        &mut self,
        from: &mut Sender<'_>,
        is_present: bool,
    ) -> DeviceResult<Option<Progress>> {
        let (route, peer, stream) = (self.chunk.route, from.rank, self.stream.clone());
        self.stage = match &mut self.stage {
            Stage::Preparing(prepared) => match prepared.get() {
                None => return Ok(Some(Progress::Blocked)),
                Some(Err(reason)) => return Ok(conclude(from, Err(reason.clone()))),
                Some(Ok(buffers)) => {
                    let target = Target::new(buffers.device.clone(), Some(stream), true);
                    Stage::Fetching(buffers.clone(), Box::new(target), false)
                }
            },
            Stage::Fetching(_, target, is_requested @ false) if is_present => {
                let progress = target.request(from, &self.chunk, false)?;
                *is_requested = progress == Progress::Advanced;
                return Ok(Some(progress));
            }
            Stage::Fetching(buffers, target, _) => {
                target.collect(from.devices);
                if !target.is_full() {
                    return Ok(Some(Progress::Blocked));
                }
                let to_read = buffers.clone();
                let read_back = move |_: &_| {
                    to_read.read_back(&**stream.stream()).and_then(|()| stream.fence())
                };
                Stage::ReadingBack(buffers.clone(), from.devices.submit(read_back))
            }
            Stage::ReadingBack(buffers, fence) if fence.get().is_some_and(Fence::is_passed) => {
                let buffers = buffers.clone();
                Stage::Comparing(from.devices.submit(move |_| Ok(buffers.check(peer, route))))
            }
            Stage::ReadingBack(..) => return Ok(Some(Progress::Polling)),
            Stage::Comparing(checked) => {
                let Some(checked) = checked.get() else { return Ok(Some(Progress::Blocked)) };
                return Ok(conclude(from, checked.clone().map(|()| route)));
            }
        };
        Ok(Some(Progress::Advanced))
    }
}

fn conclude(from: &mut Sender<'_>, found: DeviceResult<DeviceRoute>) -> Option<Progress> {
    let found = found.map_err(|reason| from.devices.routes.own(reason));
    from.devices.routes.record(from.rank, found.as_ref().copied().map_err(String::as_str), false);
    from.outbox.push_back((
        Frame::Verdict { id: from.id },
        Scratch::new(found.err().unwrap_or_default().into_bytes()),
    ));
    None
}
