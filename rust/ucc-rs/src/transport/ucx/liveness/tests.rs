//! Real sockets on loopback, and a clock that the test moves.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use super::address::ports;
use super::watch::{REPORT_TIME, RETRY_DELAY, RETRY_TIME};
use super::*;

const PEER: ProcessId = 7;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

struct Process {
    liveness: Liveness,
    now: Instant,
    findings: Vec<(ProcessId, Finding)>,
}

impl Process {
    fn new() -> Self {
        let reactor = Arc::new(Reactor::new().unwrap());
        let liveness = Liveness::new(reactor, LivenessBudget { tcp_peers: 0 }, 1);
        Self { liveness, now: Instant::now(), findings: Vec::new() }
    }

    fn address(&self) -> Address {
        Address { ips: vec![LOOPBACK], ..self.liveness.address().unwrap() }
    }

    /// Handles sockets until none has been ready for a moment.
    fn serve(&mut self) {
        let (reactor, mut events) = (self.liveness.reactor.clone(), Vec::with_capacity(8));
        while let keys @ [_, ..] =
            &*Vec::from_iter(reactor.wait(Duration::from_millis(10), &mut events))
        {
            self.findings.extend(keys.iter().filter_map(|&key| self.liveness.serve(key, self.now)));
        }
    }

    /// Lets a suspicion run its course. `other_side` acts once the connection is made again.
    fn settle(&mut self, other_side: impl FnOnce()) -> &[(ProcessId, Finding)] {
        self.serve();
        self.now += RETRY_DELAY;
        self.findings.extend(self.liveness.tick(self.now));
        other_side();
        self.serve();
        self.now += RETRY_TIME;
        self.findings.extend(self.liveness.tick(self.now));
        &self.findings
    }
}

/// A watcher, and the listener that it has connected to, which stands for any program.
fn watching_a_listener() -> (Process, TcpListener, Address) {
    let (mut watcher, listener) = (Process::new(), TcpListener::bind((LOOPBACK, 0)).unwrap());
    let address = Address::new(u128::MAX / 7, listener.local_addr().unwrap().port(), &[LOOPBACK]);
    watcher.liveness.watch(PEER, address.clone());
    (watcher, listener, address)
}

fn answer(listener: &TcpListener, name: [u8; 8]) -> TcpStream {
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(&name).unwrap();
    stream
}

#[test]
fn a_death_is_found_once_even_if_the_connection_was_never_accepted() {
    for accepts in [true, false] {
        let (mut watcher, listener, address) = watching_a_listener();
        let stream = accepts.then(|| answer(&listener, address.name));
        assert_eq!(watcher.settle(|| ()), []);
        drop((stream, listener));
        assert_eq!(watcher.settle(|| ()), [(PEER, Finding::Died)]);
        assert_eq!(watcher.settle(|| ()).len(), 1);
    }
}

#[test]
fn a_death_is_found_if_another_program_takes_the_port() {
    let (mut watcher, listener, address) = watching_a_listener();
    drop(answer(&listener, address.name));
    assert_eq!(watcher.settle(|| drop(answer(&listener, *b"stranger"))), [(PEER, Finding::Died)]);
}

#[test]
fn an_orderly_end_is_told_from_a_death() {
    let (mut watcher, mut peer) = (Process::new(), Process::new());
    watcher.liveness.watch(PEER, peer.address());
    peer.serve();
    watcher.serve();
    drop(peer);
    assert_eq!(watcher.settle(|| ()), [(PEER, Finding::Left)]);
}

#[test]
fn a_reset_is_no_death_even_if_the_process_is_stopped_and_the_watch_goes_on() {
    for is_stopped in [false, true] {
        let (mut watcher, listener, address) = watching_a_listener();
        drop(answer(&listener, address.name));
        let mut again = None;
        let reconnect = || again = (!is_stopped).then(|| answer(&listener, address.name));
        assert_eq!(watcher.settle(reconnect), []);
        drop((again, listener));
        assert_eq!(watcher.settle(|| ()), [(PEER, Finding::Died)]);
    }
}

