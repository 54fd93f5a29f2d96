//! Every operation is exact, and its bytes cross the RDMA devices.

use ucc_rs::engine::Engine::{Native, Ucc};
use ucc_rs::engine::{Collective, ReduceOp, Team};

use crate::calls::*;
use crate::job::{Job, Rank};
use crate::network::Counters;

const ROOT: usize = 1;
const SUM: ReduceOp = ReduceOp::Sum;

/// The elements of one part: for UCX's inline sends, its eager ones, and its rendezvous.
const LENGTHS: [usize; 3] = [3, 1_501, 70_001];

/// A collective, its rank's numbers of input and output parts, and its output at an index.
type Case<'a> = (&'static str, Operation, usize, usize, &'a dyn Fn(usize) -> f32);

impl Rank {
    /// Runs `calls`, which must take at least `len` elements from one host to the other.
    fn over_rdma(&self, name: &str, len: usize, calls: impl FnOnce()) {
        let (what, before) = (format!("{name} of {len}"), Counters::read());
        self.meet(&format!("before {what}"));
        calls();
        self.meet(&format!("after {what}"));
        Counters::since(before).assert_rdma_carried(4 * len, &what);
    }
}

fn run_collectives(me: &Rank, team: &Team, len: usize) {
    let Rank { rank, size, .. } = *me;
    let on_root = |parts| if rank == ROOT { parts } else { 0 };
    let gathered = |index| input(index / len, index % len);
    let cases: [Case<'_>; 8] = [
        ("all_reduce", ALL_REDUCE, 1, 1, &|index| sum(size, index)),
        (
            "broadcast",
            |i, o, _| Collective::Broadcast {
                data: [i, o][usize::from(i.len() == 0)].whole(),
                root: ROOT,
            },
            on_root(1),
            1 - on_root(1),
            &|index| input(ROOT, index),
        ),
        (
            "reduce",
            |i, o, _| Collective::Reduce {
                input: i.whole(),
                output: o.whole(),
                op: SUM,
                root: ROOT,
            },
            1,
            1,
            &|index| if rank == ROOT { sum(size, index) } else { UNTOUCHED },
        ),
        (
            "all_gather",
            |i, o, n| Collective::AllGather { input: i.whole(), outputs: o.parts(n) },
            1,
            size,
            &gathered,
        ),
        (
            "reduce_scatter",
            |i, o, n| Collective::ReduceScatter { inputs: i.parts(n), output: o.whole(), op: SUM },
            size,
            1,
            &|index| sum(size, rank * len + index),
        ),
        (
            "gather",
            |i, o, n| Collective::Gather { input: i.whole(), outputs: o.parts(n), root: ROOT },
            1,
            on_root(size),
            &gathered,
        ),
        (
            "scatter",
            |i, o, n| Collective::Scatter { inputs: i.parts(n), output: o.whole(), root: ROOT },
            on_root(size),
            1,
            &|index| input(ROOT, rank * len + index),
        ),
        (
            "all_to_all",
            |i, o, n| Collective::AllToAll { inputs: i.parts(n), outputs: o.parts(n) },
            size,
            size,
            &|index| input(index / len, rank * len + index % len),
        ),
    ];
    for (name, operation, inputs, outputs, expected) in cases {
        let (data, output) = (me.input(inputs * len), Tensor::new(outputs * len, |_| UNTOUCHED));
        me.over_rdma(name, len, || _ = wait(me.post(team, operation, &data, &output)).unwrap());
        output.assert_is(name, expected);
    }
}

/// Each rank swaps with its counterpart on the other host, by name and as any rank.
fn run_messages(me: &Rank, team: &Team, len: usize) {
    let peer = (me.rank + me.size / 2) % me.size;
    for (name, from) in [("recv", Some(peer)), ("recv from any rank", None)] {
        let (data, output) = (me.input(len), Tensor::new(len, |_| UNTOUCHED));
        me.over_rdma(name, me.size * len, || {
            let sent = send(team, &data, peer);
            assert_eq!(wait(recv(team, &output, from)).unwrap(), Some(peer));
            wait(sent).unwrap();
        });
        output.assert_is(name, |index| input(peer, index));
    }
}

fn every_operation(me: &Rank) {
    let (team, nothing) = (me.form("world"), me.input(0));
    let description = format!("{:?}", team.describe());
    assert!(description.contains(&format!("engine: \"{}\"", me.engine)), "{description}");
    me.over_rdma("barrier", 1, || {
        wait(me.post(&team, |_, _, _| Collective::Barrier, &nothing, &nothing)).unwrap();
    });
    for len in LENGTHS {
        run_collectives(me, &team, len);
        run_messages(me, &team, len);
    }
    let len = 600_011;
    me.over_rdma("all_reduce in many chunks", 2 * len, || me.all_reduce(&team, len).unwrap());
}

crate::tests! {
    every_operation_is_exact_on_1_and_1_ranks_under_native:
        Job::new(1, Native), every_operation;
    every_operation_is_exact_on_2_and_2_ranks_under_native:
        Job::new(2, Native), every_operation;
    every_operation_is_exact_on_1_and_1_ranks_under_libucc:
        Job::new(1, Ucc), every_operation;
    every_operation_is_exact_on_2_and_2_ranks_under_libucc:
        Job::new(2, Ucc), every_operation;
}
