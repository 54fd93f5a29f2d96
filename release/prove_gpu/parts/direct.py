"""Hands GPU memory to UCX, over TCP between two ranks that count as different hosts."""

import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

import ucc_rs
from harness import device
from harness.hosts import INTERFACE, Network, why_no_hosts

from ..part import CARRY_WHEELS, settings, skip, table, write
from ..ranks import (
    MIB,
    exchange,
    join,
    leave,
    pattern,
    peer_route,
    placement_for,
    require_equal,
    route_bytes,
    run_ranks,
)

# It takes several slots, and ends within one. Smaller collectives are always staged.
SIZE = 17 * MIB + 12


def as_rank(rank: int, size: int) -> list[tuple[str, str, bool]]:
    """What was checked, what `describe` says of it, and whether that is right."""
    group = join()
    exchange(group, MIB)
    before = route_bytes(group, "direct")
    exchange(group, SIZE)
    moved = route_bytes(group, "direct") - before
    total = pattern(SIZE, rank).to(device.mine())
    dist.all_reduce(total, group=group)
    require_equal(total, pattern(SIZE, 0) + pattern(SIZE, 1), "all_reduce")
    description = ucc_rs.describe(group)
    transports = description["peers"][0]["transports"]
    choice = description["devices"]["collectives"]
    checks = [
        ("UCX", ", ".join(transports), any(each.startswith("tcp") for each in transports)),
        ("send and recv", peer_route(group), moved == 2 * SIZE),
        ("all_reduce", f"`{choice['route']}`, as {choice['reason']}", choice["route"] == "direct"),
    ]
    leave()
    return checks


def check(how: str, per_rank: Sequence[Mapping[str, str]], hosts: Sequence[Any] = ()) -> None:
    write(how)
    common = {"UCX_TLS": "tcp,cuda_copy"}
    if settings().is_stand_in:
        # UCX's CUDA module cannot run on the stand-in, so the device must not pass for NVIDIA's.
        common = {"UCX_TLS": "tcp", "TEST_DEVICE": "fake"}
    placement = placement_for("hosts-direct", [{**common, **own} for own in per_rank])
    if not hosts:
        ranks = tuple(replace(rank, host=None) for rank in placement.ranks)
        placement = replace(placement, ranks=ranks)
    results = run_ranks(as_rank, placement, hosts=hosts)
    rows = [
        [str(rank), what, found, "yes" if is_right else "**no**"]
        for rank, checks in enumerate(results)
        for what, found, is_right in checks
    ]
    write(how, "The data arrived intact.", table(["Rank", "", "Route", "As wanted"], rows))
    if not all(is_right for checks in results for *_, is_right in checks):
        sys.exit("The data did not take the direct route over TCP.")


def restart_with_boot_id_library(reason: str) -> None:
    """Returns once this process has the library preloaded."""
    library = settings().scratch / "boot_id.so"
    preloaded = os.environ.get("LD_PRELOAD", "")
    if str(library) in preloaded:
        return
    if not shutil.which("cc"):
        skip(f"Two hosts need namespaces or a C compiler. `cc` is missing, and {reason}.")
    source = Path(__file__).parents[1] / "boot_id.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    environment = {**os.environ, "LD_PRELOAD": f"{library} {preloaded}"}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def new_boot_id(rank: int) -> dict[str, str]:
    path = settings().scratch / f"boot_id-{rank}"
    path.write_text(f"{uuid.uuid4()}\n")
    return {"PROVE_GPU_BOOT_ID": str(path), "UCX_NET_DEVICES": "lo"}


def main() -> None:
    has_wheel = importlib.util.find_spec("libucx")
    if not (has_wheel or os.environ.get("UCC_RS_LIBRARY_PATH") or ctypes.util.find_library("ucp")):
        skip(f"UCX is not installed. {CARRY_WHEELS}")
    reason = why_no_hosts() if settings().may_use_namespaces else "--no-namespaces was given"
    if reason is None:
        with Network(2) as network:
            how = "Each rank has namespaces of its own, and a veth pair joins them."
            check(how, [{"UCX_NET_DEVICES": INTERFACE}] * 2, network.hosts)
    else:
        restart_with_boot_id_library(reason)
        how = f"Each rank has a boot id of its own and UCX uses the loopback, because {reason}."
        check(how, [new_boot_id(rank) for rank in range(2)])


if __name__ == "__main__":
    main()
