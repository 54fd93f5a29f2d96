"""Shared tensors act like any tensor, and collectives on them give the same bits with no copy."""

import copy
import gc
import io
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ucc_rs
from harness.calls import STYLES, Call, Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.operations import OPERATIONS
from harness.process import in_forked_child, stop
from harness.rank import meet, reach, wait_for
from harness.training import WIDTH, assert_same_parameters, train

CPU = torch.device("cpu")
MIB = 1 << 20


def unstaged_calls(group=None):
    return ucc_rs.describe(group)["shared_tensors"]["calls"]


def held_bytes():
    """What the kernel has allocated for this process's shared tensors."""
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink() and "ucc_rs tensors" in str(link.readlink()):
            return link.stat().st_blocks * 512
    return 0


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_is_right_whichever_ranks_share(world, operation):
    @world.run
    def _(rank, size):
        for seed, is_shared in enumerate([True, rank == 0, rank != 0]):
            layout = "shared" if is_shared else "dense"
            layouts = {"input_layout": layout, "output_layout": layout}
            case = Case(operation, (20_011,), root=seed, seed=seed, **layouts)
            check(case, style=STYLES[seed])


@pytest.mark.one_host
@pytest.mark.ranks(2, 3)
def test_nothing_is_staged_if_and_only_if_every_sender_shares(world):
    @world.run
    def _(rank, size):
        whole, part = ucc_rs.empty(size * MIB).zero_(), torch.zeros(MIB)
        calls = [
            lambda: dist.all_reduce(whole),
            lambda: dist.all_reduce(whole[5:-3]),
            lambda: dist.reduce_scatter_tensor(part, whole),
            lambda: dist.all_gather_into_tensor(whole, whole.chunk(size)[rank]),
            lambda: dist.all_to_all_single(torch.empty_like(whole), whole),
            lambda: dist.broadcast(whole if rank == 1 else torch.empty_like(whole), 1),
        ]
        before = unstaged_calls()
        for count, call in enumerate(calls, 1):
            call()
            assert unstaged_calls() == before + count
        dist.all_reduce(whole if rank else whole.clone())
        assert unstaged_calls() == before + len(calls)


@pytest.mark.one_host
@pytest.mark.ranks(2, 3, 7)
@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    count=st.integers(1, 400_000),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    op=st.sampled_from(["SUM", "AVG", "MAX", "PRODUCT"]),
    offset=st.integers(0, 17),
)
def test_the_bits_are_those_of_an_ordinary_tensor(world, count, dtype, op, offset):
    @world.run
    def _(rank, size):
        plain = torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)
        view = ucc_rs.empty(offset + count, dtype=dtype)[offset:].copy_(plain)
        for tensor in (plain, view):
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
        assert torch.equal(view.view(torch.uint8), plain.view(torch.uint8))


def test_it_takes_the_arguments_of_torch_empty():
    assert ucc_rs.empty(2, 3).shape == ucc_rs.empty((2, 3)).shape == (2, 3)
    assert ucc_rs.empty(()).shape == ()
    assert ucc_rs.empty(0, 5000).numel() == 0
    assert ucc_rs.empty(5000).dtype == torch.get_default_dtype()
    assert ucc_rs.empty(5000, dtype=torch.bool).dtype == torch.bool
    with pytest.raises(RuntimeError, match="negative dimension"):
        ucc_rs.empty(-1)
    with pytest.raises(TypeError, match="dtype"):
        ucc_rs.empty(1, dtype="float32")
    with pytest.raises(RuntimeError, match="allocate"):
        ucc_rs.empty(1 << 55)


@pytest.mark.one_host
@pytest.mark.ranks(1)
def test_it_acts_like_any_tensor(world):
    @world.run
    def _(rank, size):
        values = torch.arange(5000.0)
        tensor = ucc_rs.empty(5000).copy_(values)
        file = io.BytesIO()
        torch.save(tensor, file)
        lazy = torch._lazy_clone(tensor)
        copies = [copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue())), lazy]
        tensor.add_(1).resize_(MIB)
        assert (tensor.numpy()[:5000] == values.numpy() + 1).all()
        assert all(torch.equal(each, values) for each in copies)
        weight = nn.Parameter(ucc_rs.empty(5000).copy_(values))
        weight.square().sum().backward()
        assert torch.equal(weight.grad, 2 * values)
        assert torch.equal(weight.detach().share_memory_(), values)


