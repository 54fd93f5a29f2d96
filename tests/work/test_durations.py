"""`Work._get_duration`, once a group times its calls."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from harness.errors import raises_naming
from harness.rank import meet, reach, wait_for

PAUSE_MS = 600


def test_a_call_that_was_not_timed_or_has_not_ended_says_so(fresh):
    def body(rank, size):
        world, options = dist.group.WORLD, dist.AllreduceOptions()
        for options.asyncOp in (False, True):
            work = world.allreduce([torch.ones(1)], options)
            work.wait()
            with raises_naming(RuntimeError, "_enable_collectives_timing"):
                work._get_duration()
        world._enable_collectives_timing()
        if rank == 1:
            wait_for("asked")
        work = dist.barrier(async_op=True)
        if rank == 0:
            with raises_naming(RuntimeError, "has not completed"):
                work._get_duration()
        reach("asked")
        work.wait()

    fresh(2).run(body)


@pytest.mark.deadline
def test_a_duration_has_the_wait_for_peers_but_not_that_for_earlier_calls(fresh):
    def body(rank, size):
        world, blocking = dist.group.WORLD, dist.AllreduceOptions()
        blocking.asyncOp = False
        world._enable_collectives_timing()
        if rank == 1:
            wait_for("posted")
            time.sleep(PAUSE_MS / 1000)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        works.append((dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank))
        reach("posted")
        works.append(world.allreduce([torch.ones(1)], blocking))
        meet("ended")
        time.sleep(2 * PAUSE_MS / 1000)
        for work in works:
            work.wait()
        recorded = None
        if hasattr(c10d, "FlightRecorderHook"):
            entries = json.loads(c10d._dump_fr_trace_json(backend="ucc_rs"))["entries"]
            recorded = [entry["duration_ms"] for entry in entries]
        return [work._get_duration() for work in works], recorded

    durations, recorded = fresh(2).run(body)[0]
    first, second, message, blocking = durations
    assert PAUSE_MS <= first < 3 * PAUSE_MS and PAUSE_MS <= message < 3 * PAUSE_MS
    assert 0 < second < PAUSE_MS and 0 < blocking < PAUSE_MS
    assert recorded is None or recorded == pytest.approx(durations)
