//! What forming costs a rank as the team grows. `--nocapture` prints `docs/algorithms.md`'s table.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use super::cluster::{Cluster, Counts};
use super::forming::verify;
use crate::context::directory::Directory;
use crate::team::TeamSpec;
use crate::team::bootstrap::io::Table;
use crate::team::bootstrap::pieces::{self, Assembly};
use crate::team::bootstrap::tables::{self, Agreed};

thread_local! {
    /// The bytes that this thread has allocated and not freed, and the most that these have been.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(change: isize) {
    HELD.set((HELD.get().0 + change, HELD.get().1.max(HELD.get().0 + change)));
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A rank's own copy of a table, which it then queues for two children that are slow to read.
fn relay<T: Table>(table: &T) -> Arc<T> {
    let (mut assembly, mut queued) = (Assembly::default(), Vec::new());
    pieces::cut(table, |piece| assembly.push(piece));
    let copy: T = assembly.take().unwrap().unwrap();
    (0..2).for_each(|_| pieces::cut(&copy, |piece| queued.push(piece)));
    Arc::new(copy)
}

/// The bytes of one real rank: for the directory, for this team, and at their peak.
fn memory(shared: &Agreed) -> [usize; 3] {
    HELD.set((0, 0));
    let (members, processes) = (relay(&*shared.members), relay(&*shared.processes));
    let agreed = Agreed { members, processes, decision: relay(&*shared.decision) };
    let directory = Directory::default();
    directory.extend(&agreed.processes.list);
    let (name, global_ranks, size) = ("dp".to_owned(), Vec::new(), agreed.members.len());
    let (timeout, engine, deterministic) = (Duration::ZERO, None, None);
    let spec = TeamSpec { name, rank: 0, size, global_ranks, timeout, engine, deterministic };
    let team = (
        tables::roster(&spec, &agreed.members, &agreed.processes),
        agreed.ids(),
        agreed.targets().unwrap_or_default(),
        agreed.decision.hosts.map.clone(),
        // `ControlChannel::sockets`
        vec![None::<Arc<()>>; size],
    );
    drop(agreed);
    let (both, peak) = HELD.get();
    drop(team);
    [HELD.get().0, both - HELD.get().0, peak].map(|bytes| bytes as usize)
}

/// Each figure is that of the rank for which it is largest.
#[derive(Debug)]
struct Cost {
    keys: usize,
    writes: usize,
    bytes_written: usize,
    largest_value: usize,
    reads: usize,
    bytes_read: usize,
    sockets: usize,
    ucx_links: usize,
    bytes_sent: usize,
    memory: [usize; 3],
    time: Duration,
}

/// All ranks arrive within a second.
fn cost(size: usize, host_of: impl Fn(usize) -> usize) -> Cost {
    let mut cluster = Cluster::new((0..size).map(host_of), Duration::from_secs(1), 1);
    cluster.encodes = false;
    let outcomes = Vec::from_iter(cluster.form().into_iter().map(|o| o.unwrap().unwrap()));
    let first = &outcomes[0];
    verify(&cluster, &Vec::from_iter(0..size), first);
    assert!(outcomes.iter().all(|agreed| {
        Arc::ptr_eq(&agreed.members, &first.members)
            && Arc::ptr_eq(&agreed.processes, &first.processes)
            && Arc::ptr_eq(&agreed.decision, &first.decision)
    }));
    let counts = || cluster.nodes.iter().map(|node| &node.counts);
    let most = |figure: fn(&Counts) -> usize| counts().map(figure).max().unwrap();
    let cost = Cost {
        keys: most(|counts| counts.keys.len()),
        writes: most(|counts| counts.writes),
        bytes_written: most(|counts| counts.bytes_written),
        largest_value: most(|counts| counts.largest_value),
        reads: most(|counts| counts.reads),
        bytes_read: most(|counts| counts.bytes_read),
        sockets: most(|counts| counts.sockets_tried.len()),
        ucx_links: most(|counts| counts.ucx_links),
        bytes_sent: most(|counts| counts.bytes_sent),
        memory: memory(first),
        time: counts().map(|counts| counts.ended).max().unwrap(),
    };
    println!("{size} ranks on {} hosts: {cost:?}", first.decision.hosts.map.count());
    cost
}

fn assert_store_traffic_is_flat(small: &Cost, large: &Cost) {
    assert!(large.keys <= 8 && large.writes <= 6, "{large:?}");
    // Only the digits of ranks and sizes grow.
    assert!(large.bytes_written <= small.bytes_written + 32, "{large:?}");
    assert!(large.largest_value <= small.largest_value + 16, "{large:?}");
    // Reads are polls, whose number follows the time that a rank waits, and three addresses.
    assert!(large.bytes_read < 32_000 && large.reads < 220, "{large:?}");
}

#[test]
fn a_team_of_16384_ranks_on_2048_hosts_costs_a_rank_no_more_of_the_store_than_one_of_16() {
    let costs = [16, 1024, 16_384].map(|size| (size, cost(size, |rank| rank / 8)));
    assert!(costs[2].1.bytes_read < costs[1].1.bytes_read * 5 / 4);
    for (size, large) in &costs {
        assert_store_traffic_is_flat(&costs[0].1, large);
        assert!(large.sockets == 7 && large.ucx_links <= 3, "{large:?}");
        // Once up and twice down.
        assert!(large.bytes_sent < 3 * size * 1750, "{large:?}");
        let [directory, team, peak] = large.memory.map(|bytes| bytes / size);
        assert!(directory < 1900 && team < 220 && peak < 10_000, "{large:?}");
        assert!(large.time < Duration::from_secs(10));
    }
}

#[test]
fn the_same_holds_on_one_host_and_for_ranks_that_are_dealt_out_in_turn() {
    assert_store_traffic_is_flat(&cost(8, |_| 0), &cost(128, |_| 0));
    let dealt = cost(1024, |rank| rank % 128);
    assert_store_traffic_is_flat(&cost(16, |rank| rank % 2), &dealt);
    assert!(dealt.sockets == 7 && dealt.ucx_links <= 3, "{dealt:?}");
}
