"""The routes of sends and receives: how they are chosen, and how often they copy."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from messages import MIB, wait_until

import ucc_rs
from harness import device, fake_gpu
from harness.calls import Case, check
from harness.errors import raises_naming
from harness.rank import meet, reach, standard_error, wait_for

# Several chunks on every route, and a short last one.
LONG = 17 * MIB + 5


def content(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.empty(length // 8 + 1, dtype=torch.int64)
        .random_(generator=generator)
        .view(torch.uint8)[:length]
    )


def transfer(rank, length, source, target, group=None):
    """From rank 0 on `source` to rank 1 on `target`. Both ranks have seen it arrive afterwards."""
    expected = content(length, seed=length)
    if rank == 0:
        dist.send(expected.to(source), 1, group)
    else:
        tensor = torch.zeros(length, dtype=torch.uint8).to(target)
        dist.recv(tensor, 0, group)
        assert torch.equal(tensor.cpu(), expected)
    dist.barrier(group)


def report(group=None):
    return ucc_rs.describe(group)["devices"]


def copied_since(before):
    """The bytes of each kind of copy, apart from the few that fences take."""
    now = fake_gpu.counters()
    kinds = ("device_to_host", "host_to_device", "within_device", "between_devices")
    grown = {kind: getattr(now, kind) - getattr(before, kind) for kind in kinds}
    return {kind: count // 1024 for kind, count in grown.items() if count >= 1024}


@pytest.mark.parametrize(
    ("route", "by_sender", "by_receiver"),
    [
        ("cuda_ipc", "within_device", "between_devices"),
        ("hosts-staged", "device_to_host", "host_to_device"),
        ("hosts-direct", "within_device", "within_device"),
    ],
)
def test_each_route_copies_once_on_each_device_and_serves_any_two_ends(
    fresh, route, by_sender, by_receiver
):
    job = fresh(device.on_route(route, "fake-nvidia"))

    @job.run
    def _copies_once(rank, size):
        transfer(rank, 8, device.mine(), device.mine())
        tensor = content(LONG, rank).to(device.mine())
        before = fake_gpu.counters()
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.barrier()
        assert copied_since(before) == {by_receiver if rank else by_sender: LONG // 1024}
        assert torch.equal(tensor.cpu(), content(LONG))
        assert [peer["route"] for peer in report()["peers"]] == [route.removeprefix("hosts-")]
        assert fake_gpu.counters().contexts == 1

    @job.run
    def _either_end_may_be_elsewhere(rank, size):
        home, other = device.mine(), torch.device("fake", 1 - device.mine().index)
        for source, target in [(home, "cpu"), (home, other), ("cpu", home), (other, home)]:
            for length in (100, 2 * MIB + 1):
                transfer(rank, length, source, target)
        transfer(rank, LONG, home, "cpu")


@pytest.mark.parametrize("route", ["hosts-direct", "hosts-staged"])
def test_once_ucx_has_device_memory_every_call_into_it_has_a_context(fresh, route):
    @fresh(device.on_route(route, "fake-nvidia")).run
    def _(rank, size):
        transfer(rank, 8, device.mine(), device.mine())
        # Any call may copy a pending chunk. These involve no device, and the second no caller.
        dist.all_reduce(torch.zeros(1))
        time.sleep(0.1)
        before = fake_gpu.counters().bindings
        future = dist.all_reduce(torch.zeros(1), async_op=True).get_future()
        wait_until(future.done)
        meet("reduced")
        assert (fake_gpu.counters().bindings > before) == (route == "hosts-direct")


def test_a_first_receive_on_the_cpu_only_postpones_the_self_test(fresh):
    @fresh(2, TEST_DEVICE="fake-nvidia").run
    def _(rank, size):
        for target in ("cpu", "cpu", *[device.mine()] * 3):
            transfer(rank, 1000, device.mine(), target)
        assert report()["routes"]["cuda_ipc"]["calls"] == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("corrupt_between_devices", "wrong bytes"), ("no_peer_access", "cuIpcOpenMemHandle")],
)
def test_a_broken_path_between_two_gpus_is_found_and_its_ring_is_freed(fresh, fault, reason):
    @fresh(device.on_route("cuda_ipc", "fake-nvidia"), FAKE_DRIVER_FAULT=fault).run
    def _(rank, size):
        with standard_error() as log:
            for _ in range(2):
                transfer(rank, MIB, device.mine(), device.mine())
            assert re.search(reason, report()["peers"][0]["reason"])
            check(Case("all_reduce", (MIB,)))
        assert re.search(reason, report()["collectives"]["reason"])
        assert set(report()["routes"]) == {"staged"}
        [warning] = log
        assert re.search(f"staged.*{reason}", warning)
        wait_until(lambda: report()["device_memory"] <= MIB)


def test_pytorchs_full_cache_is_emptied_rather_than_staging_for_good(fresh):
    @fresh(2, TEST_DEVICE="fake-nvidia", FAKE_DRIVER_FAULT="full_cache").run
    def _(rank, size):
        for _ in range(2):
            torch.empty(30 * MIB, dtype=torch.uint8, device=device.mine())
            transfer(rank, 1000, device.mine(), device.mine())
        torch.empty(30 * MIB, dtype=torch.uint8, device=device.mine())
        check(Case("all_reduce"))
        assert report()["routes"]["cuda_ipc"]["calls"] == 2


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"FAKE_UNIFIED_MEMORY": "1"}, 1),
        ({"FAKE_UNIFIED_MEMORY": "1", "UCC_RS_DEVICE_ROUTE": "staged"}, 0),
        ({}, 0),
    ],
    ids=["ucx-could", "asked-for", "ucx-could-not"],
)
def test_staging_between_hosts_warns_once_if_ucx_could_take_the_memory(fresh, variables, count):
    @fresh(device.on_route("hosts-staged", "fake-nvidia"), **variables).run
    def _(rank, size):
        with standard_error() as log:
            for group in (None, dist.new_group()):
                transfer(rank, 1000, device.mine(), device.mine(), group)
        warnings = [line for line in log if "staged" in line]
        assert len(warnings) == (count if rank == 0 else 0)
        assert all("UCC_RS_DEVICE_ROUTE=direct" in line for line in warnings)


@pytest.mark.deadline
def test_an_aborted_sends_memory_is_not_reused_while_the_peer_may_copy_it(fresh):
    @fresh(2, TEST_DEVICE="fake-nvidia").run
    def _(rank, size):
        doomed, mine = dist.new_group(), device.mine()
        for group in (doomed, None):
            transfer(rank, MIB, mine, mine, group)
        first, second = (content(MIB, seed).to(mine) for seed in (1, 2))
        if rank == 0:
            dist.send(first, 1, doomed)
            wait_for("queued")
            torch.accelerator.synchronize()
            doomed._get_backend(mine).abort()
            dist.send(second, 1)
            torch.accelerator.synchronize()
            reach("overwritten")
        else:
            tensor = torch.zeros_like(first)
            with device.gate():
                dist.recv(tensor, 0, doomed)
                reach("queued")
                wait_for("overwritten")
            assert torch.equal(tensor.cpu(), first.cpu())
            dist.recv(tensor, 0)
            assert torch.equal(tensor.cpu(), second.cpu())
        meet("checked")


@pytest.mark.gpus("2gpus-cuda_ipc")
def test_a_receive_that_is_posted_early_does_not_wait_for_the_senders_gpu(world):
    @world.run
    def _(rank, size):
        transfer(rank, 1000, device.mine(), device.mine())
        tensor, other = (content(1000, rank).to(device.mine()) for _ in range(2))
        if rank == 0:
            with device.gate():
                dist.send(tensor, 1)
                reach("announced")
                wait_for("computed")
        else:
            wait_for("announced")
            work = dist.irecv(tensor, 0)
            assert not work.is_completed()
            assert torch.equal(other.cpu(), content(1000, rank))
            reach("computed")
            work.wait()
        assert torch.equal(tensor.cpu(), content(1000))


@pytest.mark.parametrize("route", ["cuda_ipc", "hosts-staged"])
def test_a_message_of_another_size_is_dropped_and_its_memory_comes_back(fresh, route):
    @fresh(device.on_route(route, "fake-nvidia")).run
    def _(rank, size):
        # Before the self-test, and after it.
        for _ in range(2):
            tensor = content(MIB + rank).to(device.mine())
            if rank == 0:
                dist.send(tensor, 1)
            else:
                with raises_naming(dist.DistBackendError, "rank 0", str(MIB), "dropped"):
                    dist.recv(tensor, 0)
            dist.barrier()
            transfer(rank, MIB, device.mine(), device.mine())
        if rank == 0:
            wait_until(lambda: report()["send_pool"]["in_use"] == 0)
