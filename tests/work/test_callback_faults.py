"""Calls that a callback puts out of order never pair up, and held-back calls always end."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.callbacks import Skew, adding, filled, pending_future, post, short_timeout_group, total
from harness.calls import check_usable
from harness.errors import blames, raises_naming
from harness.process import everywhere
from harness.rank import meet, reach, wait_for

pytestmark = pytest.mark.deadline

CURE = "Wait for the future that `then` returns"


def in_turn(turn, value, group):
    """A callback that posts as the rank's first (0) or second (1), and gives the Work."""

    def callback(done=None):
        if turn > 0:
            wait_for(f"first of {dist.get_rank()}")
        work = post(value, group)
        reach(f"first of {dist.get_rank()}")
        return [work]

    return callback


def assert_all_raise(works, *words):
    for (work,) in works:
        with raises_naming(dist.DistBackendError, *words, CURE):
            work.wait()


@pytest.mark.ranks(2, 4)
@pytest.mark.every_cluster
def test_a_callback_that_races_with_the_program_on_another_group_raises_everywhere(world):
    @world.run
    def _(rank, size):
        other, skew = dist.new_group(), Skew()
        chained = skew.future().then(in_turn(rank == 0, 10, other))
        works = [in_turn(rank > 0, 1000, other)()]
        skew.attached()
        words = ["rank 0", "the program itself", r"a callback of call #\d+ on another group"]
        assert_all_raise([*works, chained.wait()], *words)
        dist.destroy_process_group(other)
        check_usable()


@pytest.mark.ranks(2)
def test_callbacks_of_two_groups_that_race_on_a_third_raise_everywhere(world):
    @world.run
    def _(rank, size):
        *groups, third = (dist.new_group() for _ in range(3))
        futures, releases = zip(*map(pending_future, groups), strict=True)
        # Both follow a call with the same number.
        chains = [futures[n].then(in_turn(n != rank, 10**n, third)) for n in (0, 1)]
        for release in releases:
            release()
        assert_all_raise([chain.wait() for chain in chains], "a callback of call #2")
        for group in (*groups, third):
            dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_callback_of_a_receive_that_races_with_the_program_raises_everywhere(world):
    @world.run
    def _(rank, size):
        group, skew = dist.new_group(), Skew()
        if rank == 1:
            wait_for("attached")
            message = dist.isend(filled(1), 0, group)
            message.wait()
        else:
            message = dist.irecv(filled(0), 1, group)
        chained = message.get_future().then(in_turn(rank == 0, 10, group))
        works = [in_turn(rank == 1, 1000, group)()]
        skew.attached()
        assert_all_raise([*works, chained.wait()], "a callback of a send or a receive")
        dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_callback_that_races_with_the_receives_callback_that_attached_it_raises(world):
    @world.run
    def _(rank, size):
        other, skew = dist.new_group(), Skew()

        def race(done):
            chained = skew.future().then(in_turn(rank == 0, 10, other))
            works = [in_turn(rank == 1, 1000, other)()]
            skew.attached()
            return [*works, chained.wait()]

        send = dist.isend(filled(1), 1 - rank)
        works = dist.irecv(filled(0), 1 - rank).get_future().then(race).wait()
        assert_all_raise(works, "a callback of a send or a receive", "on another group")
        send.wait()
        dist.destroy_process_group(other)


@pytest.mark.ranks(2)
def test_ranks_that_attach_a_callback_in_different_places_raise(world):
    @world.run
    def _(rank, size):
        group = dist.new_group()
        future = post(1, group).get_future()
        works = [[post(1000, group)]] if rank == 0 else []
        chained = future.then(lambda done: [post(10, group)])
        works = works or [[post(1000, group)]]
        assert_all_raise([*works, chained.wait()], "the program itself", "a callback of call #1")
        dist.destroy_process_group(group)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("logging_rank", [0, 1])
def test_a_callback_posts_on_another_group_inline_or_later_beside_any_that_post_nothing(
    world, logging_rank
):
    @world.run
    def _(rank, size):
        other, skew = dist.new_group(), Skew()
        future = skew.future()
        if rank == logging_rank:
            future.add_done_callback(lambda done: None)
            future = future.then(lambda done: None)
        chained = future.then(adding(10, other))
        skew.attached()
        assert chained.wait() == 10 * size
        assert total(post(1000, other)) == 1000 * size
        dist.destroy_process_group(other)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("roots", [1, 2])
