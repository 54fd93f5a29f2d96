"""A send copies its tensor into a bounded pool, and so waits for neither the GPU nor the peer."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from messages import (
    MIB,
    ROUTES,
    assert_took_the_route_of,
    blank,
    deliver,
    holds,
    message,
    open_routes,
    receive_and_check,
    wait_until,
)

import ucc_rs
from harness import device
from harness.errors import blames
from harness.rank import has_reached, meet, reach, standard_error, wait_for
from ucc_rs._loader import load_shim

SIZE = 3 * MIB


def send_pool(group=None):
    return ucc_rs.describe(group)["devices"]["send_pool"]


def wait_for_an_idle_pool():
    wait_until(lambda: send_pool()["in_use"] == 0)


def send_behind_a_gate(fate):
    def program(rank, size):
        if rank == 1:
            wait_for("returned")
            return receive_and_check(SIZE, 1, 0)
        # Taking more memory for the pool would wait for the device.
        wait_for_an_idle_pool()
        source, other, tensor = message(SIZE, 1), message(SIZE, 2), blank(SIZE)
        produced = torch.Event(device.mine())
        with device.gate():
            tensor.copy_(source)
            produced.record()
            work = dist.isend(tensor, 1)
            if fate == "resized before the wait":
                tensor.untyped_storage().resize_(0)
            work.wait()
            if fate == "overwritten":
                tensor.copy_(other)
            elif fate == "resized":
                tensor.untyped_storage().resize_(0)
            elif fate == "freed":
                del tensor, work
            other.clone()  # Takes the tensor's memory, if the allocator has it back.
            assert not produced.query()
        torch.accelerator.synchronize()
        reach("returned")

    return program


@pytest.mark.routes(*ROUTES, "cuda_ipc-1queue", "hosts-staged-1queue")
def test_a_send_does_not_block_the_host_for_the_gpu_or_the_peer(fresh, placement):
    job = fresh(placement)
    job.run(lambda rank, size: open_routes(rank))
    job.run(lambda rank, size: deliver(rank, 0, SIZE))
    for fate in ("overwritten", "freed", "resized", "resized before the wait"):
        job.run(send_behind_a_gate(fate))
    job.run(lambda rank, size: assert_took_the_route_of(placement))


@pytest.mark.routes("cuda_ipc", "hosts-staged", "hosts-direct")
@pytest.mark.parametrize("limit", ["0", "1"])
def test_beyond_the_pool_isend_does_not_block_the_host_but_its_wait_does(fresh, placement, limit):
    def send_too_much(rank):
        open_routes(rank)
        deliver(rank, 0, SIZE)
        if rank == 1:
            wait_for("posted")
            time.sleep(0.1)
            reach("receiving")
            return receive_and_check(SIZE, 1, 0)
        source, tensor = message(SIZE, 1), blank(SIZE)
        with device.gate():
            work = dist.isend(tensor.copy_(source), 1)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        reach("posted")
        work.wait()
        assert has_reached("receiving")
        tensor.zero_()

    def logged(rank, size):
        with standard_error() as log:
            send_too_much(rank)
        return log

    log, _ = fresh(placement, UCC_RS_SEND_POOL_MIB=limit).run(logged)
    warnings = [line for line in log if "UCC_RS_SEND_POOL_MIB" in line]
    assert len(warnings) == 1, warnings


@pytest.mark.routes("cuda_ipc", "staged", "hosts-direct")
def test_tags_can_be_received_in_reverse_from_a_full_pool(fresh, placement):
    @fresh(placement, UCC_RS_SEND_POOL_MIB="4").run
    def _(rank, size):
        # The first turn is staged on every route, and the second finds the pool in that state.
        for turn in range(2):
            if rank == 0:
                works = [dist.isend(message(MIB, tag), 1, tag=tag) for tag in range(8)]
                pool = send_pool()
                assert pool["device_memory"] + pool["pinned_memory"] <= pool["limit"] == 4 * MIB
                reach(turn)
                for work in works:
                    work.wait()
            else:
                wait_for(turn)
                for tag in reversed(range(8)):
                    receive_and_check(MIB, tag, 0, tag=tag)
            open_routes(rank)


@pytest.mark.routes("cuda_ipc")
@pytest.mark.parametrize("limit", [16, 64])
def test_a_staged_send_does_not_block_the_host_after_cuda_ipc_has_filled_the_pool(
    fresh, placement, limit
):
    @fresh(placement, UCC_RS_SEND_POOL_MIB=str(limit)).run
    def _(rank, size):
        # A group's first message is staged, as all are for a peer on another host.
        group, quarter = dist.new_group(), limit * MIB // 4
        open_routes(rank)
        if rank == 1:
            wait_for("full")
            for seed in range(5):
                receive_and_check(quarter, seed, 0)
            wait_for("returned")
            return receive_and_check(quarter, 5, 0, group=group)
        wait_for_an_idle_pool()
        works = [dist.isend(message(quarter, seed), 1) for seed in range(5)]
        reach("full")
        for work in works:
            work.wait()
        wait_for_an_idle_pool()
        dist.send(message(quarter, 5), 1, group)
        pool = send_pool()
        assert (pool["device_memory"], pool["pinned_memory"]) == (3 * quarter, quarter)
        reach("returned")
        wait_for_an_idle_pool()


@pytest.mark.routes("cuda_ipc", "hosts-staged")
def test_describe_reports_one_pool_for_all_groups(fresh, placement):
    @fresh(placement, UCC_RS_SEND_POOL_MIB=None).run
    def _(rank, size):
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            open_routes(rank, group)
        wait_for_an_idle_pool()
        if rank == 1:
            wait_for("counted")
            for seed, group in enumerate(groups):
                receive_and_check(SIZE, seed, 0, group=group)
            return
        for seed, group in enumerate(groups):
            dist.send(message(SIZE, seed), 1, group)
        pool = send_pool(groups[0])
        assert pool == send_pool(groups[1])
        assert set(pool) == {"limit", "device_memory", "pinned_memory", "in_use"}
        taken = pool["device_memory"] + pool["pinned_memory"]
        assert 2 * SIZE <= pool["in_use"] <= taken <= pool["limit"] == 256 * MIB
        assert pool["device_memory" if placement.is_one_host else "pinned_memory"] >= 2 * SIZE
        reach("counted")
        wait_for_an_idle_pool()


@pytest.mark.slow
@pytest.mark.routes("cuda_ipc", "hosts-staged", size=4)
def test_exit_and_destroy_wait_for_a_pooled_send(fresh, placement):
    def body(rank, size):
        # Two pairs, so that both ways of leaving share one wait.
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        peer = rank ^ 1
        for source in sorted((rank, peer)):
            dist.send(blank(4), peer, pair) if rank == source else dist.recv(blank(4), peer, pair)
        meet("warm")
        if rank % 2:
            wait_for(peer)
            time.sleep(3)  # Longer than an exiting process waits for its pending calls.
            return receive_and_check(SIZE, peer, peer, group=pair)
        dist.send(message(SIZE, rank), peer, pair)
        reach(rank)
        dist.destroy_process_group() if rank == 0 else load_shim().finalize()
        os._exit(0)

    fresh(placement).run(body, dying=[0, 2])


@pytest.mark.routes("cuda_ipc", "hosts-staged", size=3)
@pytest.mark.parametrize("way", ["dies", "destroys"])
def test_a_pooled_send_that_is_lost_fails_the_next_call(fresh, placement, way):
    def body(rank, size):
        if rank == 2:
            return
        open_routes(rank)
        if rank == 1:
            wait_for("sent")
            if way == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            return dist.destroy_process_group()
        dist.send(message(SIZE, 1), 1)
        tensor = message(4, 2)
        reach("sent")
        # These calls do not need rank 1. They succeed until the news of it has arrived.
        with blames(1):
            while True:
                dist.send(tensor, 2)
                time.sleep(0.05)
        assert holds(tensor, 2)

    fresh(placement).run(body, dying=[1] if way == "dies" else [])
