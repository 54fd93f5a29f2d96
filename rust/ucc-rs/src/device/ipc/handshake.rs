//! Two ranks open each other's rings, and pass a chunk of known bytes each way.

use std::sync::Arc;

use super::ledger::{FAILED, Ledger, PASSED, Text, Word};
use super::{IpcPipe, Ring};
use crate::device::pipes::Verdict;
use crate::device::{Done, Stream, pattern};
use crate::progress::until;
use crate::team::Health;

/// Runs the self-test with the neighbour `peer`. Without a `ring`, it only tells the peer why.
pub(in crate::device) async fn connect(
    health: Arc<Health>,
    ledger: Ledger,
    ring: Done<Arc<Ring>>,
    peer: usize,
    stream: Arc<dyn Stream>,
) -> Done<Verdict> {
    let label = |place: usize| {
        health.roster.label(health.contacts.hosts.neighbours(health.roster.rank)[place])
    };
    let tested = match ring {
        Ok(ring) => test(&ledger, ring, peer, &stream).await,
        Err(reason) => Err(reason),
    };
    let pipe = match tested {
        Ok(pipe) => pipe,
        Err(reason) => {
            let text = ledger.text(peer, ledger.me(), Text::Reason);
            text.write(&reason.as_bytes()[..reason.len().min(text.len())]);
            ledger.tell(peer, Word::Verdict, FAILED);
            return Ok(Err(format!("on {}, {reason}", label(ledger.me()))));
        }
    };
    if let Some(pipe) = pipe {
        ledger.tell(peer, Word::Verdict, PASSED);
        until(|| Done::Ok(ledger.heard(peer, Word::Verdict) != 0)).await?;
        if ledger.heard(peer, Word::Verdict) == PASSED {
            return Ok(Ok(Box::new(pipe)));
        }
    }
    let reason = ledger.text(ledger.me(), peer, Text::Reason).to_vec();
    let reason = String::from_utf8_lossy(&reason);
    Ok(Err(format!("on {}, {}", label(peer), reason.trim_end_matches('\0'))))
}

/// This rank's half of the test. `None` means that the peer has given up.
async fn test(
    ledger: &Ledger,
    ring: Arc<Ring>,
    peer: usize,
    stream: &Arc<dyn Stream>,
) -> Done<Option<IpcPipe>> {
    let me = ledger.me();
    let has_given_up = || ledger.heard(peer, Word::Verdict) == FAILED;
    ledger.text(peer, me, Text::Handle).write(&ring.handle);
    ledger.tell(peer, Word::Hello, 1);
    until(|| Done::Ok(ledger.heard(peer, Word::Hello) != 0 || has_given_up())).await?;
    if has_given_up() {
        return Ok(None);
    }
    let peer_ring = ring.holdings.import(peer, ledger.text(me, peer, Text::Handle).read())?;
    let peer_page = ring.holdings.register(peer)?;

    let probe = |rank| ring.page + Ledger::offset(rank, Text::Probe as usize) as u64;
    let (source, target, sent) = (probe(me), probe(peer), pattern(me));
    ledger.text(me, me, Text::Probe).write(&sent);
    let mut pipe = IpcPipe { ring, peer, peer_ring, peer_page, sent: 0, received: 0 };
    pipe.send_from(stream, source, sent.len())?;
    until(|| Done::Ok(has_given_up() || pipe.receive_at(stream, target, sent.len())?)).await?;
    // The acknowledgement follows the copy, and so shows that it is done.
    until(|| Done::Ok(has_given_up() || ledger.told(peer, Word::Freed) != 0)).await?;
    if has_given_up() {
        Ok(None)
    } else if ledger.text(me, peer, Text::Probe).read() == pattern(peer) {
        Ok(Some(pipe))
    } else {
        Err("the self-test of CUDA IPC received wrong bytes".to_owned())
    }
}
