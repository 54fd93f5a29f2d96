"""PyTorch's Flight Recorder, in the versions that attach it to other backends than their own."""

import json
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from harness.errors import blames, raises_naming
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


@pytest.mark.parametrize("style", ["blocking", "future"])
def test_a_failure_is_dumped_before_it_is_raised(fresh, tmp_path, style):
    def body(rank, size):
        dist.broadcast(torch.ones(1), 0)
        meet("started")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if style == "blocking":
            with blames(1):
                dist.all_reduce(torch.ones(4))
        else:
            with raises_naming(RuntimeError, "rank 1"):
                dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()
        return [pickle.loads(path.read_bytes())["entries"] for path in tmp_path.glob("trace0")]

    job = fresh(2, TORCH_FR_DUMP_ON_TIMEOUT="1", TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/trace")
    dumps = job.run(body, dying=[1])[0]
    expected = [("ucc_rs:broadcast", "completed"), ("ucc_rs:all_reduce", "scheduled")]
    assert [*map(states, dumps)] == ([expected] if RECORDS_PLUGINS else [])


def test_an_error_that_leaves_the_group_usable_dumps_nothing(fresh, tmp_path):
    def body(rank, size):
        if rank == 0:
            dist.send(torch.ones(4), 1)
        else:
            with blames(0):
                dist.recv(torch.ones(5), 0)
        dist.barrier()
        dist.destroy_process_group()

    fresh(2, TORCH_FR_DUMP_ON_TIMEOUT="1", TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/trace").run(body)
    assert not list(tmp_path.iterdir())
