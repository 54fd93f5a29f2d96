"""After `ucc_rs.megatron.enable()`, the backend "ucc" is ours. These tests need no Megatron."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import distributed_c10d as c10d

import ucc_rs
from harness.errors import raises_naming
from harness.hosts import INTERFACE
from harness.placement import ENGINES, on_hosts
from harness.rank import join_world

# What megatron-core's initialize_model_parallel writes. It keeps only a UCX_TLS that is set.
MEGATRONS = {
    "UCX_TLS": "ib,cuda_copy",
    "UCX_RNDV_THRESH": "0",
    "UCX_NET_DEVICES": "all",
    "UCC_CL_BASIC_TLS": "^sharp,nccl",
}


def write_megatrons_settings():
    os.environ.update(MEGATRONS, UCX_TLS=os.environ.get("UCX_TLS", MEGATRONS["UCX_TLS"]))


def gloo(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def pretend_that_pytorch_has_ucc():
    """No wheel is built with UCC. These two names are all that its Python side sees of that."""
    c10d._UCC_AVAILABLE, c10d.ProcessGroupUCC = True, gloo


def assert_ours(group):
    def calls():
        return sum(route["calls"] for route in ucc_rs.describe(group)["routes"].values())

    before, total = calls(), torch.tensor([group.rank() + 1.0])
    dist.all_reduce(total, group=group)
    assert total.item() == sum(range(1, group.size() + 1))
    assert calls() > before


def test_the_module_is_there_without_pytorch():
    code = "import sys, ucc_rs; assert ucc_rs.megatron.enable and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_name_is_ours_only_when_asked_also_where_pytorch_has_ucc(fresh):
    @fresh(2, join=False).run
    def _(rank, size):
        pretend_that_pytorch_has_ucc()
        join_world()
        theirs = dist.new_group(backend="ucc")
        with raises_naming(ValueError, "gloo"):
            ucc_rs.describe(theirs)
        with raises_naming(RuntimeError, "already", "gloo", "initialize_model_parallel"):
            ucc_rs.megatron.enable()
        dist.barrier()
        dist.destroy_process_group(theirs)

        ucc_rs.megatron.enable()
        ours = dist.new_group(backend="ucc")
        assert_ours(ours)
        # Megatron compares this name, to keep a pipeline of two stages off the world group.
        assert dist.get_backend(ours) == "ucc"
        assert dist.is_ucc_available()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_the_name_serves_worlds_subgroups_and_mixed_groups(fresh, debug):
    @fresh(3, join=False).run
    def _(rank, size):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        defaults = dict(dist.Backend.default_device_backend_map)
        ucc_rs.megatron.enable()
        assert dist.Backend.default_device_backend_map == defaults
        join_world(backend="ucc")
        ucc_rs.megatron.enable()
        assert_ours(dist.group.WORLD)
        assert_ours(dist.new_group(backend="cpu:ucc,cuda:gloo"))
        pair = dist.new_group([0, 2], pg_options=ucc_rs.Options(deterministic=True))
        if rank != 1:
            assert_ours(pair)
            assert ucc_rs.describe(pair)["deterministic"]
        dist.barrier(dist.new_group(backend="gloo"))


def test_a_group_that_another_backend_took_is_an_error(fresh):
    @fresh(2).run
    def _(rank, size):
        ucc_rs.megatron.enable()
        dist.Backend.register_backend("ucc", gloo, devices=["cpu"])
        with raises_naming(RuntimeError, "gloo", "not on ucc_rs"):
            dist.new_group(backend="ucc")
        dist.barrier()


@pytest.mark.parametrize("engine", ENGINES)
def test_megatrons_settings_do_not_break_hosts_with_no_infiniband(fresh, engine):
    @fresh(on_hosts(0, 1, engine=engine), join=False, GLOO_SOCKET_IFNAME=INTERFACE).run
    def _(rank, size):
        ucc_rs.megatron.enable()
        join_world(backend="gloo")
        write_megatrons_settings()
        group = dist.new_group(backend="ucc")
        assert_ours(group)
        assert ucc_rs.describe(group)["engine"] == engine
        dist.barrier()


def test_a_user_who_asks_for_infiniband_alone_is_told_that_there_is_none(fresh):
    @fresh(on_hosts(0, 1), join=False, UCX_TLS="ib,cuda_copy").run
    def _(rank, size):
        ucc_rs.megatron.enable()
        write_megatrons_settings()
        with raises_naming(dist.DistBackendError, "UCX_TLS=ib,cuda_copy"):
            join_world(backend="ucc")


def test_any_settings_of_the_user_outlast_megatrons(fresh):
    job = fresh(1)
    choices = {name: st.sampled_from([value, "", "other"]) for name, value in MEGATRONS.items()}

    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(users=st.fixed_dictionaries({}, optional=choices), megatron_writes=st.booleans())
    def check(users, megatron_writes):
        @job.run
        def _(rank, size):
            for name in MEGATRONS:
                os.environ.pop(name, None)
            os.environ.update(users)
            before = dict(os.environ)
            ucc_rs.megatron.enable()
            if megatron_writes:
                write_megatrons_settings()
            dist.destroy_process_group(dist.new_group(backend="ucc"))
            assert dict(os.environ) == before

    check()
