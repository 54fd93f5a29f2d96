"""A machine, as one process sees it."""

import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._native import View

# Above any pid and any number of ranks, and within what the Rust library takes.
_TOO_LARGE = 2**31


class Package(NamedTuple):
    id: int
    cpus: list[int]


class NumaNode(NamedTuple):
    id: int
    cpus: list[int]
    distances: dict[int, int]


def _numa_node(id: int, cpus: list[int], distances: dict[str, int]) -> NumaNode:
    return NumaNode(id, cpus, {int(node): distance for node, distance in distances.items()})


class _Device:
    def __init__(self, record: dict[str, Any]) -> None:
        self.index: int = record["index"]
        self.pci: str = record["pci"]
        self.numa: int | None = record["numa"]
        self.model: str | None = record["model"]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.pci)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class Gpu(_Device):
    """A GPU. Its `index` is its position in PCI order, whatever a process may see."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__(record)
        self.vendor: str | None = record["vendor"]
        self.uuid: str | None = record["uuid"]


class Nic(_Device):
    """A network adapter, with the names that `UCX_NET_DEVICES` and the like know it by."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__(record)
        self.interfaces: list[str] = record["interfaces"]
        self.rdma_devices: list[str] = record["rdma_devices"]


class Share(NamedTuple):
    """One local rank's CPUs, and the machine's index of its GPU."""

    rank: int
    cpus: list[int]
    gpu: int | None


class Topology:
    """What `read` found. The attributes are named as in `ucc-rs topo --json`."""

    def __init__(self, view: View, pid: int | None) -> None:
        self._view, self._pid = view, pid
        record = json.loads(view.to_json())
        self.cpus: list[int] = record["cpus"]
        self.cores: list[list[int]] = record["cores"]
        self.l3_regions: list[list[int]] = record["l3_regions"]
        self.packages = [Package(**package) for package in record["packages"]]
        self.numa_nodes = [_numa_node(**node) for node in record["numa_nodes"]]
        self.memory_nodes: list[int] = record["memory_nodes"]
        self.variables: dict[str, str] = record["variables"]
        self.gpus = [Gpu(gpu) for gpu in record["gpus"]]
        self.nics = [Nic(nic) for nic in record["nics"]]
        self.cpuset: list[int] = record["cpuset"]
        self.affinity: list[int] = record["affinity"]
        self.suggested_gpu: int | None = record["suggested_gpu"]
        self.nearest_nic: int | None = record["nearest_nic"]
        self.warnings: list[str] = record["warnings"]

    @property
    def suggested_device(self) -> int | None:
        """The index to pass to `torch.cuda.set_device`, or None if no GPU is visible.

        Raises:
            ValueError: if only the driver knows how it numbers the GPUs.
        """
        return self._view.suggested_device()

    def plan(self, ranks: int) -> list[Share]:
        """What `bind` would give to each of `ranks` ranks that inherit this affinity."""
        plan = json.loads(self.to_json(ranks))["plan"]
        return [Share(share["rank"], share["cpus"], share["gpu"]) for share in plan]

    def to_json(self, ranks: int | None = None) -> str:
        """JSON that `read` accepts, with the plan for `ranks` local ranks if given."""
        return with_plan(self._view, ranks).to_json()

    def to_svg(self, ranks: int | None = None) -> str:
        """A picture of the machine with `ranks` local ranks on it, or else with the process."""
        return with_plan(self._view, ranks).svg()

    def __str__(self) -> str:
        if self._pid is None:
            return self._view.machine_tree()
        lines = [self._view.tree(), "", self._view.summary(self._pid)]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def read(
    source: str | os.PathLike[str] | None = None,
    *,
    pid: int | None = None,
    cpus: str | Iterable[int] | None = None,
) -> Topology:
    """Read this machine, or the one in `source`: a sysfs root, hwloc XML or saved JSON.

    `pid` takes another process's view. `cpus`, such as "41-47", simulates a job confined to them.

    Raises:
        ValueError: if the source cannot be read, or the process or a CPU does not exist.
    """
    view = read_view(source, pid, cpus)
    return Topology(view, (pid or os.getpid()) if has_process(view, source, cpus) else None)


def suggested_device() -> int | None:
    """The index to pass to `torch.cuda.set_device` for the GPU nearest to this process's cores.

    It is None if no GPU is visible. Ranks on the same cores get the same answer, so `bind` first.

    Raises:
        ValueError: if only the driver knows how it numbers the GPUs.
    """
    return View(None, None, None).suggested_device()


def read_view(
    source: str | os.PathLike[str] | None, pid: int | None, cpus: str | Iterable[int] | None
) -> View:
    if source is not None and pid is not None:
        raise ValueError("a PID names a process of this machine, so it cannot go with a source")
    if pid is not None and not 0 < pid < _TOO_LARGE:
        raise ValueError(f"there is no process with PID {pid} on this host")
    if cpus is not None:
        cpus = cpus if isinstance(cpus, str) else ",".join(map(str, cpus))
        cpus = cpus.encode(errors="replace").decode()
    return View(None if source is None else os.fspath(source), pid, cpus)


def has_process(view: View, source: object, cpus: object) -> bool:
    """False for another machine's description, unless it or the caller puts a process there."""
    return source is None or cpus is not None or view.is_confined()


def with_plan(view: View, ranks: int | None) -> View:
    if ranks is None:
        return view
    if not 0 < ranks < _TOO_LARGE:
        raise ValueError(f"cannot plan for {ranks} ranks")
    return view.with_plan(ranks)
