"""Our futures behave as PyTorch's do, and take threads only for callbacks that are blocked."""

import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from harness.callbacks import Skew, filled, pending_future, post
from harness.errors import raises_naming
from harness.process import threads
from harness.rank import hold_gil_until, reach, wait_for

pytestmark = [pytest.mark.ranks(2), pytest.mark.one_host]


def test_a_finished_future_runs_its_callback_at_once_and_passes_itself(world):
    @world.run
    def _(rank, size):
        receive, seen = dist.irecv(filled(0), 1 - rank), []
        dist.send(filled(1), 1 - rank)
        for future in (post(1).get_future(), receive.get_future()):
            assert isinstance(future, torch._C.Future)
            future.wait()
            future.add_done_callback(seen.append)
            assert seen.pop() is future
            assert future.then(lambda done: threading.get_ident()).value() == threading.get_ident()


def test_an_error_in_a_callback_reaches_its_chain_and_frees_its_place(world):
    def fail(done):
        raise KeyError("lost key")

    @world.run
    def _(rank, size):
        skew = Skew()
        future = skew.future()
        future.add_done_callback(fail)
        failed = future.then(fail)
        follower, work = failed.then(lambda done: done.value()), post(1000)
        skew.attached()
        for chain in (failed, follower):
            with raises_naming(RuntimeError, "KeyError", "lost key"):
                chain.wait()
        assert work.get_future().wait()[0].eq(2000).all()


def test_a_chains_future_keeps_neither_the_calls_tensor_nor_the_callback(world):
    @world.run
    def _(rank, size):
        class Callback:
            def __call__(self, done):
                return 5

        tensor, callback = filled(1), Callback()
        watched = [weakref.ref(tensor), weakref.ref(callback)]
        chained = dist.all_reduce(tensor, async_op=True).get_future().then(callback)
        del tensor, callback
        assert chained.wait() == 5
        while any(each() is not None for each in watched):
            gc.collect()
            time.sleep(0.01)


def test_callbacks_of_one_group_run_one_after_another(world):
    @world.run
    def _(rank, size):
        future, release = pending_future(None)
        futures, events = [future, *(post(1).get_future() for _ in range(20))], []

        def callback(number):
            return lambda _: (events.append(number), time.sleep(0.005), events.append(number))

        chains = [future.then(callback(number)) for number, future in enumerate(futures)]
        release()
        torch.futures.wait_all(chains)
        assert events == [number for number in range(21) for _ in range(2)]


def most_threads_while(futures):
    most = 0
    for future in futures:
        while not future.done():
            most = max(most, threads())
    return max(most, threads())


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("main_thread", ["runs-python", "holds-the-gil"])
def test_a_hundred_thousand_callbacks_need_under_16_threads(fresh, main_thread):
    count = 100_000 if main_thread == "runs-python" else 4000

    def body(rank, size):
        tensor = torch.zeros(1)
        if rank == 1:
            wait_for("attached")
            for _ in range(count):
                dist.group.WORLD.send([tensor], 0, 0).wait()
            time.sleep(0.5)
            return reach("sent")
        receive = dist.group.WORLD.recv
        chains = [receive([tensor], 1, 0).get_future().then(lambda _: None) for _ in range(count)]
        reach("attached")
        if main_thread == "holds-the-gil":
            hold_gil_until("sent")
        assert most_threads_while(chains) < 16

    fresh(2).run(body, seconds=120)


@pytest.mark.alone
def test_callbacks_that_wait_for_their_own_collectives_share_a_few_threads(fresh):
    @fresh(2).run
    def _(rank, size):
        future, release = pending_future(None)
        futures = [future, *(post(1).get_future() for _ in range(300))]
        chains = [each.then(lambda _: post(3).get_future().wait()[0]) for each in futures]
        release()
        assert most_threads_while(chains) < 16
        assert all(chain.value().eq(6).all() for chain in chains)


@pytest.mark.parametrize(("way", "count"), [("barrier", 40), ("spinning", 5)])
def test_callbacks_that_wait_for_each_other_each_get_a_thread(fresh, way, count):
    @fresh(2).run
    def _(rank, size):
        barrier, arrived = threading.Barrier(count), []

        def spin(done):
            arrived.append(done)
            while len(arrived) < count:
                pass

        if rank == 0:
            callback = spin if way == "spinning" else lambda _: barrier.wait()
            chains = [dist.irecv(filled(0), 1).get_future().then(callback) for _ in range(count)]
            reach("attached")
            torch.futures.wait_all(chains)
        else:
            wait_for("attached")
            for _ in range(count):
                dist.send(filled(1), 0)
