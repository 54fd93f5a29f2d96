"""Making, configuring, using and destroying process groups."""

import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout

import ucc_rs
from harness.calls import Call, Case, check, check_usable
from harness.errors import blames
from harness.rank import join_world, open_store, reach, subgroup, wait_for
from harness.versions import HAS_SET_TIMEOUT, SPLIT_NEEDS_A_DEVICE

SHORT = timedelta(milliseconds=300)


def assert_ours_with(members, group):
    """The group runs on ucc_rs, and holds these global ranks in this order."""
    gathered = torch.empty(len(members), dtype=torch.int64)
    dist.all_gather_into_tensor(gathered, torch.tensor([dist.get_rank()]), group)
    assert gathered.tolist() == members
    assert ucc_rs.describe(group)["size"] == len(members)


def join_for_splitting():
    join_world()
    if SPLIT_NEEDS_A_DEVICE:
        with pytest.raises(RuntimeError, match="No device associated"):
            dist.split_group(split_ranks=[[0]])
        # `device_id=` would bind one, but accepts only an accelerator that exists.
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)


def test_split_group_and_a_split_of_a_split(fresh):
    def split(rank, size):
        join_for_splitting()
        halves = [[0, 2, 4], [1, 3]]
        half = dist.split_group(split_ranks=halves)
        assert_ours_with(halves[rank % 2], half)
        if rank % 2 == 0:
            quarter = dist.split_group(half, split_ranks=[[0, 2], [1]])
            assert_ours_with([2] if rank == 2 else [0, 4], quarter)
        check_usable()

    fresh(5, join=False).run(split)


def test_ranks_may_stay_out_of_a_split_or_a_new_group(fresh):
    def split(rank, size):
        join_for_splitting()
        of_split = dist.split_group(split_ranks=[[1, 2]])
        # new_group refuses a world that is bound to the CPU.
        dist.group.WORLD.bound_device_id = None
        for group in (of_split, dist.new_group([1, 2])):
            if rank == 0:
                assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
            else:
                assert_ours_with([1, 2], group)
        check_usable()

    fresh(3, join=False).run(split)


@pytest.mark.deadline
def test_a_split_group_has_the_timeout_it_was_given(fresh):
    def split(rank, size):
        join_for_splitting()
        group = dist.split_group(split_ranks=[[0, 1]], timeout=timedelta(seconds=2))
        assert_times_out_on_rank_1(rank, group)

    fresh(2, join=False).run(split, seconds=20)


