//! Two ranks open each other's rings, and pass a slot of known bytes each way.

use std::sync::Arc;

use super::ring::{IpcChannel, RingBuffer};
use super::signal_pad::{FAILED, PASSED, SignalPad, Text, Word};
use crate::memory::stream::{DeviceResult, Stream};
use crate::progress::task::until;
use crate::transport::cuda::channel::{SelfTest, swap_patterns};
use crate::transport::cuda::pattern::TestBuffers;
use crate::transport::cuda::team::CudaTeam;

/// Runs the self-test with `peer` of this host. If nothing is `prepared`, it only tells the peer why.
pub(crate) async fn connect(
    cuda: Arc<CudaTeam>,
    pad: Arc<SignalPad>,
    prepared: DeviceResult<(Arc<RingBuffer>, TestBuffers)>,
    peer: usize,
    stream: Arc<dyn Stream>,
) -> DeviceResult<SelfTest> {
    let label = |local_rank| cuda.roster.label(cuda.rank_of(local_rank));
    let tested = match prepared {
        Ok((ring, buffers)) => test(&cuda, ring, buffers, peer, &stream).await,
        Err(reason) => Err(reason),
    };
    let channel = match tested {
        Ok(channel) => channel,
        Err(reason) => {
            let text = pad.text(peer, pad.me(), Text::Reason);
            text.write(&reason.as_bytes()[..reason.len().min(text.len())]);
            pad.write_remote(peer, Word::SelfTest, FAILED);
            return Ok(Err(format!("on {}, {reason}", label(pad.me()))));
        }
    };
    if let Some(channel) = channel {
        pad.write_remote(peer, Word::SelfTest, PASSED);
        until(|| DeviceResult::Ok(pad.read_local(peer, Word::SelfTest) != 0)).await?;
        if pad.read_local(peer, Word::SelfTest) == PASSED {
            return Ok(Ok(Box::new(channel)));
        }
    }
    let reason = pad.text(pad.me(), peer, Text::Reason).to_vec();
    let reason = String::from_utf8_lossy(&reason);
    Ok(Err(format!("on {}, {}", label(peer), reason.trim_end_matches('\0'))))
}

/// This rank's half of the test. `None` means that the peer has given up.
async fn test(
    cuda: &CudaTeam,
    ring: Arc<RingBuffer>,
    buffers: TestBuffers,
    peer: usize,
    stream: &Arc<dyn Stream>,
) -> DeviceResult<Option<IpcChannel>> {
    let (pad, me) = (ring.endpoint.pad(), ring.endpoint.pad().me());
    let has_given_up = || pad.read_local(peer, Word::SelfTest) == FAILED;
    pad.text(peer, me, Text::Handle).write(&ring.handle);
    pad.write_remote(peer, Word::Hello, 1);
    until(|| DeviceResult::Ok(pad.read_local(peer, Word::Hello) != 0 || has_given_up())).await?;
    if has_given_up() {
        return Ok(None);
    }
    let handle = pad.text(me, peer, Text::Handle).read();
    let mut channel = IpcChannel::open(ring.clone(), peer, handle)?;
    let swapped = swap_patterns(&mut channel, stream, &buffers, cuda.rank_of(peer), &has_given_up);
    let checked = swapped.await?;
    if has_given_up() { Ok(None) } else { checked.map(|()| Some(channel)) }
}
