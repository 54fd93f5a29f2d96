//! One detector, and the moment at which each of its timers fires. Times are in milliseconds.
//!
//! The expected moments are those of `docs/errors.md`, and not the constants of `timing.rs`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rosters;
use crate::base::error::{Error, ErrorKind};
use crate::base::host_map::HostMap;
use crate::fault::control::{
    Connections, ControlMessage, Departure, LossReason, PendingCall, Purpose, Status,
};
use crate::fault::detector::{Detector, FaultEvent};
use crate::fault::verdict::{Awaited, Wait};

const TIMEOUT: u64 = 100_000;

struct Rank {
    detector: Detector,
    epoch: Instant,
}

impl Rank {
    fn new(rank: usize, hosts: &[usize]) -> Self {
        let roster = rosters(&Vec::from_iter(0..hosts.len())).swap_remove(rank);
        let hosts = Arc::new(HostMap::new(hosts.iter().copied()));
        let uses_network = hosts.count() > 1;
        let mut rank =
            Self { detector: Detector::new(roster, hosts, uses_network), epoch: Instant::now() };
        rank.handle(0, FaultEvent::Bootstrapped);
        rank.detector.take_messages();
        rank
    }

    fn at(&self, time: u64) -> Instant {
        self.epoch + Duration::from_millis(time)
    }

    fn handle(&mut self, time: u64, event: FaultEvent) {
        self.detector.handle(event, self.at(time));
    }

    fn receive(&mut self, time: u64, from: usize, message: ControlMessage) {
        self.handle(time, FaultEvent::Received(from, message));
    }

    fn answer(&mut self, time: u64, from: usize, waiting_in: Option<&str>) {
        let waiting_in = waiting_in.map(|call| PendingCall { call: call.to_owned(), peer: None });
        let status = Status { waiting_in, ..Status::default() };
        self.receive(time, from, ControlMessage::Status(status, Connections::default()));
    }

    /// The verdict on a call that has been blocked since time 0, without hosts and pids.
    fn verdict(&mut self, time: u64, on: Awaited) -> Option<String> {
        let (now, timeout) = (self.at(time), Duration::from_millis(TIMEOUT));
        let lost = self.detector.lost_ranks(now);
        let wait = Wait { on, since: self.epoch, timeout };
        let error = self.detector.verdict([wait].into_iter(), &lost, now)?;
        Some(error.to_string().replace(" (host n07, pid 5120)", ""))
    }

    #[track_caller]
    fn first_fails_at(&mut self, time: u64, on: Awaited, words: &str) {
        assert_eq!(self.verdict(time - 1, on), None);
        let error = self.verdict(time, on).expect("the call goes on");
        assert!(error.contains(words), "{error}");
    }

    fn queried(&mut self) -> Vec<usize> {
        let messages = self.detector.take_messages().into_iter();
        let queries = messages.filter(|(_, m)| matches!(m, ControlMessage::StatusQuery(_)));
        queries.map(|(rank, _)| rank).collect()
    }
}

const FIRST_CALL: Awaited = Awaited::Collective(1);

fn leave(finished: u64) -> ControlMessage {
    ControlMessage::Leave(Departure { is_formed: true, finished, cause: None })
}

fn failure_elsewhere() -> ControlMessage {
    ControlMessage::OtherTeamFailed(Error::new(ErrorKind::PeerLost, "rank 9 died."))
}

fn connection_lost(rank: usize) -> FaultEvent {
    FaultEvent::ConnectionLost(rank, "reset".to_owned())
}

#[test]
fn a_closed_socket_counts_at_once() {
    let mut rank = Rank::new(0, &[0, 0]);
    assert_eq!(rank.verdict(5, FIRST_CALL), None);
    rank.handle(5, FaultEvent::SocketClosed(1));
    assert!(rank.verdict(5, FIRST_CALL).unwrap().starts_with("rank 1 died: it crashed"));
}

