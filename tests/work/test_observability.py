"""describe(), PyTorch's profiler and PyTorch's debug checks."""

import json
import platform
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import ucc_rs
from harness.calls import Case, check
from harness.operations import OPERATIONS
from harness.rank import join_world, reach, subgroup, wait_for
from harness.versions import DEBUG_CHECKER_LACKS

MIB = 2**20


@pytest.mark.one_host
def test_describe_gives_the_route_to_each_peer(world):
    pids = world.pids
    for rank, description in enumerate(world.run(lambda rank, size: ucc_rs.describe())):
        assert (description["rank"], description["size"]) == (rank, world.size)
        assert (description["error"], description["pending"]) == (None, [])
        peers = description["peers"]
        assert [(peer["rank"], peer["pid"], peer["host"], peer["route"]) for peer in peers] == [
            (peer, pid, socket.gethostname(), "shm")
            for peer, pid in enumerate(pids)
            if peer != rank
        ]
        assert all(peer["reason"] for peer in peers)


@pytest.mark.ranks(1)
def test_describe_gives_the_widest_vector_instructions_of_this_cpu(world):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if platform.machine() == "aarch64":
        expected = "neon"
    elif {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        expected = "avx512"
    else:
        expected = "avx2" if {"avx2", "f16c"} <= flags else "scalar"
    assert world.run(lambda rank, size: ucc_rs.describe()["vector_instructions"]) == [expected]


@pytest.mark.one_host
@pytest.mark.ranks(3)
def test_describe_counts_the_traffic_of_each_group_apart(world):
    @world.run
    def _(rank, size):
        group = subgroup(0, 1, 2)
        of_world, before = ucc_rs.describe()["routes"], ucc_rs.describe(group)["routes"]["shm"]
        for _ in range(5):
            dist.all_reduce(torch.ones(1000), group=group)
        after = ucc_rs.describe(group)["routes"]["shm"]
        assert after["calls"] - before["calls"] == 5
        assert 5 * 4000 <= after["bytes"] - before["bytes"] <= 5 * 4000 * size
        assert ucc_rs.describe()["routes"] == of_world


@pytest.mark.ranks(2)
def test_describe_lists_pending_calls(world):
    @world.run
    def _(rank, size):
        if rank == 1:
            wait_for("described")
        work = dist.all_reduce(torch.ones(4), async_op=True)
        if rank == 0:
            (pending,) = ucc_rs.describe()["pending"]
            assert "all_reduce" in pending
            reach("described")
        work.wait()
        assert ucc_rs.describe()["pending"] == []


@pytest.mark.parametrize("size", [2, 8])
def test_collectives_use_under_8_mib_of_shared_memory_per_rank(fresh, size):
    def mapped_bytes():
        total = 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            if permissions.endswith("s") and ("memfd:" in line or "/dev/shm" in line):
                start, end = (int(address, 16) for address in span.split("-"))
                total += end - start
        return total

    def measure(rank, size):
        for operation in ("all_reduce", "all_to_all_single", "all_gather", "broadcast"):
            check(Case(operation, (16 * MIB // size,), torch.uint8))
        dist.all_reduce(torch.ones(8 * MIB))
        assert 0 < ucc_rs.describe()["shared_memory"]["collectives"] < 8 * MIB
        assert 0 < mapped_bytes() < size * 8 * MIB

    fresh(size).run(measure)


def test_describe_refuses_a_group_of_another_backend(fresh):
    def describe(rank, size):
        join_world(backend="gloo")
        with pytest.raises(ValueError, match="ucc_rs"):
            ucc_rs.describe()

    fresh(1, join=False).run(describe)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("style", ["blocking", "future"])
def test_calls_appear_in_the_profiler(world, style):
    operations = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"]
    operations += ["gather", "scatter", "all_to_all", "barrier", "send_recv"]

    @world.run
    def _(rank, size):
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            for operation in operations:
                check(Case(operation, (37, 5)), style=style)
        events = [event for event in profiler.events() if event.name.startswith("ucc_rs:")]
        expected = [f"ucc_rs:{name}" for name in [*operations[:-1], "send", "recv"]]
        assert sorted(event.name for event in events) == sorted(expected)
        shapes = {event.name: event.input_shapes for event in events}
        for name in ("all_reduce", "broadcast", "all_gather", "send", "recv"):
            assert [37, 5] in shapes[f"ucc_rs:{name}"]


@pytest.mark.ranks(3)
def test_a_trace_has_each_calls_sizes_and_group(world, tmp_path):
    @world.run
    def _(rank, size):
        if not (group := subgroup(0, 2)):
            return
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            dist.all_gather_into_tensor(torch.empty(154), torch.ones(77), group)
        trace = tmp_path / f"{rank}.json"
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
        (call,) = [
            event["args"]
            for event in events
            if event.get("name") == "record_param_comms" and event["args"]["In msg nelems"]
        ]
        assert (call["In msg nelems"], call["Out msg nelems"]) == (77, 154)
        assert (call["Process Group Name"], call["Group size"]) == (group.group_name, 2)


def test_debug_detail_runs_every_operation_and_catches_a_mismatch(fresh):
    def debug(rank, size):
        dist.set_debug_level_from_env()
        assert dist.get_debug_level() == dist.DebugLevel.DETAIL
        join_world()
        for operation in OPERATIONS:
            if operation in DEBUG_CHECKER_LACKS:
                with pytest.raises(RuntimeError, match="does not support"):
                    check(Case(operation))
            else:
                check(Case(operation))
        assert ucc_rs.describe()["routes"]["shm"]["calls"] > 0
        with pytest.raises(RuntimeError, match=r"(?i)mismatch|rank 2"):
            dist.all_reduce(torch.ones(1 + (rank == 2)))

    fresh(3, join=False, TORCH_DISTRIBUTED_DEBUG="DETAIL").run(debug)
