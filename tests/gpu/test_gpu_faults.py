"""A dead peer, a silent one or an abort leaves no stream stuck."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import device, fake_gpu
from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.rank import meet, reach, wait_for
from ucc_rs._loader import load_shim

pytestmark = pytest.mark.deadline

FOR_EVER = 600_000


def ones():
    return torch.ones(5000).to(device.mine())


def assert_the_device_works():
    torch.accelerator.synchronize()
    assert (ones() * 2).cpu().eq(2).all()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.gpus("2gpus-cuda_ipc", "2gpus-staged", "direct")
@pytest.mark.parametrize("operation", ["all_reduce", "recv"])
def test_a_peer_that_dies_before_its_call_is_blamed(fresh, placement, operation):
    def body(rank, size):
        check_usable()
        tensor = torch.ones(2**21).to(device.mine())
        meet("warm")
        if rank == 1:
            die()
        with blames(1):
            dist.all_reduce(tensor) if operation == "all_reduce" else dist.recv(tensor, 1)
        assert_the_device_works()

    fresh(placement).run(body, dying=[1])


@pytest.mark.gpus("2gpus-cuda_ipc")
@pytest.mark.parametrize("operation", ["all_reduce", "send_recv"])
def test_a_stream_that_waits_for_a_dead_peer_is_released(fresh, placement, operation):
    def body(rank, size):
        check(Case(operation))
        # Both ranks then know how their self-tests went.
        dist.barrier()
        tensor = ones()
        device.stall(FOR_EVER * rank)
        if operation == "all_reduce":
            work = dist.all_reduce(tensor, async_op=True)
        else:
            work = (dist.isend if rank == 1 else dist.irecv)(tensor, 1 - rank)
        work.wait()
        meet("queued")
        if rank == 1:
            die()
        assert_the_device_works()
        with blames(1, "void"):
            work.wait()
        with blames(1):
            dist.all_reduce(tensor)

    fresh(placement).run(body, dying=[1])


@pytest.mark.gpus("2gpus-cuda_ipc")
@pytest.mark.parametrize("ending", ["abort", "timeout"])
def test_a_stream_that_waits_for_a_stalled_peer_is_released(fresh, placement, ending):
    @fresh(placement).run
    def _(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=2 if ending == "timeout" else 600))
        check_usable(group)
        tensor = ones()
        device.stall(FOR_EVER * rank)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        work.wait()
        if rank == 1:
            return wait_for("released")
        if ending == "abort":
            group._get_backend(device.mine()).abort()
        assert_the_device_works()
        with raises_naming(dist.DistBackendError, "void"):
            work.wait()
        with blames(1) if ending == "timeout" else raises_naming(dist.DistBackendError, "aborted"):
            dist.all_reduce(tensor, group=group)
        reach("released")


@pytest.mark.gpus("2gpus-cuda_ipc", "2gpus-staged")
def test_a_mismatch_is_an_error_on_every_rank(fresh, placement):
    @fresh(placement).run
    def _(rank, size):
        with raises_naming(dist.DistBackendError, "5000", "4999"):
            dist.all_reduce(ones()[rank:])
        assert_the_device_works()


@pytest.mark.slow
@pytest.mark.gpus("2gpus-cuda_ipc", "2gpus-staged")
@pytest.mark.parametrize("way", ["destroy", "exit"])
def test_a_message_survives_its_senders_leaving(fresh, placement, way):
    @fresh(placement).run
    def _(rank, size):
        check(Case("send_recv"))
        # Longer than an exiting process waits for its pending calls.
        tensor = device.late(torch.full((5000,), float(rank)), 3000 * rank)
        (dist.send if rank == 1 else dist.recv)(tensor, 1 - rank)
        if rank == 1:
            dist.destroy_process_group() if way == "destroy" else load_shim().finalize()
        assert tensor.cpu().eq(1).all()


def test_a_destroyed_group_gives_the_driver_everything_back(fresh):
    @fresh(2, TEST_DEVICE="fake-nvidia").run
    def _(rank, size):
        group = dist.new_group()
        assert fake_gpu.driver.fake_driver_holdings() == 0
        check(Case("all_reduce"), group)
        check(Case("send_recv"), group)
        assert fake_gpu.driver.fake_driver_holdings() > 0
        dist.destroy_process_group(group)
        while fake_gpu.driver.fake_driver_holdings() > 0:
            time.sleep(0.01)


@pytest.mark.parametrize("operation", ["all_reduce", "send_recv"])
def test_after_the_last_group_memory_is_kept_until_the_peer_has_closed_it(fresh, operation):
    @fresh(2, TEST_DEVICE="fake-nvidia").run
    def _(rank, size):
        check(Case(operation))
        meet("checked")
        # Closing waits for the device, and meanwhile the ranks' connection ends.
        device.stall(500 * rank)
        dist.destroy_process_group()
        while fake_gpu.driver.fake_driver_holdings() > 0:
            time.sleep(0.01)
        assert_the_device_works()
