"""PyTorch's Flight Recorder, in the versions that attach it to other backends than their own."""

import json
import os
import signal

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from harness.errors import blames
from harness.rank import meet, reach, wait_for

RECORDS_PLUGINS = hasattr(c10d, "FlightRecorderHook")


def states(entries):
    return [(entry["profiling_name"], entry["state"]) for entry in entries]


def recorded():
    arguments = {"backend": "ucc_rs"} if RECORDS_PLUGINS else {}
    return json.loads(c10d._dump_fr_trace_json(**arguments)).get("entries", [])


def test_finished_and_pending_calls_are_told_apart(fresh):
    def body(rank, size):
        dist.all_reduce(torch.ones(3, 5))
        if rank == 1:
            wait_for("looked")
        work = dist.broadcast(torch.ones(7), 1, async_op=True)
        entries = recorded()
        reach("looked")
        work.wait()
        return entries, recorded()

    during, after = fresh(2).run(body)[0]
    if RECORDS_PLUGINS:
        done = ("ucc_rs:all_reduce", "completed")
        assert states(during) == [done, ("ucc_rs:broadcast", "scheduled")]
        assert states(after) == [done, ("ucc_rs:broadcast", "completed")]
        assert [entry["input_sizes"] for entry in after] == [[[3, 5]], [[7]]]
    else:
        assert after == []


def test_the_call_that_failed_is_still_on_record(fresh):
    def body(rank, size):
        dist.broadcast(torch.ones(1), 0)
        meet("started")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with blames(1):
            dist.all_reduce(torch.ones(4))
        return states(recorded())

    expected = [("ucc_rs:broadcast", "completed"), ("ucc_rs:all_reduce", "scheduled")]
    assert fresh(2).run(body, dying=[1])[0] == (expected if RECORDS_PLUGINS else [])
