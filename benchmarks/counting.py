"""What counting stragglers adds to an 8-byte call from Rust.

It times the race's driver beside one that was built with `--cfg uncounted`. Where a process's
memory lands moves its times by more than the counting does, so each round starts new ranks.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from race.__main__ import one_cpu_per_core
from race.cases import Case
from race.libraries import OURS, Library

OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
REPEATS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counting", type=Path, help="the driver")
    parser.add_argument("uncounted", type=Path, help="the driver that does not count")
    parser.add_argument("--np", type=int, default=2, help="ranks, each on a core of its own")
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    drivers, cpus = [args.counting, args.uncounted], one_cpu_per_core()[: args.np]
    times: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
    for number in range(args.rounds):
        for which in (number % 2, 1 - number % 2):
            with Library(OURS, "").start(drivers[which], cpus) as ranks:
                for operation in OPERATIONS:
                    repeats = [ranks.time(Case(operation, 8)) for _ in range(REPEATS)]
                    times[operation][which].append(1000 * statistics.median(repeats))

    print("| 8 bytes | Counting, ns | Not counting, ns | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for operation, (counting, uncounted) in times.items():
        # A clock may tick only every 10 ns, which a mean resolves and a median does not.
        pairs = sorted(zip(counting, uncounted, strict=True), key=lambda pair: pair[0] / pair[1])
        middle = pairs[len(pairs) // 10 : len(pairs) - len(pairs) // 10]
        ours, other = (statistics.fmean(side) for side in zip(*middle, strict=True))
        ratios.append(ours / other)
        print(f"| {operation} | {ours:.0f} | {other:.0f} | {ratios[-1]:.3f} |")
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.3f} |")


if __name__ == "__main__":
    main()