@pytest.mark.deadline
def test_it_outlives_its_group_and_gives_its_memory_back(fresh):
    def use_and_free(rank, size):
        tensor = ucc_rs.empty(8 * MIB).fill_(rank + 1)
        for expected in (3, 6):
            group = dist.new_group()
            dist.all_reduce(tensor, group=group)
            assert unstaged_calls(group) == 1
            dist.destroy_process_group(group)
            assert tensor.eq(expected).all()
        dist.all_reduce(tensor)
        assert held_bytes() == 32 * MIB
        # The peer still has it mapped.
        del tensor
        assert held_bytes() == 0

        backend = dist.group.WORLD._get_backend(CPU)
        addresses = {
            backend.allocate_tensor(MIB, dtype=torch.uint8, device=CPU).data_ptr() for _ in range(5)
        }
        assert len(addresses) == 1
        while held_bytes():
            time.sleep(0.05)

        last = ucc_rs.empty(MIB).fill_(rank + 1)
        dist.all_reduce(last)
        dist.destroy_process_group()
        gc.collect()
        assert last.add_(1).eq(4).all()

    fresh(2).run(use_and_free)


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_a_tensor_is_never_taken_for_one_that_was_freed(world):
    @world.run
    def _(rank, size):
        for step in range(60):
            tensor = ucc_rs.empty(20_000 + 1000 * (step % 3)).fill_(step + rank)
            dist.all_reduce(tensor)
            assert tensor.eq(2 * step + 1).all()


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_a_forked_child_has_its_own_copy(world):
    @world.run
    def _(rank, size):
        backend = dist.group.WORLD._get_backend(CPU)
        bucket = backend.allocate_tensor(5000, dtype=torch.float32, device=CPU).fill_(1)
        tensors = [ucc_rs.empty(5000).fill_(1), bucket]

        def overwrite_and_free():
            for tensor in tensors:
                assert tensor.eq(1).all()
                tensor.fill_(9).untyped_storage().resize_(0)
            assert ucc_rs.empty(5000).fill_(8).eq(8).all()

        in_forked_child(overwrite_and_free)
        for tensor in tensors:
            dist.all_reduce(tensor)
            assert tensor.eq(2).all()

        if (child := os.fork()) == 0:
            wait_for(f"freed-{rank}")
            os._exit(int(not tensors[0].eq(2).all()))
        tensors[0].fill_(5).untyped_storage().resize_(0)
        reach(f"freed-{rank}")
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_a_forked_child_sees_later_writes_to_a_bucket(world):
    @world.run
    def _(rank, size):
        backend = dist.group.WORLD._get_backend(CPU)
        bucket = backend.allocate_tensor(5000, dtype=torch.float32, device=CPU).fill_(1)
        if (child := os.fork()) == 0:
            wait_for(f"written-{rank}")
            os._exit(int(not bucket.eq(5).all()))
        bucket.fill_(5)
        reach(f"written-{rank}")
        assert os.waitpid(child, 0)[1] == 0


def test_a_mismatch_leaves_the_tensors_as_they_were(fresh):
    def disagree(rank, size):
        tensor, group = ucc_rs.empty(MIB + rank).fill_(rank + 1), dist.new_group()
        with raises_naming(dist.DistBackendError, str(MIB), str(MIB + 1)):
            dist.all_reduce(tensor, group=group)
        assert tensor.eq(rank + 1).all()
        dist.all_reduce(tensor[:MIB])
        assert tensor[:MIB].eq(3).all()

    fresh(2).run(disagree)


@pytest.mark.deadline
def test_a_stopped_peer_that_resumes_neither_writes_nor_takes_a_wrong_sum(fresh):
    job = fresh(2)
    pids = job.pids

    def stop_after_exporting(rank, size):
        group = dist.new_group()
        tensor = ucc_rs.empty(MIB).fill_(1)
        dist.all_reduce(tensor, group=group)
        if rank == 1:
            work = dist.all_reduce(tensor, group=group, async_op=True)
            assert not work.is_completed()
            reach("exported")
            wait_for("resumed")
            with pytest.raises(dist.DistBackendError):
                work.wait()
        else:
            wait_for("exported")
            stop(pids[1])
            group.set_timeout(timedelta(seconds=0.5))
            with blames(1, "timed out"):
                dist.all_reduce(tensor, group=group)
            tensor.fill_(7)
            os.kill(pids[1], signal.SIGCONT)
            reach("resumed")
        meet("ended")
        assert rank == 1 or tensor.eq(7).all()
        dist.all_reduce(tensor.fill_(rank + 1))
        assert tensor.eq(3).all()
        check_usable()

    job.run(stop_after_exporting)


