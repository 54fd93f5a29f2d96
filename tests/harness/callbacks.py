"""Collectives that tell by their sums what they were paired with, and callbacks that post them."""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from harness import device
from harness.rank import meet, reach, wait_for

SHORT_SECONDS = 2.4
# After half of a group's timeout, the ranks vote on letting later calls pass a blocked callback.
# A stall this long starts that vote, and ends before `SHORT_SECONDS`.
STALL_SECONDS = 1.6


def short_timeout_group():
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=SHORT_SECONDS))
    meet("made")
    return group


def filled(value):
    return torch.full((4,), float(value)).to(device.mine())


def post(value, group=None):
    return dist.all_reduce(filled(value), group=group, async_op=True)


def total(work):
    work.wait()
    (result,) = work.result()
    assert result.cpu().eq(result[0].item()).all()
    return result[0].item()


def adding(value, group=None, *, after=0):
    """A callback that sleeps, sums `value` over the group, and returns the sum."""

    def callback(future):
        time.sleep(after)
        return total(post(value, group))

    return callback


class Skew:
    """Makes a future pending on rank 0 when its callback is attached, and finished on the others.

    The callback then runs later, on another thread, on rank 0, and inline on the others.
    """

    def __init__(self, name="attached"):
        self._name, self._is_early = name, dist.get_rank() == 0

    def future(self, group=None):
        if not self._is_early:
            wait_for(self._name)
        future = post(1, group).get_future()
        if not self._is_early:
            future.wait()
        return future

    def attached(self):
        if self._is_early:
            reach(self._name)


def pending_future(group):
    """A future that is pending on every rank, and what every rank calls to let it complete."""
    name, gate = f"gate of {(group or dist.group.WORLD).group_name}", threading.Event()
    if dist.get_rank() == 0:
        post(1, group).get_future().then(lambda done: gate.wait())
        reach(name)
    else:
        wait_for(name)
        post(1, group)

    def release():
        reach(f"{name} {dist.get_rank()}")
        if dist.get_rank() == 0:
            threading.Thread(target=open_gate).start()

    def open_gate():
        wait_for(*(f"{name} {rank}" for rank in range(dist.get_world_size())))
        gate.set()

    return post(1, group).get_future(), release
