"""Ctrl-C ends every blocking call, and set-up ends whatever becomes of the store."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness.calls import check_usable
from harness.errors import raises_naming
from harness.process import ends_by_ctrl_c, everywhere, stop, tcp_store
from harness.rank import join_world, meet, reach, wait_for
from ucc_rs._loader import load_shim

pytestmark = pytest.mark.deadline

LARGE = 1 << 20


@everywhere(2)
def test_an_interrupted_blocking_collective_aborts_its_group_and_no_other(fresh, placement):
    def monitored_barrier(tensor, group):
        group.monitored_barrier(timedelta(seconds=60))

    def body(rank, size):
        calls = [dist.all_reduce, lambda tensor, group: dist.barrier(group), monitored_barrier]
        for number, call in enumerate(calls):
            group, tensor = dist.new_group(), torch.ones(LARGE)
            meet(f"made {number}")
            if rank == 0:
                with ends_by_ctrl_c():
                    call(tensor, group=group)
                reach(number)
            else:
                wait_for(number)
                with raises_naming(dist.DistBackendError, "rank 0 .* aborted"):
                    # A barrier may succeed once, since rank 0 did enter it.
                    for _ in range(2):
                        call(torch.ones(LARGE), group=group)
            check_usable()
            assert tensor.eq(1).all()

    fresh(placement).run(body)


@everywhere(2)
def test_an_interrupted_wait_leaves_its_call_running(fresh, placement):
    def body(rank, size):
        total, received, peer = torch.ones(LARGE), torch.zeros(LARGE), 1 - rank
        if rank == 1:
            wait_for("interrupted")
        works = [
            dist.all_reduce(total, async_op=True),
            dist.isend(torch.full((LARGE,), rank + 5.0), peer),
            dist.irecv(received, peer),
        ]
        if rank == 0:
            for work in works:
                with ends_by_ctrl_c():
                    work.wait()
            reach("interrupted")
        for work in works:
            work.wait()
        assert total.eq(2).all() and received.eq(peer + 5).all()

    fresh(placement).run(body)


def test_a_wait_behind_another_futures_callback_is_interrupted(fresh):
    def body(rank, size):
        if rank == 1:
            wait_for("posted")
        first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        if rank == 0:
            first.get_future().then(lambda _: wait_for("interrupted"))
            second.get_future()
            reach("posted")
            with ends_by_ctrl_c():
                second.wait()
            reach("interrupted")
        second.wait()

    fresh(2).run(body)


@pytest.mark.parametrize("call", [dist.send, dist.recv])
def test_destroying_the_group_does_not_wait_for_an_interrupted_call(fresh, call):
    def body(rank, size):
        if rank == 0:
            with ends_by_ctrl_c():
                call(torch.ones(LARGE), 1)
            dist.destroy_process_group()
            reach("destroyed")
        wait_for("destroyed")

    fresh(2).run(body, seconds=10)


def test_destroying_a_group_with_a_pending_call_is_interrupted(fresh):
    def body(rank, size):
        if rank == 0:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            with ends_by_ctrl_c():
                dist.destroy_process_group()
            with raises_naming(dist.DistBackendError, "destroyed"):
                work.wait()
            reach("interrupted")
        wait_for("interrupted")

    fresh(2).run(body)


@pytest.mark.parametrize("early", [0, 1])
def test_set_up_is_interrupted_and_can_be_tried_again(fresh, early):
    def body(rank, size):
        load_shim()
        if rank == early:
            with ends_by_ctrl_c():
                join_world()
            # PyTorch has counted the group that was never made.
            dist.distributed_c10d._world.group_count = 0
            reach("interrupted")
        else:
            wait_for("interrupted")
            time.sleep(0.3)
        join_world()
        check_usable()

    fresh(2, join=False).run(body)


@pytest.mark.parametrize("ending", ["ctrl-c", "timeout"])
def test_set_up_ends_while_the_stores_host_is_stopped(fresh, ending):
    job = fresh(2, join=False)
    pids = job.pids

    def body(rank, size):
        join_world(store=tcp_store(rank))
        meet("joined")
        if rank == 1:
            stop(pids[0])
            if ending == "ctrl-c":
                with ends_by_ctrl_c():
                    dist.new_group()
            else:
                with raises_naming(dist.DistBackendError, "store", "stopped", "1000 ms"):
                    dist.new_group(timeout=timedelta(seconds=1))
            os.kill(pids[0], signal.SIGCONT)
            reach("ended")
        else:
            wait_for("ended")
            dist.distributed_c10d._world.group_count += 1
        check_usable(dist.new_group())

    job.run(body, seconds=15)


def test_set_up_fails_at_once_when_the_stores_host_dies(fresh):
    def body(rank, size):
        join_world(store=tcp_store(rank))
        meet("joined")
        if rank == 0:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        with raises_naming(dist.DistBackendError, "the store failed"):
            dist.new_group()

    fresh(2, join=False).run(body, dying=[0], seconds=15)


def test_a_store_written_in_python_serves_set_up(fresh):
    def body(rank, size):
        inner = tcp_store(rank)

        class Forwarding(dist.Store):
            def set(self, key, value):
                inner.set(key, value)

            def append(self, key, value):
                inner.append(key, value)

            def get(self, key):
                return inner.get(key)

            def check(self, keys):
                return inner.check(keys)

        store = Forwarding()
        join_world(store=store)
        check_usable()
        dist.destroy_process_group()
        meet("destroyed")

    fresh(2, join=False).run(body)
