//! The public interface, on real processes.
#![cfg(not(loom))]

mod ranks;

use std::thread;
use std::time::Duration;

use ranks::on_ranks;
use ucc_rs::{ErrorKind, FileStore, Group, ReduceOp, Store, bf16};

#[test]
fn every_collective_gives_its_result() {
    on_ranks(3, |group| {
        let me = group.rank() as i64;
        for len in [0, 1, 100_003] {
            let parts = |values: &[i64]| Vec::from_iter(values.iter().flat_map(|&v| vec![v; len]));
            let (mut one, mut three) = (parts(&[me]), parts(&[-1; 3]));
            let mine = parts(&[10 * me, 10 * me + 1, 10 * me + 2]);

            group.all_gather(&one, &mut three).unwrap();
            assert_eq!(three, parts(&[0, 1, 2]));
            group.all_to_all(&mine, &mut three).unwrap();
            assert_eq!(three, parts(&[me, 10 + me, 20 + me]));
            group.reduce_scatter(&mine, &mut one, ReduceOp::Sum).unwrap();
            assert_eq!(one, parts(&[30 + 3 * me]));
            group.scatter(if me == 2 { &mine } else { &[] }, &mut one, 2).unwrap();
            assert_eq!(one, parts(&[20 + me]));
            group.gather(&one, &mut three, 1).unwrap();
            assert_eq!(three, parts(&if me == 1 { [20, 21, 22] } else { [me, 10 + me, 20 + me] }));
            group.reduce(&mut one, ReduceOp::Max, 0).unwrap();
            assert_eq!(one, parts(&[[22, 21, 22][group.rank()]]));
            group.all_reduce(&mut one, ReduceOp::Sum).unwrap();
            assert_eq!(one, parts(&[65]));
            let mut data = mine;
            group.broadcast(&mut data, 1).unwrap();
            assert_eq!(data, parts(&[10, 11, 12]));
            group.barrier().unwrap();
        }
    });
}

#[test]
fn short_floats_are_rounded_once() {
    on_ranks(3, |group| {
        let mut value = [bf16::from_f32([256.0, 1.0, 1.0][group.rank()])];
        group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        assert_eq!(value[0].to_f32(), 258.0);
    });
}

#[test]
fn messages_arrive_by_tag_after_their_sender_has_left() {
    on_ranks(2, |group| {
        let mut long = vec![group.rank() as u16; 1 << 20];
        if group.rank() == 1 {
            group.send(&long, 0, 0).unwrap();
            group.send(&[1.5_f32], 0, 1).unwrap();
            return group.send(&[2.5_f32], 0, u32::MAX).unwrap();
        }
        group.recv(&mut long, 1, 0).unwrap();
        assert!(long.iter().all(|&value| value == 1));
        thread::sleep(Duration::from_millis(300));
        let mut short = [0.0_f32];
        assert_eq!((group.recv_any(&mut short, u32::MAX), short), (Ok(1), [2.5]));
        assert_eq!((group.recv(&mut short, 1, 1), short), (Ok(()), [1.5]));
    });
}

#[test]
fn bad_arguments_on_every_rank_leave_the_group_usable() {
    on_ranks(2, |group| {
        let refusals = [
            (group.all_gather(&[1_u8], &mut [0; 3]), "3 elements"),
            (group.all_to_all(&[1_u8; 3], &mut [0; 3]), "3 elements"),
            (group.broadcast(&mut [1_u8], 2), "the root is 2"),
            (group.all_reduce(&mut [1.0_f32], ReduceOp::BitOr), "BOR"),
            (group.send(&[1_u8], 2, 0), "the peer is 2"),
        ];
        for (result, cause) in refusals {
            let error = result.unwrap_err();
            assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause));
        }
        let mut value = [1_i32];
        assert_eq!((group.all_reduce(&mut value, ReduceOp::Sum), value), (Ok(()), [2]));
    });
}

#[test]
fn a_mismatch_fails_every_rank() {
    on_ranks(2, |group| {
        let error = group.all_reduce(&mut [0_u8; 2][group.rank()..], ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_rank_that_is_gone_is_named() {
    on_ranks(3, |group| {
        group.barrier().unwrap();
        if group.rank() == 1 {
            // SAFETY: it ends the process, with no handler run.
            unsafe { libc::_exit(0) }
        }
        let error = group.barrier().unwrap_err();
        assert!(error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 1"));
    });
}

#[test]
fn joining_alone_times_out_and_names_the_missing_rank() {
    let folder = tempfile::tempdir().unwrap();
    let builder = Group::builder().rank(0, 2).name("pair").timeout(Duration::from_millis(200));
    let error = builder.join(&FileStore::open(folder.path()).unwrap()).unwrap_err();
    assert!(error.to_string().contains("\"pair\"") && error.to_string().contains("rank 1"));
}

#[test]
fn two_ranks_in_one_process_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(folder.path()).unwrap();
    let join = |rank| Group::builder().rank(rank, 2).join(&store).unwrap_err().to_string();
    thread::scope(|scope| {
        let other = scope.spawn(|| join(1));
        assert!([join(0), other.join().unwrap()].iter().all(|text| text.contains("one process")));
    });
}

#[test]
fn the_store_keeps_keys_apart_and_loses_no_append() {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(folder.path().join("a b")).unwrap();
    assert_eq!(store.get("x/y"), Ok(None));
    for (key, value) in [("x/y", "long"), ("x/y", ""), ("x%2Fy", "other")] {
        store.set(key, value.as_bytes()).unwrap();
    }
    assert_eq!(store.get("x/y"), Ok(Some(Vec::new())));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..50).for_each(|_| store.append("list", b"ab").unwrap()));
        }
    });
    assert_eq!(store.get("list"), Ok(Some(b"ab".repeat(200))));
}
