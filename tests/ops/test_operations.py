"""Every operation gives the single-process result, however it is called."""

import resource
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

from harness.calls import STYLES, Call, Case, check, check_usable
from harness.operations import OPERATIONS
from harness.rank import has_reached, join_world, reach, subgroup, wait_for
from harness.versions import MONITORED_BARRIER_IS_GLOO_ONLY

pytestmark = pytest.mark.every_cluster


@pytest.mark.every_device
@pytest.mark.parametrize("operation", OPERATIONS)
def test_on_the_world_group(world, operation):
    @world.run
    def _(rank, size):
        for seed, style in enumerate(STYLES):
            for shape in [(3,), (37, 5), (20_011,)]:
                check(Case(operation, shape, root=seed, seed=seed), style=style)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_on_two_subgroups_at_once(world, operation):
    @world.run
    def _(rank, size):
        halves = [range(0, size, 2), range(1, size, 2)]
        groups = [subgroup(*half) for half in halves if half]
        for seed, style in enumerate(STYLES):
            case = Case(operation, (37, 5), root=seed, seed=2 * seed + rank % 2)
            check(case, groups[rank % 2], style)


@pytest.mark.every_device
@pytest.mark.parametrize("operation", ["broadcast", "reduce", "gather", "scatter"])
def test_every_rank_can_be_the_root(world, operation):
    @world.run
    def _(rank, size):
        for root in range(size):
            for count in (2, 1000, 100_003):
                check(Case(operation, (count,), root=root, seed=root))


@pytest.mark.every_device
def test_many_calls_can_be_in_flight_and_waited_for_in_reverse(world):
    @world.run
    def _(rank, size):
        cases = [
            Case(name, (count,), seed=count) for count in (1, 900, 9000) for name in OPERATIONS
        ]
        for call in reversed([Call(case).start("wait") for case in cases]):
            call.finish("wait")


def test_back_to_back_calls_never_see_each_others_data(world):
    @world.run
    def _(rank, size):
        for step in range(1000):
            tensor = torch.full((1 + step % 3 * 40,), step + rank)
            dist.all_reduce(tensor)
            assert tensor.eq(step * size + sum(range(size))).all()


@pytest.mark.ranks(2, 3, 4, 7)
def test_nobody_leaves_a_barrier_before_the_last_rank_enters(world):
    @world.run
    def _(rank, size):
        for last in range(size):
            if rank == last:
                wait_for(*(f"{last}-polled-{peer}" for peer in range(size) if peer != last))
                dist.barrier()
            else:
                work = dist.barrier(async_op=True)
                assert not any(work.is_completed() for _ in range(20))
                reach(f"{last}-polled-{rank}")
                work.wait()


@pytest.mark.ranks(2)
def test_a_barrier_accepts_device_ids_without_a_gpu(world):
    @world.run
    def _(rank, size):
        reach(f"entered-{rank}")
        dist.barrier(device_ids=[0])
        assert has_reached(f"entered-{1 - rank}")


def test_monitored_barrier_waits_for_every_rank(world):
    @world.run
    def _(rank, size):
        if MONITORED_BARRIER_IS_GLOO_ONLY:
            with pytest.raises(ValueError, match="GLOO"):
                dist.monitored_barrier()
            return
        for wait_all_ranks in (False, True):
            reach(f"{wait_all_ranks}-{rank}")
            dist.monitored_barrier(timeout=timedelta(seconds=30), wait_all_ranks=wait_all_ranks)
            assert all(has_reached(f"{wait_all_ranks}-{peer}") for peer in range(size))


def test_object_collectives(world):
    @world.run
    def _(rank, size):
        objects = [{"rank": peer, "text": "x" * 30_000 * peer} for peer in range(size)]
        root = size - 1

        gathered = [None] * size
        dist.all_gather_object(gathered, objects[rank])
        assert gathered == objects

        gathered = [None] * size if rank == root else None
        dist.gather_object(objects[rank], gathered, dst=root)
        assert gathered == (objects if rank == root else None)

        received = list(objects) if rank == root else [None] * size
        dist.broadcast_object_list(received, src=root)
        assert received == objects

        received = [None]
        dist.scatter_object_list(received, objects if rank == root else None, src=root)
        assert received == [objects[rank]]

        if rank == root != 0:
            dist.send_object_list(objects, dst=0)
        elif rank == 0 != root:
            received = [None] * size
            assert dist.recv_object_list(received, src=root) == root
            assert received == objects


@pytest.mark.parametrize("async_op", [False, True])
def test_sparse_all_reduce_equals_the_dense_sum(world, async_op):
    def sparse(rank, trailing):
        # Rank 1 has no entries, and the others repeat an index.
        rows = [] if rank == 1 else [rank, 9, 9, 2 * rank % 5]
        entries = torch.arange(1.0, len(rows) + 1).view(-1, *[1] * len(trailing)) + rank
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, entries.repeat(1, *trailing), (10, *trailing))

    @world.run
    def _(rank, size):
        for trailing in [(), (3,)]:
            tensor = sparse(rank, trailing)
            expected = sum(sparse(peer, trailing).to_dense() for peer in range(size))
            work = dist.all_reduce(tensor, async_op=async_op)
            if async_op:
                assert torch.equal(work.get_future().wait()[0].to_dense(), expected)
                work.wait()
            assert tensor.is_sparse
            assert torch.equal(tensor.to_dense(), expected)


@pytest.mark.parametrize("async_ops", [False, True])
def test_a_coalescing_region_on_a_device_waits_for_its_calls(world, async_ops):
    @world.run
    def _(rank, size):
        cpu = torch.device("cpu")
        with _coalescing_manager(device=cpu, async_ops=async_ops) as empty:
            pass
        empty.wait()

        summed, received = torch.full((70_000,), rank), torch.zeros(70_000)
        with _coalescing_manager(device=cpu, async_ops=async_ops) as region:
            dist.isend(torch.full((70_000,), rank + 1.0), (rank + 1) % size)
            dist.irecv(received, (rank - 1) % size)
            dist.all_reduce(summed)
        region.wait()
        assert received.eq((rank - 1) % size + 1).all()
        assert summed.eq(sum(range(size))).all()
        check_usable()


@pytest.mark.slow
def test_64_ranks_fit_in_1024_descriptors(fresh):
    def smoke(rank, size):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        join_world()
        for operation in [
            "barrier",
            "broadcast",
            "all_reduce",
            "all_gather_into_tensor",
            "reduce_scatter_tensor",
            "all_to_all_single_uneven",
            "send_recv",
        ]:
            for count in (1, 1500):
                check(Case(operation, (count,), torch.int32, root=63))
        check(Case("all_reduce", (100_003,), torch.int32))
        if group := subgroup(*range(1, size, 3)):
            check_usable(group)
        dist.barrier()
        dist.destroy_process_group()

    fresh(64, join=False).run(smoke, seconds=120)
