"""ucc_rs.Communicator gives torch.distributed's results and errors, in its group's order."""

import inspect
import os
import threading
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ucc_rs
from harness import device
from harness.calls import check_usable
from harness.errors import blames, raises_naming
from harness.process import ends_by_ctrl_c
from harness.rank import meet, reach, subgroup, wait_for

METHODS = [name for name in vars(ucc_rs.Communicator) if not name.startswith("_")]


def check_call(api, name, count, dtype, stride=1, ranks=None, **group):
    """One call among the global `ranks`, whose result is worked out from what each passes."""
    ranks = ranks or list(range(dist.get_world_size()))
    me, size = ranks.index(dist.get_rank()), len(ranks)

    def passed(rank, parts=1):
        return ((torch.arange(parts * count) + 3 * rank) % 7).to(dtype)

    def placed(values):
        memory = torch.zeros(len(values) * stride, dtype=dtype).to(device.mine())
        return memory[::stride].copy_(values)

    part, whole = placed(passed(me)), placed(passed(me, size))
    mine = slice(me * count, (me + 1) * count)
    call = getattr(api, name)
    if name == "all_reduce":
        assert call(part, **group) is None
        result, expected = part, sum(passed(rank) for rank in range(size))
    elif name == "broadcast":
        call(part, ranks[-1], **group)
        result, expected = part, passed(size - 1)
    elif name == "all_gather_into_tensor":
        call(whole, part, **group)
        result, expected = whole, torch.cat([passed(rank) for rank in range(size)])
    elif name == "reduce_scatter_tensor":
        call(part, whole, dist.ReduceOp.SUM, **group)
        result, expected = part, sum(passed(rank, size)[mine] for rank in range(size))
    elif name == "all_to_all_single":
        call(result := placed(passed(9, size)), whole, **group)
        expected = torch.cat([passed(rank, size)[mine] for rank in range(size)])
    elif name == "barrier":
        call(**group)
        return
    else:
        if me == 0 and size > 1:
            api.send(part, ranks[1], tag=5, **group)
        elif me == 1:
            assert api.recv(part, ranks[0], tag=5, **group) == ranks[0]
        result, expected = part, passed(0 if me == 1 else me)
    assert torch.equal(result.cpu(), expected)


@pytest.mark.every_device
def test_every_call_is_right_and_pairs_up_with_an_ordinary_one(world):
    @world.run
    def _(rank, size):
        communicator = ucc_rs.Communicator()
        for name in METHODS:
            for count in (2, 70_001):
                check_call(communicator, name, count, torch.float32)
                check_call(communicator if rank else dist, name, count, torch.bfloat16)