#[test]
fn a_firewall_a_proxy_and_a_stranger_are_no_death() {
    let (_, listener, address) = watching_a_listener();
    drop(listener);
    let mut refused = Process::new();
    refused.liveness.watch(PEER, address);
    assert_eq!(refused.settle(|| ()), []);

    let (mut watcher, proxy, _) = watching_a_listener();
    drop(proxy.accept());
    assert_eq!(watcher.settle(|| drop(proxy.accept())), []);

    let (mut watcher, stranger, _) = watching_a_listener();
    let mut stream = answer(&stranger, *b"SSH-2.0-");
    watcher.serve();
    assert_eq!(stream.read(&mut [0; 8]).unwrap(), 0, "a stranger is sent nothing");
    drop((stream, stranger));
    assert_eq!(watcher.settle(|| ()), []);
}

#[test]
fn a_lost_endpoint_is_reported_only_with_the_token() {
    for has_token in [true, false] {
        let (mut one, mut other) = (Process::new(), Process::new());
        let token = if has_token { other.address().token } else { [0; 8] };
        one.liveness.watch(2, Address { token, ..other.address() });
        other.liveness.watch(1, one.address());
        for round in 0..3 {
            other.serve();
            one.serve();
            if round == 0 {
                one.liveness.report_loss(2, 5);
            }
        }
        let expected = Vec::from_iter(has_token.then_some((1, Finding::LostEndpoint(5))));
        assert_eq!(other.settle(|| ()), expected);
        assert_eq!(one.settle(|| ()), []);
    }
}

#[test]
fn a_report_is_awaited_until_it_is_read_and_only_once_if_it_never_is() {
    for is_read in [true, false] {
        let (mut one, mut other) = (Process::new(), Process::new());
        one.liveness.watch(2, other.address());
        other.serve();
        one.serve();
        one.liveness.report_loss(2, 0);
        other.serve();
        one.serve();
        assert!(one.liveness.awaits_reports(one.now), "it is sent, but unread");
        if is_read {
            other.serve();
            one.serve();
        } else {
            one.now += REPORT_TIME;
        }
        assert!(!one.liveness.awaits_reports(one.now));
        one.liveness.repeat_reports();
        assert!(!one.liveness.awaits_reports(one.now));
    }
}

#[test]
fn a_watch_waits_for_room_in_the_budget() {
    let (mut watcher, listener) = (Process::new(), TcpListener::bind((LOOPBACK, 0)).unwrap());
    listener.set_nonblocking(true).unwrap();
    watcher.liveness.budget.tcp_peers = usize::MAX / 4;
    let port = listener.local_addr().unwrap().port();
    watcher.liveness.watch(PEER, Address::new(1, port, &[LOOPBACK]));
    watcher.settle(|| ());
    assert!(listener.accept().is_err());
    watcher.liveness.budget.tcp_peers = 0;
    watcher.settle(|| ());
    assert!(listener.accept().is_ok());
}

#[test]
fn an_address_that_both_hosts_have_is_not_called() {
    let ip = |last| IpAddr::from([192, 0, 2, last]);
    let address = Address::new(1, 1, &[ip(1), ip(9)]);
    assert_eq!(address.clone().seen_from(&[ip(2), ip(9)]).ips, [ip(1)]);
    assert_eq!(address.seen_from(&[ip(9), ip(1)]).ips, [ip(1)]);
}

#[test]
fn the_users_port_range_is_used_only_if_ucx_can_spare_a_port() {
    assert_eq!(ports("40000-40023", 8), 40000..=40023);
    for range in ["40000-40022", "40000", "0", "", "9-1", "a-b"] {
        assert_eq!(ports(range, 8), 0..=0, "{range}");
    }
}
