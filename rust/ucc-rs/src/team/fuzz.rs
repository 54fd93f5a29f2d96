//! Damaged packets and control messages. See [`crate::fuzz`].

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::base::error::{Error, ErrorKind};
use crate::base::host_map::HostMap;
use crate::fault::control::{
    Connections, ControlMessage, Departure, LossReason, PendingCall, Purpose, Status,
};
use crate::fault::detector::FaultEvent;
use crate::fault::roster::{Identity, Roster};
use crate::fault::verdict::{Awaited, Wait};
use crate::fuzz::{damage, run};
use crate::transport::control::{ControlChannel, Delivery, TeamMessage};
use crate::transport::local::connection::Packet;
use crate::transport::team::TeamState;

const SIZE: usize = 4;

fn identity(rank: usize) -> Identity {
    Identity { global_rank: rank, host: "n07".to_owned(), pid: 5120 }
}

/// Rank 0 of a team on two hosts, whose control messages go nowhere.
pub(crate) fn unconnected_team() -> TeamState {
    let members = (0..SIZE).map(identity).collect();
    let roster = Roster { rank: 0, name: "dp".to_owned().into(), members };
    let hosts = Arc::new(HostMap::new([0, 0, 1, 1]));
    let (members, sockets) = ([(0, 0); SIZE].into(), vec![None; SIZE]);
    let control = ControlChannel { rank: 0, hosts, members, sockets, ucx: None };
    super::bootstrap::state(roster, control, Weak::new(), Duration::MAX).unwrap()
}

fn any_packet(rng: &mut Rng) -> Packet {
    let cause = Error::new(ErrorKind::PeerLost, "lost");
    let (is_formed, finished) = (rng.bool(), rng.u64(..4));
    let departure = Departure { is_formed, finished, cause: rng.bool().then(|| cause.clone()) };
    let left = LossReason::Left(departure.clone());
    let reason =
        rng.choice([LossReason::Died, left, LossReason::Unreachable("no".into())]).unwrap();
    let waiting_in = Some(PendingCall { call: "recv".into(), peer: Some(rng.usize(..SIZE)) });
    let status =
        Status { posted: rng.u64(..4), waiting_in, has_stack: rng.bool(), ..Status::default() };
    let connections = Connections { present: vec![rng.usize(..SIZE)], has_seen_exit: rng.bool() };
    let messages = [
        ControlMessage::Subscribe,
        ControlMessage::LeaveAck,
        ControlMessage::StatusQuery(Purpose::Timeout),
        ControlMessage::Stack("stack".into()),
        ControlMessage::Leave(departure),
        ControlMessage::OtherTeamFailed(cause),
        ControlMessage::RelayedFault { rank: rng.usize(..SIZE), reason },
        ControlMessage::Status(status, connections),
    ];
    let message = match rng.u8(..10) {
        0 => return Packet::Hello { caller: rng.u128(..), token: rng.u128(..) },
        1 => rng.choice([TeamMessage::Segment, TeamMessage::Mapped]).unwrap(),
        _ => TeamMessage::Fault(rng.choice(messages).unwrap()),
    };
    Packet::Team { team_id: 0, from: rng.usize(..SIZE), message: message.encode() }
}

#[test]
fn whatever_control_messages_come_a_blocked_call_ends() {
    run(|rng| {
        let monitor = unconnected_team().monitor;
        let awaited = [Awaited::Collective(2), Awaited::Peer(Some(1)), Awaited::Peer(None)];
        let (on, since) = (rng.choice(awaited).unwrap(), Instant::now());
        let wait = Wait { on, since, timeout: Duration::ZERO };
        assert_eq!(monitor.check([wait], &[], since), Ok(()));
        for _ in 0..rng.usize(..30) {
            let packet = postcard::to_stdvec(&any_packet(rng)).unwrap();
            if let Ok(Packet::Team { from, message, .. }) =
                postcard::from_bytes(&damage(rng, packet))
                && let Ok(message) = postcard::from_bytes(&message)
            {
                monitor.receive(Delivery::Message(from, message));
            }
        }
        monitor.handle(FaultEvent::ConnectionLost(2, "reset".into()));
        monitor.with(|detector, now| {
            let mut later = (1..100).map(|step| now + step * Duration::from_millis(100));
            let lost = detector.lost_ranks(now + Duration::from_secs(1));
            assert!(lost.iter().all(|&rank| rank < SIZE));
            assert!(later.any(|now| detector.verdict([wait].into_iter(), &lost, now).is_some()));
            !lost.is_empty()
        })
    });
}