def share_heaps(group=None):
    """A peer copies a message in frames until the file of its sender's heap has reached it."""
    dist.all_reduce(ucc_rs.empty(MIB).zero_(), group=group)


@pytest.mark.one_host
@pytest.mark.ranks(2, 3)
def test_a_long_send_of_a_shared_tensor_is_copied_once(world):
    @world.run
    def _(rank, size):
        share_heaps()
        after, before = (rank + 1) % size, (rank - 1) % size
        shared = ucc_rs.empty(MIB + 9).copy_(torch.arange(MIB + 9.0) + rank)
        # The last is eager, and the one before is not dense.
        parts = [
            (slice(None), 2),
            (slice(3, 16_388), 2),
            (slice(0, None, 2), 0),
            (slice(16_384), 0),
        ]
        for part, ends in parts:
            expected, calls = (torch.arange(MIB + 9.0) + before)[part], unstaged_calls()
            sent, received = dist.isend(shared[part], after), torch.zeros(len(expected))
            assert dist.recv(received) == before
            sent.wait()
            assert torch.equal(received, expected)
            assert unstaged_calls() == calls + ends
            dist.barrier()


def test_a_shared_message_of_another_size_is_dropped(fresh):
    def body(rank, size):
        share_heaps()
        if rank == 0:
            dist.send(ucc_rs.empty(MIB).fill_(1), 1)
        else:
            with raises_naming(dist.DistBackendError, "rank 0", "dropped"):
                dist.recv(tensor := torch.zeros(MIB + 1), 0)
            assert not tensor.any()
        check_usable()

    fresh(2).run(body)


@pytest.mark.deadline
def test_a_stopped_receiver_that_resumes_does_not_take_a_rewritten_message(fresh):
    job = fresh(2)
    pids = job.pids

    def stop_after_posting(rank, size):
        group, tensor = dist.new_group(), ucc_rs.empty(20_000).fill_(1)
        share_heaps(group)
        if rank == 1:
            work = dist.irecv(tensor, 0, group)
            reach("posted")
            # It polls as it resumes, so it may read the offer before it hears of the failure.
            while not work.is_completed():
                pass
            with pytest.raises(dist.DistBackendError):
                work.wait()
            assert tensor.eq(1).all()
        else:
            wait_for("posted")
            stop(pids[1])
            group.set_timeout(timedelta(seconds=0.5))
            with blames(1, "timed out"):
                dist.send(tensor, 1, group)
            tensor.fill_(7)
            os.kill(pids[1], signal.SIGCONT)
        check_usable()

    job.run(stop_after_posting)


def test_a_peer_that_dies_is_named(fresh):
    def die_after_exporting(rank, size):
        call = Call(Case("all_reduce", (MIB,), input_layout="shared", output_layout="shared"))
        if rank == 2:
            call.start("wait")
            os._exit(1)
        while Path(f"/proc/{pids[2]}/fd/0").exists():
            time.sleep(0.01)
        with blames(2):
            call.start("blocking")

    job = fresh(3)
    pids = job.pids
    job.run(die_after_exporting, dying=[2])


def wide_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 4096), nn.Linear(4096, WIDTH)) for _ in range(2)]
    return nn.Sequential(*(block.append(nn.Tanh()) for block in blocks)).double()


@pytest.mark.parametrize("bucket_views", [False, True])
def test_ddp_reduces_its_buckets_where_they_lie(fresh, bucket_views):
    def trained(rank, size):
        model = DistributedDataParallel(wide_model(), gradient_as_bucket_view=bucket_views)
        before = unstaged_calls()
        assert_same_parameters(train(model, rank), train(wide_model(), *range(size)), 1e-9)
        assert unstaged_calls() >= before + 3

    fresh(3, DDP_DISABLE_COMM_MEM="0").run(trained)


@pytest.mark.one_host
@pytest.mark.ranks(2, 3)
def test_fsdp2_gathers_and_reduces_its_buffers_where_they_lie(world):
    @world.run
    def _(rank, size):
        model, mesh = wide_model(), init_device_mesh("cpu", (size,))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
            module.set_allocate_memory_from_process_group_for_comm(True)
        before = unstaged_calls()
        train(model, rank)
        # Each step gathers each block twice, and reduces it once.
        assert unstaged_calls() == before + 3 * 2 * 3
        assert_same_parameters(model, train(wide_model(), *range(size)), 1e-9)