def test_callbacks_of_one_group_keep_their_order_on_another(world, roots):
    @world.run
    def _(rank, size):
        other, skew = dist.new_group(), Skew()
        futures = [post(1).get_future() for _ in range(roots - 1) if rank == 0]
        if rank == 1:
            wait_for("attached")
            futures = [post(1).get_future() for _ in range(roots - 1)]
        futures.append(skew.future())
        first = futures[0].then(adding(10, other, after=0.3))
        skew.attached()
        # On rank 0 the first callback is asleep by then, and the second runs inline.
        time.sleep(0.1)
        second = futures[-1].then(adding(1000, other))
        assert (first.wait(), second.wait()) == (20, 2000)
        dist.destroy_process_group(other)


@pytest.mark.ranks(4)
def test_a_hierarchical_reduction_works_although_each_row_counts_its_own_calls(world):
    @world.run
    def _(rank, size):
        row, rows = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        column, columns = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        if rank < 2:
            dist.barrier(row)

        def across(done):
            (tensor,) = done.value()
            spread = dist.all_reduce(tensor, group=column, async_op=True).get_future()
            return spread.then(lambda _: total(post(tensor[0].item(), row))).wait()

        chains = []
        for value in range(1, 9):
            time.sleep(0.002 * ((rank + value) % 3))
            chains.append(post(value, row).get_future().then(across))
        assert [chain.wait() for chain in chains] == [8 * value for value in range(1, 9)]
        for group in (*rows, *columns):
            dist.destroy_process_group(group)


@pytest.mark.ranks(4)
@pytest.mark.one_host
def test_callbacks_of_two_groups_that_no_peer_shares_keep_their_order(world):
    @world.run
    def _(rank, size):
        one, ones = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        two, twos = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
        column, columns = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        # Only the ranks that are early have their callbacks run on other threads.
        if rank % 2:
            wait_for("attached 0", "attached 2")
        first = post(1, one).get_future().then(adding(10, column, after=0.3 * (rank == 0)))
        second = post(1, two).get_future().then(adding(1000, column, after=0.3 * (rank == 2)))
        reach(f"attached {rank}")
        assert (first.wait(), second.wait()) == (20, 2000)
        for group in (*ones, *twos, *columns):
            dist.destroy_process_group(group)


@pytest.mark.slow
@everywhere(2)
@pytest.mark.parametrize("kind", ["seen", "unseen"])
def test_a_call_behind_a_callback_that_never_returns_times_out_and_names_it(fresh, placement, kind):
    @fresh(placement).run
    def _(rank, size):
        group, skew, ended = short_timeout_group(), Skew(), threading.Event()
        future = skew.future(group)
        future = future if kind == "seen" else torch.futures.collect_all([future])
        chained = future.then(lambda _: [ended.wait() if rank == 0 else post(10, group)])
        work = post(1000, group)
        skew.attached()
        if rank == 0:
            assert "held back behind a callback" in ucc_rs.describe(group)["pending"][-1]
        with blames(0, "timed out", "behind a callback of call #1"):
            work.wait()
        ended.set()
        chained.wait()
        check_usable()


@pytest.mark.slow
@everywhere(3)
@pytest.mark.parametrize("absent", [0, 2])
def test_a_vote_that_a_late_rank_holds_up_times_out_and_names_that_rank(fresh, placement, absent):
    @fresh(placement).run
    def _(rank, size):
        group, ended = short_timeout_group(), threading.Event()
        future, release = pending_future(group)
        if rank == absent:
            release()
            return wait_for("raised 1")
        future.then(lambda _: ended.wait())
        work = post(1000, group)
        release()
        with blames(absent, "timed out", "is late") as caught:
            work.wait()
        assert "rank 1" not in str(caught.value)
        reach(f"raised {rank}")
        ended.set()


@everywhere(2)
@pytest.mark.parametrize("fault", ["death", "abort"])
def test_a_fault_ends_held_back_calls_and_their_callbacks_still_run(fresh, placement, fault):
    def body(rank, size):
        skew, ended = Skew(), threading.Event()
        future = skew.future()
        if rank == 0:
            future.then(lambda _: ended.wait())
            work = post(1000)
            chained = work.get_future().then(lambda done: done.value())
        skew.attached()
        future.wait()
        meet("held")
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGKILL) if fault == "death" else wait_for("ended")
        if fault == "abort":
            dist.group.WORLD._get_backend(torch.device("cpu")).abort()
        with blames(1, "died") if fault == "death" else blames(0, "aborted"):
            work.wait()
        with raises_naming(RuntimeError, "all_reduce #2"):
            chained.wait()
        ended.set()
        reach("ended")

    fresh(placement).run(body, dying=[1] * (fault == "death"), seconds=20)
