"""Checks the simulator's times and bytes on 16 hosts made of namespaces. It needs root.

Sixteen ranks on a few cores would measure the processor. So the links are slowed down until they
alone matter, with the product of latency and bandwidth that the model assumes.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from harness.hosts import INTERFACE, why_no_hosts
from harness.job import Job
from harness.links import Link
from harness.placement import on_hosts

_HOSTS = 16
_DELAY_MS = 20
_BYTES_PER_SECOND = 5_000_000


# A bucket of one frame, so that a link saves up nothing while it waits. And TCP must not start
# slowly again after each wait.
_SLOW_DOWN = f"""
ip link set {INTERFACE} mtu 9000
tc qdisc add dev {INTERFACE} root tbf rate {_BYTES_PER_SECOND}bps burst 10k limit 16m
echo 0 > /proc/sys/net/ipv4/tcp_slow_start_after_idle
"""


def _predictions() -> list[list[str]]:
    """The collective, dtype, bytes of the tensor, steps, bytes sent, and the time in bytes."""
    command = "cargo test -q -p ucc-rs --lib predictions_for_16_hosts -- --ignored --nocapture"
    output = subprocess.run(command.split(), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [line.split()[1:] for line in output.splitlines() if line.startswith("predicted")]


def _time_call(kind: str, dtype: str, size: int, start: float, rank: int, ranks: int) -> float:
    """The seconds from `start`, on the clock that all namespaces share, until this rank is done."""
    whole = torch.ones(size // getattr(torch, dtype).itemsize, dtype=getattr(torch, dtype))
    part = torch.ones(len(whole) // ranks, dtype=whole.dtype)
    calls: dict[str, Callable[[], object]] = {
        "AllReduce": partial(dist.all_reduce, whole),
        "AllGather": partial(dist.all_gather_into_tensor, whole, part),
        "ReduceScatter": partial(dist.reduce_scatter_tensor, part, whole),
        "Broadcast": partial(dist.broadcast, whole, ranks - 1),
    }
    time.sleep(max(0, start - time.monotonic()))
    calls[kind]()
    return time.monotonic() - start


def main() -> None:
    if reason := why_no_hosts():
        sys.exit(f"cannot make hosts: {reason}")
    predictions = _predictions()
    print("| Call | Size | Steps | ms, predicted | measured | KiB sent, predicted | measured |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(on_hosts(*range(_HOSTS)), "ucc_rs", lambda: Path(folder), link=Link(_DELAY_MS))
        try:
            for host in job.hosts:
                host.shell(_SLOW_DOWN)
            job.run(lambda rank, ranks: dist.barrier())
            for kind, dtype, size, steps, sent, cost in predictions:
                # The first run makes the connections, and opens their windows.
                for _ in range(2):
                    before = [host.bytes_sent() for host in job.hosts]
                    call = partial(_time_call, kind, dtype, int(size), time.monotonic() + 0.15)
                    seconds = max(job.run(call))
                most = max(h.bytes_sent() - old for h, old in zip(job.hosts, before, strict=True))
                print(
                    f"| {kind}, {dtype} | {int(size) // 1024:,} KiB | {steps} "
                    f"| {1000 * int(cost) / _BYTES_PER_SECOND:,.0f} | {1000 * seconds:,.0f} "
                    f"| {int(sent) / 1024:,.0f} | {most / 1024:,.0f} |",
                    flush=True,
                )
        finally:
            job.stop()


if __name__ == "__main__":
    main()
