"""A group has one name in logs, errors, `describe` and the status."""

import re

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.errors import raises_naming
from harness.gloo import join_as_gloo
from harness.placement import on_hosts
from harness.rank import join_world, meet, standard_error
from harness.status import status_json
from harness.versions import SPLIT_NEEDS_A_DEVICE


def world():
    return dist.group.WORLD


def described():
    return dist.new_group(group_desc="dp")


def plain():
    return dist.new_group()


def mesh():
    return dist.init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp")).get_group("tp")


def split():
    if SPLIT_NEEDS_A_DEVICE:
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    return dist.split_group(split_ranks=[[0]], group_desc="half")


@pytest.mark.deadline
@pytest.mark.parametrize("join", [join_world, join_as_gloo])
@pytest.mark.parametrize("make", [world, described, plain, mesh, split])
def test_logs_errors_describe_and_status_use_pytorchs_name(fresh, join, make):
    def body(rank, size):
        with standard_error() as lines:
            join()
            group = make()
            shown = [each["name"] for each in status_json(None)["jobs"][0]["groups"]]
            name = group.group_name if group.group_desc == "undefined" else group.group_desc
            with raises_naming((ValueError, RuntimeError), re.escape(f'group "{name}"')):
                dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, group)
            assert ucc_rs.describe(group)["group"] == name and name in shown
            dist.destroy_process_group()
        log = "\n".join(lines)
        joined, left = (
            re.findall(rf'has {verb} group "(.*?)"', log) for verb in ("joined", "left")
        )
        assert name in joined and sorted(joined) == sorted(left) == sorted(shown)

    fresh(on_hosts(0), join=False, UCC_RS_LOG="info").run(body, seconds=240)


def test_a_shrunk_group_has_its_name_from_the_start(fresh):
    def body(rank, size):
        if rank == 0:
            with standard_error() as lines:
                group = dist.shrink_group([1])
            assert f'has joined group "{group.group_desc}"' in "\n".join(lines)
            assert ucc_rs.describe(group)["group"] == group.group_desc
        meet("shrunk")

    fresh(2, UCC_RS_LOG="info").run(body)
