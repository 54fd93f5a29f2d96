"""A callback's collectives take their place where it was attached, whatever each rank's timing."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ucc_rs
from harness.callbacks import (
    STALL_SECONDS,
    Skew,
    adding,
    filled,
    pending_future,
    post,
    short_timeout_group,
    total,
)
from harness.process import stop
from harness.rank import reach, wait_for
from harness.training import assert_same_parameters, new_model, train

pytestmark = [pytest.mark.ranks(2, 4), pytest.mark.deadline]
on_two = pytest.mark.ranks(2)


@pytest.mark.every_device
def test_a_callback_that_is_attached_after_a_later_call_follows_it(world):
    @world.run
    def _(rank, size):
        for _ in range(30):
            time.sleep(0.002 * rank)
            future, work = post(1).get_future(), post(1000)
            assert future.then(adding(10)).wait() == 10 * size
            assert total(work) == 1000 * size


@pytest.mark.every_device
@pytest.mark.parametrize("call_first", [False, True], ids=["callback-first", "call-first"])
@pytest.mark.parametrize("method", ["then", "add_done_callback"])
def test_a_callback_has_one_place_whether_it_runs_inline_or_later(world, method, call_first):
    @world.run
    def _(rank, size):
        skew, result = Skew(), torch.futures.Future()
        future = skew.future()
        work = call_first and post(1000)
        getattr(future, method)(lambda done: result.set_result(adding(10)(done)))
        work = work or post(1000)
        skew.attached()
        assert (result.wait(), total(work)) == (10 * size, 1000 * size)


def test_chains_and_branches_run_in_the_order_in_which_they_were_attached(world):
    @world.run
    def _(rank, size):
        skew, shared = Skew(), filled(1)

        def appending(digit):
            # A sum that depends on every earlier call, and on their order.
            def callback(done):
                dist.all_reduce(shared.mul_(10).add_(digit), dist.ReduceOp.MAX)

            return callback

        root = skew.future()
        first = root.then(appending(2))
        works = [post(100)]
        second = root.then(appending(3))
        works.append(post(1000))
        last = first.then(appending(4)).then(appending(5))
        skew.attached()
        torch.futures.wait_all([second, last])
        assert shared.eq(12345).all()
        assert [total(work) for work in works] == [100 * size, 1000 * size]


def test_a_callback_that_a_callback_attaches_comes_before_the_programs_later_calls(world):
    @world.run
    def _(rank, size):
        skew = Skew()

        def outer(done):
            return [post(1).get_future().then(adding(10, after=0.01 * rank))]

        nested, work = skew.future().then(outer), post(1000)
        skew.attached()
        assert (nested.wait()[0].wait(), total(work)) == (10 * size, 1000 * size)


def test_the_future_of_a_coalescing_region_orders_its_callbacks(world):
    @world.run
    def _(rank, size):
        if rank > 0:
            wait_for("attached")
        group, cpu = dist.group.WORLD, torch.device("cpu")
        group._start_coalescing(cpu)
        post(1), post(2)
        future = group._end_coalescing(cpu).get_future()
        if rank > 0:
            future.wait()
        work = post(1000)
        chained = future.then(adding(10))
        reach("attached")
        assert (chained.wait(), total(work)) == (10 * size, 1000 * size)


@on_two
def test_a_callback_that_sleeps_4_seconds_on_one_rank_keeps_its_place(world):
    @world.run
    def _(rank, size):
        skew = Skew()
        chained, work = skew.future().then(adding(10, after=4 * (rank == 0))), post(1000)
        skew.attached()
        assert (chained.wait(), total(work)) == (20, 2000)


def test_callbacks_that_stall_on_every_rank_pair_up_while_the_program_goes_on_posting(world):
    @world.run
    def _(rank, size):
        group = short_timeout_group()
        future, release = pending_future(group)
        chained = future.then(adding(10, group, after=STALL_SECONDS + 0.05 * rank))
        release()
        for value in range(1000, 1060):
            assert total(post(value, group)) == value * size
            time.sleep(0.01)
        assert chained.wait() == 10 * size
        dist.destroy_process_group(group)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_stopped_in_its_callback_keeps_its_place(fresh, victim):
    job = fresh(2)
    pids = job.pids

    @job.run
    def _(rank, size):
        def callback(done):
            if rank == victim:
                reach("entered")
                wait_for("stopped")
            else:
                wait_for("entered")
                stop(pids[victim])
                reach("stopped")
                threading.Timer(4, os.kill, [pids[victim], signal.SIGCONT]).start()
                time.sleep(3.5)
            return total(post(10))

        skew = Skew()
        chained, work = skew.future().then(callback), post(1000)
        skew.attached()
        assert (chained.wait(), total(work)) == (20, 2000)


def stall_once(rank):
    """Gives a function that sleeps through a vote, on rank 0, the first time that it is called."""
    naps = [STALL_SECONDS] * (rank == 0)
    return lambda: naps and time.sleep(naps.pop())


@on_two
def test_ddp_with_a_two_stage_hook_matches_one_process_although_a_rank_stalls(world):
    @world.run
    def _(rank, size):
        group, stall = short_timeout_group(), stall_once(rank)

        def hook(state, bucket):
            halves, is_last = bucket.buffer().div_(size).chunk(2), bucket.is_last()

            def second_stage(done):
                if not is_last:
                    stall()
                dist.all_reduce(halves[1], group=group)
                return bucket.buffer()

            # Rank 0's future is then pending, and its next bucket is posted beside the callback.
            time.sleep(0.02 * rank)
            work = dist.all_reduce(halves[0], group=group, async_op=True)
            return work.get_future().then(second_stage)

        model = DistributedDataParallel(new_model(), process_group=group, bucket_cap_mb=1e-6)
        model.register_comm_hook(None, hook)
        train(model, rank)
        assert stall() == [], "no callback has stalled"
        assert_same_parameters(model.module, train(new_model(), *range(size)))
        dist.destroy_process_group(group)


@on_two
def test_power_sgd_gives_the_same_model_although_a_rank_stalls(world):
    @world.run
    def _(rank, size):
        group, orthogonalize = short_timeout_group(), powerSGD_hook._orthogonalize

        def trained(stall):
            def slowly(*arguments, **keywords):
                if threading.current_thread() is not threading.main_thread():
                    stall()
                orthogonalize(*arguments, **keywords)

            def hook(state, bucket):
                time.sleep(0.01 * rank)
                return powerSGD_hook.powerSGD_hook(state, bucket)

            state = powerSGD_hook.PowerSGDState(
                group, start_powerSGD_iter=2, min_compression_rate=0
            )
            model = DistributedDataParallel(new_model(), process_group=group, bucket_cap_mb=1e-6)
            model.register_comm_hook(state, hook)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(powerSGD_hook, "_orthogonalize", slowly)
                return train(model, rank).module

        stall = stall_once(rank)
        assert_same_parameters(trained(stall), trained(lambda: None))
        assert stall() == [], "no callback has stalled"
        dist.destroy_process_group(group)


@pytest.mark.slow
@on_two
@pytest.mark.parametrize(
    ("kind", "way", "ranks"),
    [
        *[("seen", way, ranks) for way in ("work", "future", "event") for ranks in (1, 2)],
        ("seen", "limited", 1),
        ("unseen", "work", 1),
        ("unseen", "future", 2),
        ("unseen", "event", 1),
        ("unseen", "event", 2),
    ],
)
def test_a_callback_may_wait_for_a_later_call(world, kind, way, ranks):
    @world.run
    def _(rank, size):
        group = dist.new_group() if way == "limited" else short_timeout_group()
        posted, ended = torch.futures.Future(), threading.Event()

        def callback(done):
            work = posted.wait()
            waits = {
                "work": work.wait,
                "future": lambda: work.get_future().wait(),
                # Shorter than a stall.
                "limited": lambda: work.wait(timedelta(seconds=2.5)),
            }
            waits.get(way, ended.wait)()
            return work.result()[0][0].item()

        future, release = pending_future(group)
        future = future if kind == "seen" else torch.futures.collect_all([future])
        chained = future.then(callback) if rank < ranks else None
        posted.set_result(post(1000, group))
        release()
        assert total(posted.wait()) == 2000
        ended.set()
        assert chained is None or chained.wait() == 2000
        assert total(post(7, group)) == 14
        dist.destroy_process_group(group)


@on_two
def test_a_row_of_callbacks_may_wait_for_one_later_call(world):
    @world.run
    def _(rank, size):
        group, ended = short_timeout_group(), threading.Event()
        if rank == 1:
            wait_for("attached")
        futures = [post(1, group).get_future() for _ in range(8)]
        if rank == 0:
            futures = [future.then(lambda done: ended.wait()) for future in futures]
            reach("attached")
        try:
            assert total(post(1000, group)) == 2000
        finally:
            ended.set()
        torch.futures.wait_all(futures)
        dist.destroy_process_group(group)


@on_two
def test_a_callback_posts_although_an_earlier_one_of_its_future_waits_for_a_later_call(world):
    @world.run
    def _(rank, size):
        group, skew, posted = short_timeout_group(), Skew(), torch.futures.Future()
        future = skew.future(group)
        logged = future.then(lambda done: posted.wait().wait()) if rank == 0 else future
        chained = future.then(adding(10, group))
        posted.set_result(post(1000, group))
        skew.attached()
        assert (chained.wait(), total(posted.wait())) == (20, 2000)
        logged.wait()
        dist.destroy_process_group(group)


@on_two
def test_a_callback_that_is_blocked_on_one_rank_lets_other_callbacks_and_calls_by(world):
    @world.run
    def _(rank, size):
        group, skew, done = short_timeout_group(), Skew(), threading.Event()
        future = skew.future(group)
        logged = future.then(lambda _: done.wait()) if rank == 0 else future
        skew.attached()
        for value in range(1, 20):
            chained, work = post(1, group).get_future().then(adding(value, group)), post(99, group)
            assert (chained.wait(), total(work)) == (2 * value, 198)
        done.set()
        logged.wait()
        dist.destroy_process_group(group)


@on_two
@pytest.mark.parametrize("stall", [0, STALL_SECONDS])
@pytest.mark.parametrize("way", ["collect_all", "own-future", "own-future-of-a-chain"])
def test_an_unseen_callback_keeps_the_place_of_get_future(world, way, stall):
    @world.run
    def _(rank, size):
        group, skew = short_timeout_group(), Skew()
        future, unseen = skew.future(group), torch.futures.Future()
        if way == "collect_all":
            unseen = torch.futures.collect_all([future])
        elif way == "own-future":
            future.add_done_callback(lambda done: unseen.set_result(None))
        else:
            unseen = torch.futures.collect_all([future.then(lambda done: None)])
        chained, work = unseen.then(adding(10, group, after=stall * (rank == 0))), post(1000, group)
        skew.attached()
        assert (chained.wait(), total(work)) == (20, 2000)
        dist.destroy_process_group(group)


@pytest.mark.slow
@on_two
@pytest.mark.parametrize("way", ["collect_all", "own-future"])
@pytest.mark.parametrize("later", ["program", "unseen"])
def test_no_call_passes_a_stalled_callback_whose_unseen_one_has_posted_elsewhere(world, way, later):
    @world.run
    def _(rank, size):
        group, skew, own = short_timeout_group(), Skew(), torch.futures.Future()

        def stall(done):
            time.sleep(STALL_SECONDS * (rank == 0))
            own.set_result(None)

        stalled = skew.future(group).then(stall)
        unseen = own if way == "own-future" else torch.futures.collect_all([stalled])
        chained = unseen.then(adding(10, group))
        if later == "program":
            work = post(1000, group)
        else:
            (work,) = torch.futures.collect_all([]).then(lambda done: [post(1000, group)]).wait()
        skew.attached()
        assert (chained.wait(), total(work)) == (20, 2000)
        dist.destroy_process_group(group)


@on_two
@pytest.mark.parametrize("attacher", ["program", "callback"])
def test_an_unseen_callback_counts_as_the_program_whoever_completes_its_future(world, attacher):
    @world.run
    def _(rank, size):
        first, own = post(1).get_future(), torch.futures.Future()
        skew = Skew()

        def nest(done):
            inner = skew.future().then(lambda done: own.set_result(None))
            return [inner, own.then(adding(10)) if attacher == "callback" else None]

        inner, chained = first.then(nest).wait()
        chained = chained or own.then(adding(10))
        skew.attached()
        assert chained.wait() == 20
        inner.wait()


@on_two
def test_the_future_of_a_receive_holds_nothing_back(world):
    @world.run
    def _(rank, size):
        group = dist.new_group()
        chained = (
            dist.irecv(filled(0), 1 - rank, group).get_future().then(lambda done: done.value())
        )
        work = post(1000, group)
        assert not any("held back" in call for call in ucc_rs.describe(group)["pending"])
        assert total(work) == 2000
        dist.send(filled(5), 1 - rank, group)
        assert chained.wait()[0].eq(5).all()
        dist.destroy_process_group(group)


@on_two
def test_groups_with_callbacks_may_be_used_in_different_orders(world):
    @world.run
    def _(rank, size):
        groups = [(dist.new_group(), 10), (dist.new_group(), 1000)][:: 1 if rank == 0 else -1]
        releases, chains = [], []
        for group, value in groups:
            future, release = pending_future(group)
            releases.append(release)
            chains.append(future.then(adding(value, group)))
        for release in releases:
            release()
        assert [chain.wait() for chain in chains] == [2 * value for _, value in groups]
        for group, _ in groups:
            dist.destroy_process_group(group)


@on_two
def test_posting_behind_a_running_callback_returns_at_once(world):
    @world.run
    def _(rank, size):
        future, release = pending_future(None)
        chains = [future, *(post(1).get_future().then(adding(value)) for value in range(200))]
        assert not any(chain.done() for chain in chains)
        release()
        assert [chain.wait() for chain in chains[1:]] == [2 * value for value in range(200)]


@on_two
def test_destroying_a_group_lets_its_callbacks_post(world):
    @world.run
    def _(rank, size):
        group, skew = dist.new_group(), Skew()
        chained = skew.future(group).then(lambda _: time.sleep(0.2) or total(backend_post(group)))
        skew.attached()
        dist.destroy_process_group(group)
        assert chained.wait() == 20


def backend_post(group):
    """`dist.all_reduce` would ask PyTorch about a group that it may have forgotten."""
    return group.allreduce([filled(10)])


@on_two
def test_a_callback_may_destroy_its_group(world):
    @world.run
    def _(rank, size):
        group, skew = dist.new_group(), Skew()
        chained = skew.future(group).then(lambda done: dist.destroy_process_group(group))
        skew.attached()
        chained.wait()
        assert total(post(7)) == 14