@pytest.mark.one_host
@pytest.mark.ranks(2, 3)
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    program=st.lists(
        st.tuples(
            st.sampled_from(METHODS),
            st.sampled_from([0, 1, 6, 7, 1000, 16_385, 100_000]),
            st.sampled_from([torch.float32, torch.float16, torch.int64, torch.complex64]),
            # For each rank, whether it uses the communicator, and whether its tensors are strided.
            st.lists(st.tuples(st.booleans(), st.booleans()), min_size=3, max_size=3),
            st.booleans(),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_any_mixture_with_ordinary_and_pending_calls_keeps_the_groups_order(world, program):
    @world.run
    def _(rank, size):
        communicator, pending = ucc_rs.Communicator(), []
        for name, count, dtype, ways, follows_async in program:
            if follows_async:
                total = torch.ones(count)
                pending.append((dist.all_reduce(total, async_op=True), total))
            is_direct, is_strided = ways[rank]
            check_call(communicator if is_direct else dist, name, count, dtype, 1 + is_strided)
        for work, total in pending:
            work.wait()
            assert total.eq(size).all()


def test_it_has_the_arguments_of_torch_distributed():
    for name in METHODS:
        _self, *ours = inspect.signature(getattr(ucc_rs.Communicator, name)).parameters
        theirs = inspect.signature(getattr(dist, name)).parameters.values()
        theirs = [each.name for each in theirs if each.kind != each.KEYWORD_ONLY]
        assert ours[: len(theirs)] == theirs


@pytest.mark.one_host
@pytest.mark.ranks(3)
def test_ranks_are_global_unless_they_are_named_as_the_groups(world):
    @world.run
    def _(rank, size):
        group = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="Communicator: this rank is not a member"):
                ucc_rs.Communicator(group)
            return
        communicator, tensor = ucc_rs.Communicator(group), torch.tensor([rank])
        for name in METHODS:
            check_call(communicator, name, 3, torch.int32, ranks=[1, 2], group=group)
        communicator.broadcast(tensor, group_src=1)
        assert tensor.item() == 2
        for named in ({"group_src": 0}, {}):
            if rank == 1:
                communicator.send(tensor.add_(1), group_dst=1)
            else:
                assert communicator.recv(tensor, **named) == 1
        assert tensor.item() == 4


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_ops_uneven_splits_and_parameters_work(world):
    @world.run
    def _(rank, size):
        communicator, ops = ucc_rs.Communicator(), dist.ReduceOp
        halved = dist._make_nccl_premul_sum(0.5)
        for op, expected in [(ops.MAX, 3), (ops.AVG, 2.5), (ops(ops.PRODUCT), 6), (halved, 2.5)]:
            communicator.all_reduce(tensor := torch.tensor([rank + 2.0]), op=op)
            assert tensor.item() == expected
        output, sizes = torch.zeros(2 + 2 * rank), [1 + rank] * 2
        communicator.all_to_all_single(output, torch.arange(3.0) + 10 * rank, sizes, [1, 2])
        assert output.tolist() == [[0, 10], [1, 2, 11, 12]][rank]
        communicator.all_reduce(weight := torch.nn.Parameter(torch.ones(2)))
        assert weight.tolist() == [2, 2]


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_bad_arguments_get_the_errors_of_torch_distributed(world):
    @world.run
    def _(rank, size):
        communicator, ones = ucc_rs.Communicator(), torch.ones
        freed = ones(4)
        freed.untyped_storage().resize_(0)
        for name, *arguments in [
            ("all_reduce", [1, 2]),
            ("all_reduce", ones(2), dist.ReduceOp.BAND),
            ("all_reduce", ones(2, dtype=torch.cfloat), dist.ReduceOp.MAX),
            ("all_reduce", ones(1).expand(4)),
            ("all_reduce", freed),
            ("broadcast", ones(2), 2),
            ("broadcast", ones(2)),
            ("all_gather_into_tensor", ones(5), ones(2)),
            ("all_gather_into_tensor", ones(4).double(), ones(2)),
            ("reduce_scatter_tensor", ones(2), ones(5)),
            ("all_to_all_single", ones(3), ones(3)),
            ("all_to_all_single", ones(2), ones(2).int()),
            ("all_to_all_single", ones(2), ones(2), [1, 1], [1, 2]),
            ("send", ones(2), rank),
            ("send", ones(2), 7),
            ("send", ones(2), 1 - rank, None, -1),
            ("recv", ones(2), -3),
            ("recv", ones(2), 1 - rank, None, "tag"),
            ("broadcast", torch.quantize_per_tensor(ones(2), 0.1, 0, torch.qint8), 0),
        ]:
            errors = []
            for api in (communicator, dist):
                with (
                    pytest.raises((ValueError, TypeError, NotImplementedError)) as caught,
                    warnings.catch_warnings(),
                ):
                    warnings.simplefilter("ignore")
                    getattr(api, name)(*arguments)
                errors.append((caught.type, str(caught.value).splitlines()[0]))
            assert errors[0] == errors[1]
        with pytest.raises(ValueError, match="async_op=True, call torch"):
            communicator.all_reduce(ones(2), async_op=True)
        with pytest.raises(ValueError, match="Make one for each group"):
            communicator.barrier(subgroup(0, 1))
        check_usable()


@pytest.mark.one_host
@pytest.mark.ranks(2)
def test_it_follows_a_coalescing_manager_and_a_function_transform(world):
    @world.run
    def _(rank, size):
        communicator, tensors = ucc_rs.Communicator(), [torch.ones(2), torch.ones(3)]
        with dist._coalescing_manager():
            dist.all_reduce(tensors[0])
            (communicator if rank else dist).all_reduce(tensors[1])
        assert torch.cat(tensors).eq(2).all()

        def summed(tensor):
            communicator.all_reduce(tensor := tensor + 1)
            return tensor

        assert torch.func.functionalize(summed)(torch.ones(2)).eq(4).all()


def test_it_needs_a_live_group_of_ours(fresh):
    def body(rank, size):
        gloo = dist.new_group(backend="gloo")
        # Gloo fails a rank that is still connecting when its peer destroys the group.
        dist.barrier(gloo)
        with pytest.raises(ValueError, match="Communicator: the group uses gloo, not ucc_rs"):
            ucc_rs.Communicator(gloo)
        with pytest.raises(TypeError, match="takes a ProcessGroup"):
            ucc_rs.Communicator("world")
        communicator = ucc_rs.Communicator()
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            communicator.all_reduce(torch.ones(2))
        with pytest.raises(ValueError, match="no default process group"):
            ucc_rs.Communicator()

    fresh(2).run(body)


@pytest.mark.parametrize(
    "environment", [{"UCC_RS_REPLACE_GLOO": "1"}, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}], ids=min
)
def test_it_serves_a_replaced_or_a_wrapped_group(fresh, environment):
    def body(rank, size):
        dist.set_debug_level_from_env()
        is_replaced = "UCC_RS_REPLACE_GLOO" in environment
        if is_replaced:
            ucc_rs.replace_gloo()
        group = dist.new_group(backend="gloo" if is_replaced else "ucc_rs")
        for name in METHODS:
            check_call(
                ucc_rs.Communicator(group) if rank else dist, name, 4, torch.int32, group=group
            )

    fresh(2, **environment).run(body)


@pytest.mark.deadline
def test_a_mismatch_a_timeout_and_a_death_name_the_rank(fresh):
    def body(rank, size):
        groups = [dist.new_group() for _ in range(3)]
        odd, late, dead = map(ucc_rs.Communicator, groups)
        with raises_naming(dist.DistBackendError, "all_reduce #1", "2 float32", "3 float32"):
            odd.all_reduce(tensor := torch.ones(2 + rank))
        assert tensor.eq(1).all()
        if rank == 1:
            wait_for("timed out")
            os._exit(1)
        groups[1].set_timeout(timedelta(seconds=0.5))
        with blames(1, "timed out"):
            late.all_reduce(tensor)
        reach("timed out")
        with blames(1):
            dead.recv(tensor, 1)

    fresh(2).run(body, dying=[1])


@pytest.mark.deadline
def test_a_wait_leaves_the_gil_to_other_threads_and_ends_by_ctrl_c(fresh):
    def body(rank, size):
        communicator, tensor = ucc_rs.Communicator(), torch.ones(2)
        if rank == 0:
            threading.Timer(0.2, reach, ["waiting"]).start()
        else:
            wait_for("waiting")
        communicator.all_reduce(tensor)
        if rank == 0:
            with ends_by_ctrl_c():
                communicator.all_reduce(tensor)
        meet("interrupted")
        assert tensor.eq(2).all()

    fresh(2).run(body)
