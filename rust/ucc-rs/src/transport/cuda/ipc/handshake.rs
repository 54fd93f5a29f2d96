//! Two ranks open each other's rings, and pass a chunk of known bytes each way.

use std::sync::Arc;

use super::signal_pad::{FAILED, PASSED, SignalPad, Text, Word};
use super::{IpcChannel, RingBuffer};
use crate::memory::stream::{DeviceResult, Stream};
use crate::progress::task::until;
use crate::transport::cuda::channel::SelfTest;
use crate::transport::cuda::pattern;
use crate::transport::cuda::team::CudaTeam;

/// Runs the self-test with `peer` of this host. Without a `ring`, it only tells the peer why.
pub(crate) async fn connect(
    cuda: Arc<CudaTeam>,
    pad: SignalPad,
    ring: DeviceResult<Arc<RingBuffer>>,
    peer: usize,
    stream: Arc<dyn Stream>,
) -> DeviceResult<SelfTest> {
    let label = |local_rank| cuda.roster.label(cuda.rank_of(local_rank));
    let tested = match ring {
        Ok(ring) => test(&pad, ring, peer, &stream).await,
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
    pad: &SignalPad,
    ring: Arc<RingBuffer>,
    peer: usize,
    stream: &Arc<dyn Stream>,
) -> DeviceResult<Option<IpcChannel>> {
    let me = pad.me();
    let has_given_up = || pad.read_local(peer, Word::SelfTest) == FAILED;
    pad.text(peer, me, Text::Handle).write(&ring.handle);
    pad.write_remote(peer, Word::Hello, 1);
    until(|| DeviceResult::Ok(pad.read_local(peer, Word::Hello) != 0 || has_given_up())).await?;
    if has_given_up() {
        return Ok(None);
    }
    let peer_ring = ring.resources.import(peer, pad.text(me, peer, Text::Handle).read())?;
    let peer_page = ring.resources.register(peer)?;

    let probe = |rank| ring.page + SignalPad::offset(rank, Text::Probe as usize) as u64;
    let (source, target, sent) = (probe(me), probe(peer), pattern(me));
    pad.text(me, me, Text::Probe).write(&sent);
    let mut channel = IpcChannel { ring, peer, peer_ring, peer_page, sent: 0, received: 0 };
    // SAFETY: both probes lie in this rank's page, which is registered until its streams drain.
    unsafe {
        channel.send_from(stream, source, sent.len())?;
        let mut receive = || channel.receive_at(stream, target, sent.len());
        until(|| DeviceResult::Ok(has_given_up() || receive()?)).await?;
    }
    // The acknowledgement follows the copy, and so shows that it is done.
    until(|| DeviceResult::Ok(has_given_up() || pad.read_remote(peer, Word::Freed) != 0)).await?;
    if has_given_up() {
        Ok(None)
    } else if pad.text(me, peer, Text::Probe).read::<[u8; 256]>() == pattern(peer) {
        Ok(Some(channel))
    } else {
        Err("the self-test of CUDA IPC received wrong bytes".to_owned())
    }
}
