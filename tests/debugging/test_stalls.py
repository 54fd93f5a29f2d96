"""Which waits warn, and what the late rank prints."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.errors import raises_naming
from harness.placement import on_hosts, one_host
from harness.process import everywhere
from harness.rank import hold_gil_until, join_world, meet, reach, standard_error, wait_for
from harness.status import STALL, stack_reports

pytestmark = pytest.mark.deadline
LATE = 3.5
TWO_PLACES = pytest.mark.parametrize(
    "placement", [one_host(3), on_hosts(0, 1, 1)], ids=lambda each: each.name
)


def dawdle(seconds=LATE):
    time.sleep(seconds)


def output_of(job, body):
    """What all ranks print meanwhile, without their hosts and pids."""

    def capture(rank, size):
        meet("start")
        with standard_error() as lines:
            body(rank)
            meet("end")
        return "".join(f"{line}\n" for line in lines)

    return re.sub(r"\(host [^)]*\)", "(…)", "".join(job.run(capture)))


def collective(rank):
    dist.all_reduce(torch.ones(1))


def future(rank):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def direct_call(rank):
    ucc_rs.Communicator().all_reduce(torch.ones(1))


def receive(rank):
    for peer in (0, 1) if rank == 2 else ():
        dist.send(torch.ones(1), peer)
    if rank == 0:
        dist.recv(torch.ones(1), 2)


def long_send(rank):
    if rank in (0, 2):
        (dist.recv if rank else dist.send)(torch.ones(1 << 22), 2 - rank)


def new_group(rank):
    dist.new_group(group_desc="dp")


def destroy(rank):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.destroy_process_group()


WORLD = 'on group "default_pg"'
WAITS = {
    collective: f"all_reduce #1 {WORLD}, and 2 ranks wait",
    future: f"all_reduce #1 {WORLD}, and 2 ranks wait",
    direct_call: f"all_reduce #1 {WORLD}, and 2 ranks wait",
    receive: f"rank 0's recv #1 (from rank 2, tag 0) {WORLD}, and 1 rank waits",
    long_send: f"rank 0's send #1 (to rank 2, tag 0) {WORLD}, and 1 rank waits",
    new_group: 'forming group "dp", and 2 ranks wait',
    destroy: f"all_reduce #1 {WORLD} (awaited in destroy_process_group), and 2 ranks wait",
}


@TWO_PLACES
@pytest.mark.parametrize("wait", WAITS)
def test_each_kind_of_wait_warns_once_and_the_late_rank_prints_its_stack(fresh, placement, wait):
    def body(rank):
        if rank == 2:
            dawdle()
        wait(rank)

    output = output_of(fresh(placement, UCC_RS_STALL_WARNING="1"), body)
    assert STALL.findall(output) == [f"rank 2 (…) is late for {WAITS[wait]} for it"]
    [stack] = stack_reports(output, 2, "stall")
    assert stack.endswith("in dawdle\n") or "in dawdle\nThread" in stack
    assert output.count("holds up the job") == 1


def test_a_call_that_nobody_waits_for_and_a_receive_from_any_rank_are_no_stall(fresh):
    def body(rank):
        tensors = [torch.ones(1) for _ in range(3)]
        if rank == 0:
            works = [dist.irecv(tensors[0], 1, tag=1), dist.all_reduce(tensors[1], async_op=True)]
            dist.recv(tensors[2])
        else:
            dawdle()
            works = [dist.isend(tensors[0], 0, tag=1), dist.all_reduce(tensors[1], async_op=True)]
            dist.send(tensors[2], 0)
        for work in works:
            work.wait()

    assert output_of(fresh(2, UCC_RS_STALL_WARNING="1"), body) == ""


def test_zero_means_never(fresh):
    def body(rank):
        dawdle(rank * LATE)
        dist.barrier()

    assert output_of(fresh(2, UCC_RS_STALL_WARNING="0"), body) == ""


def test_each_stall_of_a_job_has_its_own_warning(fresh):
    def body(rank):
        for late in (1, 0):
            dawdle(4.5 * (rank == late))
            dist.barrier()

    verdicts = STALL.findall(output_of(fresh(2, UCC_RS_STALL_WARNING="1"), body))
    assert sorted(verdict.partition(" on group")[0] for verdict in verdicts) == [
        "rank 0 (…) is late for barrier #2",
        "rank 1 (…) is late for barrier #1",
    ]


def test_a_stall_that_spreads_through_groups_and_hosts_is_one_warning(fresh):
    def body(rank):
        pairs = [dist.new_group([first, first + 1], group_desc="tp") for first in (0, 2, 4)]
        dawdle([0.3, 0, 1, 0.6, 0, 8][rank])
        if rank in (0, 2):
            dist.recv(torch.ones(1), rank + 2)
        dist.all_reduce(torch.ones(1), group=pairs[rank // 2])
        if rank in (2, 4):
            dist.send(torch.ones(1), rank - 2)

    output = output_of(fresh(on_hosts(0, 0, 1, 1, 2, 2), UCC_RS_STALL_WARNING="3"), body)
    [verdict] = STALL.findall(output)
    assert verdict.startswith('rank 5 (…) is late for all_reduce #1 on group "tp"')


def test_groups_beside_a_world_of_another_backend_warn_too(fresh):
    def body(rank):
        join_world(backend="gloo")
        dist.barrier()
        groups = [dist.new_group(pair, backend="ucc_rs") for pair in ([0, 1], [1, 2])]
        dawdle(LATE * (rank == 2))
        for group in groups[rank // 2 : rank + 1]:
            dist.all_reduce(torch.ones(1), group=group)

    output = output_of(fresh(3, join=False, UCC_RS_STALL_WARNING="1.5"), body)
    assert 'rank 2 (…) is late for all_reduce #1 on group "2", and 1 rank waits for it' in (
        STALL.findall(output)
    )


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_is_late_for_the_first_group_is_named_once(fresh, late):
    def body(rank):
        dawdle(LATE * (rank == late))
        join_world()

    job = fresh(4, join=False, UCC_RS_STALL_WARNING="1")
    job.run(lambda rank, size: ucc_rs.Options and None, seconds=240)
    assert STALL.findall(output_of(job, body)) == [
        f'rank {late} has not arrived for forming group "default_pg"'
    ]


@everywhere(2)
def test_a_rank_that_holds_the_gil_says_so_before_the_others_raise(fresh, placement):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=4))
        if rank == 1:
            hold_gil_until("raised")
            return
        with raises_naming(dist.DistBackendError, "rank 1", "is late"):
            dist.barrier(group)
        reach("raised")

    output = output_of(fresh(placement, UCC_RS_STALL_WARNING="1"), body)
    for occasion in ("stall", "timeout"):
        [report] = stack_reports(output, 1, occasion)
        assert report.startswith("No stack: it could not get the GIL within 1 s")


@TWO_PLACES
def test_a_rank_that_never_makes_a_group_prints_its_stack_before_the_others_raise(fresh, placement):
    def body(rank, size):
        if rank == 2:
            with standard_error() as lines:
                reach("listening")
                wait_for("raised")
            return "".join(f"{line}\n" for line in lines)
        wait_for("listening")
        with raises_naming(dist.DistBackendError, "rank 2 never arrived"):
            dist.new_group(timeout=timedelta(seconds=1))
        reach("raised")

    [stack] = stack_reports(fresh(placement).run(body)[2], 2, "timeout")
    assert "in wait_for" in stack


@TWO_PLACES
def test_a_timeout_on_a_rank_that_waits_in_another_group_shows_who_holds_that_up(fresh, placement):
    def body(rank):
        dp = dist.new_group([0, 1], timeout=timedelta(seconds=2))
        tp = dist.new_group([1, 2], group_desc="tp")
        if rank == 0:
            with raises_naming(dist.DistBackendError, "rank 1", "is itself waiting"):
                dist.barrier(dp)
            reach("raised")
            return
        if rank == 2:
            wait_for("raised")
        dist.barrier(tp)

    output = output_of(fresh(placement), body)
    assert 'which waits too: rank 2 (…) is late for barrier #1 on group "tp"' in output
    [stack] = stack_reports(output, 2, "timeout")
    assert "in wait_for" in stack


def test_a_bad_time_is_refused(fresh):
    def body(rank, size):
        with raises_naming(ValueError, "UCC_RS_STALL_WARNING", "seconds"):
            join_world()

    fresh(1, join=False, UCC_RS_STALL_WARNING="1min").run(body)
