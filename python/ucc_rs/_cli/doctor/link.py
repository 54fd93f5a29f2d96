"""Measures the link between two hosts, with a group of one rank on each."""

import json
import statistics
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .devices import device_route
from .pair import open_pair, require_intact

_SMALL_BYTES = 8
_LARGE_BYTES = 8 * 2**20
# Each size gets this many round trips, of which the first only warms the link up.
_SMALL_TRIPS = 101
_LARGE_TRIPS = 4


def probe_link(store: dist.Store, pair: list[int], host: int, timeout: timedelta) -> str:
    """Both hosts call this. It gives the route, the one-way latency and the bandwidth."""
    with open_pair(store, pair, host, timeout) as backend:
        # A collective too, because only those go through libucc.
        total = torch.ones(1)
        backend.allreduce([total]).wait()
        require_intact(total.item() == 2)
        # Read first, because the connection closes when the peer has finished.
        [peer] = json.loads(backend.describe())["peers"]
        latency = _one_way_seconds(backend, _SMALL_BYTES, _SMALL_TRIPS)
        bandwidth = _LARGE_BYTES / _one_way_seconds(backend, _LARGE_BYTES, _LARGE_TRIPS)
        on_devices = device_route(backend, 0 if torch.accelerator.is_available() else None)
    route = " over ".join(filter(None, [peer["route"], ", ".join(peer["transports"])]))
    figures = f"{route}, {latency * 1e6:.1f} us, {bandwidth / 1e6:.0f} MB/s"
    return f"{figures}; devices: {on_devices}" if on_devices else figures


def _one_way_seconds(backend: Any, size: int, trips: int) -> float:
    peer = 1 - backend.rank()
    sent, received = torch.zeros(2, size, dtype=torch.uint8)
    steps = [(backend.send, sent), (backend.recv, received)]
    seconds = []
    for trip in range(1, trips + 1):
        sent.fill_(trip)
        start = time.perf_counter()
        for step, tensor in steps if peer else reversed(steps):
            step([tensor], peer, 0).wait()
        seconds.append(time.perf_counter() - start)
    require_intact(torch.equal(sent, received))
    return statistics.median(seconds[1:]) / 2
