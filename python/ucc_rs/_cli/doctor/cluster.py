"""Tests the link between each pair of hosts. Results go through the launcher's store, so that a
broken link can still be reported."""

import json
import os
import platform
from datetime import timedelta
from itertools import combinations

import torch.distributed as dist

from ..errors import CommandError
from ..launcher import Launcher
from .host import examine_host
from .link import probe_link

# A host may have to compile the shim, or wait for the timeouts of several broken links.
_STORE_TIMEOUT = timedelta(minutes=15)


def examine_cluster(launcher: Launcher, timeout: float) -> tuple[str, list[str]]:
    """The report and what is broken, on the first host. The others get neither."""
    try:
        store = dist.PrefixStore("ucc_rs/doctor", _open_store(launcher))
        text, problems = examine_host(build_shim=True)
        store.set(f"host/{launcher.host}", json.dumps([platform.node(), text, problems]))
        for peer in peer_order(launcher.host, launcher.hosts):
            _try_link(store, launcher.host, peer, timedelta(seconds=timeout))
        return _collect(store, launcher.hosts) if launcher.host == 0 else ("", [])
    except dist.DistError as error:
        raise CommandError(f"the store at {launcher.master_address} failed: {error}") from error


def peer_order(host: int, hosts: int) -> list[int]:
    """Every other host, in an order that lets disjoint pairs run at the same time."""
    return [peer for round_ in range(hosts) if (peer := (round_ - host) % hosts) != host]


def _open_store(launcher: Launcher) -> dist.Store:
    agent_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = dist.TCPStore(
        launcher.master_address,
        launcher.master_port,
        is_master=launcher.rank == 0 and not agent_hosts_store,
        timeout=_STORE_TIMEOUT,
    )
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def _try_link(store: dist.Store, host: int, peer: int, timeout: timedelta) -> None:
    # The link's timeout must not run while the peer is busy with another.
    store.set(f"ready/{host}/{peer}", "")
    store.wait([f"ready/{peer}/{host}"], _STORE_TIMEOUT)
    pair = sorted([host, peer])
    try:
        outcome = True, probe_link(dist.PrefixStore(str(pair), store), pair, host, timeout)
    except (RuntimeError, ValueError, CommandError) as error:
        outcome = False, str(error)
    store.set(f"link/{host}/{peer}", json.dumps(outcome))


def _collect(store: dist.Store, hosts: int) -> tuple[str, list[str]]:
    reports = [json.loads(store.get(f"host/{host}")) for host in range(hosts)]
    problems = [problem for _, _, found in reports for problem in found]
    lines = []
    for one, other in combinations(range(hosts), 2):
        ends = [json.loads(store.get(f"link/{a}/{b}")) for a, b in [(one, other), (other, one)]]
        name = f"{reports[one][0]} - {reports[other][0]}"
        if errors := [text for works, text in ends if not works]:
            lines.append(f"  {name}: FAILED: {errors[0]}")
            problems.append(f"the link {name} does not work")
        else:
            lines.append(f"  {name}: {ends[0][1]}")
    links = "\n".join(["Links", *(lines or ["  none, as the job has one host"])])
    return "\n\n".join([*(text for _, text, _ in reports), links]), problems
