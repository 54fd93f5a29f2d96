"""Times calls between namespaces, beside Gloo, Open MPI and ucx_perftest. It needs root."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness.hosts import INTERFACE, Network, why_no_hosts
from harness.links import Link
from harness.torchrun import torchrun
from race.__main__ import ROOT, one_cpu_per_core, time_cases
from race.cases import KIB, MIB, Case
from race.libraries import OURS, Library, find_baselines
from race.report import Report, format_size, format_table, format_time

# The name of each call in `ucc-rs bench`, and in the race.
CALLS = {
    "all_reduce": "all_reduce",
    "all_gather_base": "all_gather",
    "reduce_scatter_base": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "send_recv": "send_recv",
}
SIZES = (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
LINKS = {
    "1ms": Link(delay_ms=1),
    "10ms": Link(delay_ms=10),
    "20ms": Link(delay_ms=20),
    "1gbit": Link(megabits=1000),
    "loss": Link(loss_percent=1),
}
PARTS = ("1+1", "2+2", "mpi", *LINKS)
# What ucc_rs sets for its own worker over TCP.
UCX_SETTINGS = {
    "UCX_TLS": "tcp",
    "UCX_TCP_TX_SEG_SIZE": "260k",
    "UCX_TCP_RX_SEG_SIZE": "260k",
    "UCX_RNDV_THRESH": "inf",
    "UCX_ZCOPY_THRESH": "32k",
}


def against_gloo(
    counts: Sequence[int], link: Link, calls: Sequence[str], sizes: Sequence[int], *flags: str
) -> None:
    """Prints our microseconds through torch.distributed, and how many times faster than Gloo."""
    with Network(len(counts), link=link) as network, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        command = ["bench", "--collective", ",".join(calls), "--ss", ",".join(map(str, sizes))]
        agents = torchrun(
            network, counts, "-m", "--", "ucc_rs", *command, *flags, "--json", str(path)
        )
        if any(status for status, _ in agents):
            sys.exit("".join(output for _, output in agents))
        results = json.loads(path.read_text())["results"]
    times = {(r["collective"], r["bytes"], r["backend"]): r["slowest_p50_us"] for r in results}

    def cell(call: str, size: int) -> str:
        ours, gloo = (times[call, size, backend] for backend in (OURS, "gloo"))
        return f"{format_time(ours)} ({gloo / ours:.2f}×)"  # noqa: RUF001

    title = f"{'+'.join(map(str, counts))} ranks, {link}: µs, against Gloo"
    rows = [[CALLS[call], *(cell(call, size) for size in sizes)] for call in calls]
    print(format_table([title, *map(format_size, sizes)], rows), end="\n\n", flush=True)


def on_network(library: Library, network: Network, folder: Path) -> Library:
    """Open MPI with a rank on each of two hosts, held to its own TCP transport."""
    first, second = network.hosts
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second.command("sh", "-c"))} "$*"\n')
    agent.chmod(0o755)
    flags = ["--host", f"{first.name},{second.name}", "--prtemca", "plm_ssh_agent", str(agent)]
    for name, value in {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": INTERFACE}.items():
        flags += ["--mca", name, value]
    return replace(library, launcher=first.command(*library.launcher[:-1], *flags, "-n"))


def perftest(network: Network, size: int) -> float:
    """The microseconds that one message takes UCX alone, from a buffer that is never rewritten."""
    test, column = ("tag_lat", 1) if size <= 64 * KIB else ("tag_bw", 3)
    count = min(max(1024 * MIB // size, 10), 5000)
    flags = ["-t", test, "-s", str(size), "-n", str(count), "-w", str(count // 10), "-f", "-v"]
    program, (server, client) = str(ROOT / ".deps/ucc/bin/ucx_perftest"), network.hosts
    environment = {**os.environ, **UCX_SETTINGS}
    command = server.command(program, *flags)
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as listener:
        while listener.poll() is None and not server.shell("ss -Hltn sport = 13337"):
            time.sleep(0.05)
        command = client.command(program, server.address, *flags)
        output = subprocess.check_output(command, env=environment, text=True)
    return float(output.splitlines()[-1].split(",")[column])


def against_mpi(calls: Sequence[str], sizes: Sequence[int], rounds: int) -> None:
    """Prints the engine, called from Rust, beside Open MPI and ucx_perftest, which are C."""
    cases = [Case(CALLS[call], size) for call in calls for size in sizes]
    with Network(2) as network, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mpi = next(
            each for each in find_baselines(ROOT / ".deps", folder) if each.name == "Open MPI"
        )
        ours = Library(OURS, "", hosts=[host.command() for host in network.hosts])
        libraries = [ours, on_network(mpi, network, folder)]
        driver, cpus = ROOT / "target/release/race", one_cpu_per_core()[:2]
        times = time_cases(libraries, driver, cases, cpus, rounds)
        alone = {size: perftest(network, size) for size in sizes if "send_recv" in calls}
    report = Report(times)
    print(f"Against Open MPI {mpi.version} over TCP", end="\n\n")
    print(report.speed_ups(with_targets=False), report.times(), sep="\n\n", end="\n\n")
    print_distance(alone, {size: median(times[Case("send_recv", size)][OURS]) for size in alone})


def print_distance(alone: Mapping[int, float], ours: Mapping[int, float]) -> None:
    rows = [
        ["ucx_perftest, µs", *map(format_time, alone.values())],
        ["send_recv, in times that", *(f"{ours[size] / alone[size]:.2f}" for size in alone)],
    ]
    print(format_table(["", *map(format_size, alone)], rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=5, help="of the race against Open MPI")
    args, bench_flags = parser.parse_known_args()
    if reason := why_no_hosts():
        sys.exit(f"cannot make hosts: {reason}")
    for part in args.parts:
        if part == "mpi":
            against_mpi(args.calls, args.sizes, args.rounds)
        elif part == "2+2":
            against_gloo((2, 2), Link(), ["all_reduce"], [16 * MIB], *bench_flags)
        elif part == "1+1":
            against_gloo((1, 1), Link(), args.calls, args.sizes, *bench_flags)
        else:
            # Lining the ranks up for each call takes many round trips.
            few_calls = ("--n", "5", "--w", "2")
            against_gloo((1, 1), LINKS[part], args.calls, args.sizes, *few_calls, *bench_flags)


if __name__ == "__main__":
    main()
