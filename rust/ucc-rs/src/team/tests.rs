//! Whole teams, with a thread and a context of its own standing for each process.

use std::collections::HashMap;
use std::sync::Barrier;
use std::time::Duration;

use parking_lot::Mutex;
use proptest::prelude::*;

use super::*;
use crate::base::dtype::DType;
use crate::call::owner::Outcome;
use crate::call::owner::Owner;
use crate::call::{Collective, Step};
use crate::context::ContextGuard;
use crate::memory::buffer::Buffer;
use crate::memory::buffer::Scratch;
use crate::testing::{Case, Posed, seeded};

const LONG: Duration = Duration::from_secs(60);

#[derive(Default)]
struct MapStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for MapStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.0.lock().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.0.lock().entry(key.to_owned()).or_default().extend(value);
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.lock().get(key).cloned())
    }
}

/// The plan of a case, or with none, of a barrier.
struct Bare(Option<Arc<Posed>>);

impl Owner for Bare {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for Bare {
    fn next_step(&mut self) -> Result<Step<'_>, String> {
        Ok(self
            .0
            .as_ref()
            .map_or(Step::new(Collective::Barrier, DType::U8), |posed| posed.step().clone()))
    }
}

fn barrier() -> Box<Bare> {
    Box::new(Bare(None))
}

fn post(team: &Team, posed: &Arc<Posed>) -> Request {
    team.post("op", Box::new(Bare(Some(posed.clone()))), None, Mode::Background)
}

fn receive(team: &Team, data: Buffer<'_>, peer: Option<usize>, tag: u32) -> Outcome {
    // SAFETY: `outcome` waits for the end.
    outcome(&unsafe { team.recv(data, peer, tag, barrier(), Mode::Blocking) })
}

fn join(store: &MapStore, rank: usize, size: usize, timeout: Duration) -> Result<Team, Error> {
    let (name, global_ranks) = ("dp".to_owned(), Vec::new());
    let spec =
        TeamSpec { name, rank, size, global_ranks, timeout, engine: None, deterministic: None };
    Team::form_in(ContextGuard::start(), &spec, &TeamOptions::default(), store)
}

