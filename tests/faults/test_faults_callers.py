"""Disagreement, Ctrl-C, waits with a timeout and aborts, on one host and across hosts."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Call, Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.placement import ENGINES, on_hosts, one_host
from harness.rank import meet, reach, wait_for

PLACEMENTS = {
    **{f"one-host-{engine}": one_host(4, UCC_RS_ENGINE=engine) for engine in ENGINES},
    # Ranks 0 and 1 lead their hosts.
    **{f"2+2-{engine}": on_hosts(0, 1, 0, 1, engine=engine) for engine in ENGINES},
}
everywhere = pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)

# What most ranks call, what one calls instead, and what the error must show of both.
DISAGREEMENTS = [
    (Case("all_reduce", (2048,)), Case("all_reduce", (1024,)), ["2048", "1024"]),
    (Case("all_reduce", (900_000,)), Case("all_reduce", (5,)), ["900000", "5"]),
    (Case("all_reduce"), Case("all_reduce", dtype=torch.int32), ["float32", "int32"]),
    (Case("all_reduce"), Case("all_reduce", op="MAX"), ["SUM", "MAX"]),
    (Case("all_reduce"), Case("barrier"), ["all_reduce", "barrier"]),
    (Case("all_to_all"), Case("all_gather"), ["all_to_all", "all_gather"]),
    (Case("broadcast", root=0), Case("broadcast", root=2), ["root", "0", "2"]),
    (Case("broadcast", (77,)), Case("broadcast", (55,)), ["77", "55"]),
    (Case("scatter", (77,)), Case("scatter", (55,)), ["77|308", "55|220"]),
    (Case("reduce", (77,)), Case("reduce", (55,)), ["77", "55"]),
]


def when_pending(group, count, action):
    """Runs `action` on another thread, once `describe` lists this many pending calls."""

    def watch():
        while len(pending := ucc_rs.describe(group)["pending"]) < count:
            time.sleep(0.01)
        action(pending)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


@everywhere
@pytest.mark.parametrize("odd_rank", [1, 3])
def test_every_rank_sees_both_sides_of_a_mismatch(fresh, placement, odd_rank):
    def disagree(rank, size):
        for usual, odd, words in DISAGREEMENTS:
            group = dist.new_group()
            with blames(odd_rank, *words):
                check(odd if rank == odd_rank else usual, group)
            dist.destroy_process_group(group)
        sent = [77] * size
        received = [55, 77, 77, 77] if rank == odd_rank else sent
        with blames(odd_rank, "all_to_all", "rank 0", "77|308", "55|220"):
            output, group = torch.empty(sum(received)), dist.new_group()
            dist.all_to_all_single(output, torch.ones(sum(sent)), received, sent, group)
        check_usable()

    fresh(placement).run(disagree)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("hosts", [(0, 0, 0, 0), (0, 1, 0, 1), (0, 1, 2, 3)], ids=str)
def test_a_group_that_one_rank_has_formed_forms_on_all_however_soon_it_fails(fresh, hosts, engine):
    def abort_at_once(rank, size):
        for aborter in 10 * list(range(size)):
            group = dist.new_group()
            if rank == aborter:
                group.abort()
            with blames(aborter, "barrier #1", "aborted"):
                dist.barrier(group)
            dist.destroy_process_group(group)
        check_usable()

    fresh(on_hosts(*hosts, engine=engine)).run(abort_at_once)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_receive_of_the_wrong_size_from_another_host_gives_both_sizes(fresh, engine):
    def exchange(rank, size):
        for sent, wanted in [(9, 8), (8, 9), (300_001, 300_000), (300_000, 9), (9, 300_000)]:
            if rank == 0:
                dist.send(torch.ones(sent), 1)
                continue
            memory = torch.full((400_000,), -1.0)
            with blames(0, str(4 * sent), str(4 * wanted)):
                dist.recv(memory[:wanted], 0)
            assert memory.eq(-1).all()
        check(Case("send_recv"))

    fresh(on_hosts(0, 1, engine=engine)).run(exchange)


@everywhere
def test_a_wait_that_runs_out_leaves_the_group_and_the_call_alive(fresh, placement):
    def wait_briefly(rank, size):
        for operation in ("all_reduce", "send_recv"):
            call = Call(Case(operation, (300_000,)))
            if rank == 1:
                wait_for(f"{operation} ran out")
            call.start("wait")
            if rank == 2:
                with raises_naming(dist.DistBackendError, "timed out", "50 ms"):
                    call._handles[-1].wait(timedelta(milliseconds=50))
                reach(f"{operation} ran out")
            call.finish("wait")

    fresh(placement).run(wait_briefly)


def destroy_with_a_call_pending(group):
    dist.barrier(group, async_op=True)
    dist.destroy_process_group(group)


BLOCKING_CALLS = {
    # First, because after a Ctrl-C it no longer waits.
    "destroy": destroy_with_a_call_pending,
    "all_reduce": lambda group: dist.all_reduce(torch.ones(300_000), group=group),
    "barrier": lambda group: dist.barrier(group),
    "wait": lambda group: dist.barrier(group, async_op=True).wait(),
    "wait with a limit": lambda group: dist.irecv(torch.ones(1), 1, group).wait(timedelta(1)),
    "send": lambda group: dist.send(torch.ones(300_000), 1, group),
    "recv": lambda group: dist.recv(torch.ones(1), 1, group),
    "recv from any": lambda group: dist.recv(torch.ones(1), group=group),
    "objects": lambda group: dist.all_gather_object([None] * 4, "x", group),
}


@pytest.mark.deadline
@everywhere
def test_ctrl_c_ends_any_blocking_call(fresh, placement):
    def interrupt(pending):
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    def be_interrupted(rank, size):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name, call in BLOCKING_CALLS.items():
            group = dist.new_group()
            if rank == 0:
                when_pending(group, 1, interrupt)
                with pytest.raises(KeyboardInterrupt):
                    call(group)
            meet(name)
        check_usable()

    fresh(placement).run(be_interrupted, seconds=30)


@everywhere
def test_another_thread_lists_the_pending_calls_and_aborts_them(fresh, placement):
    def abort(rank, size):
        group, listed = dist.new_group(), []
        check_usable(group)
        meet("ready")
        if rank == 1:
            wait_for("aborted")
            with blames(2, "aborted"):
                dist.all_reduce(torch.ones(300_000), group=group)
                dist.barrier(group)
        else:
            works = [
                dist.all_reduce(torch.ones(300_000), group=group, async_op=True),
                dist.irecv(torch.ones(1), 2 if rank != 2 else 1, group, tag=5),
            ]
            if rank == 2:
                aborter = when_pending(group, 3, lambda now: (listed.extend(now), group.abort()))
            with blames(2, "barrier #3", "aborted"):
                dist.barrier(group)
            for work in works:
                with blames(2, "aborted"):
                    work.wait()
        if rank == 2:
            aborter.join()
            reach("aborted")
            calls = ["all_reduce #2", "barrier #3", "recv #1 (from rank 1, tag 5)"]
            assert [entry.partition(" on group")[0] for entry in listed] == calls
        assert ucc_rs.describe(group)["pending"] == []
        check(Case("all_reduce", (300_000,)))

    fresh(placement).run(abort, seconds=30)


@everywhere
def test_an_abort_in_the_middle_of_traffic_spares_other_groups(fresh, placement):
    def abort(rank, size):
        for aborter in range(size):
            group = dist.new_group()
            check(Case("all_reduce", (300_000,)), group)
            meet(f"ready for {aborter}")
            if rank == aborter:
                threading.Timer(0.05, group.abort).start()
            with blames(aborter, "aborted"):
                while True:
                    check(Case("all_reduce", (1_000_000,)), group)
            check(Case("all_reduce", (300_000,)))

    fresh(placement).run(abort)
