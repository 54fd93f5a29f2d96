//! Damaged packets, control messages and store entries. See [`crate::fuzz`].

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::bootstrap::cores::Cores;
use super::bootstrap::engine_choice::EngineConfig;
use super::bootstrap::rendezvous::{Rendezvous, Store};
use super::{Team, TeamSpec};
use crate::base::error::{Error, ErrorKind};
use crate::base::host_map::HostMap;
use crate::base::settings::Engine;
use crate::context::ContextGuard;
use crate::fault::control::{Connections, ControlMessage, Departure, LossReason, Status};
use crate::fault::detector::FaultEvent;
use crate::fault::roster::{Identity, Roster};
use crate::fault::verdict::{Awaited, Wait};
use crate::fuzz::{damage, run};
use crate::progress::lane::PendingCall;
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
    let (members, sockets) = (vec![(0, 0); SIZE], vec![None; SIZE]);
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
    let status = Status { posted: rng.u64(..4), last_call: None, waiting_in };
    let connections = Connections { present: vec![rng.usize(..SIZE)], has_seen_exit: rng.bool() };
    let messages = [
        ControlMessage::Subscribe,
        ControlMessage::LeaveAck,
        ControlMessage::StatusQuery,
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

/// Damages some of what it returns. Each entry is also appended in the name of the other ranks.
struct FaultyStore {
    keys: RefCell<HashMap<String, Vec<u8>>>,
    rng: RefCell<Rng>,
    size: usize,
}

impl FaultyStore {
    fn with_spec(rng: &mut Rng, size: usize) -> (Self, TeamSpec) {
        let spec = TeamSpec {
            name: "dp".to_owned(),
            rank: 0,
            size,
            global_ranks: Vec::new(),
            timeout: Duration::ZERO,
            engine: Some(Engine::Native),
            deterministic: None,
        };
        (Self { keys: RefCell::default(), rng: rng.fork().into(), size }, spec)
    }
}

impl Store for FaultyStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.keys.borrow_mut().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        let mut keys = self.keys.borrow_mut();
        let list = keys.entry(key.to_owned()).or_default();
        list.extend(value);
        for rank in 1..self.size {
            // An entry begins with the version's length, the version and the rank.
            let rank_at = list.len() + 1 + usize::from(value[0]);
            list.extend(value);
            list[rank_at] = rank as u8;
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let value = self.keys.borrow().get(key).cloned();
        Ok(value.map(|value| damage(&mut self.rng.borrow_mut(), value)))
    }
}

#[test]
fn a_list_from_the_store_gives_a_value_for_each_rank_or_an_error() {
    let cores = Cores::mine();
    run(|rng| {
        let (store, spec) = FaultyStore::with_spec(rng, SIZE);
        let info = (
            identity(0),
            cores.clone(),
            EngineConfig { engine: Engine::Auto, is_deterministic: true },
        );
        let Ok(infos) = Rendezvous::open(&store, &spec).unwrap().all_gather(&info) else {
            return false;
        };
        assert_eq!(infos.len(), SIZE);
        let members = infos.iter().map(|info| info.0.clone()).collect();
        let roster = Roster { rank: 0, name: String::new().into(), members };
        roster.label_all(&[0, 1, 2, 3]);
        Cores::wait_policy(&Vec::from_iter(infos.iter().map(|info| &info.1)), SIZE);
        EngineConfig::common(&roster, &Vec::from_iter(infos.iter().map(|info| info.2))).is_ok()
    });
}

/// One rank, because a damaged address must not make a test connect to anything.
#[test]
fn damaged_store_entries_form_a_team_or_give_an_error() {
    let context = ContextGuard::start();
    run(|rng| {
        let (store, spec) = FaultyStore::with_spec(rng, 1);
        let formed = Team::form_in(context.clone(), &spec, &store);
        formed.inspect_err(|error| assert!(error.to_string().starts_with("forming group"))).is_ok()
    });
}