fn on_threads<T: Send>(size: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads = Vec::from_iter((0..size).map(|rank| scope.spawn(move || body(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `body` on each rank of a team, which lasts until all are done.
fn on_team<T: Send>(size: usize, body: impl Fn(usize, &Team) -> T + Sync) -> Vec<T> {
    let store = MapStore::default();
    let teams = on_threads(size, |rank| join(&store, rank, size, LONG).unwrap());
    on_threads(size, |rank| body(rank, &teams[rank]))
}

fn outcome(request: &Request) -> Outcome {
    assert!(request.wait(LONG), "the call hangs");
    request.outcome().unwrap().clone()
}

fn run_barrier(team: &Team) -> Outcome {
    outcome(&team.post("barrier", barrier(), None, Mode::Blocking))
}

fn pattern(sender: usize, index: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at / 7 + 31 * index + sender) as u8).collect()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn queued_collectives_all_end_right_when_only_the_last_is_awaited(
        program in (1..5usize).prop_flat_map(|n| prop::collection::vec(Case::any(n, 400_000), 1..8)),
    ) {
        on_team(program[0].size, |rank, team| {
            let posed = Vec::from_iter(program.iter().map(|case| Arc::new(case.pose(rank))));
            let requests = Vec::from_iter(posed.iter().map(|posed| post(team, posed)));
            requests.iter().rev().for_each(|request| assert_eq!(outcome(request), Ok(None)));
            program.iter().zip(&posed).for_each(|(case, posed)| case.verify(rank, posed));
        });
    }

    #[test]
    fn blocking_collectives_keep_their_place_among_queued_ones(
        program in (1..5usize).prop_flat_map(|n| prop::collection::vec(Case::any(n, 100_000), 1..12)),
        blocking: u64,
    ) {
        on_team(program[0].size, |rank, team| {
            let posed = Vec::from_iter(program.iter().map(|case| Arc::new(case.pose(rank))));
            let mut requests = Vec::new();
            for (nth, each) in posed.iter().enumerate() {
                if blocking >> (12 * rank + nth) & 1 == 1 {
                    team.run("op", each.step()).unwrap();
                    program[nth].verify(rank, &posed[nth]);
                } else {
                    requests.push(post(team, each));
                }
            }
            requests.iter().for_each(|request| assert_eq!(outcome(request), Ok(None)));
            program.iter().zip(&posed).for_each(|(case, posed)| case.verify(rank, posed));
        });
    }

    #[test]
    fn blocking_messages_arrive_in_order_whichever_path_each_takes(
        lens in prop::collection::vec(prop_oneof![0..100usize, 0..70_000usize, 0..300_000usize], 1..60),
    ) {
        on_team(2, |rank, team| {
            for (index, &len) in lens.iter().enumerate() {
                let (sender, tag) = (index / 16 % 2, index as u32 % 3);
                let expected = pattern(sender, index, len);
                let data = Scratch::new(if rank == sender { expected.clone() } else { vec![0; len] });
                if rank == sender {
                    team.run_send(data.buffer(), 1 - rank, tag).unwrap();
                } else {
                    let source = (index % 5 > 0).then_some(sender);
                    assert_eq!(team.run_recv(data.buffer(), source, tag), Ok(sender));
                }
                assert!(data.buffer().to_vec() == expected);
            }
        });
    }

    #[test]
    fn messages_match_by_tag_in_any_order_and_by_posting_within_a_tag(
        size in 1..4usize,
        messages in prop::collection::vec((0..4u32, prop_oneof![0..100usize, 60_000..70_000usize, 0..1_500_000usize]), 1..24),
    ) {
        on_team(size, |rank, team| {
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            let sends = Vec::from_iter(messages.iter().enumerate().map(|(index, &(tag, len))| {
                let data = Scratch::new(pattern(rank, index, len));
                // SAFETY: `sends` keeps the data until every send has ended.
                (unsafe { team.send(data.buffer(), next, tag, barrier(), Mode::Background) }, data)
            }));
            let mut order = Vec::from_iter(messages.iter().enumerate());
            order.sort_by_key(|(_, (tag, _))| std::cmp::Reverse(*tag));
            for (index, &(tag, len)) in order {
                let data = Scratch::zeroed(len);
                let source = (index % 2 == 0).then_some(previous);
                assert_eq!(receive(team, data.buffer(), source, tag), Ok(Some(previous)));
                assert!(data.buffer().to_vec() == pattern(previous, index, len));
            }
            sends.iter().for_each(|(request, _)| assert_eq!(outcome(request), Ok(None)));
        });
    }
}

#[test]
fn a_completed_send_outlives_its_sender_and_then_the_sender_is_missed() {
    let closed = Barrier::new(2);
    on_team(2, |rank, team| {
        let data = Scratch::new(pattern(rank, 0, 1000));
        if rank == 0 {
            // SAFETY: `outcome` waits for the end.
            outcome(&unsafe { team.send(data.buffer(), 1, 5, barrier(), Mode::Blocking) }).unwrap();
            team.close();
        }
        closed.wait();
        if rank == 1 {
            let receive = || receive(team, data.buffer(), Some(0), 5);
            assert_eq!(receive(), Ok(Some(0)));
            assert_eq!(data.buffer().to_vec(), pattern(0, 0, 1000));
            assert!(receive().unwrap_err().to_string().contains("exited or destroyed"));
        }
    });
}

#[test]
fn a_refusal_by_all_leaves_the_team_usable_and_one_by_some_fails_it() {
    for error in on_team(3, |rank, team| {
        team.refuse("all_reduce", Caller::Program);
        run_barrier(team).unwrap();
        if rank == 1 {
            team.refuse("barrier", Caller::Program);
        }
        run_barrier(team).unwrap_err()
    }) {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(
            error.to_string().contains("refused the arguments of call #3; ranks 0, 2"),
            "{error}"
        );
    }
}

#[test]
fn a_blocking_call_ends_on_a_mismatch_and_on_a_timeout() {
    let broadcast =
        |root| Step::new(Collective::Broadcast { data: Buffer::EMPTY, root }, DType::U8);
    for error in on_team(2, |rank, team| team.run("broadcast", &broadcast(rank)).unwrap_err()) {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    }
    let errors = on_team(2, |rank, team| {
        team.set_timeout(Duration::from_millis(100));
        (rank == 0).then(|| team.run("broadcast", &broadcast(0)).unwrap_err())
    });
    let error = errors[0].clone().unwrap().to_string();
    assert!(error.contains("broadcast #1") && error.contains("Missing: rank 1"), "{error}");
}

#[test]
fn a_timeout_names_the_late_rank_behind_the_one_that_was_awaited() {
    let errors = on_team(3, |rank, team| {
        run_barrier(team).unwrap();
        team.set_timeout(Duration::from_millis(if rank == 0 { 300 } else { 2000 }));
        (rank < 2).then(|| receive(team, Buffer::EMPTY, Some(rank + 1), 0))
    });
    let error = errors[0].clone().unwrap().unwrap_err().to_string();
    assert!(error.contains("Missing: rank 2 (host"), "{error}");
    assert!(error.contains("is late and was last seen in barrier #1"), "{error}");
}

#[test]
fn leftovers_in_the_store_do_not_disturb_a_team_of_another_size() {
    let store = MapStore::default();
    let error = join(&store, 0, 3, Duration::from_millis(50)).err().unwrap();
    assert!(error.to_string().contains("ranks 1-2 never arrived"), "{error}");
    for size in [4, 2, 3] {
        on_threads(size, |rank| {
            std::thread::sleep(Duration::from_millis(if rank == 0 { 20 } else { 0 }));
            run_barrier(&join(&store, rank, size, LONG).unwrap()).unwrap();
        });
    }
}

#[test]
fn at_exit_a_pending_call_may_still_finish_unless_the_program_has_failed() {
    for program_failed in [false, true] {
        let store = MapStore::default();
        let teams = on_threads(2, |rank| Arc::new(join(&store, rank, 2, LONG).unwrap()));
        let request = teams[0].post("barrier", barrier(), None, Mode::Background);
        on_threads(2, |rank| match rank {
            0 => open_teams::close_after_grace(&teams[..1], program_failed, Caller::Program),
            _ if program_failed => {}
            _ => {
                std::thread::sleep(Duration::from_millis(300));
                run_barrier(&teams[1]).unwrap();
            }
        });
        let error = outcome(&request).err().map(|error| error.kind());
        assert_eq!(error, program_failed.then_some(ErrorKind::Closed));
    }
}
