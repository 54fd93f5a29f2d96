//! A device reads and writes memory by itself. It must never do so behind the caller's back.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, WaitOptions, getpid, kill_process, waitpid};
use ucc_rs::ErrorKind;
use ucc_rs::engine::Engine::{Native, Ucc};
use ucc_rs::engine::Team;

use crate::calls::*;
use crate::job::{Job, LIMIT, Rank, fork, wait_until};
use crate::network::Counters;

/// So many elements that the first arrive long before the last.
pub const LONG: usize = 2 << 20;

/// What a sender writes over its input once its call has ended.
const REWRITTEN: f32 = -2.0;

pub fn await_first_bytes(output: &Tensor) {
    wait_until("a transfer under way", LIMIT, || output.get(0) != UNTOUCHED);
}

/// Another group works, and in the end the devices fall silent.
fn go_on(me: &Rank, spare: &Team) {
    me.all_reduce(spare, 70_001).unwrap();
    wait_until("the end of all transfers", LIMIT, || {
        let before = Counters::read();
        sleep(Duration::from_millis(100));
        Counters::since(before).rdma == [0, 0]
    });
    me.all_reduce(spare, 3).unwrap();
}

/// Rank 0 sends to rank 1.
fn abort_a_message(aborter: usize) -> impl FnOnce(&Rank) {
    move |me| {
        let (team, spare) = (me.form("world"), me.form("spare"));
        let data = if me.rank == 0 { me.input(LONG) } else { Tensor::new(LONG, |_| UNTOUCHED) };
        let before = Counters::read();
        me.meet("with tensors");
        let request =
            if me.rank == 0 { send(&team, &data, 1) } else { recv(&team, &data, Some(0)) };
        if me.rank == aborter {
            wait_until("a transfer under way", LIMIT, || Counters::since(before).rdma[0] > 1 << 20);
            team.abort();
        }
        match wait(request) {
            Err(error) => assert!(error.to_string().contains(") aborted the group"), "{error}"),
            // The device may have sent the rest before the news came.
            Ok(_) if me.rank != aborter => data.assert_is("the message", |index| input(0, index)),
            Ok(_) => panic!("the call was over before the abort"),
        }
        // If the sender aborts, the failed receive may hold what it wrote afterwards.
        if me.rank == 1 && aborter == 1 {
            let is_sent = |index| [UNTOUCHED, input(0, index)].contains(&data.get(index));
            assert_eq!((0..LONG).find(|&index| !is_sent(index)), None, "rewritten bytes arrived");
        }
        data.fill(|_| REWRITTEN);
        go_on(me, &spare);
        data.assert_is("the aborted call's tensor", |_| REWRITTEN);
    }
}

/// The message is so short that all of it could leave at once, and be fetched after it is rewritten.
fn abort_a_send_to_a_stopped_rank(me: &Rank) {
    let (team, spare, len) = (me.form("world"), me.form("spare"), 66_000);
    let data = me.input(len);
    me.all_reduce(&team, len).unwrap();
    if me.rank == 1 {
        let request = recv(&team, &data, Some(0));
        me.tell("stopped");
        kill_process(getpid(), Signal::STOP).unwrap();
        let error = wait(request).unwrap_err();
        assert!(error.to_string().contains(") aborted the group"), "{error}");
    } else {
        let (pid, _) = me.hear("stopped");
        wait_until("the receiver's stop", LIMIT, || {
            fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
        });
        let request = send(&team, &data, 1);
        sleep(Duration::from_millis(100));
        team.abort();
        wait(request).unwrap_err();
        data.fill(|_| REWRITTEN);
        kill_process(pid, Signal::CONT).unwrap();
    }
    go_on(me, &spare);
}

fn abort_an_all_reduce(me: &Rank) {
    let (team, spare) = (me.form("world"), me.form("spare"));
    let (data, output) = (me.input(LONG), Tensor::new(LONG, |_| UNTOUCHED));
    let request = me.post(&team, ALL_REDUCE, &data, &output);
    if me.rank == 1 {
        await_first_bytes(&output);
        team.abort();
    }
    let error = wait(request).unwrap_err();
    assert!(error.to_string().contains(") aborted the group"), "{error}");
    [&data, &output].iter().for_each(|tensor| tensor.fill(|_| REWRITTEN));
    go_on(me, &spare);
    [&data, &output].iter().for_each(|tensor| tensor.assert_is("a tensor", |_| REWRITTEN));
}

/// After a fork, a write may move a tensor to new pages, while the device still has the old ones.
fn fork_between_calls(me: &Rank) {
    let (team, len) = (me.form("world"), 300_007);
    let (data, output) = (me.input(len), me.input(len));
    let exchange = |shift: usize| {
        data.fill(|index| input(me.rank, index + shift));
        wait(me.post(&team, ALL_REDUCE, &data, &output)).unwrap();
        output.assert_is("all_reduce", |index| sum(2, index + shift));
        let sent = send(&team, &data, 1 - me.rank);
        wait(recv(&team, &output, None)).and(wait(sent)).unwrap();
        output.assert_is("recv", |index| input(1 - me.rank, index + shift));
    };
    exchange(0);
    let child = fork(|| {
        me.hear("exchanged");
        let is_intact = (0..len).all(|index| data.get(index) == input(me.rank, index));
        let refusal = wait(send(&team, &data, 1 - me.rank)).unwrap_err();
        data.fill(|_| REWRITTEN);
        team.close();
        is_intact && refusal.kind() == ErrorKind::Closed && refusal.to_string().contains("forked")
    });
    exchange(1);
    me.meet("beside a child");
    me.tell("exchanged");
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    exchange(2);
}

crate::tests! {
    a_send_that_is_aborted_in_flight_ends_on_both_ranks:
        Job::new(1, Native), abort_a_message(0);
    bytes_that_are_rewritten_after_an_abort_complete_no_receive:
        Job::new(1, Native), abort_a_send_to_a_stopped_rank;
    a_receive_that_is_aborted_in_flight_writes_no_more:
        Job::new(1, Native), abort_a_message(1);
    an_all_reduce_that_is_aborted_in_flight_writes_no_more_under_native:
        Job::new(1, Native), abort_an_all_reduce;
    an_all_reduce_that_is_aborted_in_flight_writes_no_more_under_libucc:
        Job::new(1, Ucc), abort_an_all_reduce;
    a_fork_leaves_the_parents_calls_exact_under_native:
        Job::new(1, Native), fork_between_calls;
    a_fork_leaves_the_parents_calls_exact_under_libucc:
        Job::new(1, Ucc), fork_between_calls;
}
