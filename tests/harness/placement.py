"""Where the ranks of a job run."""

import os
from dataclasses import dataclass, replace

from harness.hosts import host_name


@dataclass(frozen=True)
class RankConfig:
    """One rank's host (an index, or None for this machine) and environment variables."""

    host: int | None = None
    environment: tuple[tuple[str, str | None], ...] = ()

    def apply(self, hosts):
        if self.host is not None:
            hosts[self.host].enter()
        for name, value in self.environment:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@dataclass(frozen=True)
class Placement:
    name: str
    ranks: tuple[RankConfig, ...]
    one_kernel: bool = False

    @property
    def size(self):
        return len(self.ranks)

    @property
    def host_count(self):
        """How many hosts have to be made."""
        return len({config.host for config in self.ranks} - {None})

    @property
    def is_one_host(self):
        return self.host_count <= 1

    @property
    def engine(self):
        """The engine that rank 0 asks for."""
        return dict(self.ranks[0].environment).get("UCC_RS_ENGINE") or "auto"

    @property
    def devices(self):
        """What the ranks have in TEST_DEVICE."""
        return {dict(config.environment).get("TEST_DEVICE") for config in self.ranks} - {None}

    def host_name(self, rank):
        host = self.ranks[rank].host
        return os.uname().nodename if host is None else host_name(host)

    def with_environment(self, everywhere, per_rank=None):
        """Adds variables for all ranks, then some for single ranks. None unsets one."""

        def extended(rank, config):
            added = {**dict(config.environment), **everywhere, **(per_rank or {}).get(rank, {})}
            return replace(config, environment=tuple(added.items()))

        return replace(self, ranks=tuple(extended(*each) for each in enumerate(self.ranks)))


def one_host(size, **environment):
    return Placement(f"{size}ranks", (RankConfig(),) * size).with_environment(environment)


def on_hosts(*hosts, engine="native", one_kernel=False):
    """Rank i runs on host `hosts[i]`: `on_hosts(0, 1, 0, 1)` puts four ranks on two hosts."""
    name = "+".join(str(hosts.count(host)) for host in sorted(set(hosts)))
    placement = Placement(f"{name}-{engine}", tuple(map(RankConfig, hosts)), one_kernel)
    return placement.with_environment({"UCC_RS_ENGINE": engine})


# For what the shim does to a tensor: on a CPU, between hosts, on a GPU's stream, and staged.
EACH_MEMORY = ("3ranks", "1+1+1-native", "3gpus-cuda_ipc", "3mixed-staged")
ENGINES = ("native", "ucc")
CLUSTERS = [
    on_hosts(*hosts, engine=engine)
    for hosts in [(0, 1, 0, 1), (0, 0, 0, 1), (0, 1, 2)]
    for engine in ENGINES
]
