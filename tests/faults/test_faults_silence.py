"""Ranks that are late, stopped or cut off are listed at the timeout, and harm nothing later."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.placement import ENGINES, on_hosts, one_host
from harness.rank import join_world, meet, open_store, reach, wait_for

pytestmark = pytest.mark.deadline

SECONDS = 30

PLACEMENTS = {
    **{f"one-host-{engine}": one_host(4, UCC_RS_ENGINE=engine) for engine in ENGINES},
    # Ranks 0 and 1 lead their hosts.
    **{f"2+2-{engine}": on_hosts(0, 1, 0, 1, engine=engine) for engine in ENGINES},
}
everywhere = pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
near_and_far = pytest.mark.parametrize(
    "placement", [one_host(4), on_hosts(0, 1, 2, 3)], ids=["one-host", "four-hosts"]
)
both_engines = pytest.mark.parametrize("engine", ENGINES)


def with_short_timeout(group, seconds=1):
    """Shortens the timeout once every rank is there, so that a slow start cannot trip it."""
    meet(f"timeout-{seconds}")
    group.set_timeout(timedelta(seconds=seconds))
    return group


def used_group():
    group = dist.new_group()
    check(Case("all_reduce", (300_000,)), group)
    return group


def stop_until_others_raised(rank, victim, pids):
    """The victim stops itself, and the next rank resumes it when all others reach `raised-R`."""
    if rank == victim:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif rank == (victim + 1) % len(pids):

        def resume():
            wait_for(*(f"raised-{other}" for other in range(len(pids)) if other != victim))
            os.kill(pids[victim], signal.SIGCONT)

        threading.Thread(target=resume, daemon=True).start()


@everywhere
def test_late_ranks_are_listed_with_their_last_calls(fresh, placement):
    def wait_for_two(rank, size):
        group = used_group()
        if rank == 1:
            dist.send(torch.ones(1), 3, group, tag=7)
        with_short_timeout(group)
        if rank in (0, 2):
            last_calls = [
                r"rank 1 [^;]* is late [^;]* send #1 \(to rank 3, tag 7\)",
                "rank 3 [^;]* is late [^;]* all_reduce #1",
            ]
            with blames(1, "barrier #2", "timed out", *last_calls):
                dist.barrier(group)
        meet("timed out")
        check_usable()

    fresh(placement).run(wait_for_two, seconds=SECONDS)


@everywhere
@pytest.mark.parametrize("victim", [0, 3])
def test_a_stopped_rank_is_named_even_if_it_holds_the_store(fresh, placement, victim):
    job = fresh(placement, join=False)
    pids, address = job.pids, "127.0.0.1" if placement.is_one_host else job.hosts[0].address

    def stop_one(rank, size):
        if rank == 0:
            store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
            open_store().set("port", str(store.port))
        else:
            store = dist.TCPStore(address, int(open_store().get("port")))
        join_world(store=store)
        group = with_short_timeout(used_group())
        stop_until_others_raised(rank, victim, pids)
        with blames(victim, "timed out", "does not answer", "all_reduce #1") as caught:
            check(Case("all_reduce", (300_000,)), group)
        reach(f"raised-{rank}")
        assert str(caught.value).count("(host ") == 1, caught.value
        check_usable()

    job.run(stop_one, seconds=SECONDS)


@pytest.mark.slow
@near_and_far
@pytest.mark.parametrize("groups", ["one_group", "two_groups"])
def test_a_timeout_follows_a_chain_to_the_stopped_rank(fresh, placement, groups):
    job = fresh(placement)
    pids = job.pids

    def wait_for_the_next(rank, size):
        first = dist.new_group([0, 1, 2, 3] if groups == "one_group" else [0, 1])
        rest = first if groups == "one_group" else dist.new_group([1, 2, 3])
        group = with_short_timeout(first if rank == 0 else rest, 2)
        stop_until_others_raised(rank, 3, pids)
        if rank < 3:
            with blames(3, "timed out", "does not answer"):
                dist.recv(torch.ones(1), rank + 1, group)
            reach(f"raised-{rank}")
        meet("done")

    job.run(wait_for_the_next, seconds=SECONDS)


def start_large_call(operation, rank, tensor, group):
    if operation == "all_reduce":
        return dist.all_reduce(tensor, group=group, async_op=True)
    if operation == "broadcast":
        return dist.broadcast(tensor, 1, group, async_op=True)
    if operation == "all_to_all":
        return dist.all_to_all_single(tensor, torch.ones_like(tensor), group=group, async_op=True)
    return (dist.isend if rank else dist.irecv)(tensor, 1 - rank, group)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("where", ["one-host", "two-hosts"])
@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "all_to_all", "recv"])
def test_a_stopped_rank_that_resumes_writes_nothing_into_a_failed_calls_tensor(
    fresh, engine, where, operation
):
    job = fresh(2 if where == "one-host" else on_hosts(0, 1), UCC_RS_ENGINE=engine)
    pids = job.pids

    def stop_in_mid_call(rank, size):
        tensor = torch.full((16_000_000,), float(rank))
        group = with_short_timeout(used_group())
        if rank == 1:
            # A stop that comes too late for one call lands in the next.
            with raises_naming(dist.DistBackendError, "timed out"):
                while True:
                    start_large_call(operation, rank, tensor, group).wait()
        else:
            with blames(1, "does not answer"):
                while True:
                    work = start_large_call(operation, rank, tensor.zero_(), group)
                    while not (tensor[[0, 8_000_000]].any() or work.is_completed()):
                        time.sleep(0.0002)
                    os.kill(pids[1], signal.SIGSTOP)
                    work.wait()
            tensor.fill_(-7)
            os.kill(pids[1], signal.SIGCONT)
        # These calls drive whatever UCX and libucc still hold of the failed one.
        for _ in range(3):
            check(Case("all_reduce", (300_000,)))
        assert rank == 1 or tensor.eq(-7).all()

    job.run(stop_in_mid_call, seconds=SECONDS)


@pytest.mark.slow
@both_engines
@pytest.mark.parametrize("moment", ["before_any_call", "idle", "in_traffic"])
def test_each_side_of_a_partition_names_the_other(fresh, engine, moment):
    job = fresh(on_hosts(0, 1, 2, 0, engine=engine))
    hosts = job.hosts

    def cut_off_host_0(rank, size):
        group = dist.new_group() if moment == "before_any_call" else used_group()
        if rank == 0 and moment != "in_traffic":
            hosts[0].cut_off()
        with_short_timeout(group, 2)
        if rank == 0 and moment == "in_traffic":
            threading.Timer(0.2, hosts[0].cut_off).start()
        ours, theirs = ((0, 3), (1, 2)) if rank in (0, 3) else ((1, 2), (0, 3))
        silent = [f"rank {other} [^;]* does not answer" for other in theirs]
        with blames(theirs[0], "timed out", *silent) as caught:
            while True:
                check(Case("all_reduce", (300_000,)), group)
        assert not any(f"rank {other} (" in str(caught.value) for other in ours), caught.value
        meet("raised")
        if rank == 0:
            hosts[0].reconnect()
        meet("reconnected")
        check_usable()

    job.run(cut_off_host_0, seconds=SECONDS)


def lose_packets(host, percent):
    host.nft(
        "add table inet loss\n"
        "add chain inet loss in { type filter hook input priority 0; }\n"
        f'add rule inet loss in iifname != "lo" numgen random mod 100 < {percent} counter drop'
    )


@both_engines
def test_lost_packets_are_no_fault_and_do_not_hide_one(fresh, engine):
    job = fresh(on_hosts(0, 1, 2, 1, engine=engine))
    for host in job.hosts:
        lose_packets(host, 2)

    def run_then_die(rank, size):
        for seed in range(3):
            for operation in ("all_reduce", "all_to_all", "broadcast", "send_recv"):
                check(Case(operation, (100_000,), root=seed, seed=seed))
        meet("done")
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with blames(3, "died"):
            dist.barrier()

    job.run(run_then_die, seconds=55, dying=[3])
    assert any("packets 0 " not in host.nft("list table inet loss") for host in job.hosts)


@both_engines
def test_a_cut_shorter_than_the_timeout_is_no_fault(fresh, engine):
    job = fresh(on_hosts(0, 1, engine=engine))
    hosts = job.hosts

    def ride_it_out(rank, size):
        group = used_group()
        if rank == 0:
            hosts[0].cut_off()
            threading.Timer(1.5, hosts[0].reconnect).start()
        meet("cut")
        check(Case("all_reduce", (300_000,)), group)

    job.run(ride_it_out, seconds=SECONDS)
