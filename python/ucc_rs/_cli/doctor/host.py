"""What ucc_rs finds on this host."""

import json
import os
import platform
import resource
from collections.abc import Mapping

import torch

from ... import _native
from ..._loader import is_built, load_shim
from ..._loader.errors import ShimError
from ..._ucx_wheel import register_ucx_wheel
from .devices import examine_devices


def examine_host(*, build_shim: bool) -> tuple[str, list[str]]:
    """The report, and what is broken. A missing library does not count as broken."""
    host, problems = platform.node(), []
    rows = [
        ("ucc_rs", f"{_native.__version__}, with {_native.vector_instructions()} reductions"),
        ("PyTorch", str(torch.__version__)),
        ("Python", platform.python_version()),
    ]
    try:
        try:
            rows.append(("shim", _shim_state(build_shim)))
        except (ShimError, OSError) as error:
            rows.append(("shim", str(error)))
            problems.append(f"the shim is unusable on {host}")
        network, is_broken = _network()
        rows += network
        if is_broken:
            problems.append(f"UCX does not start on {host}")
        devices, is_broken = examine_devices()
        rows.append(("devices", devices))
        if is_broken:
            problems.append(f"tensors on devices do not arrive on {host}")
    except ValueError as error:
        problems.append(f"on {host}, {error}")
    limits = {"-n": (resource.RLIMIT_NOFILE, 1), "-l": (resource.RLIMIT_MEMLOCK, 1024)}
    rows.append(("ulimit", ", ".join(f"{flag} {_limit(*each)}" for flag, each in limits.items())))
    names = sorted(name for name in os.environ if name.startswith(("UCC_", "UCX_")))
    rows.append(("variables", "\n".join(f"{name}={os.environ[name]}" for name in names) or "none"))
    lines = [f"  {name:<12}{value}".replace("\n", "\n" + " " * 14) for name, value in rows]
    return "\n".join([f"Host {host}", *lines]), problems


def _limit(kind: int, unit: int) -> str:
    soft, _ = resource.getrlimit(kind)
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft // unit)


def _shim_state(build: bool) -> str:
    if build or is_built():
        return f"loads, {load_shim().__file__}"
    return "not built yet. The first group builds it, and so does `ucc-rs build`."


def _network() -> tuple[list[tuple[str, str]], bool]:
    register_ucx_wheel()
    report = json.loads(_native.network_report())
    devices: dict[str, list[str]] = {}
    for each in report["transports"]:
        devices.setdefault(each["transport"], []).append(each["device"])
    transports = "\n".join(f"{name}: {', '.join(found)}" for name, found in devices.items())
    ucx = report["ucx"]
    rows = [
        ("UCX", _library(ucx)),
        ("libucc", _library(report["libucc"])),
        ("transports", transports or "none"),
    ]
    return rows, bool(ucx["path"] and ucx["error"])


def _library(found: Mapping[str, str | None]) -> str:
    where = f"{found['version']}, {found['path']}" if found["path"] else "not found"
    return "\n".join(filter(None, [where, found["error"]]))
