"""Which groups UCC_RS_REPLACE_GLOO and replace_gloo() reach, and what they leave alone."""

import os
import sys
import textwrap
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroupGloo as BoundEarly

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.commands import run
from harness.errors import blames, raises_naming
from harness.gloo import backend_of, bytes_carried, join_as_gloo, runs_on_ucc_rs
from harness.operations import OPERATIONS
from harness.process import everywhere
from harness.rank import join_world, meet, open_store, reach, standard_error, wait_for


def python(code, *words, **variables):
    return run(sys.executable, "-c", textwrap.dedent(code), *words, **variables)


SPAWNS = """
import sys
import torch
import torch.distributed as dist


def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total, group=dist.new_group(backend="gloo"))
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    sys.stdout.write(f"{total} {dist.get_backend()} {backend.name()}\\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
"""


@pytest.mark.slow
def test_the_variable_reaches_spawned_children_with_no_import_and_is_logged_once(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS)
    result = run(sys.executable, tmp_path / "train.py", tmp_path / "store", UCC_RS_REPLACE_GLOO=1)
    assert result.stdout.splitlines() == ["3 gloo ucc_rs"] * 2
    [line] = [line for line in result.stderr.splitlines() if "ucc_rs" in line]
    assert "run on ucc_rs" in line and "UCC_RS_REPLACE_GLOO" in line


@pytest.mark.slow
def test_with_the_variable_off_importing_torch_loads_and_registers_nothing():
    python(
        """
        import sys
        import torch.distributed as dist
        assert [name for name in sys.modules if "ucc_rs" in name] == ["_ucc_rs_autoload"]
        assert "UCC_RS" not in dist.Backend._plugins
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo"
        """,
        UCC_RS_REPLACE_GLOO="0",
    )


@pytest.mark.slow
def test_a_broken_installation_does_not_break_importing_torch():
    code = "import sys; sys.modules['ucc_rs'] = None; import torch"
    assert "UCC_RS_REPLACE_GLOO is ignored" in python(code, UCC_RS_REPLACE_GLOO=1).stderr


def test_a_bad_value_is_refused_by_the_first_group(fresh):
    @fresh(1, join=False, UCC_RS_REPLACE_GLOO="maybe").run
    def _(rank, size):
        import _ucc_rs_autoload

        _ucc_rs_autoload.load()
        with raises_naming(ValueError, "UCC_RS_REPLACE_GLOO", "maybe"):
            join_world(backend="gloo")


@everywhere(3)
def test_every_operation_runs_on_ucc_rs_under_gloos_name(fresh, placement):
    @fresh(placement, join=False).run
    def _(rank, size):
        join_as_gloo()
        assert os.environ["UCC_RS_REPLACE_GLOO"] == "1"
        assert dist.get_backend() == dist.group.WORLD.name() == "gloo"
        assert isinstance(backend_of(), dist.ProcessGroupGloo)
        for operation in OPERATIONS:
            check(Case(operation, root=1))
        dist.monitored_barrier()
        assert bytes_carried() > 0


