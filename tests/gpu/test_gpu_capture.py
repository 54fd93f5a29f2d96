"""A graph capture in global mode survives what our threads do meanwhile.

Only NVIDIA's driver lets a thread exempt itself from another's capture.
"""

import time

import pytest
import torch
import torch.distributed as dist
from messages import MIB, ROUTES, blank, holds, message, open_routes, wait_until

from harness import device, fake_gpu
from harness.calls import check_usable
from harness.rank import reach, wait_for

SIZE = 5 * MIB  # Between hosts, a shorter collective would not take the direct route.


def isend(rank):
    tensor = message(SIZE, 1) if rank == 0 else blank(SIZE)
    return (dist.isend if rank == 0 else dist.irecv)(tensor, 1 - rank), tensor


def irecv(rank):
    tensor = message(SIZE, 1) if rank == 1 else blank(SIZE)
    return (dist.isend if rank == 1 else dist.irecv)(tensor, 1 - rank), tensor


def all_reduce(rank):
    tensor = message(SIZE, 1) if rank == 1 else blank(SIZE)
    return dist.all_reduce(tensor, async_op=True), tensor


def moved_during_a_capture(start):
    """Rank 0 captures from before rank 1 posts its call until both calls are over."""

    def program(rank, size):
        if rank == 1:
            wait_for("capturing")
        work, tensor = start(rank)
        if rank == 0:
            future = work.get_future()
            with device.capturing():
                reach("capturing")
                wait_for("over")
                wait_until(future.done)
                time.sleep(0.02)  # For threads that still watch the device's part of the call.
        work.wait()
        assert holds(tensor, 1)
        reach("over")

    return program


@pytest.mark.routes(*ROUTES)
def test_pending_calls_move_during_a_capture(fresh, placement):
    job = fresh(placement)
    # The first turn also tests the routes and takes their memory.
    for _ in range(2):
        for start in (irecv, isend, all_reduce):
            job.run(moved_during_a_capture(start))
        job.run(lambda rank, size: open_routes(rank))


@pytest.mark.routes("cuda_ipc")
def test_a_destroyed_groups_memory_is_freed_during_a_capture(fresh, placement):
    @fresh(placement).run
    def _(rank, size):
        check_usable()
        holdings = fake_gpu.driver.fake_driver_holdings if device.is_fake() else None
        before, group = holdings and holdings(), dist.new_group()
        check_usable(group)
        torch.accelerator.synchronize()
        # Rank 0 cannot free what rank 1 has open, so that is left to one of its threads.
        if rank == 1:
            wait_for("capturing")
        dist.destroy_process_group(group)
        if rank == 0:
            with device.capturing():
                assert not holdings or holdings() > before
                reach("capturing")
                # The real driver does not say what it holds. A refused free would never end.
                deadline = time.monotonic() + (10 if holdings else 1)
                wait_until(
                    lambda: time.monotonic() > deadline or (holdings and holdings() == before)
                )
            assert not holdings or holdings() == before
        check_usable()
