"""Disagreement, lateness and death each end in an error that names the rank at fault."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import STYLES, Call, Case, check, check_usable, finish
from harness.errors import blames, raises_naming
from harness.rank import meet, reach, wait_for
from harness.versions import MONITORED_BARRIER_IS_GLOO_ONLY

pytestmark = pytest.mark.deadline

# What most ranks call, what rank 2 calls instead, and what the error must show of both.
DISAGREEMENTS = {
    "count": (Case("all_reduce", (2048,)), Case("all_reduce", (1024,)), ["2048", "1024"]),
    "algorithm": (Case("all_reduce", (900_000,)), Case("all_reduce", (5,)), ["900000", "5"]),
    "empty": (Case("all_reduce", (77,)), Case("all_reduce", (0,)), ["77", "0"]),
    "dtype": (Case("all_reduce"), Case("all_reduce", dtype=torch.int32), ["float32", "int32"]),
    "op": (Case("all_reduce"), Case("all_reduce", op="MAX"), ["SUM", "MAX"]),
    "operation": (Case("all_reduce"), Case("broadcast"), ["all_reduce", "broadcast"]),
    "barrier": (Case("all_reduce"), Case("barrier"), ["all_reduce", "barrier"]),
    "root": (Case("broadcast", root=3), Case("broadcast", root=1), ["root", "3", "1"]),
    **{
        f"{name}_count": (Case(name, (77,)), Case(name, (55,)), [name, "77|308", "55|220"])
        for name in ["broadcast", "reduce", "gather", "scatter", "all_gather", "reduce_scatter"]
    },
}


@pytest.mark.parametrize("disagreement", DISAGREEMENTS)
def test_a_mismatch_raises_on_every_rank_and_shows_both_sides(fresh, disagreement):
    usual, odd, words = DISAGREEMENTS[disagreement]

    def disagree(rank, size):
        with blames(2, *words):
            check(odd if rank == 2 else usual)

    fresh(4).run(disagree)


def test_dtypes_differ_although_both_are_summed_as_float32(fresh):
    def disagree(rank, size):
        with blames(2, "float32", "float8_e5m2"):
            dist.all_reduce(torch.ones(4).to(torch.float8_e5m2 if rank == 2 else torch.float32))

    fresh(3).run(disagree)


def test_sparse_tensors_of_different_shapes_raise_on_every_rank(fresh):
    def disagree(rank, size):
        with raises_naming(dist.DistBackendError, "rank 2", "sparse", "77", "55"):
            dist.all_reduce(torch.ones(55 if rank == 2 else 77).to_sparse())

    fresh(3).run(disagree)


def test_uneven_counts_are_compared_pair_by_pair(fresh):
    def disagree(rank, size):
        sent = [77, 77, 77]
        received = [77, 55, 77] if rank == 2 else sent
        with raises_naming(dist.DistBackendError, "all_to_all", "rank 2", "77|308", "55|220"):
            dist.all_to_all_single(torch.empty(sum(received)), torch.ones(231), received, sent)

    fresh(3).run(disagree)


def test_coalesced_calls_of_different_lengths_do_not_pair_with_the_next_call(fresh):
    def disagree(rank, size):
        with blames(2):
            dist.all_reduce_coalesced([torch.ones(4) for _ in range(1 if rank == 2 else 2)])

    fresh(3).run(disagree)


def test_an_error_gives_the_calls_number_its_group_and_the_culprits_pid(fresh):
    job = fresh(3)
    pid = job.pids[2]

    @job.run
    def _(rank, size):
        group = dist.new_group(group_desc="dp")
        for _ in range(11):
            dist.barrier(group)
        with blames(2, "all_reduce #12", "dp", f"pid {pid}"):
            dist.all_reduce(torch.ones(1 + (rank == 2)), group=group)


@pytest.mark.parametrize("style", STYLES[1:])
def test_an_async_failure_reaches_the_work_and_its_future(fresh, style):
    def disagree(rank, size):
        work = dist.all_reduce(torch.ones(1 + (rank == 2)), async_op=True)
        if style == "poll":
            finish(work, style)
        elif style == "future":
            with raises_naming(RuntimeError, "all_reduce", "rank 2"):
                finish(work, style)
        with blames(2, "all_reduce"):
            work.wait()
        assert work.is_completed()

    fresh(3).run(disagree)


def test_a_failed_group_refuses_further_calls_and_other_groups_go_on(fresh):
    def disagree(rank, size):
        group = dist.new_group()
        with blames(2):
            dist.all_reduce(torch.ones(1 + (rank == 2)), group=group)
        with blames(2):
            dist.barrier(group)
        assert "rank 2" in ucc_rs.describe(group)["error"]
        check_usable()
        check_usable(dist.new_group())

    fresh(3).run(disagree)


WAITING_CALLS = {
    "all_reduce": lambda group: dist.all_reduce(torch.ones(3), group=group),
    "all_gather": lambda group: check(Case("all_gather", (300_000,)), group),
    "broadcast": lambda group: dist.broadcast(torch.ones(3), 0, group),
    "barrier": lambda group: dist.barrier(group, async_op=True).wait(),
    "recv": lambda group: dist.recv(torch.ones(3), 2, group),
    "send": lambda group: dist.send(torch.ones(300_000), 2, group),
}


@pytest.mark.parametrize("operation", WAITING_CALLS)
def test_a_late_rank_is_named_at_the_timeout(fresh, operation):
    def wait_for_rank_2(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank != 2:
            with blames(2, operation, "(?i:time[ds]? ?out)"):
                WAITING_CALLS[operation](group)
        meet("timed out")
        check_usable()

    fresh(3).run(wait_for_rank_2, seconds=20)


def test_monitored_barrier_names_the_missing_rank(fresh):
    def wait_for_rank_2(rank, size):
        refusal = pytest.raises(ValueError, match="GLOO")
        if rank != 2:
            with refusal if MONITORED_BARRIER_IS_GLOO_ONLY else blames(2, "monitored_barrier"):
                dist.monitored_barrier(timeout=timedelta(milliseconds=300))
        meet("timed out")

    fresh(3).run(wait_for_rank_2, seconds=20)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


# These runs end long before the group's timeout would, so only the death can explain the error.
@pytest.mark.parametrize("operation", WAITING_CALLS)
@pytest.mark.parametrize("delay", [0, 0.2], ids=["before", "during"])
def test_a_killed_rank_is_named(fresh, operation, delay):
    def lose_rank_2(rank, size):
        meet("ready")
        if rank == 2:
            threading.Event().wait(delay)
            die()
        threading.Event().wait(0.2 - delay)
        with blames(2, operation):
            WAITING_CALLS[operation](None)

    fresh(3).run(lose_rank_2, seconds=20, dying=[2])


@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_killed_in_the_middle_of_traffic_is_named(fresh, victim):
    def lose_a_rank(rank, size):
        dist.barrier()
        if rank == victim:
            threading.Timer(0.2, die).start()
        with blames(victim, "all_reduce"):
            while True:
                check(Case("all_reduce", (1_000_000,)))

    fresh(4).run(lose_a_rank, seconds=20, dying=[victim])


def test_a_death_ends_every_pending_call_and_spares_groups_without_the_victim(fresh):
    def lose_rank_2(rank, size):
        survivors = dist.new_group([0, 1])
        if rank == 2:
            wait_for("posted-0", "posted-1")
            die()
        calls = [Call(Case("all_reduce", (count,))).start("wait") for count in (1, 500_000, 1)]
        reach(f"posted-{rank}")
        for call in calls:
            with blames(2):
                call.finish("wait")
        check_usable(survivors)

    fresh(3).run(lose_rank_2, seconds=20, dying=[2])


def test_a_rank_that_finished_and_left_is_no_fault(fresh):
    def leave_early(rank, size):
        tensor = torch.full((4,), float(rank))
        if rank == 2:
            dist.send(tensor, 0)
            dist.destroy_process_group()
            reach("left")
            os._exit(0)
        wait_for("left")
        if rank == 0:
            dist.recv(tensor, 2)
            dist.send(tensor, 1)
        else:
            dist.recv(tensor, 0)
        assert tensor.eq(2).all()

    fresh(3).run(leave_early, dying=[2])
