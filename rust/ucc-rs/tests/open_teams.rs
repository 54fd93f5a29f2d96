//! The teams that are closed at exit. The list belongs to the process, so the tests take turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucc_rs::engine::{
    Caller, Collective, DType, Mode, Outcome, Owner, Plan, Request, Step, Team, TeamSpec,
    close_after_grace, open_teams,
};
use ucc_rs::{ErrorKind, FileStore};

static TURN: Mutex<()> = Mutex::new(());

/// Every rank of a new team.
fn form<const SIZE: usize>() -> [Arc<Team>; SIZE] {
    let folder = tempfile::tempdir().unwrap();
    let join = |rank| {
        let spec = TeamSpec {
            name: "dp".to_owned(),
            rank,
            size: SIZE,
            global_ranks: Vec::new(),
            timeout: Duration::from_secs(60),
            engine: None,
            deterministic: None,
        };
        Team::form(spec, &FileStore::open(folder.path()).unwrap()).unwrap().into_listed()
    };
    std::thread::scope(|scope| {
        std::array::from_fn(|rank| scope.spawn(move || join(rank))).map(|rank| rank.join().unwrap())
    })
}

struct Barrier;

impl Owner for Barrier {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for Barrier {
    fn next_step(&mut self) -> Result<Step<'_>, String> {
        Ok(Step::new(Collective::Barrier, DType::U8))
    }
}

fn post_barrier(team: &Team) -> Request {
    team.post("barrier", Box::new(Barrier), None, Mode::Background)
}

#[test]
fn only_closing_the_last_open_team_says_so() {
    let _turn = TURN.lock();
    let ([first], [second], [dropped]) = (form(), form(), form());
    drop(dropped);
    assert_eq!(open_teams().len(), 2);
    assert!(!first.close_and_unlist());
    assert!(matches!(&open_teams()[..], [open] if Arc::ptr_eq(open, &second)));
    assert!(second.close_and_unlist());
    assert!(!second.close_and_unlist(), "it was closed already");
}

#[test]
fn a_forked_child_has_none_of_its_parents_teams() {
    let _turn = TURN.lock();
    let [_team] = form();
    let mut status = 0;
    // SAFETY: the child takes no lock but the list's and malloc's, and runs no destructor.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(10 + open_teams().len() as i32),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    assert_eq!((libc::WEXITSTATUS(status), open_teams().len()), (10, 1));
}

#[test]
fn a_pending_call_may_still_finish_at_exit() {
    let _turn = TURN.lock();
    let [leaving, late] = form();
    let request = post_barrier(&leaving);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            post_barrier(&late).wait(Duration::from_secs(60))
        });
        close_after_grace(&[leaving], false, Caller::Program);
    });
    assert!(matches!(request.outcome(), Some(Ok(_))), "{:?}", request.outcome());
}

#[test]
fn after_an_exception_pending_calls_fail_sooner_than_at_a_normal_exit() {
    let _turn = TURN.lock();
    let [leaving, absent] = form();
    let (request, start) = (post_barrier(&leaving), Instant::now());
    close_after_grace(std::slice::from_ref(&leaving), true, Caller::Program);
    assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
    assert!(matches!(request.outcome(), Some(Err(error)) if error.kind() == ErrorKind::Closed));
    assert!(matches!(&open_teams()[..], [open] if Arc::ptr_eq(open, &absent)));
}
