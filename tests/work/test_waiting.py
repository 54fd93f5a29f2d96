"""Which threads a call takes: the one that waits, and PyTorch's intra-op threads."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.process import in_forked_child
from harness.rank import has_reached, meet, reach, wait_for


def threads_named(name):
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text().strip() == name]


def sleeps_of_our_threads():
    tasks = [t for t in Path("/proc/self/task").iterdir() if "ucc_rs" in (t / "comm").read_text()]
    assert tasks, "the progress thread has another name"
    lines = (line for task in tasks for line in (task / "status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))


@pytest.mark.deadline
@pytest.mark.parametrize("is_message", [False, True])
def test_a_late_peer_wakes_the_waiting_thread_and_no_other(fresh, is_message):
    def body(rank, size):
        tensor, calls = torch.ones(2), 100
        meet("formed")
        before = sleeps_of_our_threads()
        for _ in range(calls):
            time.sleep(0.01 * rank)
            if not is_message:
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
            else:
                (dist.send if rank else dist.recv)(tensor, 1 - rank)
        # The progress thread also wakes by its own clock, a few times in a second.
        assert rank == 1 or sleeps_of_our_threads() - before < calls / 2
        meet("counted")

    fresh(2).run(body)


def test_threads_that_sleep_on_one_group_each_get_their_message(fresh):
    def body(rank, size):
        tensors = [torch.full((20_000 * tag + 1,), float(tag * rank)) for tag in range(4)]
        if rank == 1:
            for tag in (2, 0, 3, 1):
                time.sleep(0.03)
                dist.send(tensors[tag], 0, tag=tag)
            return
        threads = [
            threading.Thread(target=dist.recv, args=(tensor, 1, None, tag))
            for tag, tensor in enumerate(tensors)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert all(tensor.eq(tag).all() for tag, tensor in enumerate(tensors))

    fresh(2).run(body)


def test_the_thread_that_waits_for_a_future_completes_it(fresh):
    def body(rank, size):
        for step in range(5):
            time.sleep(0.1 * rank)
            future = dist.all_reduce(torch.full((2,), step), async_op=True).get_future()
            assert future.wait()[0].eq(2 * step).all()
        assert rank == 1 or not threads_named("ucc_rs-futures")

    fresh(2).run(body)


def test_a_callback_of_collect_all_may_wait_for_the_thread_that_waits(fresh):
    def body(rank, size):
        if rank == 1:
            wait_for("attached")
            dist.all_reduce(torch.ones(2))
            return
        future, has_waited = (
            dist.all_reduce(torch.ones(2), async_op=True).get_future(),
            threading.Event(),
        )
        last = torch.futures.collect_all([future]).then(lambda _: has_waited.wait(10))
        reach("attached")
        future.wait()
        has_waited.set()
        assert last.wait()

    fresh(2).run(body)


def test_the_work_of_a_blocking_call_has_its_result_and_orders_callbacks(fresh):
    def body(rank, size):
        options, follower = dist.AllreduceOptions(), torch.ones(1)
        # One rank's call ends on its stack, and the other's goes through the queue.
        options.asyncOp = rank == 1
        work = dist.group.WORLD.allreduce([torch.ones(3)], options)
        work.get_future().then(lambda _: dist.all_reduce(follower)).wait()
        assert work.is_completed()
        assert work.result()[0].tolist() == work.get_future().wait()[0].tolist() == [2] * 3
        assert follower.item() == 2

    fresh(2).run(body)


def test_long_calls_on_intra_op_threads_have_the_bits_of_one_thread(fresh):
    # With fewer than 4 cores, only a lone rank has 2 of its own.
    ranks = 2 if len(os.sched_getaffinity(0)) >= 4 else 1

    def body(rank, size):
        values = torch.randn(size << 20, generator=torch.Generator().manual_seed(rank)).bfloat16()

        def results(threads):
            torch.set_num_threads(threads)
            group, found = dist.new_group(), []
            # The first two calls of a kind time one thread, and the next two all.
            for _ in range(4):
                part, whole, shared = values[: 1 << 20] * 0, values * 0, ucc_rs.empty(size << 20)
                dist.reduce_scatter_tensor(part, values, dist.ReduceOp.AVG, group)
                dist.all_gather_into_tensor(whole, part, group)
                dist.all_reduce(shared.copy_(values), dist.ReduceOp.AVG, group)
                found.append(torch.cat([part, whole, shared]))
            return torch.stack(found), ucc_rs.describe(group)["intra_op_threads"]["calls"]

        (one, unspread), (two, spread) = results(1), results(2)
        assert torch.equal(one, two)
        assert (unspread, spread) == (0, 6)
        assert results(len(os.sched_getaffinity(0)) + 1)[1] == 0

    fresh(ranks).run(body)


def test_a_child_that_is_forked_after_a_spread_call_can_use_its_own_threads(fresh):
    def body(rank, size):
        whole, part = torch.zeros(1 << 20), torch.ones(1 << 20)
        torch.set_num_threads(2)
        group = dist.new_group()
        for _ in range(4):
            dist.all_gather_into_tensor(whole, part, group)
        assert ucc_rs.describe(group)["intra_op_threads"]["calls"] > 0

        def add():
            signal.alarm(20)
            assert (whole + 1).sum() == 2 << 20

        in_forked_child(add)
        dist.all_gather_into_tensor(whole, part + 1, group)
        assert whole.eq(2).all()

    fresh(1).run(body)


@pytest.mark.alone
@pytest.mark.parametrize("policy", [None, "ACTIVE"])
def test_openmp_is_told_of_ranks_that_share_its_cores_unless_the_user_has_chosen(fresh, policy):
    def body(rank, size):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        torch.set_num_threads(2)
        group, work, is_done = dist.new_group(), torch.zeros(1 << 18), torch.zeros(1)
        for _ in range(200 if policy else 3000):
            work.add_(1)
            if threads_named("ucc_rs-openmp"):
                reach("told")
            dist.all_reduce(is_done.fill_(has_reached("told")), group=group)
            if is_done:
                return True
        return False

    assert fresh(2, OMP_WAIT_POLICY=policy).run(body) == [policy is None] * 2
