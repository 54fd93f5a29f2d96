//! Damaged frames. See [`crate::fuzz`].

use std::sync::Arc;
use std::time::Duration;

use super::frame::Frame;
use super::matching::Matching;
use super::transfer::Transfer;
use crate::call::owner::NoOwner;
use crate::fault::roster::CallName;
use crate::fuzz::{damage_array, run};
use crate::memory::buffer::Scratch;
use crate::team::fuzz::unconnected_team;
use crate::transport::cuda::report::DeviceRoute;

const PEER: usize = 1;
const MESSAGE: usize = 8;

#[test]
fn frames_write_only_into_posted_receives() {
    run(|rng| {
        let (state, mut matching) = (Arc::new(unconnected_team()), Matching::default());
        let (memory, payload) = (Scratch::zeroed(3 * MESSAGE), Scratch::new(vec![1; 3 * MESSAGE]));
        let transfer = |call| {
            let data = memory.buffer().part(MESSAGE, MESSAGE);
            // SAFETY: nothing polls the transfers once `memory` is dropped.
            unsafe {
                Transfer::new(call, data, Duration::MAX, Box::new(NoOwner(None)), Arc::default())
            }
        };
        let mut all_made_sense = true;
        for sequence in 0..rng.u64(..16) {
            let (tag, id) = (rng.u32(..2), rng.u64(..2));
            if rng.bool() {
                let call = CallName::Recv { sequence, peer: rng.bool().then_some(PEER), tag };
                matching.post_receive(transfer(call), &state);
            } else {
                let call = CallName::Send { sequence, peer: PEER, tag };
                matching.pair(PEER).offered.insert(id, transfer(call));
            }
            let frames = [
                Frame::Eager { tag },
                Frame::Offer { tag, id, len: MESSAGE as u64 },
                Frame::SharedOffer { tag, id, len: MESSAGE as u64 },
                Frame::Copied { id },
                Frame::Accept { id },
                Frame::Discard { id },
                Frame::Decline { id },
                Frame::Data,
                Frame::DeviceOffer { tag, id, len: MESSAGE as u64 },
                Frame::BulkOffer { tag, id, len: MESSAGE as u64, has_head: tag == 0 },
                Frame::Claim { id, is_on_home: tag == 0 },
                Frame::Ready {
                    id,
                    len: MESSAGE as u64,
                    route: DeviceRoute::Staged,
                    is_self_test: tag == 0,
                },
                Frame::Pull { id },
                Frame::Chunk { id },
                Frame::Taken { id, number: tag },
                Frame::Verdict { id },
                Frame::Credit { bytes: id },
            ];
            let header = rng.choice(frames).unwrap().to_bytes();
            let frame = Frame::from_bytes(damage_array(rng, header));
            let payload = payload.buffer().part(0, rng.usize(..=6) * MESSAGE / 2);
            all_made_sense &=
                frame.and_then(|f| matching.handle(PEER, f, payload, &state)).is_some();
        }
        matching.stop_receiving(&state);
        let bytes = memory.buffer().to_vec();
        assert!(bytes[..MESSAGE].iter().chain(&bytes[2 * MESSAGE..]).all(|&byte| byte == 0));
        all_made_sense
    });
}
