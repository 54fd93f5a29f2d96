"""A group that changes its members. It has the cases of PyTorch's test_c10d_fault_tolerance.py."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ucc_rs
from harness.calls import Case, check, gathered
from harness.errors import blames, raises_naming
from harness.gloo import backend_of, join_as_gloo
from harness.operations import OPERATIONS
from harness.process import descriptors, everywhere, shared_mappings, stop
from harness.rank import join_world, meet, open_store, reach, wait_for
from harness.versions import HAS_RECONFIGURE

# PyTorch 2.11 has no reconfigure.
__test__ = HAS_RECONFIGURE

under_both_names = pytest.mark.parametrize("name", ["ucc_rs", "gloo"])
SHORT = timedelta(seconds=1)


def start(rank, name="ucc_rs"):
    if name == "gloo":
        join_as_gloo(enable_reconfigure=True)
    else:
        join_world(enable_reconfigure=True)
    publish(rank)


def publish(process):
    open_store().set(f"handle/{process}", dist._get_reconfigure_handle())


def handles_of(processes):
    store = open_store()
    return [store.get(f"handle/{process}").decode() for process in processes]


def regroup(uuid, processes, me):
    """Those in `processes` form a group in that order, and check it. The others do nothing."""
    if me not in processes:
        return
    assert dist._reconfigure(uuid, handles_of(processes)).wait()
    assert (dist.get_rank(), dist.get_world_size()) == (processes.index(me), len(processes))
    assert dist.group.WORLD._get_sequence_number_for_group() == 0
    assert gathered(me) == processes
    total = torch.full([100_000], me + 1)
    dist.all_reduce(total)
    assert (total == sum(processes) + len(processes)).all()
    assert ucc_rs.describe()["size"] == len(processes)


@under_both_names
@everywhere(3)
def test_a_group_shrinks_grows_splits_and_reorders(fresh, placement, name):
    @fresh(placement, join=False).run
    def _(rank, size):
        start(rank, name)
        assert dist._supports_reconfigure()
        history = [
            [[0], [1], [2]],
            [[0, 1]],  # Rank 2 joins late.
            [[0, 1, 2]],
            [[0, 1, 2]],
            [[0, 1]],
            [[0, 2], [1]],
            [[2, 0, 1]],
        ]
        for step, groups in enumerate(history):
            for index, processes in enumerate(groups):
                regroup(10 * step + index, processes, rank)
        regroup(100, [0, 1, 2], rank)
        for operation in OPERATIONS:
            check(Case(operation, root=1))
        dist.destroy_process_group()


@everywhere(4)
def test_any_series_of_partitions_works_and_leaks_nothing(fresh, placement):
    job, uuids = fresh(placement, join=False), iter(range(2, 10_000, 2))

    def settle(rank, uuid):
        regroup(uuid, [0, 1, 2, 3], rank)
        meet("settled")
        return descriptors(), shared_mappings().total()

    job.run(lambda rank, size: start(rank))
    before = job.run(lambda rank, size: settle(rank, 0))

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.permutations(range(4)), st.integers(0, 4), st.integers(0, 4))
    def partition(order, cut, end):
        uuid = next(uuids)

        @job.run
        def _(rank, size):
            regroup(uuid, order[:cut], rank)
            regroup(uuid + 1, order[cut:end], rank)

    partition()
    after = job.run(lambda rank, size: settle(rank, 1))
    # Between hosts, ranks that had not been neighbours have connected since.
    for (had, had_mapped), (has, has_mapped) in zip(before, after, strict=True):
        assert has <= had + 12 and has_mapped <= had_mapped


def test_a_set_of_handles_keeps_the_order_of_the_first_ranks(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        start(rank)
        dist._reconfigure(1, set(handles_of([2, 0, 1]))).get_future().wait()
        assert gathered(rank) == [0, 1, 2]


@under_both_names
@everywhere(4)
def test_survivors_go_on_and_a_new_process_takes_the_dead_ones_place(fresh, placement, name):
    def body(rank, size):
        # Process 3 is the spare. It comes as a rank 0 that was started again.
        if rank == 3:
            wait_for("shrunk")
            if name == "gloo":
                ucc_rs.replace_gloo()
            dist.init_process_group(
                name, store=open_store(), rank=0, world_size=3, enable_reconfigure=True
            )
            publish(rank)
        else:
            start(rank, name)
            regroup(1, [0, 1, 2], rank)
            reach(f"formed-{rank}")
            wait_for("formed-0", "formed-1", "formed-2")
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with blames(0):
                dist.all_reduce(torch.ones(100_000))
            regroup(2, [1, 2], rank)
            reach("shrunk")
        regroup(3, [3, 1, 2], rank)
        dist.destroy_process_group()

    fresh(placement, join=False).run(body, dying=[0])


@everywhere(3)
def test_it_goes_on_after_an_abort(fresh, placement):
    @fresh(placement, join=False).run
    def _(rank, size):
        start(rank)
        regroup(1, [0, 1, 2], rank)
        meet("formed")
        if rank == 1:
            backend_of().abort()
        with pytest.raises(dist.DistBackendError, match="abort"):
            dist.all_reduce(torch.ones(1))
        regroup(2, [0, 1, 2], rank)
        assert ucc_rs.describe()["error"] is None


@pytest.mark.deadline
@everywhere(3)
def test_it_goes_on_after_a_timeout_and_takes_the_stopped_rank_back(fresh, placement):
    job = fresh(placement, join=False)
    pids = job.pids

    @job.run
    def _(rank, size):
        start(rank)
        regroup(1, [0, 1, 2], rank)
        meet("formed")
        if rank == 2:
            wait_for("resumed")
        else:
            if rank == 0:
                stop(pids[2])
                reach("stopped")
            wait_for("stopped")
            options = dist.AllreduceOptions()
            options.timeout = SHORT
            with blames(2):
                dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
            regroup(2, [1, 0], rank)
            os.kill(pids[2], signal.SIGCONT)
            reach("resumed")
        regroup(3, [0, 1, 2], rank)


def test_pending_calls_end_on_the_old_ranks(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        start(rank)
        regroup(1, [0, 1, 2], rank)
        total = torch.ones(2_000_000)
        work = dist.all_reduce(total, async_op=True)
        never = dist.irecv(torch.ones(1), 2) if rank == 0 else None
        regroup(2, [0, 1], rank)
        work.wait()
        assert (total == 3).all()
        if never is not None:
            with pytest.raises(dist.DistBackendError):
                never.wait()
        meet("done")


@pytest.mark.deadline
def test_an_attempt_that_fails_names_the_rank_and_leaves_the_group_as_it_was(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        start(rank)
        regroup(1, [0, 1, 2], rank)
        if rank != 0:
            with raises_naming(dist.DistBackendError, "rank 2 never arrived"):
                dist._reconfigure(2, handles_of([2, 1, 0]), timeout=SHORT)
        meet("failed")
        # The two disagree about the members.
        if rank != 2:
            with raises_naming(dist.DistBackendError, "never arrived", "same handles"):
                dist._reconfigure(3, handles_of([[0, 1], [2, 1]][rank]), timeout=SHORT)
        assert gathered(rank) == [0, 1, 2]


@pytest.mark.deadline
def test_a_member_that_dies_before_it_arrives_is_named_long_before_the_timeout(fresh):
    def body(rank, size):
        start(rank)
        regroup(1, [0, 1, 2], rank)
        meet("formed")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with blames(2):
            dist._reconfigure(2, handles_of([0, 1, 2]), timeout=timedelta(minutes=10))
        regroup(3, [0, 1], rank)

    fresh(3, join=False).run(body, dying=[2])


@under_both_names
def test_bad_arguments_are_refused_and_change_nothing(fresh, name):
    @fresh(2, join=False).run
    def _(rank, size):
        start(rank, name)
        regroup(1, [0, 1], rank)
        own, other = handles_of([rank, 1 - rank])
        for uuid, handles, words in [
            (1, handles_of([0, 1]), "already used"),
            (2, [], "lacks this rank's own"),
            (2, [other], "lacks this rank's own"),
            (2, [own, own], "twice"),
            (2, [own, "gloo:1"], "not a handle of ucc_rs"),
        ]:
            with raises_naming(RuntimeError, words):
                dist._reconfigure(uuid, handles)
        assert gathered(rank) == [0, 1]


def test_a_group_of_several_backends_is_refused(fresh):
    @fresh(1, join=False).run
    def _(rank, size):
        join_world(backend="cpu:ucc_rs,cuda:gloo", enable_reconfigure=True)
        with raises_naming(RuntimeError, "multiple backends"):
            dist._get_reconfigure_handle()


def test_before_any_reconfigure_our_name_serves_the_first_ranks_and_gloos_raises(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        start(rank)
        assert gathered(rank) == [0, 1]
        dist.destroy_process_group()
        start(rank, "gloo")
        with raises_naming(RuntimeError, "reconfigure"):
            dist.barrier()
        dist.destroy_process_group()


def test_a_group_made_without_the_flag_and_a_subgroup_reconfigure_too(fresh):
    @fresh(3).run
    def _(rank, size):
        group = dist.new_group([1, 2])
        if rank != 0:
            handles = [None, None]
            dist.all_gather_object(handles, dist._get_reconfigure_handle(group), group)
            dist._reconfigure(1, handles[::-1], group).wait()
            value = torch.tensor(rank)
            group.broadcast(value, 0).wait()
            assert value == 2 and group.rank() == 2 - rank
        publish(rank)
        regroup(1, [2, 1, 0], rank)


def test_another_thread_may_describe_the_group_meanwhile(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        start(rank)
        regroup(0, [0, 1], rank)
        sizes, done = set(), threading.Event()

        def watch():
            while not done.is_set():
                sizes.add(ucc_rs.describe()["size"])

        thread = threading.Thread(target=watch)
        thread.start()
        for uuid in range(1, 20):
            regroup(uuid, [uuid % 2, 1 - uuid % 2], rank)
        done.set()
        thread.join()
        assert sizes == {2}
