"""Runs the soak on every placement at once, and prints what it found."""

import argparse
import collections
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.placement import CLUSTERS, ENGINES, on_hosts, one_host
from soak.job import SoakJob
from soak.program import STOP_TIMEOUT, draw_round

PLACEMENTS = [
    *(one_host(4, UCC_RS_ENGINE=engine) for engine in ENGINES),
    *CLUSTERS,
    # From four hosts up, some leaders learn of a fault only from a relayed message.
    *(on_hosts(0, 1, 2, 3, 3, engine=engine) for engine in ENGINES),
]


def _label(placement):
    return f"one-host-{placement.engine}" if placement.is_one_host else placement.name


def _parse():
    parser = argparse.ArgumentParser(prog="soak", description=sys.modules["soak"].__doc__)
    parser.add_argument("--faults", type=int, default=1100, help="how many to inject")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--only", default="", help="only placements whose name contains this")
    parser.add_argument(
        "--jobs", type=int, default=10, help="placements that run at once; 1 gives clean timings"
    )
    options = parser.parse_args()
    options.placements = [each for each in PLACEMENTS if options.only in _label(each)]
    if not options.placements:
        parser.error(f"--only matches none of {', '.join(map(_label, PLACEMENTS))}")
    return options


def _soak(placement, count, seed, deadline):
    """Returns (round, outcome) for each round. The outcome of a failed one is None."""
    results = []
    with tempfile.TemporaryDirectory(prefix="ucc_rs-soak-") as folder:
        job = SoakJob(placement, Path(folder))
        try:
            for index in itertools.takewhile(lambda _: time.monotonic() < deadline, range(count)):
                round_ = draw_round(f"{seed}/{_label(placement)}/{index}", placement)
                try:
                    results.append((round_, job.run(round_)))
                except AssertionError as error:
                    print(f"FAILED {error}\n", flush=True)
                    results.append((round_, None))
        finally:
            job.close()
    return results


def _report(placements, results):
    rows, blames, checked, failed = collections.defaultdict(list), collections.Counter(), 0, 0
    for placement, rounds in zip(placements, results, strict=True):
        where = "one host" if placement.is_one_host else "across hosts"
        for round_, outcome in rounds:
            failed += outcome is None
            if outcome:
                rows[where, placement.engine, round_.fault].append(outcome.slowest)
                blames.update(outcome.blames)
                checked += outcome.checked
    print(f"Seconds until the last survivor raised (a stop's timeout is {STOP_TIMEOUT:g} s):")
    print(f"{'':32}{'faults':>8}{'median':>8}{'worst':>8}")
    for (where, engine, fault), times in sorted(rows.items()):
        figures = f"{len(times):8}{statistics.median(times):8.2f}{max(times):8.2f}"
        print(f"{where:14}{engine:8}{fault:10}{figures}")
    print(f"{sum(map(len, results))} faults, {failed} failed. {checked} results were right.")
    print(
        f"{blames['named']} errors named the victim, and {blames['chain']} timeouts named a "
        "rank that was waiting on another group."
    )
    return failed


def main():
    options = _parse()
    os.environ.update(OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["soak.rank"])
    placements, deadline = options.placements, time.monotonic() + options.seconds
    count = -(-options.faults // len(placements))
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda p: _soak(p, count, options.seed, deadline), placements))
    return 1 if _report(placements, results) else 0


if __name__ == "__main__":
    sys.exit(main())
