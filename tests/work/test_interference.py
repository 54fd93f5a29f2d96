"""Whole-tensor work holds up nothing else, and is still exact and still ends."""

import os
import signal
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Call, Case, check, check_usable
from harness.errors import blames
from harness.operations import OPERATIONS
from harness.process import everywhere
from harness.rank import meet, reach, wait_for

PREPARING = "whose tensors it is copying or adding up"
# Too many elements to copy under the engine's lock.
LONG = (600, 501)


def huge(kind):
    """A tensor that takes about a second to prepare."""
    if kind == "transposed":
        return torch.ones(8192, 8192).t()
    indices = torch.randperm(4_000_000)[None]
    return torch.sparse_coo_tensor(indices, torch.ones(4_000_000), check_invariants=False)


def is_preparing(group):
    return any(PREPARING in call for call in ucc_rs.describe(group)["pending"])


@pytest.mark.alone
@pytest.mark.parametrize("kind", ["sparse", "transposed"])
def test_other_groups_and_posting_go_on_while_a_huge_call_is_prepared(fresh, kind):
    @fresh(2).run
    def _(rank, size):
        group, tensor, small = dist.new_group(), huge(kind), torch.ones(1)
        check_usable()
        work = dist.all_reduce(tensor, group=group, async_op=True)
        dist.all_reduce(torch.ones(1 << 18))
        later = dist.all_reduce(small, group=group, async_op=True)
        assert is_preparing(group)
        later.wait()
        assert work.is_completed()
        assert tensor.to_dense().eq(2).all() and small.eq(2).all()


@pytest.mark.alone
def test_other_groups_go_on_while_a_huge_receive_is_copied_out(fresh):
    @fresh(2).run
    def _(rank, size):
        group, tensor = dist.new_group(), huge("transposed").fill_(rank)
        work = (dist.irecv if rank == 0 else dist.isend)(tensor, 1 - rank, group)
        while rank == 0 and tensor[0, 0] == 0:
            pass
        dist.all_reduce(torch.ones(1 << 18))
        assert rank == 1 or tensor[-1, -1] == 0
        work.wait()
        assert tensor.eq(1).all()


@pytest.mark.alone
@pytest.mark.parametrize("ending", ["arrives", "abort"])
def test_a_huge_send_is_copied_after_isend_has_returned(fresh, ending):
    @fresh(2).run
    def _(rank, size):
        group, tensor, small = dist.new_group(), huge("transposed").fill_(rank), torch.ones(1)
        if rank == 0:
            if ending == "arrives":
                dist.recv(tensor, 1, group)
                dist.recv(small, 1, group)
                assert tensor.eq(1).all() and small.eq(7).all()
            return wait_for("ended")
        works = [dist.isend(tensor, 0, group), dist.isend(small * 7, 0, group)]
        assert is_preparing(group)
        if ending == "abort":
            group._get_backend(torch.device("cpu")).abort()
        for work in works:
            with blames(1, "aborted") if ending == "abort" else nullcontext():
                work.wait()
            tensor.untyped_storage().resize_(0)
        reach("ended")


@pytest.mark.alone
@everywhere(2)
def test_a_rank_that_prepares_a_huge_call_answers_a_status_query(fresh, placement):
    @fresh(placement).run
    def _(rank, size):
        group, other = dist.new_group(), dist.new_group()
        other.set_timeout(timedelta(seconds=0.05))
        if rank == 1:
            dist.all_reduce(huge("sparse"), group=group, async_op=True)
            reach("posted")
            return wait_for("raised")
        wait_for("posted")
        with blames(1, "timed out", PREPARING) as caught:
            dist.barrier(other)
        assert "stopped" not in str(caught.value)
        reach("raised")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_long_strided_calls_are_exact_and_keep_their_order(world, operation):
    @world.run
    def _(rank, size):
        strided = {"input_layout": "transposed", "output_layout": "every_other"}
        calls = [Call(Case(operation, LONG, **strided)), Call(Case("all_reduce"))]
        for call in [call.start("wait") for call in calls]:
            call.finish("future")
        check(Case(operation, LONG, seed=1, **strided))


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("fault", ["abort", "death"])
@pytest.mark.parametrize("phase", ["copying-in", "copying-out"])
def test_a_call_that_fails_during_its_copy_ends_only_when_the_copy_has(fresh, phase, fault):
    def body(rank, size):
        tensor = huge("transposed")
        meet("made")
        work = dist.all_reduce(tensor, async_op=True)
        while phase == "copying-out" and tensor[0, 0] == 1:
            pass
        meet("copying")
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGKILL) if fault == "death" else wait_for("ended")
        if fault == "abort":
            dist.group.WORLD._get_backend(torch.device("cpu")).abort()
            assert work.is_completed()
        if phase == "copying-out":
            # All data had arrived.
            work.wait()
            assert tensor[-1, -1] == 2 and tensor.eq(2).all()
        else:
            with blames(1, "died") if fault == "death" else blames(0, "aborted"):
                work.wait()
        reach("ended")

    fresh(2).run(body, dying=[1] * (fault == "death"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", [0, 1], ids=["sender-first", "receiver-first"])
def test_many_tags_are_matched_in_reverse(world, first):
    @world.run
    def _(rank, size):
        count, group = 20_000, dist.group.WORLD
        values = torch.arange(float(count)) * (rank == 0)
        tensors = values.split(1)
        if rank != first:
            wait_for("posted")
        if rank == 0:
            works = [group.send([tensors[tag]], 1, tag) for tag in range(count)]
        else:
            works = [group.recv([tensors[tag]], 0, tag) for tag in reversed(range(count))]
        reach("posted")
        for work in works:
            work.wait()
        assert torch.equal(values, torch.arange(float(count)))