#[test]
fn indirect_evidence_counts_after_300_ms_unless_the_rank_turns_out_to_have_finished() {
    let relayed = ControlMessage::RelayedFault { rank: 2, reason: LossReason::Died };
    for (event, lost, words) in [
        (FaultEvent::HungUp(1), 1, "rank 1 died: it crashed"),
        (connection_lost(2), 2, "rank 2 died, or the network to it failed (UCX: reset)"),
        (FaultEvent::Received(3, relayed), 2, "rank 2 died: it crashed"),
    ] {
        let [mut failing, mut spared] = [(); 2].map(|()| Rank::new(0, &[0, 0, 1, 2]));
        failing.handle(10, event.clone());
        failing.first_fails_at(310, FIRST_CALL, words);
        spared.handle(10, event);
        spared.receive(309, lost, leave(1));
        assert_eq!(spared.verdict(TIMEOUT - 1, FIRST_CALL), None);
    }
}

#[test]
fn a_message_to_a_rank_that_could_leave_silently_outlasts_a_fault_by_one_second() {
    let mut rank = Rank::new(0, &[0, 0, 1, 1]);
    rank.handle(0, FaultEvent::SocketClosed(1));
    rank.receive(0, 2, ControlMessage::Subscribe);
    rank.first_fails_at(1000, Awaited::Peer(Some(3)), "rank 1 died");
    assert_eq!(rank.verdict(TIMEOUT - 1, Awaited::Peer(Some(2))), None);
}

#[test]
fn an_error_of_libucc_stands_after_1500_ms_unless_a_lost_rank_explains_it() {
    let error = Error::new(ErrorKind::System, "libucc could not");
    let on = Awaited::DeferredError(1, &error);
    Rank::new(0, &[0, 1]).first_fails_at(1500, on, "libucc could not");
    let mut rank = Rank::new(0, &[0, 1]);
    rank.handle(1000, connection_lost(1));
    rank.first_fails_at(1300, on, "rank 1 died");
}

#[test]
fn a_timeout_gives_the_ranks_500_ms_to_answer_and_no_longer_than_they_need() {
    let [mut with_silent, mut all_answer] = [(); 2].map(|()| Rank::new(0, &[0, 0, 1]));
    for rank in [&mut with_silent, &mut all_answer] {
        assert_eq!((rank.verdict(TIMEOUT - 1, FIRST_CALL), rank.queried()), (None, vec![]));
        assert_eq!((rank.verdict(TIMEOUT, FIRST_CALL), rank.queried()), (None, vec![1, 2]));
        rank.answer(TIMEOUT + 1, 1, None);
    }
    with_silent.first_fails_at(TIMEOUT + 500, FIRST_CALL, "Missing: rank 2 does not answer");
    all_answer.answer(TIMEOUT + 2, 2, None);
    let error = all_answer.verdict(TIMEOUT + 2, FIRST_CALL).unwrap();
    assert!(error.contains("Missing: rank 1 is late") && error.contains("rank 2 is late"));
}

#[test]
fn a_rank_that_waits_on_another_group_gets_1500_ms_to_report_the_cause() {
    let [mut unreported, mut reported] = [(); 2].map(|()| Rank::new(0, &[0, 0]));
    for rank in [&mut unreported, &mut reported] {
        rank.verdict(TIMEOUT, FIRST_CALL);
        rank.answer(TIMEOUT + 1, 1, Some("recv #1"));
    }
    unreported.first_fails_at(TIMEOUT + 1500, FIRST_CALL, "rank 1 is itself waiting in recv #1");
    reported.receive(TIMEOUT + 700, 1, failure_elsewhere());
    let error = reported.verdict(TIMEOUT + 700, FIRST_CALL).unwrap();
    assert!(error.ends_with("On another group, rank 1 got: rank 9 died."), "{error}");
}

#[test]
fn hosts_beyond_the_fourth_wait_two_seconds_before_they_ask() {
    for (host, delay) in [(3, 0), (4, 2000)] {
        let mut rank = Rank::new(host, &[0, 1, 2, 3, 4]);
        rank.verdict(TIMEOUT + delay - 1, FIRST_CALL);
        assert_eq!(rank.queried().len(), 0);
        rank.verdict(TIMEOUT + delay, FIRST_CALL);
        assert_eq!(rank.queried().len(), 4);
    }
}