@pytest.mark.parametrize("name", [None, "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_other_ways_to_name_gloo_are_replaced_and_keep_their_default_backend(fresh, name):
    @fresh(2, join=False).run
    def _(rank, size):
        join_as_gloo(backend=name)
        for group in (dist.group.WORLD, dist.new_group()):
            check_usable(group)
            assert bytes_carried(group) > 0
            assert group.name() == "gloo"
            assert group._get_sequence_number_for_group() > 0


def test_ddp_which_reads_a_field_of_gloos_class_trains_and_finds_none_of_its_threads(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        join_as_gloo()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([rank + 1.0])).sum().backward()
        assert model.module.weight.grad == 1.5
        assert model._get_ddp_logging_data()["gloo_num_threads"] == 0


def test_a_group_beside_nccl_is_replaced_for_its_cpu_tensors(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        from torch._C._distributed_c10d import FakeProcessGroup

        # NCCL does not start without a GPU, so a backend that does nothing has its place.
        class Nccl:
            Options = dist.ProcessGroupNCCL.Options

            def __new__(cls, store, rank, size, *_):
                return FakeProcessGroup._create_internal(rank, size)

        def create(store, rank, size, timeout):
            return Nccl(store, rank, size)

        c10d = dist.distributed_c10d
        c10d.ProcessGroupNCCL = Nccl
        c10d.Backend._plugins["NCCL"] = c10d.Backend._BackendPlugin(create, False)
        c10d.isinstance = lambda value, kind: kind is Nccl or isinstance(value, kind)
        FakeProcessGroup._set_sequence_number_for_group = lambda self: None
        join_as_gloo(backend="cpu:gloo,cuda:nccl")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        assert total == 3 and bytes_carried() > 0
        assert dist.get_backend() == "cpu:gloo,cuda:nccl"


def test_the_class_is_replaced_even_where_it_was_imported_before(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        ucc_rs.replace_gloo()
        ucc_rs.replace_gloo()
        backend = BoundEarly(open_store(), rank, size, timeout=timedelta(seconds=30))
        backend._set_sequence_number_for_group()
        backend.options.global_ranks_in_group = [7, 9]
        backend.options.group_name = "replicas"
        total = torch.tensor(rank + 1)
        backend.allreduce(total).wait()
        assert total == 3 and isinstance(backend, BoundEarly)
        assert ucc_rs.describe(backend)["group"] == "replicas"
        assert not dist.is_initialized()


def test_earlier_groups_subclasses_and_the_name_ucc_rs_stay_as_they_are(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        class Subclass(dist.ProcessGroupGloo):
            pass

        join_as_gloo(replaced=False)
        ucc_rs.replace_gloo()
        assert not runs_on_ucc_rs() and runs_on_ucc_rs(dist.new_group())
        assert isinstance(backend_of(), dist.ProcessGroupGloo)
        # Dropping a real Gloo at once would fail a peer that is still connecting to it.
        own = Subclass(dist.PrefixStore("own", open_store()), rank, size)
        assert not runs_on_ucc_rs(own)

        strict = dist.new_group(backend="ucc_rs")
        assert not isinstance(backend_of(strict), dist.ProcessGroupGloo)
        with raises_naming(ValueError, "overlaps"):
            dist.all_gather([torch.empty(2)] * size, torch.ones(2), group=strict)
        if rank == 0:
            dist.send(torch.ones(2), 1, group=strict)
        else:
            with blames(0, "8 bytes"):
                dist.recv(torch.empty(3), 0, group=strict)
        meet("done")


def test_one_rank_logs_it_although_the_first_gloo_groups_are_disjoint(fresh):
    def body(rank, size):
        ucc_rs.replace_gloo()
        with standard_error() as lines:
            dist.new_subgroups(2, backend="gloo")
            dist.new_group(backend="gloo")
        return [line for line in lines if "UCC_RS_REPLACE_GLOO" in line]

    assert sum(map(len, fresh(4).run(body))) == 1


@pytest.mark.deadline
def test_errors_name_global_ranks_and_a_monitored_barrier_the_missing_one(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        join_as_gloo()
        group = dist.new_group([1, 2])
        if rank == 1:
            with blames(2):
                dist.monitored_barrier(group, timeout=timedelta(seconds=0.5))
            reach("raised")
        wait_for("raised")


def test_split_groups_and_the_debug_checker_run_on_ucc_rs(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        join_as_gloo()
        child = dist.group.WORLD.split_group([0, 2], group_name="ends") if rank != 1 else None
        if child is not None:
            outputs = [torch.empty(1)] * 2
            child.allgather([outputs], [torch.tensor([float(rank)])]).wait()
            assert outputs[0] == 2 and runs_on_ucc_rs(child)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        checked = dist.new_group()
        check_usable(checked)
        assert runs_on_ucc_rs(checked)
