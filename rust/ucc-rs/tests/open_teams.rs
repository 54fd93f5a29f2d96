//! The teams that are closed at exit. The list belongs to the process, so the tests take turns.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ucc_rs::FileStore;
use ucc_rs::engine::{Team, TeamSpec, open_teams};

static TURN: Mutex<()> = Mutex::new(());

fn form() -> Arc<Team> {
    let folder = tempfile::tempdir().unwrap();
    let (name, global_ranks, timeout) = ("dp".to_owned(), Vec::new(), Duration::from_secs(60));
    let spec = TeamSpec {
        name,
        rank: 0,
        size: 1,
        global_ranks,
        timeout,
        engine: None,
        deterministic: None,
    };
    Team::form(spec, &FileStore::open(folder.path()).unwrap()).unwrap().into_listed()
}

#[test]
fn only_closing_the_last_open_team_says_so() {
    let _turn = TURN.lock();
    let (first, second, dropped) = (form(), form(), form());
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
    let _team = form();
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
