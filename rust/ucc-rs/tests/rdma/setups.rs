//! The choice of devices, and a host that may lock too little memory.

use ucc_rs::engine::Engine::{Auto, Native, Ucc};

use crate::job::{Job, Rank};
use crate::network::Counters;

/// The devices that this process has queue pairs on, whichever library made them.
fn devices_in_use() -> Vec<usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (0..2).filter(|device| maps.contains(&format!("infiniband/uverbs{device}"))).collect()
}

fn a_device_each(me: &Rank) {
    let (team, len) = (me.form("world"), 600_011);
    let before = Counters::read();
    me.meet("before the call");
    me.all_reduce(&team, len).unwrap();
    me.meet("after the call");
    let (counted, description) = (Counters::since(before), format!("{:?}", team.describe()));
    counted.assert_rdma_carried(2 * 4 * len, "all_reduce");
    assert_eq!(devices_in_use(), [me.rank % 2]);
    if me.engine == Auto {
        assert!(description.contains("engine: \"native\""), "{description}");
        assert!(counted.rdma.iter().all(|&bytes| bytes >= 3 * len), "{counted:?}");
    }
}

fn too_little_to_start(me: &Rank) {
    let error = me.try_form("world").err().expect("the group formed").to_string();
    assert!(error.contains("rank 1 (") && error.contains("`ulimit -l`"), "{error}");
}

fn too_little_for_a_device_that_nobody_asked_for(me: &Rank) {
    let before = Counters::read();
    me.all_reduce(&me.form("world"), 70_001).unwrap();
    let counted = Counters::since(before);
    assert!(counted.rdma == [0, 0] && counted.tcp >= 4 * 70_001, "{counted:?}");
}

crate::tests! {
    by_default_the_engine_is_native_and_each_rank_of_a_host_takes_its_own_device:
        Job::new(2, Auto).with_all_devices(), a_device_each;
    libucc_takes_the_same_device_as_its_rank:
        Job::new(2, Ucc).with_all_devices(), a_device_each;
    too_little_locked_memory_for_a_device_that_was_asked_for_is_named_on_every_rank:
        Job::new(1, Native).with_locked_bytes(8 << 20), too_little_to_start;
    with_too_little_locked_memory_and_no_settings_the_job_runs_over_tcp:
        Job::new(1, Auto).with_all_devices().with_locked_bytes(8 << 20), too_little_for_a_device_that_nobody_asked_for;
}
