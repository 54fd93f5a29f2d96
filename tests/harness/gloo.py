"""Groups that ask for Gloo, with and without ucc_rs in its place."""

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.rank import join_world


def runs_on_ucc_rs(group=None):
    try:
        ucc_rs.describe(group)
    except ValueError as error:
        assert "uses gloo" in str(error)
        return False
    return True


def bytes_carried(group=None):
    return sum(route["bytes"] for route in ucc_rs.describe(group)["routes"].values())


def join_as_gloo(*, replaced=True, **overrides):
    if replaced:
        ucc_rs.replace_gloo()
    join_world(**{"backend": "gloo", **overrides})


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


# A test that also runs on the real Gloo proves that its program is correct there.
on_both = pytest.mark.parametrize("replaced", [False, True], ids=["real", "replaced"])
