"""What making a group asks of the store, and whom it blames when a rank dies or stops meanwhile."""

import os
import re
import signal
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT, shrink_group

import ucc_rs
from harness.calls import check_usable
from harness.errors import blames
from harness.placement import on_hosts, one_host
from harness.rank import join_world, meet, open_store, reach, wait_for
from harness.stores import SpyStore
from ucc_rs._loader import load_shim

TWO_AND_TWO = on_hosts(0, 0, 1, 1)


def placed(*cases):
    """Each case is a placement, and the ranks that the test picks on."""
    return pytest.mark.parametrize(
        ("placement", "victim"), cases, ids=lambda each: getattr(each, "name", None)
    )


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def blames_only(rank, *words):
    with blames(rank, *words) as caught:
        yield
    assert set(re.findall(r"ranks? (\d+)", str(caught.value))) == {str(rank)}, caught.value


@contextmanager
def promptly():
    start = time.monotonic()
    yield
    assert time.monotonic() - start < 3


def test_a_later_group_puts_no_address_in_the_store_and_still_knows_every_peer(fresh):
    job = fresh(on_hosts(0, 1, 2, 0, 1, 2), join=False)
    pids = job.pids

    def body(rank, size):
        sizes = []
        store = SpyStore(open_store(), lambda value: sizes.append(len(value)) or value)
        join_world(store=store)
        first, sizes[:] = max(sizes), []
        group = dist.new_group()
        calls = len(store.calls)
        check_usable(group)
        peers = [(p["rank"], p["host"], p["pid"]) for p in ucc_rs.describe(group)["peers"]]
        assert peers == [(r, f"node{r % 3}", pids[r]) for r in range(size) if r != rank]
        dist.destroy_process_group(group)
        assert len(store.calls) == calls
        meet("destroyed")
        dist.destroy_process_group()
        return first, max(sizes)

    # The longest value is a card. A UCX address for TCP alone adds more than this to it.
    assert all(later < first - 40 for first, later in job.run(body))


@pytest.mark.deadline
@placed((one_host(4), 0), (TWO_AND_TWO, 1), (on_hosts(0, 1, 2, 0), 2))
def test_a_rank_that_dies_before_it_makes_a_group_is_named_at_once(fresh, placement, victim):
    def body(rank, size):
        meet("started")
        if rank == victim:
            time.sleep(0.2)
            die()
        with promptly(), blames_only(victim, "died"):
            dist.new_group()
        meet_survivors(rank, size, victim)
        others = [other for other in range(size) if other != victim]
        if rank == others[0]:
            # Long enough for the others to look for deaths.
            time.sleep(0.4)
        check_usable(dist.new_group(others))

    fresh(placement).run(body, dying=[victim], seconds=20)


def meet_survivors(rank, size, *victims):
    reach(f"survived-{rank}")
    wait_for(*(f"survived-{other}" for other in range(size) if other not in victims))


@pytest.mark.deadline
@placed((one_host(4), 1), (on_hosts(0, 0, 1, 2), 1), (on_hosts(0, 1, 2, 0), 3))
def test_a_second_death_while_the_world_shrinks_is_named_at_once(fresh, placement, victim):
    def body(rank, size):
        meet("started")
        if rank == 0:
            die()
        with blames(0):
            dist.barrier()
        meet_survivors(rank, size, 0)
        if rank == victim:
            die()
        with promptly(), blames_only(victim, "died"):
            shrink_group([0], shrink_flags=SHRINK_ABORT if victim == 1 else SHRINK_DEFAULT)

    fresh(placement).run(body, dying=[0, victim], seconds=20)


def test_a_dead_ranks_number_does_not_fail_the_groups_of_a_shrunk_world(fresh):
    def body(rank, size):
        meet("started")
        if rank == 1:
            die()
        for make in (lambda: shrink_group([1]), dist.new_group):
            if rank == 3:
                time.sleep(0.4)
            check_usable(make())

    fresh(TWO_AND_TWO).run(body, dying=[1])


def test_a_rank_that_has_destroyed_its_only_group_may_make_the_next(fresh):
    def body(rank, size):
        join_world(backend="gloo")
        first = dist.new_group([0, 1], backend="ucc_rs")
        if rank == 1:
            dist.destroy_process_group(first)
            time.sleep(0.4)
        check_usable(dist.new_group([0, 1], backend="ucc_rs"))

    fresh(2, join=False).run(body)


@pytest.mark.deadline
@placed((TWO_AND_TWO, 1), (on_hosts(0, 1, 0, 1), 2))
def test_a_rank_that_stops_half_way_is_the_one_named(fresh, placement, victim):
    job = fresh(placement, join=False)
    pids = job.pids

    def body(rank, size):
        def stop(key):
            if "/card/" in key:
                os.kill(os.getpid(), signal.SIGSTOP)

        timeout = timedelta(seconds=2)
        load_shim()
        meet("started")
        store = SpyStore(open_store(), after_set=stop) if rank == victim else open_store()
        with blames_only(victim, "stopped half-way"):
            join_world(store=store, timeout=timeout)
        reach(f"raised-{rank}")
        if rank == 0:
            wait_for(*(f"raised-{other}" for other in range(size) if other != victim))
            os.kill(pids[victim], signal.SIGKILL)

    job.run(body, dying=[victim], seconds=20)