def test_device_mesh(fresh):
    def mesh(rank, size):
        mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
        assert_ours_with([rank % 3, rank % 3 + 3], mesh.get_group("dp"))
        assert_ours_with([rank // 3 * 3 + column for column in range(3)], mesh["tp"].get_group())

    fresh(6).run(mesh)


def test_local_synchronization_needs_only_the_members(fresh):
    def make(rank, size):
        if rank in (1, 3):
            assert_ours_with([1, 3], dist.new_group([1, 3], use_local_synchronization=True))
            reach("made")
        wait_for("made")
        check_usable()

    fresh(4).run(make)


@pytest.mark.parametrize("backend", ["ucc_rs", "cpu:ucc_rs", "cpu:ucc_rs,cuda:gloo"])
def test_backend_strings(fresh, backend):
    def join(rank, size):
        join_world(backend=backend)
        assert dist.get_backend() == backend
        assert_ours_with([0, 1], None)
        assert_ours_with([0, 1], dist.new_group())

    fresh(2, join=False).run(join)


def test_sharing_a_group_with_nccl(fresh):
    def join(rank, size):
        if torch.cuda.is_available():
            join_world(backend="cpu:ucc_rs,cuda:nccl")
            assert_ours_with([0, 1], None)
        else:
            # The string is understood, and NCCL alone is what cannot start.
            with pytest.raises((ValueError, RuntimeError), match=r"(?i)nccl"):
                join_world(backend="cpu:ucc_rs,cuda:nccl")

    fresh(2, join=False).run(join)


def test_a_subgroup_of_a_gloo_world(fresh):
    def join(rank, size):
        join_world(backend="gloo")
        group = dist.new_group([1, 2], backend="ucc_rs")
        if rank:
            assert_ours_with([1, 2], group)
        check_usable()

    fresh(3, join=False).run(join)


def test_options_are_accepted_as_pg_options(fresh):
    def join(rank, size):
        options = ucc_rs.Options(engine="native", deterministic=True)
        join_world(pg_options=options)
        for given in (options, copy.deepcopy(options), ucc_rs.Options()):
            assert_ours_with([0, 1], dist.new_group(pg_options=given))
        with pytest.raises(ValueError, match="warp"):
            dist.new_group(pg_options=ucc_rs.Options(engine="warp"))

    fresh(2, join=False).run(join)


@pytest.mark.parametrize("variable", ["UCC_RS_ENGINE", "UCC_RS_DETERMINISTIC", "UCC_RS_LOG"])
def test_a_bad_setting_is_an_error_that_names_it(fresh, variable):
    def join(rank, size):
        with pytest.raises(ValueError, match=variable):
            join_world()

    fresh(1, join=False, **{variable: "warp"}).run(join)


def assert_times_out_on_rank_1(rank, group):
    if rank == 0:
        with blames(1, "barrier"):
            dist.barrier(group)
        reach("timed out")
    wait_for("timed out")


@pytest.mark.deadline
def test_changing_the_timeout(fresh):
    def shorten(rank, size):
        if HAS_SET_TIMEOUT:
            dist.set_timeout(SHORT)
        else:
            # This PyTorch's function passes over third-party backends. The method reaches them.
            with pytest.warns(UserWarning, match="nccl or gloo"):
                _set_pg_timeout(SHORT)
            dist.group.WORLD.set_timeout(SHORT)
        assert_times_out_on_rank_1(rank, None)

    fresh(2).run(shorten, seconds=20)


def test_init_destroy_and_init_again_on_one_store(fresh):
    def cycle(rank, size):
        store = open_store()
        for turn in range(6):
            join_world(store=store)
            check(Case("all_reduce", (30_000,), seed=turn))
            check(Case("send_recv", seed=turn), dist.new_group())
            dist.destroy_process_group()

    fresh(3, join=False).run(cycle)


def test_destroying_a_subgroup_leaves_the_others_working(fresh):
    def cycle(rank, size):
        kept = dist.new_group()
        for _ in range(5):
            group = dist.new_group()
            check_usable(group)
            dist.destroy_process_group(group)
            check_usable(kept)
        check_usable()

    fresh(3).run(cycle)


def test_destroying_a_group_lets_its_pending_calls_finish(fresh):
    def leave(rank, size):
        tensor = torch.ones(1_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        work.wait()
        assert tensor.eq(size).all()

    fresh(3).run(leave)


def test_destroying_a_group_waits_for_its_pending_sends(fresh):
    def leave(rank, size):
        tensor = torch.full((1_000_000,), rank + 1.0)
        if rank == 0:
            dist.isend(tensor, 1)
            reach("posted")
            dist.destroy_process_group()
            tensor.zero_()
        else:
            wait_for("posted")
            time.sleep(0.5)
            dist.recv(tensor, 0)
            assert tensor.eq(1).all()

    fresh(2).run(leave)


def my_groups():
    every = [subgroup(0, 1, 2, 3), subgroup(0, 1), subgroup(1, 2, 3), subgroup(0, 2, 3)]
    return [dist.group.WORLD, *filter(None, every)]


@pytest.mark.ranks(4)
def test_threads_use_different_groups_at_once(world):
    def work_on(group):
        for step in range(30):
            operation = ("all_reduce", "all_to_all_single", "send_recv")[step % 3]
            case = Case(operation, (1 + step**3,), torch.int32, seed=step + 100 * group.size())
            check(case, group, ("blocking", "future")[step % 2])

    @world.run
    def _(rank, size):
        groups = my_groups()
        with ThreadPoolExecutor(len(groups)) as threads:
            list(threads.map(work_on, groups))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("count", [3, 200_003])
def test_ranks_start_calls_on_different_groups_in_different_orders(world, count):
    @world.run
    def _(rank, size):
        order = random.Random(rank)
        for seed in range(5):
            calls = [Call(Case("all_reduce", (count,), seed=seed), g) for g in my_groups()]
            for call in order.sample(calls, len(calls)):
                call.start("wait")
            for call in order.sample(calls, len(calls)):
                call.finish("wait")