#[test]
fn a_rank_that_was_stopped_during_its_own_query_asks_again() {
    let mut rank = Rank::new(0, &[0, 0]);
    rank.verdict(TIMEOUT, FIRST_CALL);
    rank.queried();
    assert_eq!((rank.verdict(TIMEOUT + 2000, FIRST_CALL), rank.queried()), (None, vec![1]));
}

#[test]
fn a_failure_on_another_group_explains_an_exit_for_60_seconds() {
    let mut rank = Rank::new(0, &[0, 0]);
    rank.receive(0, 1, failure_elsewhere());
    rank.receive(1, 1, leave(0));
    let reported = "rank 9 died. (Reported by rank 1 before it left.)";
    assert_eq!(rank.verdict(59_999, FIRST_CALL).unwrap(), reported);
    assert!(rank.verdict(60_000, FIRST_CALL).unwrap().starts_with("rank 1 exited or destroyed"));
}

#[test]
fn a_declined_send_waits_200_ms_for_a_better_cause() {
    let mut rank = Rank::new(0, &[0, 0]);
    let declined = |rank: &Rank, time| rank.detector.declined(1, rank.epoch, rank.at(time));
    assert!(declined(&rank, 199).unwrap().is_none());
    assert!(declined(&rank, 200).unwrap().unwrap().to_string().contains("without receiving it"));
    rank.receive(100, 1, failure_elsewhere());
    assert!(declined(&rank, 100).unwrap_err().to_string().starts_with("rank 9 died."));
}

#[test]
fn a_leaving_rank_waits_up_to_one_second_for_other_hosts_to_confirm() {
    let mut rank = Rank::new(0, &[0, 0, 1, 2]);
    rank.detector.leave(None, rank.epoch);
    let linger = |rank: &Rank, time| rank.detector.time_to_linger(rank.at(time));
    rank.receive(1, 2, ControlMessage::LeaveAck);
    assert_eq!(linger(&rank, 400), Some(Duration::from_millis(600)));
    assert_eq!(linger(&rank, 1000), None);
    rank.receive(400, 3, ControlMessage::LeaveAck);
    assert_eq!(linger(&rank, 400), None);
}

#[test]
fn a_timeout_waits_for_the_late_ranks_stack_but_at_most_1200_ms() {
    for stack_comes in [Some(30), None] {
        let mut rank = Rank::new(0, &[0, 0]);
        assert_eq!(rank.verdict(TIMEOUT, FIRST_CALL), None);
        let status = Status { has_stack: true, ..Status::default() };
        rank.receive(TIMEOUT, 1, ControlMessage::Status(status, Connections::default()));
        assert_eq!(rank.verdict(TIMEOUT, FIRST_CALL), None);
        let last = rank.detector.take_messages().pop();
        assert!(matches!(last, Some((1, ControlMessage::StackQuery(Purpose::Timeout)))));
        let at = TIMEOUT + stack_comes.unwrap_or(1200);
        assert_eq!(rank.verdict(at - 1, FIRST_CALL), None);
        stack_comes.inspect(|_| rank.receive(at, 1, ControlMessage::Stack(String::new())));
        assert!(rank.verdict(at, FIRST_CALL).unwrap().contains("rank 1 is late"));
    }
}

#[test]
fn surveys_neither_lend_a_timeout_their_old_answers_nor_put_it_off() {
    let mut rank = Rank::new(0, &[0, 0]);
    assert!(rank.detector.survey(Purpose::Inspection, rank.at(TIMEOUT - 100)));
    rank.answer(TIMEOUT - 99, 1, None);
    assert_eq!(rank.verdict(TIMEOUT, FIRST_CALL), None);
    for purpose in [Purpose::Inspection, Purpose::Stall] {
        assert!(!rank.detector.survey(purpose, rank.at(TIMEOUT + 400)));
    }
    rank.first_fails_at(TIMEOUT + 500, FIRST_CALL, "rank 1 does not answer");
}
