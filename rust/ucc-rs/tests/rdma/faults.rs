//! A rank dies or stops, and every other names it in time.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};
use ucc_rs::ErrorKind;
use ucc_rs::engine::Engine::{Native, Ucc};

use crate::calls::*;
use crate::job::{Job, LIMIT, Rank, fork};
use crate::ownership::{LONG, await_first_bytes};

#[derive(Clone, Copy, PartialEq)]
enum Child {
    None,
    /// As a DataLoader's worker does, with the descriptors that it has inherited.
    LivesOn,
}

fn kill(victim: usize, child: Child) -> impl FnOnce(&Rank) {
    move |me| {
        let team = me.form("world");
        me.all_reduce(&team, 70_001).unwrap();
        me.meet("after a call");
        if me.rank == victim {
            if child == Child::LivesOn {
                fork(|| {
                    sleep(LIMIT);
                    true
                });
            }
            // By then the others wait, and have sent all that they can.
            sleep(Duration::from_millis(300));
            me.die();
        }
        let error = me.all_reduce(&team, 70_001).unwrap_err();
        let (pid, delay) = me.hear(&format!("{victim} died"));
        eprint!("[{:.2} s] ", delay.as_secs_f64());
        let text = error.to_string();
        let is_named = text.contains(&format!("rank {victim} ("))
            && text.contains(&format!("pid {pid}) died"));
        assert!(is_named && error.kind() == ErrorKind::PeerLost, "{error}");
        assert!(delay < Duration::from_secs(3), "after {delay:?}: {error}");
    }
}

/// The last rank stops half-way through a long call, and resumes when the others have given up.
fn stop(me: &Rank) {
    let (team, spare, victim) = (me.form("world"), me.form("spare"), me.size - 1);
    let (data, output) = (me.input(LONG), Tensor::new(LONG, |_| UNTOUCHED));
    me.meet("with tensors");
    team.set_timeout(Duration::from_secs(2));
    let request = me.post(&team, ALL_REDUCE, &data, &output);
    if me.rank == victim {
        await_first_bytes(&output);
        me.tell("stopped");
        kill_process(getpid(), Signal::STOP).unwrap();
        wait(request).unwrap_err();
    } else {
        let ((pid, _), start) = (me.hear("stopped"), Instant::now());
        let error = wait(request).unwrap_err();
        assert!(error.to_string().contains(&format!("pid {pid}) does not answer")), "{error}");
        assert!(start.elapsed() < Duration::from_secs(5), "after {:?}: {error}", start.elapsed());
        output.fill(|_| UNTOUCHED);
        me.tell(&format!("{} gave up", me.rank));
        (0..victim).for_each(|rank| _ = me.hear(&format!("{rank} gave up")));
        kill_process(pid, Signal::CONT).unwrap();
    }
    me.all_reduce(&spare, 70_001).unwrap();
    if me.rank != victim {
        output.assert_is("the failed call's output", |_| UNTOUCHED);
    }
}

crate::tests! {
    a_killed_rank_that_is_alone_on_its_host_and_whose_child_lives_on_is_named_in_3_s:
        Job::new(1, Native), kill(0, Child::LivesOn);
    a_killed_second_rank_of_a_host_is_named_in_3_s:
        Job::new(2, Native), kill(3, Child::None);
    a_killed_first_rank_of_a_host_whose_child_lives_on_is_named_in_3_s:
        Job::new(2, Native), kill(2, Child::LivesOn);
    a_killed_rank_is_named_in_3_s_under_libucc:
        Job::new(1, Ucc), kill(1, Child::LivesOn);
    a_stopped_rank_is_named_and_writes_nothing_when_it_resumes:
        Job::new(2, Native), stop;
}
