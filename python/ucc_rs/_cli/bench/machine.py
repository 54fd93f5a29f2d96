"""The hardware and library versions of a run, and the memory that is available to it."""

import json
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ... import _native

# For each version of cgroups, by the controller's name in /proc/self/cgroup: its mount, the file of
# the limit, and the lines of memory.stat that count what the kernel cannot drop to make room.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon|shmem"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss|total_shmem"),
}


def describe_machine() -> dict[str, str | int]:
    model = re.search(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return {
        "host": platform.node(),
        "cpu": model[1] if model else platform.machine(),
        "architecture": platform.machine(),
        "cores": os.cpu_count() or 1,
        "memory_bytes": _physical_memory(),
        "kernel": platform.release(),
    }


def library_versions() -> dict[str, str]:
    import torch

    versions = {
        "ucc_rs": metadata.version("ucc-rs"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    versions |= {name: text for name in ("cuda", "hip") if (text := getattr(torch.version, name))}
    # Asking for the report would load UCX into a job that has no use for it.
    if "/libucp" in _read(Path("/proc/self/maps")):
        report = json.loads(_native.network_report())
        found = {name: report[name]["version"] for name in ("ucx", "libucc")}
        versions |= {name: version for name, version in found.items() if version}
    return versions


def available_memory(ranks: int, root: Path = Path("/")) -> int:
    """The bytes that `ranks` processes of this host can still take, all together."""
    free = re.search(r"^MemAvailable:\s*(\d+) kB", _read(root / "proc/meminfo"), re.MULTILINE)
    limits = [int(free[1]) << 10 if free else _physical_memory(), *_cgroup_headroom(root)]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space * ranks)
    return min(limits)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUPS:
            mount, file, held = _CGROUPS[controller]
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                if (limit := _read(root / mount / level / file).strip()).isdecimal():
                    counters = _read(root / mount / level / "memory.stat")
                    used = re.findall(rf"^(?:{held}) (\d+)", counters, re.MULTILINE)
                    yield max(int(limit) - sum(map(int, used)), 0)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
